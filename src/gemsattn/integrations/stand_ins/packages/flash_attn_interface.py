"""Stands in for FlashAttention-3's `flash_attn_interface`."""

from gemsattn.integrations.stand_ins.flash3.functions import *  # noqa: F403
