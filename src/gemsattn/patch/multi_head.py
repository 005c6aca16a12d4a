"""The hook on the native fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` in evaluation mode.

With a mask, that path forms the whole matrix of scores itself. This runs its projections around SDPA instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..core.torch_compat import hide_from_dynamo
from ..ops.support import Objection
from . import fallback, state
from .stock import with_stock_leaves

MULTI_HEAD = torch.ops.aten._native_multi_head_attention.default
_NEED_WEIGHTS = Objection("need_weights", "need_weights=True asks for the matrix of weights, which no fused kernel has")
_MALFORMED = Objection("multi-head attention", "its tensors are not batches of rows with one shape and a mask to match")
_KEY_PADDING = 1  # the `mask_type` of a `(B, L)` mask; the others are `(L, L)` and `(B, H, L, L)`


def _visible(mask: Tensor, mask_type: int | None) -> Tensor:
    """The op hides a key wherever its mask is not 0, whatever the dtype."""
    visible = mask.logical_not()
    return visible[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else visible


def _objection(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    _weights: tuple[Tensor, ...],
    mask: Tensor | None = None,
    need_weights: bool = True,
    _averages_weights: bool = True,
    mask_type: int | None = None,
) -> Objection | None:
    if need_weights:
        return _NEED_WEIGHTS
    if query.dim() != 3 or not query.shape == key.shape == value.shape or query.shape[2] != width or width % heads:
        return _MALFORMED
    return _MALFORMED if mask is not None and (mask_type is None or mask.dim() not in (2, 4)) else None


def _through_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    weights: tuple[Tensor, ...],
    mask: Tensor | None = None,
    _need_weights: bool = True,
    _averages_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor:
    in_weight, in_bias, out_weight, out_bias = weights
    if query is key and key is value:
        q, k, v = functional.linear(query, in_weight, in_bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    else:
        projected = map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3))
        q, k, v = (rows.unflatten(2, (heads, -1)).transpose(1, 2) for rows in projected)
    out = functional.scaled_dot_product_attention(q, k, v, None if mask is None else _visible(mask, mask_type))
    return functional.linear(out.transpose(1, 2).flatten(2), out_weight, out_bias)


def multi_head_kernel(stock: Any) -> Callable[..., Any]:
    pass_on = stock.call_boxed

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any) -> Any:
        enabled, strict = state.current
        if not enabled:
            return pass_on(keyset, *args)
        call: Any = (*args[:5], args[5:9], *args[9:])
        if (objection := _objection(*call)) is None:
            return _through_sdpa(*call), None
        results = with_stock_leaves(pass_on, keyset, args, {})
        fallback.report([objection], strict)
        return results

    return kernel
