"""The description of a call, and what follows from it without a device. Nothing here imports Triton."""
