"""The GQA split: which queries one head of dk and dv sums over.

To fill the GPU, dk and dv may have more heads than the keys, which are summed afterwards. A group's query heads are
split first. Then each head's query blocks are split too, but only without a band, a block mask or sequences.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_range import BlockRange, query_block_range
from .call import Call
from .tile_scheduler import Tile


class GqaSplit(NamedTuple):
    first_head: tl.tensor
    heads: tl.tensor
    block_range: BlockRange


@triton.jit
def gqa_split_of(tile: Tile, call: Call, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> GqaSplit:
    """Returns the query heads and the query blocks that a tile of keys sums over."""
    block_range = query_block_range(tile.number * BLOCK_N, call.band, tile.seq, BLOCK_M, BLOCK_N)
    heads = call.sizes.heads // call.scheduler.heads
    first_head, first, stop = tile.head * heads, block_range.first, block_range.stop
    HAS_BAND: tl.constexpr = call.band.lowest is not None or call.band.highest is not None
    if not HAS_BAND and call.block_mask is None and call.seqlens.sequences is None:
        first = stop * 0
        if heads == 0:
            splits = call.scheduler.heads // call.sizes.heads
            first_head, heads, split = tile.head // splits, heads + 1, tile.head % splits
            first, stop = split * stop // splits, (split + 1) * stop // splits
    return GqaSplit(first_head, heads, BlockRange(first, stop, block_range.full_first, block_range.full_stop))
