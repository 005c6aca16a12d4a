"""Offers our ops in place of xformers' CUTLASS backend."""

from gemsattn.fmha import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
