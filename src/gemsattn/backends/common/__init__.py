"""What attention means, written once for all backends and both passes.

Gluon kernels call these helpers too, so none of them may create a tensor of its own (no `arange`, no `zeros`):
it would lack a layout.
"""
