"""FlashAttention-3's Python API, which its stand-in offers under two module names."""
