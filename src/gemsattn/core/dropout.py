"""Dropout's seed, which comes from PyTorch's generator, and the numbers that follow from its probability."""

import torch
from torch import Tensor

from .params import Dropout, FwdParams

DRAWS = 2**16
_SEEDS = 2**63 - 1


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Draws a seed on the device, as any PyTorch op would, so that graph capture, checkpoints and the compiler work."""
    if generator is None:  # the overload that takes one cannot be compiled
        return torch.randint(_SEEDS, (), device=device)
    return torch.randint(_SEEDS, (), device=device, generator=generator)


def draw_seed_into(seed: Tensor) -> None:
    """Draws what `draw_seed` would."""
    seed.random_(0, _SEEDS)


def seeded(params: FwdParams) -> FwdParams:
    """Returns the call with dropout's seed drawn, if it needs one."""
    dropout = params.dropout
    if dropout is None or dropout.seed is not None:
        return params
    return params._replace(dropout=Dropout(dropout.probability, draw_seed(params.q.device)))


def threshold(probability: float) -> int:
    """Returns the 16-bit random number below which an element of P is dropped."""
    return min(round(probability * DRAWS), DRAWS - 1)


def keep_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0
