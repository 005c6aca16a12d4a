"""The interface of xformers and MSLK: `from gemsattn import fmha` replaces `from xformers.ops import fmha`."""

from . import attn_bias, common
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask
from .common import Inputs, ScaledTensor
from .functions import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from .merging import merge_attentions
from .operators import AttentionOp, BwOp, FwOp

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "BlockDiagonalMask",
    "BwOp",
    "FwOp",
    "Inputs",
    "LowerTriangularMask",
    "ScaledTensor",
    "attn_bias",
    "common",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
]
