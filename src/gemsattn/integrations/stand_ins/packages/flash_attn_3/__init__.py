"""Stands in for FlashAttention-3's package."""

from gemsattn.integrations.stand_ins import STAND_INS

__version__ = STAND_INS["flash_attn_3"].version
