"""The step from a block's scores to their gradient, for the kernels that hold both S and dP."""

import triton
import triton.language as tl

from ..common.call import Call
from ..common.dropout import drop
from ..common.score_mod import ScoreIndex
from ..common.scores import dropout_mask
from ..common.softmax import recompute_p, score_gradient
from .scores import along_queries


@triton.jit
def softmax_backward(
    scores: tl.tensor,
    dp: tl.tensor,
    lse_log2: tl.tensor,
    delta: tl.tensor,
    index: ScoreIndex,
    is_partial: tl.tensor,
    call: Call,
    BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns P after dropout, and the gradient of the scores, given `dp = dout @ v.T`."""
    p = recompute_p(scores, along_queries(lse_log2, BY_KEY), call.scaling, is_partial)
    p_dropped = p
    if call.dropout is not None:
        # As a factor: Triton 3.6 crashes when it changes the layout of booleans for a float32 product.
        factor = drop(1.0, dropout_mask(index, call, BY_KEY))
        p_dropped, dp = p * factor, dp * factor * call.dropout.keep_scale
    return p_dropped, score_gradient(p, dp, along_queries(delta, BY_KEY))
