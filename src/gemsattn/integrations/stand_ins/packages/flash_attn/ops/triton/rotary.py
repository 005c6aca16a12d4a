"""Stands in for `flash_attn.ops.triton.rotary`."""

from gemsattn.integrations.stand_ins.rotary import apply_rotary

__all__ = ["apply_rotary"]
