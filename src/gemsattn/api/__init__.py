"""The entry points. They check their arguments and translate them into `FwdParams`, which `ops` runs.

- `attention` is our own call, with `attention_args`, and `merging` joins its results over disjoint keys.
- `sdpa` is PyTorch's SDPA, with `broadcast` for its ranks, and `jagged` is FBGEMM's call.
- `flash_attn`, `mha` and `kvcache` are FlashAttention's Python and C++ APIs. They share `flash_args`, and write into
  a caller's tensors through `destinations`.
- `entry` caches a translated call by its layouts.
- `checks`, `casting` and `subclasses` do for a direct call what PyTorch's dispatcher would have done.
"""
