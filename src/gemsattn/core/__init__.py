"""The description of a call, and what follows from it without a device. Nothing here imports Triton.

- `params` describes a call, and `spec` reduces it to what stays the same from step to step of a model.
- `support` says which arguments are refused, and why.
- `layout` describes strides and alignment, and `dropout` draws the seed.
- `invariance` holds the switch of `batch_invariant`, and `checkpoints` what a switch said in a checkpoint's first run.
- `reference` is unfused attention in plain PyTorch, with `padded_batch` for its packed and paged sequences.
- `torch_compat` holds the private names of PyTorch.
"""
