"""Which keys a query sees, element by element and block by block."""

from typing import NamedTuple

import triton
import triton.language as tl

from .dropout import Dropout
from .sequences import Extents, Sequence


class Band(NamedTuple):
    """A query sees the keys with `lowest <= key - query <= highest`. `None` leaves a side open."""

    lowest: int | None
    highest: int | None
    bottom_right: int | None  # where only the device knows the lengths: 1 if both move by `len_k - len_q`


class Span(NamedTuple):
    """The blocks that a tile visits. Those in `[clear_first, clear_stop)` hide nothing.

    A span is never empty: a tile that sees nothing visits one hidden block, which spares the barrier protocols
    and the epilogues a special case.
    """

    first: tl.tensor
    stop: tl.tensor
    clear_first: tl.tensor
    clear_stop: tl.tensor


@triton.jit
def _diagonal(band: Band, seq: Sequence) -> tl.tensor:
    return 0 if band.bottom_right is None else (seq.len_k - seq.len_q) * band.bottom_right


@triton.jit
def may_load(keys: tl.tensor, seq: Sequence, band: Band) -> tl.tensor:
    """A cache may hold anything past a sequence's end and behind its window, and 0 * NaN is NaN."""
    inside = keys < seq.len_k
    if band.bottom_right is not None and band.lowest is not None:
        inside &= keys >= _diagonal(band, seq) + band.lowest
    return inside


@triton.jit
def first_key_seen(seq: Sequence, band: Band) -> tl.tensor:
    """Returns where the first query's window starts, in a call with sequences."""
    return seq.len_k * 0 if band.lowest is None else tl.maximum(_diagonal(band, seq) + band.lowest, 0)


@triton.jit
def stop_of_keys_seen(seq: Sequence, band: Band) -> tl.tensor:
    """Returns where the last query's window ends, in a call with sequences."""
    stop = seq.len_k
    if band.highest is not None:
        stop = tl.minimum(seq.len_q + _diagonal(band, seq) + band.highest, stop)
    return stop


@triton.jit
def without_unseen_keys(seq: Sequence, band: Band, dropout: Dropout, extents: Extents) -> Sequence:
    """Starts the blocks where the window does, which may save one. But dropout and masks count from key 0."""
    if band.bottom_right is not None and band.lowest is not None and dropout is None and extents.most_keys is None:
        unseen = first_key_seen(seq, band)
        seq = Sequence(seq.batch, seq.q_start, seq.len_q, seq.k_batch, seq.k_start + unseen, seq.len_k - unseen)
    return seq


@triton.jit
def _blocks_from(position: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first block that any row of a tile reaches, and the first that all do, if row 0 starts at `position`."""
    return tl.maximum(position, 0) // BLOCK, (tl.maximum(position + TILE - 1, 0) + BLOCK - 1) // BLOCK


@triton.jit
def _span(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, length: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr
) -> Span:
    """Row i of the tile at `start` meets positions `start + i + low` to `start + i + high` of the other side."""
    first, clear_first = 0, 0
    reach, clear_reach = length, length
    if low is not None:
        first, clear_first = _blocks_from(start + low, TILE, BLOCK)
        first = tl.minimum(first, (length - 1) // BLOCK)
    if high is not None:
        reach = tl.minimum(start + high + TILE, length)
        clear_reach = tl.minimum(start + high + 1, length)
    stop = tl.maximum((reach + BLOCK - 1) // BLOCK, first + 1)
    return Span(first, stop, clear_first, tl.maximum(clear_reach, 0) // BLOCK)


@triton.jit
def key_span(row: tl.tensor, band: Band, seq: Sequence, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Span:
    """The key blocks for the queries `[row, row + BLOCK_M)`."""
    return _span(row + _diagonal(band, seq), band.lowest, band.highest, seq.len_k, BLOCK_M, BLOCK_N)


@triton.jit
def query_span(col: tl.tensor, band: Band, seq: Sequence, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Span:
    """The query blocks for the keys `[col, col + BLOCK_N)`."""
    span = _span(
        col - _diagonal(band, seq),
        None if band.highest is None else -band.highest,
        None if band.lowest is None else -band.lowest,
        seq.len_q,
        BLOCK_N,
        BLOCK_M,
    )
    # Keys past the end are loaded as zeros and would score 0: hide them in every block.
    return Span(span.first, span.stop, span.clear_first, tl.where(col + BLOCK_N > seq.len_k, 0, span.clear_stop))


@triton.jit
def needs_mask(block: tl.tensor, span: Span) -> tl.tensor:
    return (block < span.clear_first) | (block >= span.clear_stop)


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
    queries += _diagonal(band, seq)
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
    row += _diagonal(band, seq)
    real = keys < seq.len_k
    visible = real[:, None]
    if band.highest is not None:
        visible = ~_below(offsets, tl.where(real, keys - (band.highest + row), scores.shape[1]))
    if band.lowest is not None:
        visible = visible & _below(offsets, keys - (band.lowest + row - 1))
    return tl.where(visible, scores, -float("inf"))
