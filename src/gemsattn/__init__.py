"""Triton attention kernels. `gemsattn.enable()` makes PyTorch's `scaled_dot_product_attention` run on them."""

from .api.flash_attn import flash_attn_func
from .api.mha import mha_bwd, mha_fwd
from .api.sdpa import scaled_dot_product_attention
from .patch.counters import reset_stats, stats
from .patch.explanation import explain
from .patch.switch import disable, enable, is_enabled

__version__ = "0.1.0"

__all__ = [
    "disable",
    "enable",
    "explain",
    "flash_attn_func",
    "is_enabled",
    "mha_bwd",
    "mha_fwd",
    "reset_stats",
    "scaled_dot_product_attention",
    "stats",
]
