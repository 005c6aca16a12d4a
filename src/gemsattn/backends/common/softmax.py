"""The online softmax and its gradient, in base 2.

    weights = 2 ** (scores * rate - shift),  rate = scale * log2(e),  shift = the row's largest scores * rate

The product and the difference are one fused multiply-add, so the top score's exponent is not 0 but the rounding
error of `shift`. That is harmless while it is small. Past `HUGE` it could overflow, and there a row uses
`exact_rate`, a power of two, whose products have no rounding error. Neighbouring float32 scores that large are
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
NO_SHIFT = tl.constexpr(-3.4028234663852886e38)


class Scaling(NamedTuple):
    scale: float
    prescale: float | None  # a scale cannot wait for the exponent if it is not positive, or with a softcap or ALiBi
    cap: float | None
    rate: float
    exact_rate: float | None  # None if the rate is exact, or no shift can be huge
    unit: float | None  # with a bias: what `prescale` has left of the scale


@triton.jit
def _rate(scaling: Scaling, biased: tl.tensor) -> tl.tensor:
    return scaling.rate if scaling.unit is None else tl.where(biased, LOG2_E, scaling.rate)


@triton.jit
def decay_to(new_shift: tl.tensor, shift: tl.tensor, scaling: Scaling) -> tl.tensor:
    """The factor that takes what was summed under one shift to another."""
    return tl.exp2(shift - new_shift if scaling.unit is None else (shift - new_shift) * LOG2_E)


@triton.jit
def raised_shift(top: tl.tensor, shift: tl.tensor, scaling: Scaling, LIFT: tl.constexpr) -> tl.tensor:
    """Returns the shift after a block with these top scores. Not with a bias.

    Without an `exact_rate`, a new top weight is `2 ** LIFT` instead of 1, for a format with little range below 1.
    """
    scaled = top * scaling.rate
    if scaling.exact_rate is None:
        scaled -= LIFT
    else:
        scaled = tl.where(tl.abs(scaled) > HUGE, top * scaling.exact_rate, scaled)
    return tl.where(scaled > shift, scaled, shift)


@triton.jit
def rate_under(shift: tl.tensor, scaling: Scaling) -> tl.tensor:
    """Returns each row's rate. Not with a bias."""
    if scaling.exact_rate is None:
        rate = tl.broadcast(scaling.rate, shift)[0]
    else:
        rate = tl.where(tl.abs(shift) > HUGE, scaling.exact_rate, scaling.rate)
    return rate


@triton.jit
def weights_under(scores: tl.tensor, shift: tl.tensor, scaling: Scaling) -> tl.tensor:
    """Returns a block's weights under a given shift. Not with a bias."""
    return tl.exp2(scores * rate_under(shift, scaling)[:, None] - shift[:, None])


@triton.jit
def softmax_step(
    scores: tl.tensor, shift: tl.tensor, scaling: Scaling, biased: tl.tensor, LIFT: tl.constexpr = 0.0
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns one block's weights, the new shift, and the factor by which all that was summed before decays."""
    top = tl.max(scores, 1)
    if scaling.unit is None:
        new_shift = raised_shift(top, shift, scaling, LIFT)
        rate, offset = rate_under(new_shift, scaling), new_shift
    else:
        scaled = top * tl.where(biased, 1.0, scaling.unit)
        new_shift = tl.where(scaled > shift, scaled, shift)
        huge = tl.abs(new_shift) > HUGE
        rate = tl.where(huge, tl.where(biased, 1.0, scaling.exact_rate), _rate(scaling, biased))
        offset = tl.where(huge, tl.where(scaled < new_shift, float("inf"), top * rate), new_shift * LOG2_E)
    decay = decay_to(new_shift, shift, scaling)
    return tl.exp2(scores * rate[:, None] - offset[:, None]), new_shift, decay


@triton.jit
def softmax_finish(
    shift: tl.tensor, total: tl.tensor, scaling: Scaling, sink: tl.tensor, empty_lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises a row, and its natural log-sum-exp. A NaN total stays NaN in both.

    A `sink` is one more logit, which has no value.
    """
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    if scaling.unit is not None:
        lse = shift + tl.log2(total) * LN_2
    else:
        if scaling.exact_rate is not None:
            shift = tl.where(tl.abs(shift) > HUGE, shift * (scaling.rate / scaling.exact_rate), shift)
        lse = (shift + tl.log2(total)) * LN_2
    if sink is not None:
        lse = tl.where(empty, -float("inf"), lse)
        top = tl.maximum(tl.maximum(lse, sink), NO_SHIFT)
        share = tl.exp(lse - top)
        both = share + tl.exp(sink - top)
        empty = both == 0
        norm, lse = tl.where(empty, 0.0, share / (both * total)), top + tl.log(both)
    else:
        norm = 1.0 / total
    return norm, tl.where(empty, empty_lse, lse)


@triton.jit
def backward_shift(lse: tl.tensor) -> tl.tensor:
    """The shift under which a row's weights sum to 1. Either infinity marks an empty row and zeroes them."""
    shift = tl.where(lse > 2.0**127, 2.0**127, lse) * LOG2_E
    # A huge shift is several units off. Err low: the top weight is then clamped to 1 instead of vanishing.
    shift = tl.where(tl.abs(shift) > HUGE, shift - tl.abs(shift) * 2.0**-21, shift)
    return tl.where(tl.abs(lse) == float("inf"), float("inf"), shift)


@triton.jit
def recompute_weights(scores: tl.tensor, shift: tl.tensor, scaling: Scaling, biased: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.minimum(scores * _rate(scaling, biased) - shift, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def score_gradient(weights: tl.tensor, weight_gradient: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """With `delta = sum(out * dout)` per row. The scale is left for the caller to apply once, to dq and dk."""
    return weights * (weight_gradient - delta)
