"""Offers the inputs of a call and the base classes of the ops."""

from gemsattn.fmha.common import Inputs, ScaledTensor, pack_fp8_tensorwise_per_head
from gemsattn.fmha.operators import AttentionOp, AttentionOpBase, BwOp, FwOp

AttentionFwOpBase = FwOp
AttentionBwOpBase = BwOp

__all__ = [
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "Inputs",
    "ScaledTensor",
    "pack_fp8_tensorwise_per_head",
]
