"""The hook on the native fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` in evaluation mode.

With a mask, that path forms the whole matrix of scores itself. This runs its projections around SDPA instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core.support import UnsupportedReason
from ..core.torch_compat import hide_from_dynamo
from . import fallback, state
from .stock import with_stock_ops

MULTI_HEAD = torch.ops.aten._native_multi_head_attention.default
_NEED_WEIGHTS = UnsupportedReason(
    "need_weights", "need_weights=True asks for the matrix of weights, which no fused kernel has"
)
_MALFORMED = UnsupportedReason(
    "multi-head attention", "its tensors are not batches of rows with one shape and a mask to match"
)
_KEY_PADDING = 1  # the `mask_type` of a `(B, L)` mask; the others are `(L, L)` and `(B, H, L, L)`


class _Arguments(NamedTuple):
    """Holds the op's arguments, with the defaults that the dispatcher drops."""

    query: Tensor
    key: Tensor
    value: Tensor
    embed_dim: int
    num_head: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    mask: Tensor | None = None
    need_weights: bool = True
    average_attn_weights: bool = True
    mask_type: int | None = None


def _sdpa_mask(call: _Arguments) -> Tensor | None:
    """Returns the mask as SDPA takes it. The op hides a key wherever its mask is not 0, whatever the dtype."""
    if call.mask is None:
        return None
    visible = call.mask.logical_not()
    return visible[:, None, None] if call.mask_type == _KEY_PADDING and visible.dim() == 2 else visible


def _unsupported_reason(call: _Arguments) -> UnsupportedReason | None:
    if call.need_weights:
        return _NEED_WEIGHTS
    query, mask = call.query, call.mask
    if query.dim() != 3 or not query.shape == call.key.shape == call.value.shape:
        return _MALFORMED
    if query.shape[2] != call.embed_dim or call.embed_dim % call.num_head:
        return _MALFORMED
    return _MALFORMED if mask is not None and (call.mask_type is None or mask.dim() not in (2, 4)) else None


def _through_sdpa(call: _Arguments) -> Tensor:
    query, key, value, heads = call.query, call.key, call.value, call.num_head
    if query is key and key is value:
        qkv = functional.linear(query, call.qkv_weight, call.qkv_bias)
        q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    else:
        projected = map(functional.linear, (query, key, value), call.qkv_weight.chunk(3), call.qkv_bias.chunk(3))
        q, k, v = (rows.unflatten(2, (heads, -1)).transpose(1, 2) for rows in projected)
    out = functional.scaled_dot_product_attention(q, k, v, _sdpa_mask(call))
    return functional.linear(out.transpose(1, 2).flatten(2), call.proj_weight, call.proj_bias)


def multi_head_kernel(stock: Any) -> Callable[..., Any]:
    pass_on = stock.call_boxed

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any) -> Any:
        enabled, strict, _ = state.current
        if not enabled:
            return pass_on(keyset, *args)
        call = _Arguments(*args)
        if (reason := _unsupported_reason(call)) is None:
            return _through_sdpa(call), None
        results = with_stock_ops(pass_on, keyset, args, {})
        fallback.report([reason], strict)
        return results

    return kernel
