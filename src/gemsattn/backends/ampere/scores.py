"""The score pipeline of `common.scores` in the layout of `mma.sync`'s accumulator.

Each thread loads its own part of a mask or a bias from global memory, so that neither takes shared memory.
"""

from ..common.block_mask import BlockEntry
from ..common.block_range import BlockRange
from ..common.call import Call
from ..common.masking import apply_bits_or_bias
from ..common.score_mod import ScoreIndex
from ..common.scores import apply_masks, score_mod
from ..common.seqlen_info import TileOffset
from ..common.tile_scheduler import padded_row
from ..helpers.ptx import fast_tanh
from ..helpers.scores import DenseMask, apply_bits
from ..helpers.tiles import Rows, select_head
from .gluon_compat import gl, gluon
from .products import rows_and_columns


@gluon.jit
def score_index(block: gl.tensor, offset: TileOffset, call: Call) -> ScoreIndex:
    down, across = rows_and_columns(block)
    return ScoreIndex(offset, down, across)


@gluon.jit
def _load_bias(rows: Rows, index: ScoreIndex, BY_KEY: gl.constexpr) -> gl.tensor:
    """Loads each score's bias. A row is aligned and padded, so two neighbouring keys can share a load."""
    offset, seq, down, across = index.offset, index.offset.seq, index.down[:, None], index.across[None, :]
    queries, keys = offset.row + (across if BY_KEY else down), down if BY_KEY else across
    starts = select_head(rows, seq.batch, offset.head).base + offset.col + queries.to(gl.int64) * rows.row_stride
    inside = (queries < seq.len_q) & (keys < (seq.len_k - offset.col + 1) // 2 * 2)
    return gl.load(gl.multiple_of(starts, [16, 16]) + keys, inside, 0.0)


@gluon.jit
def _apply_dense(scores: gl.tensor, mask: DenseMask, offset: TileOffset, call: Call, BY_KEY: gl.constexpr) -> gl.tensor:
    """Loads and applies a block of a mask's bits, or of a bias and then of any mask that comes with it."""
    index = score_index(scores, offset, call)
    if call.scaling.pre_bias_scale is None:
        scores = apply_bits(scores, mask.source, index, BY_KEY)
    else:
        bias = _load_bias(mask.source, index, BY_KEY)
        scores = apply_bits_or_bias(scores, bias, None, call.scaling, call.false_value)
        if mask.stats is not None:
            first = padded_row(offset.seq, offset.head, offset.row, mask.stats.padded_len, call.sizes, call.seqlens)
            scores -= gl.load(gl.multiple_of(mask.stats.score_base + first + index.across, 16))[None, :]
        if call.bits is not None:
            scores = apply_bits(scores, call.bits, index, BY_KEY)
    return scores


@gluon.jit
def block_scores(
    qk: gl.tensor,
    offset: TileOffset,
    mask: DenseMask,
    entry: BlockEntry,
    block_range: BlockRange,
    call: Call,
    BY_KEY: gl.constexpr,
) -> gl.tensor:
    """Returns a block's transformed and masked scores."""
    scores = score_mod(qk, score_index(qk, offset, call), call, BY_KEY, fast_tanh)[0]
    return apply_masks(scores, offset, mask, entry, block_range, call, BY_KEY, score_index, _apply_dense)
