"""The entry point `merge_attentions`. It checks its arguments, and `ops.merge` computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.merge import merge
from . import checks


def _parts(name: str, parts: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if isinstance(parts, Tensor) and parts.dim():
        parts = parts.unbind()
    if not isinstance(parts, (list, tuple)):
        raise TypeError(f"{name} must be a list of tensors or their stack, got {type(parts).__name__}")
    checks.dense(**{f"{name}[{index}]": part for index, part in enumerate(parts)})
    return list(parts)


def _check(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}; they need as many, and at least one")
    first = outs[0]
    if first.dim() not in (3, 4):
        raise ValueError(f"outs[0] has shape {tuple(first.shape)}; it must be (B, L, H, D) or (total, H, D)")
    if not first.is_floating_point():
        raise TypeError(f"outs[0] has dtype {first.dtype}; it must be a floating-point one")
    *batch, rows, heads, _ = first.shape
    lse_dtype = torch.promote_types(first.dtype, torch.float32)
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        checks.matches(f"outs[{index}]", out, first.shape, first.dtype, first.device)
        checks.matches(f"lses[{index}]", lse, (*batch, heads, rows), lse_dtype, first.device)


def merge_attentions(outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp over all keys, from those of `attention` over disjoint parts of them.

    Outputs are `(B, L, H, D)` or `(total, H, D)`, with log-sum-exps `(B, H, L)` or `(H, total)`; both get gradients.
    A part whose log-sum-exp is infinite, of either sign, saw nothing and is left out. Give sinks to one part only.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    _check(outs, lses)
    return merge(outs, lses)
