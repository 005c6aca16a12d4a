"""A softmax whose `row_max` lags behind the row's maximum, so that the accumulator is seldom rescaled.

`row_max` moves only when a P would exceed `P_LIMIT`. A row's largest P is then not 1, and its rounding error would add
a third to the error of a peaked row. So each of a row's four threads notes its largest P, and `rounding_correction`
divides the error out in the end. The tiles here are a tensor core's accumulators.
"""

import triton
import triton.language as tl

from .tiles import round_to

P_LIMIT_LOG2 = tl.constexpr(14.0)  # float16 ends below 2 ** 16
P_LIMIT = tl.constexpr(2.0**P_LIMIT_LOG2.value)
# A thread's other P are taken to be this share of its largest. From 0.1 to 0.25 the errors hardly differ.
TYPICAL_P_RATIO = tl.constexpr(0.125)


@triton.jit
def by_thread(block: tl.tensor) -> tl.tensor:
    """Views a block so that axis 2 runs over a row's four threads. Reducing axes 1 and 3 takes no shuffle."""
    return block.reshape([block.shape[0], block.shape[1] // 8, 4, 2])


@triton.jit
def thread_sums(p: tl.tensor) -> tl.tensor:
    """Returns each thread's share of the row sums.

    It adds along the row first. Summed in pairs, P waits longer in registers, and ptxas spills.
    """
    return tl.sum(tl.sum(by_thread(p), 1), 2)


@triton.jit
def rounding_correction(p_max: tl.tensor, sums: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the factor for each row that best undoes, by least squares, the rounding of its threads' largest P.

    At any spread of the scores, the RMS error is then within 1.1 of that under an exact maximum.
    """
    excess = tl.sum(p_max * (round_to(p_max, DTYPE).to(tl.float32) - p_max), 1)
    squares = tl.sum(p_max * (p_max + TYPICAL_P_RATIO * (sums - p_max)), 1)
    return 1.0 - excess / squares
