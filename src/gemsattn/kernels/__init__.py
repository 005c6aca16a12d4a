"""Device code. Nothing here knows about PyTorch, tables or launching."""
