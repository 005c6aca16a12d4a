"""Turns whatever a program passes as `attn_bias` into a `Description`."""

from torch import Tensor

from . import attn_bias
from .description import AttentionBias, Description

# By exact name, which finds xformers' classes too. A subclass could mean anything, so it is refused.
CLASSES: dict[str, type[AttentionBias]] = {
    name: getattr(attn_bias, name) for name in attn_bias.__all__ if "Mask" in name
}


def describe(bias: object) -> Description:
    if bias is None:
        return Description()
    name = type(bias).__name__
    if name in CLASSES:  # first, since some of an older xformers' masks are tensors
        try:
            return CLASSES[name]._describe(bias)
        except AttributeError as error:
            raise TypeError(f"attn_bias is not laid out as xformers' {name}: {error}") from None
    if isinstance(bias, Tensor) and not hasattr(bias, "materialize"):
        return Description(bias=bias)
    raise TypeError(f"attn_bias must be None, a tensor or one of the masks in fmha.attn_bias, got {name}")
