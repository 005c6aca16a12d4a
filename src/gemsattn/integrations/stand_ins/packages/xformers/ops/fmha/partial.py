"""Gives `memory_efficient_attention_partial` the default dtype that it has in xformers."""

import torch
from torch import Tensor

from gemsattn import fmha
from gemsattn.core.params import output_dtype as natural_dtype
from gemsattn.fmha.common import Bias

from . import triton_splitk


def _is_split_k(op: object) -> bool:
    forward = op[0] if isinstance(op, (tuple, list)) and op else op
    return isinstance(forward, type) and issubclass(forward, triton_splitk.FwOp)


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: fmha.AttentionOp | type[fmha.FwOp] | None = None,
    output_dtype: torch.dtype | None = None,
    _allow_backward: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp on a part of the keys, for `merge_attentions`.

    By default the output has the query's dtype, which the next layer expects. With `triton_splitk.FwOp` it is float32.
    """
    # Any other query is left for `fmha` to refuse.
    if output_dtype is None and not _is_split_k(op) and isinstance(query, Tensor) and query.is_floating_point():
        output_dtype = natural_dtype(query)
    return fmha.memory_efficient_attention_partial(
        query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype, _allow_backward=_allow_backward
    )
