"""Offers our ops in place of xformers' Composable Kernel backend."""

from gemsattn.fmha import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
