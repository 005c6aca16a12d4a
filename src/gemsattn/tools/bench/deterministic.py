"""Measuring the deterministic backward against our default one."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...api.attention import attention
from .calls import BoundCall, Inputs, faults, make_inputs, output_and_grads, time_passes
from .implementations import Attention
from .rows import CallRow, grid_row
from .timing import OURS, Result

DEFAULT = "our default"


@dataclass(frozen=True)
class DeterministicRow:
    call: CallRow

    @property
    def name(self) -> str:
        return self.call.name

    def shrunk(self) -> "DeterministicRow":
        return DeterministicRow(self.call.shrunk())


DETERMINISTIC_ROWS = tuple(
    DeterministicRow(replace(grid_row(dim, 4096, causal), name=f"deterministic-{dim}-4k" + "-causal" * causal))
    for dim in (64, 128)
    for causal in (False, True)
)


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)


def _faults(row: CallRow, attend: Attention, inputs: Inputs) -> list[str]:
    if found := faults(attend, row, inputs, with_gradients=True):
        return found
    first, second = (output_and_grads(attend, inputs, with_gradients=True) for _ in range(2))
    return [] if all(map(torch.equal, first, second)) else ["two runs differ"]


def measure_deterministic(row: DeterministicRow, device: torch.device, rounds: int) -> list[Result]:
    torch.manual_seed(0)
    call, inputs = row.call, make_inputs(row.call, device)
    bound_calls = {
        name: BoundCall(functools.partial(_attend, causal=call.causal, deterministic=name == OURS), inputs)
        for name in (DEFAULT, OURS)
    }
    results = [Result(row.name, "backward", flops=call.flops("backward"), baseline=DEFAULT)]
    return time_passes(results, bound_calls, functools.partial(_faults, call), device, rounds)
