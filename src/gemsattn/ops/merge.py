"""Joins the results of attention over disjoint sets of keys, by their log-sum-exps. `api.merging` checks them first."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def softmax_and_lse(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the softmax and the log-sum-exp along the first dimension.

    Logits that are all -inf give no NaN, also in a gradient.
    """
    empty = (logits == -math.inf).all(0)
    logits = logits.masked_fill(empty, 0)
    return logits.softmax(0).masked_fill(empty, 0), logits.logsumexp(0).masked_fill(empty, -math.inf)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp over all parts. A part with an infinite log-sum-exp is left out."""
    logits = torch.stack(list(lses))
    empty = logits.isinf()
    weights, lse = softmax_and_lse(logits.masked_fill(empty, -math.inf))
    merged = outs[0].new_zeros((), dtype=lse.dtype)
    for out, weight, is_empty in zip(outs, weights.mT[..., None], empty.mT[..., None], strict=True):
        merged = merged + out.masked_fill(is_empty, 0) * weight
    return merged.to(outs[0].dtype), lse
