"""Joining the results of attention over disjoint sets of keys, by their log-sum-exps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def shares_and_total(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax and the log-sum-exp along the first dimension. Nothing but -inf gives no NaN, also in a gradient."""
    empty = (logits == -math.inf).all(0)
    logits = logits.masked_fill(empty, 0)
    return logits.softmax(0).masked_fill(empty, 0), logits.logsumexp(0).masked_fill(empty, -math.inf)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp over all parts. One with an infinite log-sum-exp is left out."""
    logits = torch.stack(list(lses))
    empty = logits.isinf()
    shares, lse = shares_and_total(logits.masked_fill(empty, -math.inf))
    total = outs[0].new_zeros((), dtype=lse.dtype)
    for out, share, is_empty in zip(outs, shares.mT[..., None], empty.mT[..., None], strict=True):
        total = total + out.masked_fill(is_empty, 0) * share
    return total.to(outs[0].dtype), lse
