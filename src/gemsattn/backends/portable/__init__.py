"""Plain Triton kernels: every vendor, and the CPU interpreter."""
