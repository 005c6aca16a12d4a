"""Which queries one head of dk and dv sums over.

To fill the GPU, these may have more heads than the keys, which are summed afterwards. A group's query heads are shared
out first. Beyond that, each query head's blocks are, where every key sees all of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_range import Span, query_span
from .call import Call
from .tile_scheduler import Tile


class Share(NamedTuple):
    first_head: tl.tensor
    heads: tl.tensor
    span: Span


@triton.jit
def share_of(tile: Tile, call: Call, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Share:
    span = query_span(tile.number * BLOCK_N, call.band, tile.seq, BLOCK_M, BLOCK_N)
    heads = call.sizes.heads // call.schedule.heads
    first_head, first, stop = tile.head * heads, span.first, span.stop
    HAS_BAND: tl.constexpr = call.band.lowest is not None or call.band.highest is not None
    if not HAS_BAND and call.lists is None and call.extents.sequences is None:
        first = stop * 0
        if heads == 0:
            parts = call.schedule.heads // call.sizes.heads
            first_head, heads, part = tile.head // parts, heads + 1, tile.head % parts
            first, stop = part * stop // parts, (part + 1) * stop // parts
    return Share(first_head, heads, Span(first, stop, span.clear_first, span.clear_stop))
