"""Scoring, dense masks and dropout in the tensor cores' layout. A warpgroup's rows are keys if BY_KEY.

The producer sends the mask of each partial block, and of no other, through a channel of its own.
"""

from ..common.block_mask import WORD, BlockEntry, BlockIterator, apply_mask, block_at, make_block_iterator
from ..common.block_range import BlockRange
from ..common.call import Call
from ..common.dropout import kept
from ..common.score_mod import per_head, prescaled, with_alibi
from ..common.segments import mask_by_segment
from ..common.seqlen_info import TileOffset
from .gluon_compat import Descriptor, Shared, fence_async_shared, gl, gluon
from .head_dim_splits import produce_boxes
from .pipeline import ROWS, Pipeline, consumer_release, consumer_wait
from .ptx import fast_tanh, warp_uniform


@gluon.jit
def uniform_block_iterator(
    block_range: BlockRange, call: Call, batch: gl.tensor, head: gl.tensor, tile: gl.tensor
) -> BlockIterator:
    iterator = make_block_iterator(block_range, call.block_mask, batch, head, tile)
    if call.block_mask is not None:
        block_range = iterator.block_range
        iterator = BlockIterator(
            BlockRange(
                block_range.first, warp_uniform(block_range.stop), block_range.full_first, block_range.full_stop
            ),
            iterator.entries,
        )
    return iterator


@gluon.jit
def uniform_block_at(step: gl.tensor, iterator: BlockIterator, call: Call) -> BlockEntry:
    entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
    if call.block_mask is not None:
        code = warp_uniform(2 * entry.block + entry.partial.to(gl.int32))
        entry = BlockEntry(code >> 1, code & 1 != 0)
    return entry


@gluon.jit
def push_mask(pipeline: Pipeline, count: gl.tensor, desc: Descriptor, offset: TileOffset) -> None:
    col = offset.col // WORD if desc.dtype == gl.int32 else offset.col
    produce_boxes(pipeline, count, desc, [offset.seq.batch, offset.head, offset.row, col])


@gluon.jit
def _offsets(tile: gl.tensor, BY_KEY: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of the queries and of the keys, each along its own axis."""
    down = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    across = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    return across if BY_KEY else down, down if BY_KEY else across


@gluon.jit
def unmasked_scores(qk: gl.tensor, offset: TileOffset, call: Call, BY_KEY: gl.constexpr) -> gl.tensor:
    scores = prescaled(qk, call.scaling, fast_tanh)
    if call.alibi is not None:
        down, across = _offsets(scores, False)
        slope = per_head(call.alibi.slopes, offset.seq.batch, offset.head)
        scores = with_alibi(scores, slope, call.alibi, offset, down, across, BY_KEY)
    return scores


@gluon.jit
def _spread_words(buffer: Shared, scores: gl.tensor, GROUP: gl.constexpr, BY_KEY: gl.constexpr) -> gl.tensor:
    """Each score's word. The registers are transposed, since Triton misreads a transposed buffer without swizzle."""
    by_query = scores
    if BY_KEY:
        by_query, buffer = scores.permute([1, 0]), buffer.slice(GROUP * (ROWS // WORD), ROWS // WORD, 1)
    cube = by_query.reshape([by_query.shape[0], by_query.shape[1] // WORD, WORD])
    words = buffer.load(gl.SliceLayout(2, cube.type.layout))[:, :, None]
    words = gl.broadcast(words, cube)[0].reshape(by_query.shape)
    return gl.convert_layout(words.permute([1, 0]) if BY_KEY else words, scores.type.layout, assert_trivial=True)


@gluon.jit
def take_mask(
    scores: gl.tensor, pipeline: Pipeline, count: gl.tensor, call: Call, GROUP: gl.constexpr, BY_KEY: gl.constexpr
) -> gl.tensor:
    """By query a buffer is one warpgroup's; by key it holds the keys of both."""
    buffer = consumer_wait(pipeline, count)
    if buffer.dtype == gl.int32:
        mask = _spread_words(buffer, scores, GROUP, BY_KEY)
    elif BY_KEY:
        mask = buffer.slice(GROUP * ROWS, ROWS, 1).permute([1, 0]).load(scores.type.layout)
    else:
        mask = buffer.load(scores.type.layout)
    scores = apply_mask(scores, mask, _offsets(scores, BY_KEY)[1], call.scaling, call.false_value)
    fence_async_shared()  # or TMA may overwrite what those loads have yet to read
    consumer_release(pipeline.barriers, count)
    return scores


@gluon.jit
def hide_other_segments(scores: gl.tensor, offset: TileOffset, call: Call, BY_KEY: gl.constexpr) -> gl.tensor:
    """Few blocks need the ids, so the consumers load them themselves."""
    down = gl.arange(0, scores.shape[0], gl.SliceLayout(1, scores.type.layout))
    across = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    queries, keys = offset.row + (across if BY_KEY else down), offset.col + (down if BY_KEY else across)
    return mask_by_segment(scores, call.segments, offset.seq, queries, keys, BY_KEY)


@gluon.jit
def keeps(tile: gl.tensor, offset: TileOffset, call: Call, BY_KEY: gl.constexpr) -> gl.tensor:
    queries, keys = _offsets(tile, BY_KEY)
    return kept(call.dropout, offset, queries, keys, call.sizes, call.seqlens)
