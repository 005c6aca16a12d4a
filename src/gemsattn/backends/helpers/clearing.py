"""Zeroing what no attention kernel writes, for both families."""

import triton
import triton.language as tl

from ..common.sequences import load_clamped
from .tiles import Rows, padded, select_head, steps, store_tile


@triton.jit
def zero_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)


@triton.jit
def clear_spare_rows(
    rows: Rows,
    lse: tl.tensor,
    empty_lse: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    total: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The rows of a packed tensor before its first sequence and after its last. Mostly there are none."""
    head, lane, lanes = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.num_programs(0) // heads
    rows = select_head(rows, head * 0, head)
    first, last = load_clamped(offsets, 0, total), load_clamped(offsets + count, 0, total)
    for side in tl.static_range(2):
        start, stop = (last if side else 0) + lane * BLOCK, total if side else first
        for turn in steps(0, tl.cdiv(stop - start, lanes * BLOCK)):
            row = start + turn * lanes * BLOCK
            store_tile(rows, row, stop, tl.zeros([BLOCK, padded(DIM)], tl.float32), DIM)
            if lse is not None:
                queries = row + tl.arange(0, BLOCK)
                tl.store(lse + head.to(tl.int64) * total + queries, empty_lse, queries < stop)
