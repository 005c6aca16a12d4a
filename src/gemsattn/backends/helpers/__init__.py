"""The plain Triton kernels that serve every backend, and the tile functions that the portable kernels share."""
