"""Zeroing what no attention kernel writes: a tile counter, and the rows of packed tensors outside all sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..common.sequences import load_clamped
from .arguments import rows
from .tiles import Rows, padded, select_head, steps, store_tile


class Packed(NamedTuple):
    rows: Rows
    offsets: tl.tensor
    heads: int
    total: int  # rows


@triton.jit
def zero_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)


@triton.jit
def _clear(packed: Packed, sequences: tl.tensor, lse: tl.tensor, empty_lse: tl.tensor, DIM: tl.constexpr) -> None:
    BLOCK: tl.constexpr = 16
    first = load_clamped(packed.offsets, 0, packed.total)
    last = load_clamped(packed.offsets + sequences, 0, packed.total)
    for side in tl.static_range(2):
        start, stop = last if side else first * 0, packed.total if side else first
        blocks = tl.cdiv(stop - start, BLOCK) * packed.heads
        for turn in steps(0, tl.cdiv(blocks - tl.program_id(0), tl.num_programs(0))):
            block = turn * tl.num_programs(0) + tl.program_id(0)
            head, row = block % packed.heads, start + block // packed.heads * BLOCK
            zeros = tl.zeros([BLOCK, padded(DIM)], tl.float32)
            store_tile(select_head(packed.rows, head * 0, head), row, stop, zeros, DIM)
            if lse is not None:
                queries = row + tl.arange(0, BLOCK)
                tl.store(
                    lse + head.to(tl.int64) * packed.total + queries,
                    empty_lse,
                    (queries < stop) & (lse.to(tl.int64) != 0),
                )


@triton.jit
def clear_spare_rows(
    first: Packed,
    second: Packed,
    third: Packed,
    sequences: tl.tensor,
    lse: tl.tensor,
    empty_lse: tl.tensor,
    tile_counter: tl.tensor,
    FIRST_DIM: tl.constexpr,
    SECOND_DIM: tl.constexpr,
    THIRD_DIM: tl.constexpr,
) -> None:
    """Zeroes the rows of one or three tensors before their first sequence and after their last. Mostly there are none.

    The log-sum-exp belongs to the first tensor, and may be null.
    """
    _clear(first, sequences, lse, empty_lse, FIRST_DIM)
    if second is not None:
        _clear(second, sequences, None, empty_lse, SECOND_DIM)
        _clear(third, sequences, None, empty_lse, THIRD_DIM)
    if tile_counter is not None:
        tl.store(tile_counter, 0, tl.program_id(0) == 0)


def clear_outside(
    builder: PassBuilder,
    tensors: Sequence[tuple[TensorRef, TensorRef]],
    lse: TensorRef | None = None,
    empty_lse: float = 0.0,
    tile_counter: TensorRef | None = None,
) -> None:
    """States one launch for one or three packed tensors, each given with its offsets."""
    absent = [None] * (3 - len(tensors))
    packed = [Packed(rows(tensor), offsets, tensor.shape[1], tensor.shape[2]) for tensor, offsets in tensors]
    args = (*packed, *absent, tensors[0][1].shape[0] - 1, lse, empty_lse, tile_counter)
    dims = (*(tensor.shape[3] for tensor, _ in tensors), *absent)
    builder.add(Launch(clear_spare_rows, builder.device.multiprocessors, args, dims))
