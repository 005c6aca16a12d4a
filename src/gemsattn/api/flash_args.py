"""What FlashAttention's C++ and Python APIs share: `(B, L, H, D)` tensors and a bottom-right diagonal."""

import numbers

import torch
from torch import Tensor

from ..ops.params import Dropout, FwdParams, Masking, Scoring, scale_or_default
from ..ops.support import MAX_LENGTH, Names, objections, rank_objection, refuse
from . import checks


def swap_heads_and_rows(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2)


def _window_side(width: int) -> int | None:
    if not isinstance(width, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"window_size must hold integers, -1 for an open side; got {width!r}")
    return None if width < 0 else min(int(width), MAX_LENGTH)


def translate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    names: Names,
    *,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> FwdParams:
    """The description of a call that our kernels can run; raises otherwise."""
    checks.dense(q=q, k=k, v=v)
    refuse([rank_objection(name, tensor) for name, tensor in (("q", q), ("k", k), ("v", v)) if tensor.dim() != 4])
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    if not checks.number("softcap", softcap) >= 0:
        raise ValueError(f"softcap must be 0 (off) or positive, got {softcap}")
    scale = scale_or_default(None if softmax_scale is None else checks.number(names.scale, softmax_scale), q)
    left, right = _window_side(window_size[0]), _window_side(window_size[1])
    dropout_p = checks.number(names.dropout, dropout_p)
    params = FwdParams(
        swap_heads_and_rows(q),
        swap_heads_and_rows(k),
        swap_heads_and_rows(v),
        Scoring(scale, softcap=softcap or None, alibi_slopes=alibi_slopes),
        Masking(left, 0 if checks.flag(names.causal, causal) else right),
        Dropout(dropout_p) if dropout_p else None,
    )
    refuse(objections(params, names))
    return params
