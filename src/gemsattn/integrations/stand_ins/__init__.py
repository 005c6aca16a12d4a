"""Stand-ins for flash-attn, FlashAttention-3 and xformers, for code that imports them and cannot be edited."""

from .finder import STAND_INS, stand_in

__all__ = ["STAND_INS", "stand_in"]
