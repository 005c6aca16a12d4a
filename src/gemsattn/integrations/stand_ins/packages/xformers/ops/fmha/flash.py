"""Offers our ops in place of xformers' FlashAttention-2 backend."""

from gemsattn.fmha import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
