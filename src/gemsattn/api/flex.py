"""PyTorch's `flex_attention`, on `(B, H, L, D)` tensors."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.flex_compat import flex_module
from ..core.params import FwdParams, Scoring, scale_or_default
from ..core.support import Names, UnsupportedReason, invalid, refuse
from ..ops.attend import attend
from ..ops.devices import unsupported_reasons
from ..ops.eager import Request
from ..runtime.counters import handled
from . import checks
from .casting import autocast
from .entry import EntryPoint, slots_of
from .mods import ScoreFunction, TracedMods, trace_mods

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

NAMES = Names("query", "key", "value", scale="scale")
# The log-sum-exp of scores times this, divided by it, lies within `log(keys) / 2 ** 30` of their maximum.
_SHARPNESS = 2.0**30
_NARROW = 16  # columns of the values, for a forward whose output is not wanted


def translate(
    query: Tensor, key: Tensor, value: Tensor, mods: TracedMods, scale: float | None, enable_gqa: bool
) -> tuple[FwdParams, list[UnsupportedReason]]:
    """Describes a call, and lists the reasons why our kernels cannot run it."""
    checks.dense(query=query, key=key, value=value)
    scoring = Scoring(scale_or_default(None if scale is None else checks.number("scale", scale), query))
    params = mods.added_to(FwdParams(autocast(query), autocast(key), autocast(value), scoring, empty_lse=-math.inf))
    if query.dim() == key.dim() == 4 and query.shape[1] != key.shape[1] and not checks.flag("enable_gqa", enable_gqa):
        return params, [invalid(f"query has {query.shape[1]} heads and key has {key.shape[1]}, which needs enable_gqa")]
    has_lengths = query.dim() == key.dim() == 4
    return params, (mods.length_reasons(params) if has_lengths else []) or unsupported_reasons(params, NAMES)


def _request(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Request | None:
    *tensors, mod_options, scale, enable_gqa, returns_lse = arguments
    params, found = translate(query, key, value, TracedMods(tuple(tensors), mod_options), scale, enable_gqa)
    return None if found else Request(params, NAMES, returns_lse=returns_lse)


_FLEX = EntryPoint(_request, slots_of("q", "k", "v"), tokens_first=False)


def _expanded_to_batch(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Expands keys or values that the whole batch shares, as a pool of pages is."""
    if (
        isinstance(query, Tensor)
        and not query.is_nested
        and len(shape := query.shape) == 4
        and (batch := shape[0]) != 1
    ):
        if isinstance(key, Tensor) and len(shape := key.shape) == 4 and shape[0] == 1:
            key = key.expand(batch, -1, -1, -1)
        if isinstance(value, Tensor) and len(shape := value.shape) == 4 and shape[0] == 1:
            value = value.expand(batch, -1, -1, -1)
    return query, key, value


def _attend(qkv: tuple[Tensor, ...], mods: TracedMods, options: tuple[Any, ...], names: Names) -> Any:
    """Returns the output, or the output and the log-sum-exp, or else a list of the reasons why it cannot."""
    result = _FLEX.attend(qkv + mods.tensors, (mods.options, *options))
    if result is None:
        scale, enable_gqa, returns_lse = options
        params, found = translate(qkv[0], qkv[1], qkv[2], mods, scale, enable_gqa)
        if found:
            return found
        out, lse = attend(params, names=names if torch.compiler.is_compiling() else NAMES)
        result = (out, lse) if returns_lse else out
    if names.hook and not torch.compiler.is_compiling():  # in a graph the op counts, each time that it runs
        handled.count += 1
    return result


def try_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mods: TracedMods,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: "AuxRequest | None",
    names: Names = NAMES,
) -> Any:
    """Returns what `flex_attention` does, or else a list of the reasons why our kernels cannot run the call."""
    if return_lse and return_aux is not None:
        return [invalid("return_lse and return_aux cannot both be given; pass return_aux=AuxRequest(lse=True)")]
    returns_lse = bool(return_lse if return_aux is None else return_aux.lse)
    qkv = _expanded_to_batch(query, key, value)
    result = _attend(qkv, mods, (scale, enable_gqa, returns_lse), names)
    if return_aux is None or type(result) is list:
        return result
    (out, lse), max_scores = result if returns_lse else (result, None), None
    if return_aux.max_scores:  # a forward does not know them, since its softmax may speculate; a second finds them
        with torch.no_grad():
            qkv = query, qkv[1], qkv[2][..., :_NARROW]
            max_scores = _attend(qkv, mods.times(_SHARPNESS), (scale, True, True), NAMES)[1].detach() / _SHARPNESS
    return out, flex_module().AuxOutput(lse=lse, max_scores=max_scores)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreFunction | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """Runs `torch.nn.attention.flex_attention.flex_attention` on our kernels, with or without `torch.compile`.

    `kernel_options` tune PyTorch's kernels and change no result, so they are not read. What our kernels cannot do
    raises: nothing falls back to PyTorch. docs/flex-attention.md has the details.
    """
    mods = trace_mods(query, score_mod, None, block_mask)
    result = try_flex_attention(query, key, value, mods, scale, enable_gqa, return_lse, return_aux)
    if type(result) is list:
        refuse(result)
    return result
