"""Which blocks a tile visits under a band, and which lie wholly inside it, as in the BlockInfo of FlashAttention-4."""

from typing import NamedTuple

import triton
import triton.language as tl

from .band import Band, diagonal_offset
from .seqlen_info import Sequence


class BlockRange(NamedTuple):
    """Holds the blocks `[first, stop)` that a tile visits. Those in `[full_first, full_stop)` need no masking.

    A range is never empty: a tile that sees nothing visits one masked block, which spares the barrier protocols and the
    epilogues a special case.
    """

    first: tl.tensor
    stop: tl.tensor
    full_first: tl.tensor
    full_stop: tl.tensor


@triton.jit
def _blocks_from(position: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first block that any row of a tile reaches, and the first that all do. Row 0 is at `position`."""
    return tl.maximum(position, 0) // BLOCK, (tl.maximum(position + TILE - 1, 0) + BLOCK - 1) // BLOCK


@triton.jit
def _block_range(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, length: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr
) -> BlockRange:
    """Returns the range of a tile whose row i meets positions `start + i + low` to `start + i + high`."""
    first, full_first = 0, 0
    reach, full_reach = length, length
    if low is not None:
        first, full_first = _blocks_from(start + low, TILE, BLOCK)
        first = tl.minimum(first, (length - 1) // BLOCK)
    if high is not None:
        reach = tl.minimum(start + high + TILE, length)
        full_reach = tl.minimum(start + high + 1, length)
    stop = tl.maximum((reach + BLOCK - 1) // BLOCK, first + 1)
    return BlockRange(first, stop, full_first, tl.maximum(full_reach, 0) // BLOCK)


@triton.jit
def key_block_range(
    row: tl.tensor, band: Band, seq: Sequence, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> BlockRange:
    """Returns the key blocks for the queries `[row, row + BLOCK_M)`."""
    return _block_range(row + diagonal_offset(band, seq), band.lowest, band.highest, seq.len_k, BLOCK_M, BLOCK_N)


@triton.jit
def query_block_range(
    col: tl.tensor, band: Band, seq: Sequence, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> BlockRange:
    """Returns the query blocks for the keys `[col, col + BLOCK_N)`."""
    block_range = _block_range(
        col - diagonal_offset(band, seq),
        None if band.highest is None else -band.highest,
        None if band.lowest is None else -band.lowest,
        seq.len_q,
        BLOCK_N,
        BLOCK_M,
    )
    # Keys past the end are loaded as zeros and would score 0: mask them in every block.
    return BlockRange(
        block_range.first,
        block_range.stop,
        block_range.full_first,
        tl.where(col + BLOCK_N > seq.len_k, 0, block_range.full_stop),
    )


@triton.jit
def needs_mask(block: tl.tensor, block_range: BlockRange) -> tl.tensor:
    return (block < block_range.full_first) | (block >= block_range.full_stop)
