"""A forward warpgroup's softmax, from a block's Q @ K.T to the left operand of its P @ V.

Finding a block's maximum is a third of a softmax's time, since all exponentials wait for it, and after a tile's first
block it seldom has to move `row_max`. So the softmax is speculative: P is first computed under `row_max` as it is, and
again under the true maximum only by a warp whose P has come out too big. Calls with ALiBi, a bias, dropout or a
`score_mod` that reads the key's position use the plain online softmax throughout.

`helpers.lagging_max` corrects for the rounding of a largest P that is not 1. No exponential waits for its search.
"""

from typing import NamedTuple

from ..common.block_mask import BlockEntry, BlockIterator
from ..common.call import Call
from ..common.dropout import drop
from ..common.per_head import per_head
from ..common.scores import dropout_mask
from ..common.seqlen_info import TileOffset
from ..common.softmax import (
    LARGE_ROW_MAX,
    Scaling,
    exp2_scores,
    finalize_softmax,
    online_softmax,
    rescale_factor,
    updated_row_max,
)
from ..common.tile_scheduler import Tile
from ..helpers.lagging_max import P_LIMIT, by_thread, rounding_correction, thread_sums
from ..helpers.ptx import warp_any
from .gluon_compat import gl, gluon
from .pipeline import ROWS, Pipeline
from .ptx import pack, warp_uniform
from .scores import MaskStage, block_scores, score_index

FLOAT8_MAX_OFFSET = gl.constexpr(6.0)  # e4m3 ends at 2 ** -9 below, and at 448 above
FLOAT8_QK_LIMIT = gl.constexpr(128 * 448.0**2)  # the largest q @ k.T
# What each of a row's four threads starts from under an exact maximum. The squares add up to that of P = 1.
INITIAL_P_MAX = gl.constexpr(0.5)


class SoftmaxState(NamedTuple):
    """Holds the online softmax's running state for a warpgroup's rows."""

    p: gl.tensor  # of the latest block, packed, which still awaits its P @ V
    row_max: gl.tensor
    row_sum: gl.tensor  # row sums, left spread over the four threads of a row: no shuffle in the loop
    p_max: gl.tensor  # likewise the largest P, before rounding, of the speculative blocks


class WorkTile(NamedTuple):
    """Describes a warpgroup's 64 rows of a tile."""

    tile: Tile
    row: gl.tensor
    iterator: BlockIterator
    scale_log2: gl.tensor  # with the descales of fp8


@gluon.jit
def by_row(factors: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """Broadcasts a factor for each row over a tile."""
    return gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _float8_scale_log2(work: WorkTile) -> gl.tensor:
    """Returns `scale_log2`, or 1 in the rare case that it cannot wait for the exponent, being too low or too high."""
    can_wait = (work.scale_log2 > 2.0**-60) & (work.scale_log2 * FLOAT8_QK_LIMIT < LARGE_ROW_MAX)
    return gl.where(can_wait, work.scale_log2, 1.0)


@gluon.jit
def _unhoisted(col: gl.tensor) -> gl.tensor:
    """Returns `col` in a way that hides its value from LLVM: see `apply_masks`."""
    return warp_uniform(gl.to_tensor(col))


@gluon.jit
def _block_offset(work: WorkTile, entry: BlockEntry, BLOCK_N: gl.constexpr) -> TileOffset:
    return TileOffset(work.tile.seq, work.tile.head, work.row, entry.block * BLOCK_N)


@gluon.jit
def forward_scores(
    qk: gl.tensor,
    work: WorkTile,
    entry: BlockEntry,
    mask_pipeline: Pipeline,
    mask_count: gl.tensor,
    call: Call,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """Returns a block's transformed and masked scores."""
    offset = _block_offset(work, entry, qk.shape[1])
    if DTYPE.is_fp8():  # noqa: SIM102
        if _float8_scale_log2(work) != work.scale_log2:
            qk *= work.scale_log2
    mask = MaskStage(mask_pipeline, mask_count)
    return block_scores(qk, offset, mask, entry, work.iterator.block_range, call, False, _unhoisted)


@gluon.jit
def softmax_block(
    scores: gl.tensor, row_max: gl.tensor, work: WorkTile, entry: BlockEntry, call: Call, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Runs the online softmax. Returns P, the new `row_max`, the rescale factor, and this block's row sums."""
    scaling = call.scaling
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_scale_log2(work), None, None)
    p, row_max, rescale = online_softmax(scores, row_max, scaling, entry.partial, FLOAT8_MAX_OFFSET)
    sums = thread_sums(p)
    if call.dropout is not None:
        p = drop(p, dropout_mask(score_index(p, _block_offset(work, entry, p.shape[1]), call), call, False))
    return p, row_max, rescale, sums


@gluon.jit
def make_softmax_state(p: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, DTYPE: gl.constexpr) -> SoftmaxState:
    """Returns the state after a block of `softmax_block`, whose `row_max` is exact."""
    words = pack(p, DTYPE)
    return SoftmaxState(words, row_max, row_sum, gl.full(row_sum.shape, INITIAL_P_MAX, gl.float32, row_sum.type.layout))


@gluon.jit
def _has_saturated(words: gl.tensor) -> gl.tensor:
    """Says for each thread's row whether P has saturated. In e4m3, 448 is 0x7E and NaN 0x7F, and P has no sign."""
    carried = (words + 0x02020202).reshape([ROWS, words.shape[1] // 4, 4])
    return gl.reduce_or(carried, 1) & ~0x7F7F7F7F != 0


@gluon.jit
def _thread_p_max(p: gl.tensor, p_max: gl.tensor) -> gl.tensor:
    """Updates each thread's largest P.

    P has no sign, so it compares as integers, of which one instruction takes three. NaN is the largest.
    """
    bits = by_thread(p.to(gl.int32, bitcast=True))
    return gl.maximum(gl.max(gl.max(bits, 1), 2), p_max.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def speculative_softmax_block(
    scores: gl.tensor, before: SoftmaxState, acc: gl.tuple, work: WorkTile, call: Call, DTYPE: gl.constexpr
) -> tuple[SoftmaxState, gl.tuple]:
    """Computes P under the old `row_max`, unless it overflows. The module says which calls it takes."""
    scaling, row_max, p_max = call.scaling, before.row_max, before.p_max
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_scale_log2(work), None, None)
    p = exp2_scores(scores, row_max, scaling)
    words, row_sum = pack(p, DTYPE), before.row_sum + thread_sums(p)
    if DTYPE.is_fp8():
        overflows = _has_saturated(words)
    else:
        p_max = _thread_p_max(p, p_max)
        overflows = ~(p_max <= P_LIMIT)
    if warp_any(overflows, 2):
        # The other rows keep their row_max, so that no bit of a row depends on its neighbours.
        rescales = gl.convert_layout(gl.max(overflows.to(gl.int32), 1), row_max.type.layout) != 0
        row_max = gl.where(rescales, updated_row_max(gl.max(scores, 1), row_max, scaling, FLOAT8_MAX_OFFSET), row_max)
        p, rescale = exp2_scores(scores, row_max, scaling), rescale_factor(row_max, before.row_max, scaling)
        words, row_sum = pack(p, DTYPE), before.row_sum * by_row(rescale, row_sum) + thread_sums(p)
        p_max = gl.where(by_row(rescales, p_max), INITIAL_P_MAX, p_max)
        acc = [split * by_row(rescale, split) for split in acc]
    return SoftmaxState(words, row_max, row_sum, p_max), acc


@gluon.jit
def finalize_rows(
    softmax: SoftmaxState,
    work: WorkTile,
    empty_lse: gl.tensor,
    call: Call,
    DTYPE: gl.constexpr,
    SPECULATIVE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the factor that turns each row's sum of values into its output, and its log-sum-exp."""
    FLOAT8: gl.constexpr = DTYPE.is_fp8()
    seq, head = work.tile.seq, work.tile.head
    total = gl.convert_layout(gl.sum(softmax.row_sum, 1), softmax.row_max.type.layout)
    scaling = Scaling(call.scaling.scale, None, None, work.scale_log2, None, None) if FLOAT8 else call.scaling
    sink = None if call.sinks is None else per_head(call.sinks, seq.batch, head)
    norm, lse = finalize_softmax(softmax.row_max, total, scaling, sink, empty_lse)
    norm *= per_head(call.descales.v, seq.batch, head // call.sizes.group)
    if SPECULATIVE and not FLOAT8:
        norm *= gl.convert_layout(rounding_correction(softmax.p_max, softmax.row_sum, DTYPE), norm.type.layout)
    return norm, lse
