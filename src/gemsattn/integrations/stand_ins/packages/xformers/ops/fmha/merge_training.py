"""Offers xformers' wrappers for training on merged parts. Our partial results have gradients of their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gemsattn.fmha import AttentionOp, FwOp, merge_attentions
from gemsattn.fmha.common import Bias

from .partial import memory_efficient_attention_partial


@dataclass(eq=False)
class Partial:
    """Holds the attention on a part of the keys."""

    _attn: Tensor
    _lse: Tensor

    def is_bmghk(self) -> bool:
        return self._attn.dim() == 5

    def apply(self, fn: Callable[[Tensor], Tensor]) -> "Partial":
        """Rearranges the rows with `fn`, which takes the output's layout and must leave its last dimension alone."""
        lse = fn(self._lse.movedim(-1, 1).unsqueeze(-1))
        return Partial(fn(self._attn), lse.squeeze(-1).movedim(1, -1))

    def do_slice(self, start: int, end: int) -> "Partial":
        """Keeps the queries from `start` to `end`."""
        return Partial(self._attn[:, start:end], self._lse[..., start:end])

    def pad(self, left: int, right: int) -> "Partial":
        """Adds queries that see none of this part's keys."""
        attn = torch.nn.functional.pad(self._attn.movedim(1, -1), (left, right)).movedim(-1, 1)
        return Partial(attn.contiguous(), torch.nn.functional.pad(self._lse, (left, right), value=-math.inf))


def memory_efficient_attention_partial_autograd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | type[FwOp] | None = None,
    output_dtype: torch.dtype | None = None,
) -> Partial:
    """Returns the attention on a part of the keys, for `merge_attentions_autograd`."""
    return Partial(
        *memory_efficient_attention_partial(query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype)
    )


def merge_attentions_autograd(*partials: Partial) -> Tensor:
    """Returns the attention on all the parts' keys, in the parts' dtype."""
    if not partials:
        raise ValueError("partials is empty; it needs a part")
    return merge_attentions([part._attn for part in partials], [part._lse for part in partials])[0]
