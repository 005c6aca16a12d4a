"""SDPA takes any rank from 2, and broadcasts all dimensions but the last two. The kernels take `(B, H, L, D)`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..core.support import UnsupportedReason, invalid


class Batched(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    leading: tuple[int, ...] | None  # of the result, unless that is `(B, H)`


def _broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """Broadcasts shapes of one rank. Returns `None` if they do not match."""
    result = []
    for sizes in zip(*shapes, strict=True):
        size = 1
        for other in sizes:
            if other != 1:
                if size != 1 and other != size:
                    return None
                size = other
        result.append(size)
    return tuple(result)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _merge_batch(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Merges the batch dimensions into one. The result is a view, unless their strides do not nest."""
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[1] == heads or tensor.shape[1] == 1:
        return tensor.expand(-1, heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _head_counts(q: int, k: int, v: int, enable_gqa: bool) -> tuple[int, int] | None:
    """Returns the number of query heads and that of key and value heads, or `None` if they do not match.

    One key head broadcasts, which is the same as grouping.
    """
    if not enable_gqa:
        both, all_three = _broadcast([k], [v]), _broadcast([q], [k], [v])
        return None if both is None or all_three is None else (all_three[0], both[0])
    if any(heads != q and (heads == 0 or q % heads != 0) for heads in (k, v)):
        return None
    return q, k if k == v else math.lcm(k, v)


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"


def _is_batched(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    if not q.dim() == k.dim() == v.dim() == 4:
        return False
    (batch, heads, _, _), (k_batch, k_heads, _, _), (v_batch, v_heads, _, _) = q.shape, k.shape, v.shape
    grouped = enable_gqa and k_heads > 0 and heads % k_heads == 0
    return batch == k_batch == v_batch and k_heads == v_heads and (heads == k_heads or grouped)


def to_batched(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> Batched | UnsupportedReason:
    """Brings SDPA's tensors to `(B, H, L, D)`. Autograd sums the gradients of whatever is expanded here."""
    if _is_batched(q, k, v, enable_gqa) and (mask is None or mask.dim() <= 4):
        return Batched(q, k, v, None if mask is None else with_rank(mask, 4), None)
    ranks, lowest = (q.dim(), k.dim(), v.dim()), 3 if enable_gqa else 2
    if min(ranks) < lowest:
        return invalid(f"{_shapes(q, k, v)}; each needs a rank of {lowest} or more")
    rank = max(4, *ranks)
    wide_q, wide_k, wide_v = with_rank(q, rank), with_rank(k, rank), with_rank(v, rank)
    batch = _broadcast(wide_q.shape[:-3], wide_k.shape[:-3], wide_v.shape[:-3])
    if batch is None:
        return invalid(f"{_shapes(q, k, v)}, whose batch sizes do not broadcast")
    counts = _head_counts(wide_q.shape[-3], wide_k.shape[-3], wide_v.shape[-3], enable_gqa)
    if counts is None:
        rule = (
            "the key's and the value's must divide the query's" if enable_gqa else "grouped heads need enable_gqa=True"
        )
        return invalid(f"{_shapes(q, k, v)}, whose heads do not match: {rule}")
    heads, key_heads = counts

    if mask is not None:
        # As in PyTorch, it is added in place to the product of q and k, whatever the value's shape.
        factors = wide_q.shape[:-2], (*wide_k.shape[:-3], 1 if enable_gqa else wide_k.shape[-3])
        mask_leading = with_rank(mask, rank).shape[:-2]
        if mask.dim() > max(q.dim(), k.dim()) or _broadcast(*factors, mask_leading) != _broadcast(*factors):
            return invalid(f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast: {_shapes(q, k, v)}")
        mask = with_rank(mask, rank)
        mask = _merge_batch(mask, batch if math.prod(mask.shape[:-3]) != 1 else tuple(mask.shape[:-3]))
    return Batched(
        _with_heads(_merge_batch(wide_q, batch), heads),
        _with_heads(_merge_batch(wide_k, batch), key_heads),
        _with_heads(_merge_batch(wide_v, batch), key_heads),
        mask,
        (*batch, heads)[rank - max(ranks) :],
    )
