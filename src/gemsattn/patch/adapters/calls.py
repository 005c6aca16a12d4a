"""What an adapter makes of a call, and the random state that ops pass from their forward to their backward."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api import sdpa
from ...core.params import BwdParams, FwdParams

NAMES = sdpa.NAMES._replace(query_offsets="cum_seq_q", key_offsets="cum_seq_k", max_queries="max_q", max_keys="max_k")
Allocator = Callable[[Tensor, Tensor], Tensor]
OUR_OFFSET = -1  # no generator of PyTorch's has it


class Examples(NamedTuple):
    """Holds a forward op's results, uninitialised. Every call of the same layout gets tensors like these."""

    values: tuple[Any, ...]  # the output and the log-sum-exp come first
    out: Tensor  # the kernels' views of those two
    lse: Tensor | None
    rng: int = 2  # where the two values of the random state begin


class ForwardCall(NamedTuple):
    """Describes a call of a forward op. `unsupported` names the arguments that make it fall back."""

    params: FwdParams
    unsupported: Collection[str]
    results: Callable[[], Examples]
    expects_backward: bool


class BackwardCall(NamedTuple):
    """Describes a call of a backward op. `allocate` makes a gradient with the strides that the op must return."""

    params: BwdParams
    unsupported: Collection[str]
    allocate: Allocator
    offset: Tensor | None = None  # of the generator, with dropout
    wants_dbias: bool | None = None  # None if the op has no such result
    may_lack_extras: bool = False
    package: Callable[[Tensor], Tensor] = lambda gradient: gradient  # to the op's layout


class FusedOp(NamedTuple):
    """Names one of PyTorch's fused attention ops and its backward, each with its adapter."""

    forward_op: str
    forward: Callable[..., ForwardCall]
    backward_op: str
    backward: Callable[..., BackwardCall]


def empty_lse(q: Tensor, rows: int | None = None) -> Tensor:
    return q.new_empty((*q.shape[:2], q.shape[2] if rows is None else rows), dtype=torch.float32)


def empty_rng(q: Tensor, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    """Allocates the seed and the offset: in a scalar each, or together in the first result."""
    return q.new_empty(shape, dtype=dtype), q.new_empty((), dtype=dtype)


def empty_flash_rng(q: Tensor) -> tuple[Tensor, Tensor]:
    return empty_rng(q) if torch.version.hip else empty_rng(q, (2,), torch.uint64)


def seed_and_offset(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    return first.view(torch.int64).unbind() if first.dim() else (first, second)
