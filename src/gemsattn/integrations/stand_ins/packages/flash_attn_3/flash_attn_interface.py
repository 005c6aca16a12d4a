"""Stands in for `flash_attn_3.flash_attn_interface`."""

from gemsattn.integrations.stand_ins.flash3.functions import *  # noqa: F403
