"""Offers the masks of `gemsattn.fmha.attn_bias`."""

from gemsattn.fmha.attn_bias import *  # noqa: F403
