"""The kernels, each with its launch code beside it. They are imported at first use, and Triton with them."""
