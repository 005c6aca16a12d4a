"""`enable()`: the overrides that bring PyTorch's own attention calls to our kernels.

- `switch` registers them all, for `enable()` or `batch_invariant()`, and `state` says whether they are on.
- `flash_registry` shares ops with FA3 and FA4.
- `sdpa_override` takes plain eager SDPA calls, and `stock_paths` keeps what PyTorch's own path would have promised.
- `forward_mode` runs the SDPA calls that have tangents.
- `aten_overrides` takes the fused ATen ops below SDPA, which compiled graphs reach. `schema` and `adapters` translate
  their arguments, `aten_passes` plans them, and `pairing` matches each backward to its forward.
- `varlen_override` and `varlen_backend` take `varlen_attn`, and `multi_head` the fast path of `nn.MultiheadAttention`.
- `flex_override` takes `flex_attention`.
- `recomputation` has a checkpoint repeat a call as it first ran.
- `fallback` and `stock` leave a call to PyTorch. `counters` is `stats()`, for which `cudnn` counts cuDNN's own op.
- `explanation` is `explain()`, with `jagged` for jagged tensors.
"""
