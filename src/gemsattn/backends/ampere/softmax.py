"""The forward's softmax, from a block's scores to its P and the rescaled accumulator.

Rescaling takes an instruction for each element of the accumulator, and the maximum of a row two shuffles. Most calls
save both with a `row_max` that lags, as `helpers.lagging_max` describes: each thread compares only its own scores.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.softmax import NO_MAX, exp2_scores, online_softmax, rescale_factor, row_scale_log2, updated_row_max
from ..helpers.lagging_max import P_LIMIT, P_LIMIT_LOG2, by_thread, rounding_correction, thread_sums
from ..helpers.ptx import warp_any
from .gluon_compat import gl, gluon


class SoftmaxState(NamedTuple):
    """Holds the running state of a tile's rows. All but `row_max` has a column for each of a row's four threads."""

    row_max: gl.tensor
    sums: gl.tensor
    score_max: gl.tensor  # if `row_max` lags: the largest score since it last moved


@gluon.jit
def initial_state(BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, LAYOUT: gl.constexpr) -> SoftmaxState:
    sums = thread_sums(gl.full([BLOCK_M, BLOCK_N], 0.0, gl.float32, LAYOUT))
    return SoftmaxState(gl.full([BLOCK_M], NO_MAX, gl.float32, gl.SliceLayout(1, LAYOUT)), sums, sums - float("inf"))


@gluon.jit
def _for_threads(of_rows: gl.tensor, state: SoftmaxState) -> gl.tensor:
    """Broadcasts a value for each row to that row's four threads."""
    return gl.convert_layout(of_rows, gl.SliceLayout(1, state.sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _for_rows(reduced: gl.tensor, state: SoftmaxState) -> gl.tensor:
    """Gives what was reduced over a row's four threads the layout of `row_max`."""
    return gl.convert_layout(reduced, state.row_max.type.layout, assert_trivial=True)


@gluon.jit
def _p_max_log2(score_max: gl.tensor, state: SoftmaxState, call: Call) -> gl.tensor:
    """Returns log2 of the P that each thread's largest score has under `row_max`."""
    scale_log2 = row_scale_log2(state.row_max, call.scaling)
    return score_max * _for_threads(scale_log2, state) - _for_threads(state.row_max, state)


@gluon.jit
def exact_softmax_block(
    scores: gl.tensor, state: SoftmaxState, acc: gl.tuple, is_partial: gl.tensor, call: Call
) -> tuple[gl.tensor, SoftmaxState, gl.tuple]:
    p, row_max, rescale = online_softmax(scores, state.row_max, call.scaling, is_partial)
    sums = state.sums * _for_threads(rescale, state) + thread_sums(p)
    return p, SoftmaxState(row_max, sums, state.score_max), [each * rescale[:, None] for each in acc]


@gluon.jit
def lagging_softmax_block(
    scores: gl.tensor, state: SoftmaxState, acc: gl.tuple, call: Call
) -> tuple[gl.tensor, SoftmaxState, gl.tuple]:
    """Moves `row_max` only in the rows whose P would be too large, so that no row depends on its neighbours."""
    block_max = gl.max(gl.max(by_thread(scores), 1), 2)
    row_max, sums, score_max = state.row_max, state.sums, gl.maximum(state.score_max, block_max)
    overflows = _p_max_log2(block_max, state, call) > P_LIMIT_LOG2
    if warp_any(overflows, scores.shape[0] // (8 * gl.num_warps())):
        moves = _for_rows(gl.max(overflows.to(gl.int32), 1), state) != 0
        row_max = gl.where(
            moves, updated_row_max(_for_rows(gl.max(block_max, 1), state), row_max, call.scaling, 0.0), row_max
        )
        rescale = rescale_factor(row_max, state.row_max, call.scaling)
        sums, acc = sums * _for_threads(rescale, state), [each * rescale[:, None] for each in acc]
        score_max = gl.where(_for_threads(moves, state), block_max, score_max)
    p = exp2_scores(scores, row_max, call.scaling)
    return p, SoftmaxState(row_max, sums + thread_sums(p), score_max), acc


@gluon.jit
def row_sum(state: SoftmaxState) -> gl.tensor:
    return _for_rows(gl.sum(state.sums, 1), state)


@gluon.jit
def lag_correction(state: SoftmaxState, call: Call, DTYPE: gl.constexpr) -> gl.tensor:
    """Returns each row's `rounding_correction`. A thread without a P gets a power of two, which rounds exactly."""
    p_max = gl.maximum(gl.exp2(_p_max_log2(state.score_max, state, call)), 1.0 / P_LIMIT)
    return _for_rows(rounding_correction(p_max, state.sums, DTYPE), state)
