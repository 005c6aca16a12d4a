"""Offers `gemsattn.fmha` with xformers' backends, which all run our kernels."""

from gemsattn.fmha import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    merge_attentions,
)

from . import attn_bias, ck, ck_splitk, common, cutlass, dispatch, flash, flash3, triton_splitk
from .attn_bias import VARLEN_BIASES, AttentionBias, BlockDiagonalMask, LowerTriangularMask
from .common import AttentionBwOpBase, AttentionFwOpBase, AttentionOp, AttentionOpBase, Inputs
from .dispatch import _get_use_fa3, _set_use_fa3
from .partial import memory_efficient_attention_partial

MemoryEfficientAttentionCkOp = (ck.FwOp, ck.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)
MemoryEfficientAttentionSplitKCkOp = (ck_splitk.FwOp, ck.BwOp)

ALL_FW_OPS = [flash.FwOp, triton_splitk.FwOp]
ALL_BW_OPS = [flash.BwOp]

__all__ = [
    "ALL_BW_OPS",
    "ALL_FW_OPS",
    "VARLEN_BIASES",
    "AttentionBias",
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Inputs",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "_get_use_fa3",
    "_set_use_fa3",
    "attn_bias",
    "ck",
    "ck_splitk",
    "common",
    "cutlass",
    "dispatch",
    "flash",
    "flash3",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "triton_splitk",
]
