"""Filling Triton's cache on disk with the rows' kernels, in many processes, before anything is timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import batch_invariant
from ...api import flex
from ...api.mods import trace_mods
from ...api.sdpa import translate
from ...core.params import FwdParams
from ...ops.dry_run import Compiled, compile_pass
from ...runtime.device import Device
from ...runtime.workers import in_workers, spare_cores
from .calls import make_inputs
from .deterministic import DeterministicRow
from .flex import bind, flex_inputs
from .flex_rows import OUR_SDPA, FlexHostRow, FlexRow
from .forward_mode import JvpRow
from .invariant import InvariantRow
from .rows import CallRow
from .selection import Row
from .sweep import SweepRow

TIMEOUT = 180  # seconds
_JOBS_PER_WORKER = 5  # for fewer, starting it costs more than it saves


def _flex_params(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any) -> FwdParams:
    return flex.translate(q, k, v, trace_mods(q, score_mod, None, block_mask), None, False)[0]


class CompileJob(NamedTuple):
    row: CallRow | FlexRow
    direction: str
    deterministic: bool = False
    is_invariant: bool = False

    def params(self) -> FwdParams:
        row, meta = self.row, torch.device("meta")
        if isinstance(row, FlexRow):
            leaves = (tensor.requires_grad_(self.direction == "backward") for tensor in flex_inputs(row, meta).qkv)
            return bind(_flex_params, row, meta)(*leaves)
        (q, k, v), _, mask = make_inputs(row, meta)
        return translate(q, k, v, mask, row.dropout, row.causal, None, True).params


def jobs_for(rows: Sequence[Row]) -> list[CompileJob]:
    """Returns the passes to compile for the rows that are one dense call, with or without functions.

    The backwards take longest, and so come first.
    """
    flexes = [
        row.flex if isinstance(row, FlexHostRow) else row for row in rows if isinstance(row, FlexRow | FlexHostRow)
    ]
    wrapped = [row.call for row in rows if isinstance(row, SweepRow | DeterministicRow | InvariantRow | JvpRow)]
    calls = [row for row in rows if isinstance(row, CallRow)] + wrapped
    calls += [row.call for row in flexes if row.baseline == OUR_SDPA]
    return [
        *(CompileJob(row.call, "backward", deterministic=True) for row in rows if isinstance(row, DeterministicRow)),
        *(CompileJob(row, "backward") for row in flexes if row.call.passes != ("forward",)),
        *(CompileJob(call, "backward") for call in calls if call.passes != ("forward",)),
        *(CompileJob(row, "forward") for row in flexes),
        *(CompileJob(call, "forward") for call in calls),
        *(CompileJob(row.call, "forward", is_invariant=True) for row in rows if isinstance(row, InvariantRow)),
    ]


@dataclass(frozen=True)
class Compiler:
    device: Device

    def compile(self, job: CompileJob) -> bool:
        """Compiles the pass, and says whether a kernel takes the call."""
        with batch_invariant(job.is_invariant):
            outcome = compile_pass(job.params(), job.direction, job.deterministic, device=self.device)
        return isinstance(outcome, Compiled)


def worker_count(jobs: int, asked: int | None) -> int:
    if asked is not None:
        return min(asked, jobs)
    count = min(spare_cores(), jobs // _JOBS_PER_WORKER)
    return count if count > 1 else 0


def precompile(rows: Sequence[Row], device: Device | None, processes: int | None = None) -> Iterator[str]:
    """Yields its progress. What fails here is compiled again by its row, which reports the error."""
    if device is None or device.target is None:
        return
    jobs, compiler = jobs_for(rows), Compiler(replace(device, cuda_index=None))
    for done, _ in enumerate(in_workers(compiler, "compile", jobs, worker_count(len(jobs), processes), TIMEOUT), 1):
        yield f"compiling, {done} of {len(jobs)} passes"
