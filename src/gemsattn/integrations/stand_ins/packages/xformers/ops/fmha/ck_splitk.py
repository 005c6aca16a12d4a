"""Offers our forward op in place of xformers' Composable Kernel backend for decoding."""

from gemsattn.fmha import FwOp

# The number of splits is only a hint for speed, and our tables choose it.
FwOp_S1 = FwOp_S2 = FwOp_S4 = FwOp_S8 = FwOp_S16 = FwOp_S32 = FwOp_S64 = FwOp_S128 = FwOp

__all__ = ["FwOp", "FwOp_S1", "FwOp_S2", "FwOp_S4", "FwOp_S8", "FwOp_S16", "FwOp_S32", "FwOp_S64", "FwOp_S128"]
