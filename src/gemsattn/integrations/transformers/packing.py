"""Batches whose rows hold several sequences, with the boundaries given as `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any

import torch
from torch import Tensor

from ...api.attention import attention
from ...core import invariance
from .alignment import SHIFTED_DOCUMENTS
from .documents import number_by_boundaries


def attend_packed(q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any], keywords: dict[str, Any]) -> Tensor:
    """Attends on `(B, L, H, D)`. The boundaries count through all rows, and replace those that position ids suggest."""
    starts_q, starts_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if not (isinstance(starts_q, Tensor) and isinstance(starts_k, Tensor)):
        kinds = f"{type(starts_q).__name__} and {type(starts_k).__name__}"
        raise TypeError(f"cu_seq_lens_q and cu_seq_lens_k must both be tensors, not {kinds}")
    if q.shape[1] != k.shape[1] and ("causal" in arguments or "window" in arguments):
        raise NotImplementedError(
            f"cu_seq_lens_q and cu_seq_lens_k cannot describe a cache, but {q.shape[1]} queries have {k.shape[1]} keys"
        )
    starts_q, starts_k = starts_q.to(q.device, torch.int32), starts_k.to(q.device, torch.int32)
    arguments = {name: value for name, value in arguments.items() if name not in ("q_segment_ids", "kv_segment_ids")}

    if "mask" in arguments or "bias" in arguments or "seqused_k" in arguments:  # these go by the rows of the batch
        if invariance.is_on:
            invariance.refuse(SHIFTED_DOCUMENTS)
        mask = arguments.get("mask")
        q_ids, kv_ids = _segments(starts_q, q, mask), _segments(starts_k, k, mask)
        return attention(q, k, v, q_segment_ids=q_ids, kv_segment_ids=kv_ids, **arguments)
    out = attention(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        cu_seqlens_q=starts_q,
        cu_seqlens_k=starts_k,
        max_seqlen_q=_longest(keywords.get("max_length_q")),
        max_seqlen_k=_longest(keywords.get("max_length_k")),
        **arguments,
    )
    return out.unflatten(0, q.shape[:2])


def _segments(starts: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
    batch, length = tokens.shape[:2]
    is_padding = mask is not None and mask.shape == (batch, 1, 1, length)
    return number_by_boundaries(starts, (batch, length), mask if is_padding else None)


def _longest(stated: int | Tensor | None) -> int | None:
    """Returns the longest length unless it is a tensor. The call can do without it, which saves a device read."""
    return None if isinstance(stated, Tensor) else stated
