"""Offers our ops in place of xformers' FlashAttention-3 backend."""

from gemsattn.fmha import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
