"""The block mask: which blocks a tile visits when the mask is a tensor or segment ids.

`helpers.build_block_mask` records, for each tile, the blocks that are not empty. Only a partial block reads the dense
mask: bits if it was bool, 32 keys to an int32, or else the bias itself. Rows and columns count from the start of a
sequence. A short call does without a block mask, and treats every block as partial.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_range import BlockRange


class BlockMask(NamedTuple):
    """Holds for each tile a count, never 0, and that many entries `2 * block + partial` in rising order."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    tile_stride: int
    # Whether each block lies within one of PyTorch's `BlockMask`, which alone classifies it. Then a block that is
    # partial here is never full there.
    nests_in_lists: tl.constexpr


class BlockIterator(NamedTuple):
    """Runs a tile's steps from `block_range.first` to `block_range.stop`. Without a block mask, a step is a block."""

    block_range: BlockRange
    entries: tl.tensor


class BlockEntry(NamedTuple):
    block: tl.tensor
    partial: tl.tensor


@triton.jit
def make_block_iterator(
    block_range: BlockRange, block_mask: BlockMask, batch: tl.tensor, head: tl.tensor, tile: tl.tensor
) -> BlockIterator:
    if block_mask is None:
        iterator = BlockIterator(block_range, tile)
    else:
        start = block_mask.base + (
            batch * block_mask.batch_stride + head * block_mask.head_stride + tile * block_mask.tile_stride
        )
        iterator = BlockIterator(
            BlockRange(tile * 0, tl.load(start), block_range.full_first, block_range.full_stop), start + 1
        )
    return iterator


@triton.jit
def block_at(
    step: tl.tensor, iterator: BlockIterator, block_mask: BlockMask, reads_whole_mask: tl.tensor
) -> BlockEntry:
    """Returns the block that a step visits, and whether it is partial."""
    if block_mask is None:
        entry = BlockEntry(step, step < 0 if reads_whole_mask is None else step >= 0)
    else:
        code = tl.load(iterator.entries + step)
        entry = BlockEntry(code >> 1, code & 1 != 0)
    return entry
