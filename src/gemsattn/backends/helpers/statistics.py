"""The memory-bound kernels around a backward pass, for both families.

Row statistics and the dq accumulator pad every head to `padded_len` rows, and packed sequences within it, so that a
block is always aligned and never runs into the next one. Padding rows have an infinite shift, which makes their
weights 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.call import Call
from ..common.schedule import ROW_PADDING, find_slot, padded_row
from ..common.sequences import Corner, Extents, Sequence, Sizes, sequence_at
from ..common.softmax import backward_shift
from .tiles import Rows, load_tile, padded, select_queries, steps, store_tile


class Statistics(NamedTuple):
    """float32 arrays of shape `(B, H, padded_len)`."""

    shift: tl.tensor
    delta: tl.tensor
    origin: tl.tensor | None  # with a bias: what is subtracted from a row's scores, nearly always 0
    padded_len: int


@triton.jit
def statistic_pointers(
    array: tl.tensor, stats: Statistics, corner: Corner, call: Call, BLOCK: tl.constexpr
) -> tl.tensor:
    first = padded_row(corner.seq, corner.head, corner.row, stats.padded_len, call.sizes, call.extents)
    return tl.multiple_of(array + first + tl.arange(0, BLOCK), 16)


@triton.jit
def load_statistic(array: tl.tensor, stats: Statistics, corner: Corner, call: Call, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(statistic_pointers(array, stats, corner, call, BLOCK))


@triton.jit
def _padded_block(
    padded_len: tl.tensor, sizes: Sizes, extents: Extents, BLOCK: tl.constexpr
) -> tuple[Sequence, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, head and first row, and its rows counted through all heads.

    Programs run from the end to the start, against the main kernel, to meet what is still in L2.
    """
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = padded_len // BLOCK
    batch, head, row = index // blocks // sizes.heads, index // blocks % sizes.heads, index % blocks * BLOCK
    if extents.query_offsets is not None:
        batch, number = find_slot(
            row // ROW_PADDING, extents.query_offsets, extents.sequences, sizes.len_q, ROW_PADDING
        )
        row = tl.where(number < 0, sizes.len_q, number * ROW_PADDING + row % ROW_PADDING)
    return sequence_at(batch, sizes, extents), head, row, index.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _sum_pointers(dq_sum: tl.tensor, flat_rows: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(dq_sum + flat_rows * WIDTH, 16)[:, None] + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def interleaved(rows: tl.tensor) -> tl.tensor:
    """Rows 0 to 3 of each 8 at the even places. Half a warp stores those, and neighbours share their banks."""
    return rows & ~7 | (rows & 3) << 1 | rows >> 2 & 1


@triton.jit
def row_pointers(rows: Rows, seq: Sequence, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    return select_queries(rows, seq, head).base + queries.to(tl.int64) * rows.row_stride


@triton.jit
def prepare_backward(
    out_rows: Rows,
    dout_rows: Rows,
    lse_rows: Rows,
    dlse_rows: Rows,
    has_dlse: tl.tensor,
    stats: Statistics,
    dq_sum: tl.tensor,
    counters: tl.tensor,
    counter_count: tl.tensor,
    sizes: Sizes,
    extents: Extents,
    DIM_V: tl.constexpr,
    SUM_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill in the statistics, and zero what the Hopper kernel accumulates into."""
    seq, head, row, flat_rows = _padded_block(stats.padded_len, sizes, extents, BLOCK)
    out = load_tile(select_queries(out_rows, seq, head), row, seq.len_q, BLOCK, DIM_V)
    dout = load_tile(select_queries(dout_rows, seq, head), row, seq.len_q, BLOCK, DIM_V)
    queries = row + tl.arange(0, BLOCK)
    lse = tl.load(row_pointers(lse_rows, seq, head, queries), queries < seq.len_q, float("inf"))
    # A score's derivative of the log-sum-exp is its weight. What arrives for an empty row is often NaN.
    dlse = tl.load(row_pointers(dlse_rows, seq, head, queries), (queries < seq.len_q) & (has_dlse != 0), 0.0)
    dlse = tl.where(tl.abs(lse) == float("inf"), 0.0, dlse)
    tl.store(stats.shift + flat_rows, backward_shift(lse))
    tl.store(stats.delta + flat_rows, tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1) - dlse)
    if stats.origin is not None:
        tl.store(stats.origin + flat_rows, 0.0)
    if dq_sum is not None:
        tl.store(_sum_pointers(dq_sum, flat_rows, SUM_WIDTH, SUM_WIDTH), 0.0)
    if counters is not None:
        for turn in steps(0, tl.cdiv(counter_count - tl.program_id(0), tl.num_programs(0))):
            tl.store(counters + turn * tl.num_programs(0) + tl.program_id(0), 0)


@triton.jit
def finish_backward(
    dq_sum: tl.tensor,
    dq_rows: Rows,
    padded_len: tl.tensor,
    sizes: Sizes,
    extents: Extents,
    scale: tl.tensor,
    DIM: tl.constexpr,
    SUM_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Scale the float32 accumulator and round it into dq."""
    seq, head, row, flat_rows = _padded_block(padded_len, sizes, extents, BLOCK)
    if INTERLEAVED:
        flat_rows = interleaved(flat_rows)
    dq = tl.load(_sum_pointers(dq_sum, flat_rows, SUM_WIDTH, padded(DIM)))
    store_tile(select_queries(dq_rows, seq, head), row, seq.len_q, dq * scale, DIM)
