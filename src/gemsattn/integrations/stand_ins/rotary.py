"""flash-attn's rotary embedding of a batch or of packed sequences, in plain PyTorch."""

import math

import torch
from torch import Tensor

from ...api import checks
from .positions import sequences_and_positions


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair `(a, b)` of the last dim into `(-b, a)`. Pairs are neighbours, or else half that dim apart."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates the first R dims of x `(B, L, H, D)` by `cos` and `sin`, which are `(L, R / 2)` or `(B, L, R / 2)`."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos rotates {width} dims, but a head has {x.shape[-1]}")
    cos, sin = (torch.stack((each, each), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for each in (cos, sin))
    rotated = x[..., :width] * cos + rotate_half(x[..., :width], interleaved) * sin
    return rotated if width == x.shape[-1] else torch.cat((rotated, x[..., width:]), -1)


def _look_up(table: Tensor, positions: Tensor) -> Tensor:
    """Returns a table's rows, with NaN for those that it lacks, since only the device knows the positions."""
    clamped = positions.clamp(0, table.shape[0] - 1)
    return table[clamped].masked_fill((clamped != positions).unsqueeze(-1), math.nan)


def _cos_and_sin(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the tables' rows for the tokens of x."""
    batch = x.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(offsets, Tensor) and offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets has shape {tuple(offsets.shape)}; it must be ({batch},)")
    if cu_seqlens is not None:
        sequences, positions = sequences_and_positions("cu_seqlens", cu_seqlens, x.shape[0])
        is_outside = (positions < 0).unsqueeze(-1)
        positions = positions + (offsets[sequences] if isinstance(offsets, Tensor) else offsets)
        return _look_up(cos, positions).masked_fill(is_outside, 1), _look_up(sin, positions).masked_fill(is_outside, 0)
    if isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        return _look_up(cos, positions), _look_up(sin, positions)
    end = offsets + x.shape[1]
    if offsets < 0 or end > cos.shape[0]:
        raise ValueError(f"cos has {cos.shape[0]} rows, but x has the positions from {offsets} to {end - 1}")
    return cos[offsets:end], sin[offsets:end]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first R dims of x `(B, L, H, D)`, or `(total, H, D)` with `cu_seqlens`. Autograd does not see it.

    `cos` and `sin` are `(positions, R / 2)`, and sequence b starts at position `seqlen_offsets[b]`. `conjugate` rotates
    backwards. It computes in float32 and rounds once. `max_seqlen` only sizes the original's grid, and is not needed.
    """
    checks.dense(x=x, cos=cos)
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, L, H, D), or (total, H, D) with cu_seqlens")
    if cos.dim() != 2 or cos.shape[0] == 0:
        raise ValueError(f"cos has shape {tuple(cos.shape)}; it must be (positions, rotary dims / 2)")
    checks.matches("sin", sin, cos.shape, cos.dtype, x.device)
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (rows.to(wide) for rows in _cos_and_sin(x, cos.detach(), sin.detach(), seqlen_offsets, cu_seqlens))
    rotated = apply_rotary_emb_torch(x.detach(), cos, -sin if conjugate else sin, interleaved)
    if not inplace:
        # Dynamo in torch 2.11 loses the gradient of an autograd function that ends in a cast which does nothing.
        return rotated if rotated.dtype == x.dtype else rotated.to(x.dtype)
    # Clients rotate the views that `unbind` and `split` return, whose versions autograd does not allow to change.
    x.data.copy_(rotated)
    return x
