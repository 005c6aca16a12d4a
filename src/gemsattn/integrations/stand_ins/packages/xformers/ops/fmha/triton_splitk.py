"""Offers our forward op in place of xformers' Triton backend for decoding."""

from gemsattn import fmha


class FwOp(fmha.FwOp):
    """Runs the same kernels as the other ops, but its partial outputs are float32 by default, as in xformers."""


# The number of splits is only a hint for speed, and our tables choose it.
FwOp_S1 = FwOp_S2 = FwOp_S4 = FwOp_S8 = FwOp_S16 = FwOp_S32 = FwOp_S64 = FwOp_S128 = FwOp
FwOp_Map = {2**power: FwOp for power in range(8)}
