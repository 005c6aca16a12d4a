"""The online softmax and its gradient, in base 2.

    weights = 2 ** (scores * rate - shift),  rate = scale * log2(e),  shift = the row's largest scores * rate

The product and the difference are one fused multiply-add, so the top score's exponent is not 0 but the rounding
error of `row_max`. That is harmless while it is small. Past `HUGE` it could overflow, and there a row uses
`pow2_scale`, a power of two, whose products have no rounding error. Neighbouring float32 scores that large are
already more than a factor of two apart in weight, so nothing is lost.

The weights are rounded to the values' dtype. The top one, which may be most of a row, must lose nothing by that, so
the shift follows the maximum exactly and makes it 1.

A bias may be as low as float32 goes, where the product itself would overflow. With one, the shift is a natural
logarithm. A block that is `biased` has been scaled already; the others save that multiplication.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
HUGE = tl.constexpr(2.0**24)
# The shift of a row that has seen no key. It is finite so that hidden scores give 2 ** -inf, not 2 ** NaN.
NO_MAX = tl.constexpr(-3.4028234663852886e38)


class Scaling(NamedTuple):
    scale: float
    prescale: float | None  # a scale cannot wait for the exponent if it is not positive, or with a softcap or ALiBi
    cap: float | None
    scale_log2: float
    pow2_scale: float | None  # None if the rate is exact, or no shift can be huge
    unit: float | None  # with a bias: what `prescale` has left of the scale


@triton.jit
def _scale_log2(scaling: Scaling, biased: tl.tensor) -> tl.tensor:
    return scaling.scale_log2 if scaling.unit is None else tl.where(biased, LOG2_E, scaling.scale_log2)


@triton.jit
def rescale_factor(new_row_max: tl.tensor, row_max: tl.tensor, scaling: Scaling) -> tl.tensor:
    """The factor that takes what was summed under one shift to another."""
    return tl.exp2(row_max - new_row_max if scaling.unit is None else (row_max - new_row_max) * LOG2_E)


@triton.jit
def raised_max(top: tl.tensor, row_max: tl.tensor, scaling: Scaling, LIFT: tl.constexpr) -> tl.tensor:
    """Returns the shift after a block with these top scores. Not with a bias.

    Without an `pow2_scale`, a new top weight is `2 ** LIFT` instead of 1, for a format with little range below 1.
    """
    scaled = top * scaling.scale_log2
    if scaling.pow2_scale is None:
        scaled -= LIFT
    else:
        scaled = tl.where(tl.abs(scaled) > HUGE, top * scaling.pow2_scale, scaled)
    return tl.where(scaled > row_max, scaled, row_max)


@triton.jit
def row_scale_log2(row_max: tl.tensor, scaling: Scaling) -> tl.tensor:
    """Returns each row's rate. Not with a bias."""
    if scaling.pow2_scale is None:
        scale_log2 = tl.broadcast(scaling.scale_log2, row_max)[0]
    else:
        scale_log2 = tl.where(tl.abs(row_max) > HUGE, scaling.pow2_scale, scaling.scale_log2)
    return scale_log2


@triton.jit
def exp2_scores(scores: tl.tensor, row_max: tl.tensor, scaling: Scaling) -> tl.tensor:
    """Returns a block's weights under a given shift. Not with a bias."""
    return tl.exp2(scores * row_scale_log2(row_max, scaling)[:, None] - row_max[:, None])


@triton.jit
def online_softmax(
    scores: tl.tensor, row_max: tl.tensor, scaling: Scaling, biased: tl.tensor, LIFT: tl.constexpr = 0.0
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns one block's weights, the new shift, and the factor by which all that was summed before decays."""
    top = tl.max(scores, 1)
    if scaling.unit is None:
        new_row_max = raised_max(top, row_max, scaling, LIFT)
        scale_log2, offset = row_scale_log2(new_row_max, scaling), new_row_max
    else:
        scaled = top * tl.where(biased, 1.0, scaling.unit)
        new_row_max = tl.where(scaled > row_max, scaled, row_max)
        huge = tl.abs(new_row_max) > HUGE
        scale_log2 = tl.where(huge, tl.where(biased, 1.0, scaling.pow2_scale), _scale_log2(scaling, biased))
        offset = tl.where(huge, tl.where(scaled < new_row_max, float("inf"), top * scale_log2), new_row_max * LOG2_E)
    rescale = rescale_factor(new_row_max, row_max, scaling)
    return tl.exp2(scores * scale_log2[:, None] - offset[:, None]), new_row_max, rescale


@triton.jit
def finalize_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, scaling: Scaling, sink: tl.tensor, empty_lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises a row, and its natural log-sum-exp. A NaN total stays NaN in both.

    A `sink` is one more logit, which has no value.
    """
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    if scaling.unit is not None:
        lse = row_max + tl.log2(row_sum) * LN_2
    else:
        if scaling.pow2_scale is not None:
            row_max = tl.where(tl.abs(row_max) > HUGE, row_max * (scaling.scale_log2 / scaling.pow2_scale), row_max)
        lse = (row_max + tl.log2(row_sum)) * LN_2
    if sink is not None:
        lse = tl.where(empty, -float("inf"), lse)
        top = tl.maximum(tl.maximum(lse, sink), NO_MAX)
        share = tl.exp(lse - top)
        both = share + tl.exp(sink - top)
        empty = both == 0
        norm, lse = tl.where(empty, 0.0, share / (both * row_sum)), top + tl.log(both)
    else:
        norm = 1.0 / row_sum
    return norm, tl.where(empty, empty_lse, lse)


@triton.jit
def to_lse_log2(lse: tl.tensor) -> tl.tensor:
    """The shift under which a row's weights sum to 1. Either infinity marks an empty row and zeroes them."""
    lse_log2 = tl.where(lse > 2.0**127, 2.0**127, lse) * LOG2_E
    # A huge shift is several units off. Err low: the top weight is then clamped to 1 instead of vanishing.
    lse_log2 = tl.where(tl.abs(lse_log2) > HUGE, lse_log2 - tl.abs(lse_log2) * 2.0**-21, lse_log2)
    return tl.where(tl.abs(lse) == float("inf"), float("inf"), lse_log2)


@triton.jit
def recompute_p(scores: tl.tensor, lse_log2: tl.tensor, scaling: Scaling, biased: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.minimum(scores * _scale_log2(scaling, biased) - lse_log2, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def score_gradient(p: tl.tensor, dp: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """With `delta = sum(out * dout)` per row. The scale is left for the caller to apply once, to dq and dk."""
    return p * (dp - delta)
