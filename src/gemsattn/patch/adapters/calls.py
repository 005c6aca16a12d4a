"""What an adapter makes of a call, and the random state that ops pass from their forward to their backward."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.params import BwdParams, FwdParams

Allocator = Callable[[Tensor, Tensor], Tensor]
OUR_OFFSET = -1  # no generator of PyTorch's has it


class ForwardCall(NamedTuple):
    params: FwdParams
    unsupported: Collection[str]
    allocate_out: Allocator
    package: Callable[[Tensor, Tensor, Tensor | None], tuple[Any, ...]]  # from out, lse and seed to the op's results
    has_extras: bool = False  # ALiBi slopes or used lengths, which the backward op does not receive


class BackwardCall(NamedTuple):
    params: BwdParams
    unsupported: Collection[str]
    allocate: Allocator
    offset: Tensor | None = None  # of the generator, with dropout
    wants_dbias: bool | None = None  # None if the op has no such result
    may_lack_extras: bool = False
    package: Callable[[Tensor], Tensor] = lambda gradient: gradient  # to the op's layout


class Leaf(NamedTuple):
    forward_op: str
    forward: Callable[..., ForwardCall]
    backward_op: str
    backward: Callable[..., BackwardCall]


def rng_results(
    q: Tensor, seed: Tensor | None, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.int64
) -> tuple[Tensor, Tensor]:
    """The seed and the offset: in a scalar each, or together in the first result."""
    if seed is None:
        return q.new_empty(shape, dtype=dtype), q.new_empty((), dtype=dtype)
    offset = torch.full_like(seed, OUR_OFFSET)
    return torch.stack((seed, offset)).view(dtype) if shape else seed, offset.view(dtype)


def flash_rng_results(q: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    return rng_results(q, seed) if torch.version.hip else rng_results(q, seed, (2,), torch.uint64)


def seed_and_offset(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    return first.view(torch.int64).unbind() if first.dim() else (first, second)
