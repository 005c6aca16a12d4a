"""Triton attention kernels. `gemsattn.enable()` makes PyTorch's `scaled_dot_product_attention` run on them."""

from . import bert_padding, fmha, integrations
from .api.attention import attention
from .api.block_mask import create_block_mask
from .api.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .api.flex import flex_attention
from .api.jagged import jagged_dense_flash_attention
from .api.kvcache import flash_attn_with_kvcache, mha_fwd_kvcache
from .api.merging import merge_attentions
from .api.mha import mha_bwd, mha_fwd, mha_varlen_bwd, mha_varlen_fwd
from .api.sdpa import scaled_dot_product_attention
from .integrations.stand_ins import stand_in
from .patch.counters import reset_stats, stats
from .patch.explanation import explain
from .patch.switch import batch_invariant, disable, enable, is_enabled

__version__ = "0.1.0"

__all__ = [
    "attention",
    "batch_invariant",
    "bert_padding",
    "create_block_mask",
    "disable",
    "enable",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "fmha",
    "integrations",
    "is_enabled",
    "jagged_dense_flash_attention",
    "merge_attentions",
    "mha_bwd",
    "mha_fwd",
    "mha_fwd_kvcache",
    "mha_varlen_bwd",
    "mha_varlen_fwd",
    "reset_stats",
    "scaled_dot_product_attention",
    "stand_in",
    "stats",
]
