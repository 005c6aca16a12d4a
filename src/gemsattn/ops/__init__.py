"""All that happens between the description of a call and its launches.

- `plan` chooses the backend and the config, tile sizes included. `backends` and `devices` say what can run.
- `forward`, `backward` and `kvcache` plan their passes, and `gradients` allocates a backward's results.
- `binding` names a call's tensors for a backend, and `copies` copies those that the kernels cannot use in place.
- `prepared` caches planned passes by layout, and `dry_run` plans and compiles one without running it.
- `attend` sends a call to eager autograd, to the ops, or to `transforms`, which serves forward mode and `torch.func`.
  `tangents` plans the tangent pass, `batching` is the `vmap` rule, and `higher_order` has unfused second derivatives.
- `eager` is autograd for plain eager calls. Tracers see `torch_ops` and `kvcache_op` instead, whose arguments are in
  `flat_call` and `flat_mods`, whose gradients are in `autograd`, and whose FLOP counts are in `flops`.
- `gathering` gives pages and fp8 a backward, and `merge` joins attention over disjoint keys.
- `block_lists` makes the lists of a `BlockMask`, and `row_bias` has the gradient of a bias without a key dimension.
- `validation` is `GEMSATTN_CHECK=1`, and `self_check` tests a GPU's Gluon kernels on an unknown Triton.
"""
