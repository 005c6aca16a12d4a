"""Which keys a query sees, element by element and block by block."""

from typing import NamedTuple

import triton
import triton.language as tl

from .dropout import Dropout
from .seqlen_info import SeqlenInfo, Sequence


class Band(NamedTuple):
    """A query sees the keys with `lowest <= key - query <= highest`. `None` leaves a side open."""

    lowest: int | None
    highest: int | None
    bottom_right: int | None  # where only the device knows the lengths: 1 if both move by `len_k - len_q`


@triton.jit
def diagonal_offset(band: Band, seq: Sequence) -> tl.tensor:
    return 0 if band.bottom_right is None else (seq.len_k - seq.len_q) * band.bottom_right


@triton.jit
def may_load(keys: tl.tensor, seq: Sequence, band: Band) -> tl.tensor:
    """A cache may hold anything past a sequence's end and behind its window, and 0 * NaN is NaN."""
    inside = keys < seq.len_k
    if band.bottom_right is not None and band.lowest is not None:
        inside &= keys >= diagonal_offset(band, seq) + band.lowest
    return inside


@triton.jit
def first_key_seen(seq: Sequence, band: Band) -> tl.tensor:
    """Returns where the first query's window starts, in a call with sequences."""
    return seq.len_k * 0 if band.lowest is None else tl.maximum(diagonal_offset(band, seq) + band.lowest, 0)


@triton.jit
def stop_of_keys_seen(seq: Sequence, band: Band) -> tl.tensor:
    """Returns where the last query's window ends, in a call with sequences."""
    stop = seq.len_k
    if band.highest is not None:
        stop = tl.minimum(seq.len_q + diagonal_offset(band, seq) + band.highest, stop)
    return stop


@triton.jit
def without_unseen_keys(seq: Sequence, band: Band, dropout: Dropout, seqlens: SeqlenInfo) -> Sequence:
    """Starts the blocks where the window does, which may save one. But dropout and masks count from key 0."""
    if band.bottom_right is not None and band.lowest is not None and dropout is None and seqlens.most_keys is None:
        unseen = first_key_seen(seq, band)
        seq = Sequence(seq.batch, seq.q_start, seq.len_q, seq.k_batch, seq.k_start + unseen, seq.len_k - unseen)
    return seq


@triton.jit
def _below(offsets: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """`offsets[None, :] < bounds[:, None]`.

    In a tensor core's result, bits 1 and 2 of the column come from the thread. With them on the other side, each
    element is compared with a constant, and no register has to hold an offset.
    """
    return (offsets & -7)[None, :] < bounds[:, None] - (offsets & 6)[None, :]


@triton.jit
def mask_by_query(
    scores: tl.tensor, queries: tl.tensor, col: tl.tensor, offsets: tl.tensor, band: Band, seq: Sequence
) -> tl.tensor:
    """Hide scores in a (query, key) tile whose keys are `col + offsets`."""
    queries += diagonal_offset(band, seq)
    stop = queries * 0 + seq.len_k
    if band.highest is not None:
        stop = tl.minimum(queries + (band.highest + 1), stop)
    visible = _below(offsets, stop - col)
    if band.lowest is not None:
        visible = visible & ~_below(offsets, queries + (band.lowest - col))
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def mask_by_key(
    scores: tl.tensor, keys: tl.tensor, row: tl.tensor, offsets: tl.tensor, band: Band, seq: Sequence
) -> tl.tensor:
    """Hide scores in a (key, query) tile whose queries are `row + offsets`."""
    row += diagonal_offset(band, seq)
    real = keys < seq.len_k
    visible = real[:, None]
    if band.highest is not None:
        visible = ~_below(offsets, tl.where(real, keys - (band.highest + row), scores.shape[1]))
    if band.lowest is not None:
        visible = visible & _below(offsets, keys - (band.lowest + row - 1))
    return tl.where(visible, scores, -float("inf"))
