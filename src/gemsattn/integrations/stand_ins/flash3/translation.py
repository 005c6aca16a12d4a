"""Says in the terms of `gemsattn.attention` what FlashAttention-3's windows, chunks and `seqused_q` mean."""

import math
from typing import Any

import torch
from torch import Tensor

from ....api import checks
from ....api.attention import attention, translate
from ....core.support import refuse, wrong_rank
from ..positions import sequences_and_positions


def window_of(window_size: tuple[int, int], attention_chunk: int) -> tuple[int | None, int | None]:
    """Returns the window. No key of a query's chunk is a whole chunk away, so the kernels need not look further."""
    if (chunk := checks.integer("attention_chunk", attention_chunk)) < 0:
        raise ValueError(f"attention_chunk must be positive, or 0 for no chunks; got {chunk}")

    def side(width: int) -> int | None:
        if (width := checks.integer("each side of window_size", width)) < 0:
            return chunk - 1 if chunk else None
        return min(width, chunk - 1) if chunk else width

    left, right = checks.pair("window_size", window_size)
    return side(left), side(right)


def _chunk_ids(q: Tensor, k: Tensor, chunk: int, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Returns segment ids that number the chunks of each sequence's keys.

    A query belongs to the chunk of the key on its diagonal, which ends bottom right. One whose diagonal lies before
    the first key gets a negative id, and sees nothing.
    """
    of_queries, of_keys, used, leftpad, table = map(
        arguments.get, ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "leftpad_k", "block_table")
    )
    batch = q.shape[0] if of_queries is None else of_queries.shape[0] - 1
    if of_keys is None:
        room = k.shape[1] * (1 if table is None else table.shape[1])
        keys = torch.arange(room, device=k.device).expand(batch, room)
        len_k = keys.new_full((batch,), room) if used is None else used
        if leftpad is not None:
            keys, len_k = keys - leftpad[:, None], len_k - leftpad
    else:
        _, keys = sequences_and_positions("cu_seqlens_k", of_keys, k.shape[0])
        len_k = of_keys.diff() if used is None else used
    if of_queries is None:
        diagonal = len_k[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
    else:
        sequences, positions = sequences_and_positions("cu_seqlens_q", of_queries, q.shape[0])
        diagonal = positions + (len_k - of_queries.diff())[sequences]
    return {"q_segment_ids": (diagonal // chunk).int(), "kv_segment_ids": (keys // chunk).int()}


def _in_our_terms(
    *, window_size: tuple[int, int], attention_chunk: int, softcap: float, **arguments: Any
) -> dict[str, Any]:
    window = window_of(window_size, attention_chunk)
    return {"window": window, "softcap": max(checks.number("softcap", softcap), 0.0), **arguments}


def check_call(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> None:
    """Raises what `attend` would, and runs nothing."""
    translate(q, k, v, **_in_our_terms(**arguments))


def attend(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, deterministic: bool = False, **given: Any) -> Any:
    """Runs `attention` in the inputs' own dtype, even under autocast.

    It takes FlashAttention-3's `window_size`, `attention_chunk` and `softcap`, and the other arguments of `attention`.
    """
    arguments = _in_our_terms(**given)
    if chunk := given["attention_chunk"]:
        check_call(q, k, v, **given)  # before the ids are computed from these tensors
        arguments.update(_chunk_ids(q, k, chunk, arguments))
    checks.dense(q=q)
    if not torch.is_autocast_enabled(q.device.type):
        return attention(q, k, v, deterministic=deterministic, return_lse=return_lse, **arguments)
    with torch.autocast(q.device.type, enabled=False):
        return attention(q, k, v, deterministic=deterministic, return_lse=return_lse, **arguments)


def attend_used_queries(
    q: Tensor, seqused_q: Tensor, cu_seqlens_q: Tensor | None, return_lse: bool, **arguments: Any
) -> Any:
    """Runs `attend` on the first `seqused_q` queries of each sequence. The others get zeros and a log-sum-exp of -inf.

    The kernels know no unused queries, so these are moved behind the last sequence and back.
    """
    checks.dense(q=q)
    if cu_seqlens_q is None:
        return _attend_used_in_batch(q, seqused_q, return_lse, **arguments)
    sequences, positions = sequences_and_positions("cu_seqlens_q", cu_seqlens_q, q.shape[0])
    checks.matches("seqused_q", seqused_q, (cu_seqlens_q.shape[0] - 1,), torch.int32, q.device)
    is_unused = (positions < 0) | (positions >= seqused_q[sequences])
    offsets = torch.nn.functional.pad(seqused_q, (1, 0)).cumsum(0, dtype=torch.int32)
    # Negative offsets make the kernels return NaN, as for any malformed lengths.
    is_malformed = (seqused_q > cu_seqlens_q.diff()).any() | (cu_seqlens_q[0] < 0) | (cu_seqlens_q[-1] > q.shape[0])
    offsets = offsets.masked_fill(is_malformed, -1)
    order = is_unused.argsort(stable=True)
    out, lse = attend(q.index_select(0, order), cu_seqlens_q=offsets, return_lse=True, **arguments)
    back = order.argsort()
    out = out.index_select(0, back)
    return (out, lse.index_select(1, back).masked_fill(is_unused, -math.inf)) if return_lse else out


def _attend_used_in_batch(q: Tensor, seqused_q: Tensor, return_lse: bool, **arguments: Any) -> Any:
    """Runs `attend_used_queries` on a batch `(B, L, H, D)`, as B packed sequences of L queries."""
    if q.dim() != 4:
        refuse([wrong_rank("q", q, 4)])
    batch, length = shape = q.shape[:2]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
    out, lse = attend_used_queries(q.flatten(0, 1), seqused_q, offsets, True, **arguments | {"max_seqlen_q": length})
    out = out.unflatten(0, shape)
    return (out, lse.unflatten(1, shape).transpose(0, 1).contiguous()) if return_lse else out
