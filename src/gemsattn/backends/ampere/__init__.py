"""Gluon kernels on `mma.sync`, `ldmatrix` and `cp.async`, for the NVIDIA GPUs that have no wgmma."""
