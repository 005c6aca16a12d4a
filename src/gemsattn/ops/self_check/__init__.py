"""On a Triton that they have never run on, a GPU's Gluon kernels must first agree with the portable ones."""
