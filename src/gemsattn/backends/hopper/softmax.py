"""A forward warpgroup's softmax, from a block's products to the left operand of its P @ V.

The search for a block's maximum is a third of a softmax's time, since all exponentials wait for it, and after a tile's
first block it seldom has to move the shift. So a block is first weighed under the shift as it is, and again in full
only by a warp whose weights have come out too big.

A row's top weight is then not 1, and its rounding error would add a third to the error of a peaked row. So each thread
notes its top weight, which no exponential waits for, and `rounding_correction` divides the error out in the end.
"""

from typing import NamedTuple

from ..common.block_mask import Route, Visit
from ..common.block_range import needs_mask
from ..common.call import Call
from ..common.dropout import drop
from ..common.masking import mask_by_query
from ..common.seqlen_info import Corner
from ..common.softmax import HUGE, Scaling, decay_to, raised_shift, softmax_step, weights_under
from ..common.tile_scheduler import Tile
from ..helpers.tiles import narrow
from .gluon_compat import gl, gluon
from .pipeline import ROWS, Channel
from .ptx import pack, warp_any, warp_uniform
from .scores import hide_other_segments, keeps, take_mask, unmasked_scores

FLOAT8_LIFT = gl.constexpr(6.0)  # e4m3 ends at 2 ** -9 below, and at 448 above
FLOAT8_PRODUCT = gl.constexpr(128 * 448.0**2)  # the largest q @ k.T
LARGEST_WEIGHT = gl.constexpr(2.0**14)  # float16 ends below 2 ** 16
# What each of a row's four threads starts from after a search. The squares add up to that of the top weight, 1.
FIRST_TOP = gl.constexpr(0.5)
# A thread's other weights are taken to be this share of its top one. From 0.1 to 0.25 the errors hardly differ.
USUAL_SHARE = gl.constexpr(0.125)


class Softmax(NamedTuple):
    weights: gl.tensor  # of the latest block, which still await their P @ V
    shift: gl.tensor
    totals: gl.tensor  # row sums, left spread over the four threads of a row: no shuffle in the loop
    tops: gl.tensor  # likewise the largest weights, before rounding, of the blocks that had no search


class Work(NamedTuple):
    """A warpgroup's part of a tile."""

    tile: Tile
    row: gl.tensor
    route: Route
    rate: gl.tensor  # with the descales of fp8


@gluon.jit
def by_row(factors: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _float8_rate(work: Work) -> gl.tensor:
    """1 for a rate that cannot wait for the exponent, being negative or making huge shifts. That is rare."""
    return gl.where((work.rate > 2.0**-60) & (work.rate * FLOAT8_PRODUCT < HUGE), work.rate, 1.0)


@gluon.jit
def finish_scores(
    scores: gl.tensor, work: Work, visit: Visit, masks: Channel, count: gl.tensor, call: Call, DTYPE: gl.constexpr
) -> gl.tensor:
    """`count` is that of the channel of masks."""
    LAYOUT: gl.constexpr = scores.type.layout
    BLOCK_N: gl.constexpr = scores.shape[1]
    corner = Corner(work.tile.seq, work.tile.head, work.row, visit.block * BLOCK_N)
    if DTYPE.is_fp8():  # noqa: SIM102
        if _float8_rate(work) != work.rate:
            scores *= work.rate
    scores = unmasked_scores(scores, corner, call, False)
    if masks is not None:  # noqa: SIM102
        if visit.partial:
            scores = take_mask(scores, masks, count, call, None, False)
    if call.segments is not None:  # noqa: SIM102
        if visit.partial:
            scores = hide_other_segments(scores, corner, call, False)
    if needs_mask(visit.block, work.route.span):
        queries = work.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT))
        # Without a band all tiles mask their first block alike, and LLVM would keep each comparison in a register.
        col = warp_uniform(gl.to_tensor(corner.col)) if call.band.highest is None else corner.col
        scores = mask_by_query(scores, queries, col, offsets, call.band, corner.seq)
    return scores


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Adds along the row first. Summed in pairs, the weights wait longer in registers, and ptxas spills."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def weigh(
    scores: gl.tensor, shift: gl.tensor, work: Work, visit: Visit, call: Call, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Returns the weights, the new shift, the decay of all earlier sums, and this block's sums."""
    scaling = call.scaling
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_rate(work), None, None)
    weights, shift, decay = softmax_step(scores, shift, scaling, visit.partial, FLOAT8_LIFT)
    sums = _thread_sums(weights)
    if call.dropout is not None:
        corner = Corner(work.tile.seq, work.tile.head, work.row, visit.block * scores.shape[1])
        weights = drop(weights, keeps(weights, corner, call, False))
    return weights, shift, decay, sums


@gluon.jit
def after_search(weights: gl.tensor, shift: gl.tensor, totals: gl.tensor, DTYPE: gl.constexpr) -> Softmax:
    """Returns the state after a block that `weigh` has weighed."""
    return Softmax(
        pack(weights, DTYPE), shift, totals, gl.full(totals.shape, FIRST_TOP, gl.float32, totals.type.layout)
    )


@gluon.jit
def _has_saturated(words: gl.tensor) -> gl.tensor:
    """For each thread's row. In e4m3, 448 is 0x7E and NaN 0x7F, and no weight has a sign."""
    carried = (words + 0x02020202).reshape([ROWS, words.shape[1] // 4, 4])
    return gl.reduce_or(carried, 1) & ~0x7F7F7F7F != 0


@gluon.jit
def _thread_tops(weights: gl.tensor, tops: gl.tensor) -> gl.tensor:
    """No weight has a sign, so they compare as integers, of which one instruction takes three. NaN is the largest."""
    bits = weights.to(gl.int32, bitcast=True).reshape([ROWS, weights.shape[1] // 8, 4, 2])
    return gl.maximum(gl.max(gl.max(bits, 1), 2), tops.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def weigh_hopefully(
    scores: gl.tensor, before: Softmax, acc: gl.tuple, work: Work, call: Call, DTYPE: gl.constexpr
) -> tuple[Softmax, gl.tuple]:
    """Weighs a block without a search, unless its weights overflow. Not with a bias or dropout."""
    scaling, shift, tops = call.scaling, before.shift, before.tops
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_rate(work), None, None)
    weights = weights_under(scores, shift, scaling)
    words, totals = pack(weights, DTYPE), before.totals + _thread_sums(weights)
    if DTYPE.is_fp8():
        too_big = _has_saturated(words)
    else:
        tops = _thread_tops(weights, tops)
        too_big = ~(tops <= LARGEST_WEIGHT)
    if warp_any(too_big):
        # The other rows keep their shift, so that no bit of a row depends on its neighbours.
        moves = gl.convert_layout(gl.max(too_big.to(gl.int32), 1), shift.type.layout) != 0
        shift = gl.where(moves, raised_shift(gl.max(scores, 1), shift, scaling, FLOAT8_LIFT), shift)
        weights, decay = weights_under(scores, shift, scaling), decay_to(shift, before.shift, scaling)
        words, totals = pack(weights, DTYPE), before.totals * by_row(decay, totals) + _thread_sums(weights)
        tops = gl.where(by_row(moves, tops), FIRST_TOP, tops)
        acc = [piece * by_row(decay, piece) for piece in acc]
    return Softmax(words, shift, totals, tops), acc


@gluon.jit
def rounding_correction(softmax: Softmax, DTYPE: gl.constexpr) -> gl.tensor:
    """Returns the factor for each row that best undoes, by least squares, the rounding of its top weights.

    At any spread of the scores, the RMS error is then within 1.1 of that under an exact maximum.
    """
    tops = softmax.tops
    excess = gl.sum(tops * (narrow(tops, DTYPE).to(gl.float32) - tops), 1)
    squares = gl.sum(tops * (tops + USUAL_SHARE * (softmax.totals - tops)), 1)
    return gl.convert_layout(1.0 - excess / squares, softmax.shift.type.layout)
