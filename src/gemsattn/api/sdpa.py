"""PyTorch's `scaled_dot_product_attention`, on `(B, H, L, D)` tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.autograd import attend
from ..ops.params import Dropout, FwdParams, Masking, Scoring, scale_or_default
from ..ops.support import Names, Objection, objections, refuse
from . import checks

NAMES = Names("query", "key", "value", scale="scale")


class SdpaCall(NamedTuple):
    params: FwdParams
    objections: list[Objection]


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> SdpaCall:
    is_bool = attn_mask is not None and attn_mask.dtype == torch.bool
    params = FwdParams(
        query,
        key,
        value,
        Scoring(scale_or_default(scale, query), bias=None if is_bool else attn_mask),
        Masking(right=0 if is_causal else None, top_left=True, mask=attn_mask if is_bool else None),
        Dropout(dropout_p) if dropout_p else None,
    )
    found = objections(params, NAMES)
    # One key head broadcasts, which comes to the same as grouping.
    if not enable_gqa and query.dim() == key.dim() == 4 and key.shape[1] != 1 and key.shape[1] != query.shape[1]:
        message = f"query has {query.shape[1]} heads and key has {key.shape[1]}; grouped heads need enable_gqa=True"
        found.append(Objection("broadcast heads", message, ValueError))
    return SdpaCall(params, found)


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    eligible = kind in ("cpu", "cuda") and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else tensor


def translate_direct(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> SdpaCall:
    """`translate`, after what the dispatcher does first: checking types and applying autocast."""
    checks.dense(query=query, key=key, value=value)
    if attn_mask is not None:
        checks.dense(attn_mask=attn_mask)
    checks.dropout("dropout_p", dropout_p)
    scale = None if scale is None else checks.number("scale", scale)
    is_causal, enable_gqa = checks.flag("is_causal", is_causal), checks.flag("enable_gqa", enable_gqa)
    query, key, value = _autocast(query), _autocast(key), _autocast(value)
    return translate(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on our kernels, whether or not `enable()` was called.

    The causal diagonal starts top left. What the kernels cannot do raises: nothing falls back to PyTorch.
    """
    call = translate_direct(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    refuse(call.objections)
    return attend(call.params).out
