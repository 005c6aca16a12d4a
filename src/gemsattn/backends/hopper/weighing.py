"""A forward warpgroup's softmax, from a block's products to the left operand of its P @ V.

The search for the maximum is a third of a softmax's time, and after a tile's first block it seldom moves the shift. So
a block is first weighed under the shift as it is, and again in full only by a warp whose weights have come out too big.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.dense_masks import Route, Visit
from ..common.dropout import drop
from ..common.masking import mask_by_query, needs_mask
from ..common.schedule import Tile
from ..common.sequences import Corner
from ..common.softmax import HUGE, SLACK, Scaling, softmax_step, weights_under
from .gluon_compat import gl, gluon
from .masks import hide_other_segments, keeps, take_mask, unmasked_scores
from .pipeline import ROWS, Channel
from .ptx import pack, warp_any

FLOAT8_LIFT = gl.constexpr(6.0)  # e4m3 ends at 2 ** -9 below, and at 448 above
FLOAT8_PRODUCT = gl.constexpr(128 * 448.0**2)  # the largest q @ k.T
# A thread's 64 weights of a row at most. Beyond this one of them would move the shift, and up to it float16 holds all.
LARGEST_SUM = gl.constexpr(64 * 2.0**SLACK.value)


class Softmax(NamedTuple):
    weights: gl.tensor  # of the latest block, which still await their P @ V
    shift: gl.tensor
    totals: gl.tensor  # row sums, left spread over the four threads of a row: no shuffle in the loop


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
        scores = mask_by_query(scores, queries, corner.col, offsets, call.band, corner.seq)
    return scores


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def weigh(
    scores: gl.tensor, shift: gl.tensor, slack: gl.tensor, work: Work, visit: Visit, call: Call, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """The weights, the new shift, the decay of all earlier sums, and this block's sums."""
    scaling = call.scaling
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_rate(work), None, None)
    weights, shift, decay = softmax_step(scores, shift, scaling, visit.partial, slack, FLOAT8_LIFT)
    sums = _thread_sums(weights)
    if call.dropout is not None:
        corner = Corner(work.tile.seq, work.tile.head, work.row, visit.block * scores.shape[1])
        weights = drop(weights, keeps(weights, corner, call, False))
    return weights, shift, decay, sums


@gluon.jit
def _has_saturated(words: gl.tensor) -> gl.tensor:
    """For each thread's row. In e4m3, 448 is 0x7E and NaN 0x7F, and no weight has a sign."""
    carried = (words + 0x02020202).reshape([ROWS, words.shape[1] // 4, 4])
    return gl.reduce_or(carried, 1) & ~0x7F7F7F7F != 0


@gluon.jit
def weigh_hopefully(
    scores: gl.tensor, before: Softmax, acc: gl.tuple, work: Work, visit: Visit, call: Call, DTYPE: gl.constexpr
) -> tuple[Softmax, gl.tuple]:
    """Not with a bias or dropout."""
    scaling = call.scaling
    if DTYPE.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_rate(work), None, None)
    weights = weights_under(scores, before.shift, scaling)
    words, sums = pack(weights, DTYPE), _thread_sums(weights)
    shift, totals = before.shift, before.totals + sums
    too_big = _has_saturated(words) if DTYPE.is_fp8() else ~(sums <= LARGEST_SUM)
    if warp_any(too_big):
        # The other rows keep their shift, so that no bit of a row depends on its neighbours.
        slack = gl.convert_layout(gl.min(gl.where(too_big, SLACK, float("inf")), 1), shift.type.layout)
        weights, shift, decay, sums = weigh(scores, before.shift, slack, work, visit, call, DTYPE)
        words, totals = pack(weights, DTYPE), sums + before.totals * by_row(decay, sums)
        acc = [piece * by_row(decay, piece) for piece in acc]
    return Softmax(words, shift, totals), acc
