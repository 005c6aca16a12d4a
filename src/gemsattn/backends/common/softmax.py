"""The online softmax and its gradient, in base 2.

    forward:   P = 2 ** (S * scale_log2 - row_max),   scale_log2 = scale * log2(e)
    backward:  P = 2 ** (S * scale_log2 - lse_log2),  dS = P * (dP - delta)

`row_max` is already scaled: it is the row's largest `S * scale_log2`. The product and the difference are one fused
multiply-add, so the top score's exponent is not 0 but the rounding error of `row_max`. That is harmless while it is
small. Past `LARGE_ROW_MAX` it could overflow, and there a row uses `pow2_scale`, a power of two, whose products have no
rounding error. Neighbouring float32 scores that large are already more than a factor of two apart in P, so nothing is
lost.

P is rounded to the values' dtype. Its largest element, which may be most of a row, must lose nothing by that, so
`online_softmax` follows the maximum exactly and makes it 1. The Gluon forwards mostly let `row_max` lag, and correct
for the rounding instead: see `helpers.lagging_max`.

A bias may be as low as float32 goes, where the product itself would overflow. With one, `row_max` is in base e. The
partial blocks, which read the bias, are `biased` and have been scaled already; the others save that multiplication.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
LARGE_ROW_MAX = tl.constexpr(2.0**24)
# The `row_max` of a row that has seen no key. It is finite so that masked scores give 2 ** -inf, not 2 ** NaN.
NO_MAX = tl.constexpr(-3.4028234663852886e38)


class Scaling(NamedTuple):
    """Holds the softmax scale, in the forms in which the kernels apply it."""

    scale: float
    prescale: float | None  # a scale cannot wait for the exponent if it is not positive, or with a score transform
    cap: float | None
    scale_log2: float
    pow2_scale: float | None  # None only in Hopper's fp8 forward, where no `row_max` can be large
    pre_bias_scale: float | None  # with a bias: what `prescale` has left of the scale


@triton.jit
def _scale_log2(scaling: Scaling, biased: tl.tensor) -> tl.tensor:
    return scaling.scale_log2 if scaling.pre_bias_scale is None else tl.where(biased, LOG2_E, scaling.scale_log2)


@triton.jit
def rescale_factor(new_row_max: tl.tensor, row_max: tl.tensor, scaling: Scaling) -> tl.tensor:
    """Returns the factor that takes what was summed under `row_max` to `new_row_max`."""
    return tl.exp2(row_max - new_row_max if scaling.pre_bias_scale is None else (row_max - new_row_max) * LOG2_E)


@triton.jit
def updated_row_max(block_max: tl.tensor, row_max: tl.tensor, scaling: Scaling, MAX_OFFSET: tl.constexpr) -> tl.tensor:
    """Returns `row_max` after a block with these unscaled maxima, in a call without a bias.

    Without a `pow2_scale`, a new maximum gives a P of `2 ** MAX_OFFSET` instead of 1, for a format with little range
    below 1.
    """
    scaled = block_max * scaling.scale_log2
    if scaling.pow2_scale is None:
        scaled -= MAX_OFFSET
    else:
        scaled = tl.where(tl.abs(scaled) > LARGE_ROW_MAX, block_max * scaling.pow2_scale, scaled)
    return tl.where(scaled > row_max, scaled, row_max)


@triton.jit
def row_scale_log2(row_max: tl.tensor, scaling: Scaling) -> tl.tensor:
    """Returns each row's `scale_log2`, in a call without a bias."""
    if scaling.pow2_scale is None:
        scale_log2 = tl.broadcast(scaling.scale_log2, row_max)[0]
    else:
        scale_log2 = tl.where(tl.abs(row_max) > LARGE_ROW_MAX, scaling.pow2_scale, scaling.scale_log2)
    return scale_log2


@triton.jit
def exp2_scores(scores: tl.tensor, row_max: tl.tensor, scaling: Scaling) -> tl.tensor:
    """Returns a block's P under a given `row_max`, in a call without a bias."""
    return tl.exp2(tl.fma(scores, row_scale_log2(row_max, scaling)[:, None], -row_max[:, None]))


@triton.jit
def online_softmax(
    scores: tl.tensor, row_max: tl.tensor, scaling: Scaling, biased: tl.tensor, MAX_OFFSET: tl.constexpr = 0.0
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns one block's P, the new `row_max`, and the factor that rescales all that was summed before."""
    block_max = tl.max(scores, 1)
    if scaling.pre_bias_scale is None:
        new_row_max = updated_row_max(block_max, row_max, scaling, MAX_OFFSET)
        scale_log2, max_log2 = row_scale_log2(new_row_max, scaling), new_row_max
    else:
        scaled = block_max * tl.where(biased, 1.0, scaling.pre_bias_scale)
        new_row_max = tl.where(scaled > row_max, scaled, row_max)
        is_large = tl.abs(new_row_max) > LARGE_ROW_MAX
        scale_log2 = tl.where(is_large, tl.where(biased, 1.0, scaling.pow2_scale), _scale_log2(scaling, biased))
        large_max = tl.where(scaled < new_row_max, float("inf"), block_max * scale_log2)
        max_log2 = tl.where(is_large, large_max, new_row_max * LOG2_E)
    rescale = rescale_factor(new_row_max, row_max, scaling)
    return tl.exp2(tl.fma(scores, scale_log2[:, None], -max_log2[:, None])), new_row_max, rescale


@triton.jit
def finalize_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, scaling: Scaling, sink: tl.tensor, empty_lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the factor that normalises a row, and its natural log-sum-exp. A NaN `row_sum` stays NaN in both.

    A `sink` is one more logit, which has no value.
    """
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    if scaling.pre_bias_scale is not None:
        lse = row_max + tl.log2(row_sum) * LN_2
    else:
        if scaling.pow2_scale is not None:
            is_large = tl.abs(row_max) > LARGE_ROW_MAX
            row_max = tl.where(is_large, row_max * (scaling.scale_log2 / scaling.pow2_scale), row_max)
        lse = (row_max + tl.log2(row_sum)) * LN_2
    if sink is not None:
        lse = tl.where(empty, -float("inf"), lse)
        new_max = tl.maximum(tl.maximum(lse, sink), NO_MAX)
        keys_sum = tl.exp(lse - new_max)
        total = keys_sum + tl.exp(sink - new_max)
        empty = total == 0
        norm, lse = tl.where(empty, 0.0, keys_sum / (total * row_sum)), new_max + tl.log(total)
    else:
        norm = 1.0 / row_sum
    return norm, tl.where(empty, empty_lse, lse)


@triton.jit
def to_lse_log2(lse: tl.tensor) -> tl.tensor:
    """Converts a log-sum-exp to base 2. Either infinity marks an empty row, and gives +inf, which zeroes its P."""
    lse_log2 = tl.where(lse > 2.0**127, 2.0**127, lse) * LOG2_E
    # A large one is off by several units. Err low: the largest P is then clamped to 1 instead of vanishing.
    lse_log2 = tl.where(tl.abs(lse_log2) > LARGE_ROW_MAX, lse_log2 - tl.abs(lse_log2) * 2.0**-21, lse_log2)
    return tl.where(tl.abs(lse) == float("inf"), float("inf"), lse_log2)


@triton.jit
def recompute_p(scores: tl.tensor, lse_log2: tl.tensor, scaling: Scaling, biased: tl.tensor) -> tl.tensor:
    """Returns a block's normalised P for the backward, clamped to 1."""
    exponents = tl.fma(scores, _scale_log2(scaling, biased), lse_log2 * -1.0)  # `-x` would be the subtraction 0 - x
    return tl.exp2(tl.minimum(exponents, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def score_gradient(p: tl.tensor, dp: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """Returns dS, given `delta = sum(out * dout)` per row. The caller applies the scale once, to dq and dk."""
    return p * (dp - delta)
