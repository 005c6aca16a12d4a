"""A forward warpgroup's softmax, from a block's products to the left operand of its P @ V.

The search for a block's maximum is a third of a softmax's time, since all exponentials wait for it, and after a tile's
first block it seldom has to move the shift. So a block is first weighed under the shift as it is, and again in full
only by a warp whose weights have come out too big.

A row's top weight is then not 1, and its rounding error would add a third to the error of a peaked row. So each thread
notes its top weight, which no exponential waits for, and `rounding_correction` divides the error out in the end.
"""

from typing import NamedTuple

from ..common.block_mask import BlockEntry, BlockIterator
from ..common.call import Call
from ..common.dropout import drop
from ..common.scores import dropout_mask
from ..common.seqlen_info import TileOffset
from ..common.softmax import HUGE, Scaling, exp2_scores, online_softmax, raised_max, rescale_factor
from ..common.tile_scheduler import Tile
from ..helpers.tiles import narrow
from .gluon_compat import gl, gluon
from .pipeline import ROWS, Pipeline
from .ptx import pack, warp_any, warp_uniform
from .scores import MaskStage, block_scores, score_index

FLOAT8_LIFT = gl.constexpr(6.0)  # e4m3 ends at 2 ** -9 below, and at 448 above
FLOAT8_PRODUCT = gl.constexpr(128 * 448.0**2)  # the largest q @ k.T
LARGEST_WEIGHT = gl.constexpr(2.0**14)  # float16 ends below 2 ** 16
# What each of a row's four threads starts from after a search. The squares add up to that of the top weight, 1.
FIRST_TOP = gl.constexpr(0.5)
# A thread's other weights are taken to be this share of its top one. From 0.1 to 0.25 the errors hardly differ.
USUAL_SHARE = gl.constexpr(0.125)


class Softmax(NamedTuple):
    p: gl.tensor  # of the latest block, which still await their P @ V
    row_max: gl.tensor
    row_sum: gl.tensor  # row sums, left spread over the four threads of a row: no shuffle in the loop
    tops: gl.tensor  # likewise the largest weights, before rounding, of the blocks that had no search


class Work(NamedTuple):
    """A warpgroup's part of a tile."""

    tile: Tile
    row: gl.tensor
    iterator: BlockIterator
    scale_log2: gl.tensor  # with the descales of fp8


@gluon.jit
def by_row(factors: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _float8_rate(work: Work) -> gl.tensor:
    """1 for a rate that cannot wait for the exponent, being negative or making huge shifts. That is rare."""
    return gl.where((work.scale_log2 > 2.0**-60) & (work.scale_log2 * FLOAT8_PRODUCT < HUGE), work.scale_log2, 1.0)


@gluon.jit
def _unhoisted(col: gl.tensor) -> gl.tensor:
    return warp_uniform(gl.to_tensor(col))


@gluon.jit
def _block_offset(work: Work, entry: BlockEntry, BLOCK_N: gl.constexpr) -> TileOffset:
    return TileOffset(work.tile.seq, work.tile.head, work.row, entry.block * BLOCK_N)


@gluon.jit
def forward_scores(
    qk: gl.tensor, work: Work, entry: BlockEntry, masks: Pipeline, count: gl.tensor, call: Call, DTYPE: gl.constexpr
) -> gl.tensor:
    """Returns a block's transformed and masked scores. `count` is that of the pipeline of masks."""
    offset = _block_offset(work, entry, qk.shape[1])
    if DTYPE.is_fp8():  # noqa: SIM102
        if _float8_rate(work) != work.scale_log2:
            qk *= work.scale_log2
    mask = MaskStage(masks, count)
    return block_scores(qk, offset, mask, entry, work.iterator.block_range, call, False, _unhoisted)


@gluon.jit
def _thread_sums(p: gl.tensor) -> gl.tensor:
    """Adds along the row first. Summed in pairs, the weights wait longer in registers, and ptxas spills."""
    return gl.sum(gl.sum(p.reshape([ROWS, p.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def softmax_block(
    scores: gl.tensor, row_max: gl.tensor, work: Work, entry: BlockEntry, call: Call, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Returns the weights, the new shift, the decay of all earlier sums, and this block's sums."""
    scaling = call.scaling
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_rate(work), None, None)
    p, row_max, rescale = online_softmax(scores, row_max, scaling, entry.partial, FLOAT8_LIFT)
    sums = _thread_sums(p)
    if call.dropout is not None:
        p = drop(p, dropout_mask(score_index(p, _block_offset(work, entry, p.shape[1]), call), call, False))
    return p, row_max, rescale, sums


@gluon.jit
def after_search(p: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, DTYPE: gl.constexpr) -> Softmax:
    """Returns the state after a block that `softmax_block` has weighed."""
    return Softmax(pack(p, DTYPE), row_max, row_sum, gl.full(row_sum.shape, FIRST_TOP, gl.float32, row_sum.type.layout))


@gluon.jit
def _has_saturated(words: gl.tensor) -> gl.tensor:
    """For each thread's row. In e4m3, 448 is 0x7E and NaN 0x7F, and no weight has a sign."""
    carried = (words + 0x02020202).reshape([ROWS, words.shape[1] // 4, 4])
    return gl.reduce_or(carried, 1) & ~0x7F7F7F7F != 0


@gluon.jit
def _thread_tops(p: gl.tensor, tops: gl.tensor) -> gl.tensor:
    """No weight has a sign, so they compare as integers, of which one instruction takes three. NaN is the largest."""
    bits = p.to(gl.int32, bitcast=True).reshape([ROWS, p.shape[1] // 8, 4, 2])
    return gl.maximum(gl.max(gl.max(bits, 1), 2), tops.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def speculative_softmax_block(
    scores: gl.tensor, before: Softmax, acc: gl.tuple, work: Work, call: Call, DTYPE: gl.constexpr
) -> tuple[Softmax, gl.tuple]:
    """Weighs a block without a search, unless its weights overflow. Not with a bias or dropout."""
    scaling, row_max, tops = call.scaling, before.row_max, before.tops
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_rate(work), None, None)
    p = exp2_scores(scores, row_max, scaling)
    words, row_sum = pack(p, DTYPE), before.row_sum + _thread_sums(p)
    if DTYPE.is_fp8():
        too_big = _has_saturated(words)
    else:
        tops = _thread_tops(p, tops)
        too_big = ~(tops <= LARGEST_WEIGHT)
    if warp_any(too_big):
        # The other rows keep their shift, so that no bit of a row depends on its neighbours.
        moves = gl.convert_layout(gl.max(too_big.to(gl.int32), 1), row_max.type.layout) != 0
        row_max = gl.where(moves, raised_max(gl.max(scores, 1), row_max, scaling, FLOAT8_LIFT), row_max)
        p, rescale = exp2_scores(scores, row_max, scaling), rescale_factor(row_max, before.row_max, scaling)
        words, row_sum = pack(p, DTYPE), before.row_sum * by_row(rescale, row_sum) + _thread_sums(p)
        tops = gl.where(by_row(moves, tops), FIRST_TOP, tops)
        acc = [split * by_row(rescale, split) for split in acc]
    return Softmax(words, row_max, row_sum, tops), acc


@gluon.jit
def rounding_correction(softmax: Softmax, DTYPE: gl.constexpr) -> gl.tensor:
    """Returns the factor for each row that best undoes, by least squares, the rounding of its top weights.

    At any spread of the scores, the RMS error is then within 1.1 of that under an exact maximum.
    """
    tops = softmax.tops
    excess = gl.sum(tops * (narrow(tops, DTYPE).to(gl.float32) - tops), 1)
    squares = gl.sum(tops * (tops + USUAL_SHARE * (softmax.row_sum - tops)), 1)
    return gl.convert_layout(1.0 - excess / squares, softmax.row_max.type.layout)
