"""The band of keys that a query sees under a causal mask or a sliding window."""

from typing import NamedTuple

import triton
import triton.language as tl

from .seqlen_info import Sequence


class Band(NamedTuple):
    """A query sees the keys with `lowest <= key - query <= highest`. `None` leaves a side open."""

    lowest: int | None
    highest: int | None
    bottom_right: int | None  # where only the device knows the lengths: 1 if both move by `len_k - len_q`


@triton.jit
def diagonal_offset(band: Band, seq: Sequence) -> tl.tensor:
    """Returns `len_k - len_q` for a bottom-right band whose lengths only the device knows, and otherwise 0."""
    return 0 if band.bottom_right is None else (seq.len_k - seq.len_q) * band.bottom_right


@triton.jit
def may_load(keys: tl.tensor, seq: Sequence, band: Band) -> tl.tensor:
    """Says which keys may be loaded.

    A cache may hold anything past a sequence's end and behind its window, and 0 * NaN is NaN.
    """
    inside = keys < seq.len_k
    if band.bottom_right is not None and band.lowest is not None:
        inside &= keys >= diagonal_offset(band, seq) + band.lowest
    return inside


@triton.jit
def window_start(seq: Sequence, band: Band) -> tl.tensor:
    """Returns where the first query's window starts, in a call with sequences."""
    return seq.len_k * 0 if band.lowest is None else tl.maximum(diagonal_offset(band, seq) + band.lowest, 0)


@triton.jit
def window_stop(seq: Sequence, band: Band) -> tl.tensor:
    """Returns where the last query's window ends, in a call with sequences."""
    stop = seq.len_k
    if band.highest is not None:
        stop = tl.minimum(seq.len_q + diagonal_offset(band, seq) + band.highest, stop)
    return stop


@triton.jit
def trim_to_window(seq: Sequence, band: Band, trims_window: tl.tensor) -> Sequence:
    """Starts the sequence's keys where its window does, which may save a block."""
    if trims_window is not None:
        unseen = window_start(seq, band)
        seq = Sequence(seq.batch, seq.q_start, seq.len_q, seq.k_batch, seq.k_start + unseen, seq.len_k - unseen)
    return seq
