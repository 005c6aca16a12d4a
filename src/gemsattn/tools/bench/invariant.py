"""Measuring a forward under `batch_invariant` against our default one."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ... import batch_invariant
from .calls import faults, first_line, make_inputs, timed_call
from .deterministic import DEFAULT
from .implementations import IMPLEMENTATIONS, Attention
from .rows import ROWS, CallRow
from .timing import OURS, Call, Result, gpu_seconds, median_seconds


@dataclass(frozen=True)
class InvariantRow:
    call: CallRow

    @property
    def name(self) -> str:
        return self.call.name

    def shrunk(self) -> "InvariantRow":
        return InvariantRow(self.call.shrunk())


INVARIANT_ROWS = tuple(
    InvariantRow(replace(row, name=f"invariant-{row.name}", passes=("forward",)))
    for row in ROWS
    if isinstance(row, CallRow) and row.name in ("llama-train", "decode-1", "decode-64")
)


def _switched(sdpa: Attention, is_invariant: bool, *qkv: Tensor) -> Tensor:
    with batch_invariant(is_invariant):
        return sdpa(*qkv)


def measure_invariant(row: InvariantRow, device: torch.device, rounds: int) -> Result:
    torch.manual_seed(0)
    inputs, sdpa = make_inputs(row.call, device), IMPLEMENTATIONS[OURS](row.call, None)
    assert sdpa is not None
    result = Result(row.name, "forward", flops=row.call.flops("forward"), baseline=DEFAULT)
    calls: dict[str, Call] = {}
    for name in (DEFAULT, OURS):
        attend = functools.partial(_switched, sdpa.attend, name == OURS)
        try:
            if found := faults(attend, row.call, inputs, with_gradients=False):
                result.mark_wrong(name, found)
            else:
                calls[name] = timed_call(attend, inputs, "forward")
        except NotImplementedError as error:
            result.notes[name] = first_line(error)
    result.seconds = median_seconds(calls, gpu_seconds, device, rounds)
    return result
