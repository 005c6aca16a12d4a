"""SDPA in forward mode. PyTorch's fused ops have no tangent, so such a call is taken before it decomposes."""

from typing import Any

import torch
from torch import Tensor

from ..api.casting import autocast
from ..api.sdpa import translate
from ..core import torch_compat
from ..core.layout import stored_copy
from ..core.support import UnsupportedReason
from ..ops.plan import NoPlanError
from ..ops.transforms import attend_transformed
from .stock_paths import StockPath, any_input_needs_gradient, attend_anew, stock_path_of

NESTED_JVP = UnsupportedReason("nested jvp", "the tangent of a tangent has no fused kernel")


def _stock_path(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> StockPath:
    """Returns what a program may rely on in stock PyTorch, with copies that carry tangents."""
    plain = tuple([None if each is None else torch_compat.empty_without_transforms(each) for each in args[:4]])
    with torch_compat.outside_transforms():
        path = stock_path_of((*plain, *args[4:]), scale, enable_gqa)
    copies: list[Any] = [copy and Tensor.clone for copy in path.copies] or [None] * 4
    if args[3] is not None and args[3].dtype == torch.bool and any_input_needs_gradient(plain):
        copies[3] = stored_copy  # no path of PyTorch's saves a bool mask as it is
    return path._replace(copies=tuple(copies))


def attend_with_tangents(
    args: tuple[Any, ...], scale: float | None, enable_gqa: bool
) -> Tensor | UnsupportedReason | None:
    """Runs a call whose tensors may have tangents, whatever the tables hand back: PyTorch has only its math path.

    Returns a reason if that must run instead, and `None` for a call that we would not take in any mode.
    """
    args = (*[None if each is None else autocast(each) for each in args[:4]], *args[4:])  # `vmap` comes before autocast
    if translate(*args, scale, enable_gqa).unsupported_reasons:  # type: ignore[call-arg]
        return None
    if torch_compat.in_nested_jvp():
        return NESTED_JVP
    path = _stock_path(args, scale, enable_gqa)
    try:
        return attend_anew(attend_transformed, args[:4], (*args[4:], scale, enable_gqa), path)
    except NoPlanError as error:
        return error.reason
