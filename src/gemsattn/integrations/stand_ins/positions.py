"""Finds the sequence and the position of each packed row, on the device."""

import torch
from torch import Tensor

from ...api import checks


def sequences_and_positions(name: str, cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Returns the sequence of each of `total` rows, and the row's position in it, which is -1 outside all sequences."""
    checks.dense(**{name: cu_seqlens})
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"{name} has shape {tuple(cu_seqlens.shape)}; it must be (B + 1,), for a B of 1 or more")
    rows = torch.arange(total, device=cu_seqlens.device)
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), rows, right=True)
    is_outside = (rows < cu_seqlens[0]) | (rows >= cu_seqlens[-1])
    return sequences, (rows - cu_seqlens[sequences]).masked_fill(is_outside, -1)
