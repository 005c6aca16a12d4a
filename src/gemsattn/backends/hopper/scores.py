"""The score pipeline of `common.scores` in the layout of wgmma's accumulator.

The producer sends the dense mask of each partial block, and of no other, through a pipeline of its own. Few blocks
need segment ids, so the consumers load those themselves.
"""

from typing import NamedTuple

from ..common.block_mask import BlockEntry
from ..common.block_range import BlockRange
from ..common.call import Call
from ..common.masking import WORD, apply_bits_or_bias
from ..common.score_mod import ScoreIndex
from ..common.scores import apply_masks, score_mod
from ..common.seqlen_info import TileOffset
from ..helpers.ptx import fast_tanh
from .gluon_compat import Shared, fence_async_shared, gl, gluon
from .pipeline import ROWS, Pipeline, at_stage, consumer_release, consumer_wait


class MaskStage(NamedTuple):
    """Says where a block's dense mask arrives. By query a buffer is one warpgroup's; by key it serves both."""

    source: Pipeline | None
    mask_count: gl.tensor | None = None  # of the masks before it
    warpgroup: gl.constexpr | None = None  # by key
    score_bases: Shared | None = None  # in a backward with a bias: see `Statistics`
    q_count: gl.tensor | None = None  # the count of those buffers


@gluon.jit
def score_index(block: gl.tensor, offset: TileOffset, call: Call) -> ScoreIndex:
    down = gl.arange(0, block.shape[0], gl.SliceLayout(1, block.type.layout))
    if call.pack_gqa is not None:
        down //= call.pack_gqa.heads
    return ScoreIndex(offset, down, gl.arange(0, block.shape[1], gl.SliceLayout(0, block.type.layout)))


@gluon.jit
def _spread_words(buffer: Shared, scores: gl.tensor, WG: gl.constexpr, BY_KEY: gl.constexpr) -> gl.tensor:
    """Loads each score's word of mask bits. It transposes registers: Triton misreads transposed unswizzled buffers."""
    by_query = scores
    if BY_KEY:
        by_query, buffer = scores.permute([1, 0]), buffer.slice(WG * (ROWS // WORD), ROWS // WORD, 1)
    cube = by_query.reshape([by_query.shape[0], by_query.shape[1] // WORD, WORD])
    words = buffer.load(gl.SliceLayout(2, cube.type.layout))[:, :, None]
    words = gl.broadcast(words, cube)[0].reshape(by_query.shape)
    return gl.convert_layout(words.permute([1, 0]) if BY_KEY else words, scores.type.layout, assert_trivial=True)


@gluon.jit
def _apply_dense(
    scores: gl.tensor, stage: MaskStage, offset: TileOffset, call: Call, BY_KEY: gl.constexpr
) -> gl.tensor:
    """Waits for a block of the mask's bits or of the bias, applies it, and frees its buffer."""
    buffer = consumer_wait(stage.source, stage.mask_count)
    if buffer.dtype == gl.int32:
        mask = _spread_words(buffer, scores, stage.warpgroup, BY_KEY)
    elif BY_KEY:
        mask = buffer.slice(stage.warpgroup * ROWS, ROWS, 1).permute([1, 0]).load(scores.type.layout)
    else:
        mask = buffer.load(scores.type.layout)
    index = score_index(scores, offset, call)
    keys = index.down[:, None] if BY_KEY else index.across[None, :]
    scores = apply_bits_or_bias(scores, mask, keys, call.scaling, call.false_value)
    fence_async_shared()  # or TMA may overwrite what those loads have yet to read
    consumer_release(stage.source.barriers, stage.mask_count)  # type: ignore[union-attr]
    if stage.score_bases is not None:
        scores -= at_stage(stage.score_bases, stage.q_count).load(gl.SliceLayout(0, scores.type.layout))[None, :]
    return scores


@gluon.jit
def block_scores(
    qk: gl.tensor,
    offset: TileOffset,
    mask: MaskStage,
    entry: BlockEntry,
    block_range: BlockRange,
    call: Call,
    BY_KEY: gl.constexpr,
    UNHOISTED: gl.constexpr = None,
) -> gl.tensor:
    """Returns a block's transformed and masked scores."""
    scores = score_mod(qk, score_index(qk, offset, call), call, BY_KEY, fast_tanh)[0]
    return apply_masks(scores, offset, mask, entry, block_range, call, BY_KEY, score_index, _apply_dense, UNHOISTED)
