"""The memory-bound kernels around a backward pass, for both families.

Row statistics and the dq accumulator pad every head to `padded_len` rows, so that a block is always aligned and
never runs into the next head. Padding rows have an infinite shift, which makes their weights 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.sequences import Corner, Sizes
from ..common.softmax import backward_shift
from .tiles import Rows, load_tile, padded, select_head, store_tile


class Statistics(NamedTuple):
    """float32 arrays of shape `(B, H, padded_len)`."""

    shift: tl.tensor
    delta: tl.tensor
    origin: tl.tensor | None  # with a bias: what is subtracted from a row's scores, nearly always 0
    padded_len: int


@triton.jit
def statistic_pointers(
    array: tl.tensor, stats: Statistics, corner: Corner, sizes: Sizes, BLOCK: tl.constexpr
) -> tl.tensor:
    first = (corner.batch * sizes.heads + corner.head).to(tl.int64) * stats.padded_len + corner.row
    return tl.multiple_of(array + first + tl.arange(0, BLOCK), 16)


@triton.jit
def load_statistic(array: tl.tensor, stats: Statistics, corner: Corner, sizes: Sizes, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(statistic_pointers(array, stats, corner, sizes, BLOCK))


@triton.jit
def _padded_block(padded_len: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, its first row, and its rows counted through all heads.

    Programs run from the end to the start, against the main kernel, to meet what is still in L2.
    """
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = padded_len // BLOCK
    return index // blocks, index % blocks * BLOCK, index.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _sum_pointers(dq_sum: tl.tensor, flat_rows: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(dq_sum + flat_rows * WIDTH, 16)[:, None] + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def prepare_backward(
    out_rows: Rows,
    dout_rows: Rows,
    lse_rows: Rows,
    stats: Statistics,
    dq_sum: tl.tensor,
    tile_counter: tl.tensor,
    sizes: Sizes,
    DIM_V: tl.constexpr,
    SUM_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill in the statistics, and zero what the Hopper kernel accumulates into."""
    flat_head, row, flat_rows = _padded_block(stats.padded_len, BLOCK)
    batch, head = flat_head // sizes.heads, flat_head % sizes.heads
    out = load_tile(select_head(out_rows, batch, head), row, sizes.len_q, BLOCK, DIM_V)
    dout = load_tile(select_head(dout_rows, batch, head), row, sizes.len_q, BLOCK, DIM_V)
    queries = row + tl.arange(0, BLOCK)
    lse_pointers = select_head(lse_rows, batch, head).base + queries.to(tl.int64) * lse_rows.row_stride
    tl.store(stats.shift + flat_rows, backward_shift(tl.load(lse_pointers, queries < sizes.len_q, float("inf"))))
    tl.store(stats.delta + flat_rows, tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1))
    if stats.origin is not None:
        tl.store(stats.origin + flat_rows, 0.0)
    if dq_sum is not None:
        tl.store(_sum_pointers(dq_sum, flat_rows, SUM_WIDTH, SUM_WIDTH), 0.0)
        tl.store(tile_counter, 0, tl.program_id(0) == 0)


@triton.jit
def finish_backward(
    dq_sum: tl.tensor,
    dq_rows: Rows,
    padded_len: tl.tensor,
    sizes: Sizes,
    scale: tl.tensor,
    DIM: tl.constexpr,
    SUM_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scale the float32 accumulator and round it into dq."""
    flat_head, row, flat_rows = _padded_block(padded_len, BLOCK)
    dq = tl.load(_sum_pointers(dq_sum, flat_rows, SUM_WIDTH, padded(DIM)))
    dq_rows = select_head(dq_rows, flat_head // sizes.heads, flat_head % sizes.heads)
    store_tile(dq_rows, row, sizes.len_q, dq * scale, DIM)
