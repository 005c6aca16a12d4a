"""`merge_attentions` in xformers' layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..api import checks, merging
from .heads import head_shape, with_flat_heads
from .translation import check_output_dtype


def _parts(name: str, split: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(split, (Tensor, Sequence)) or (isinstance(split, Tensor) and split.dim() == 0):
        raise TypeError(f"{name} must be a sequence of tensors, or such a sequence stacked")
    parts = list(split.unbind() if isinstance(split, Tensor) else split)
    for part in parts:
        checks.dense(**{f"each part of {name}": part})
        if not part.is_floating_point():
            raise TypeError(f"{name} has dtype {part.dtype}; it must be a floating-point one")
    return parts


def _check_shapes(outs: list[Tensor], lses: list[Tensor]) -> None:
    if len(outs) != len(lses) or not outs:
        raise ValueError(f"attn_split has {len(outs)} parts and lse_split {len(lses)}; they need as many, and not 0")
    first = outs[0]
    if first.dim() not in (3, 4, 5) or any(out.shape != first.shape for out in outs):
        shapes = [tuple(out.shape) for out in outs]
        raise ValueError(f"attn_split has parts of shapes {shapes}; they must have one BMK, BMHK or BMGHK shape")
    expected = (first.shape[0], *head_shape(first), first.shape[1])
    if any(lse.shape != expected for lse in lses):
        raise ValueError(f"lse_split has parts of shapes {[tuple(lse.shape) for lse in lses]}; they must be {expected}")


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Merges the results of `memory_efficient_attention_partial` on disjoint keys into attention on all keys.

    The log-sum-exp comes second, or `None` without `write_lse`. Both have gradients.
    """
    check_output_dtype(output_dtype)
    write_lse = checks.flag("write_lse", write_lse)
    outs, lses = _parts("attn_split", attn_split), _parts("lse_split", lse_split)
    _check_shapes(outs, lses)
    dtype = output_dtype or outs[0].dtype
    wide = torch.promote_types(outs[0].dtype, dtype)  # a wider output is not rounded to the parts' dtype first
    out, lse = merging.merge_attentions(
        [with_flat_heads(out).to(wide) for out in outs],
        [lse.flatten(1, -2).to(torch.promote_types(wide, torch.float32)) for lse in lses],
    )
    return out.reshape(outs[0].shape).to(dtype), lse.reshape(lses[0].shape).to(lses[0].dtype) if write_lse else None
