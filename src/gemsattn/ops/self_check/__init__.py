"""On a Triton that they have never run on, the Hopper kernels must first agree with the portable ones."""
