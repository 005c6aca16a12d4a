"""Measuring a job's cold start: what its first steps cost beyond steady ones, in a process with an empty cache."""

import os
import tempfile
from dataclasses import dataclass

import torch

from ... import enable, stats
from ...ops.plan import UNTUNED
from ...runtime.workers import CRASHES, Failure, Worker
from ..simulation import restrict_pytorch
from .first_call import compiled_kernels
from .job_rows import JOB_ROWS
from .jobs import JobRow
from .runners import TIMEOUT, call_at_once, describe_error, fallback_note, use_unnamed_locks
from .timing import COLD, OURS, Result, wall_seconds


@dataclass(frozen=True)
class ColdRow:
    job: JobRow

    @property
    def name(self) -> str:
        return self.job.name.replace("job", COLD, 1)

    def empty_result(self) -> Result:
        return Result(self.name, COLD, section=COLD)

    def shrunk(self) -> "ColdRow":
        return ColdRow(self.job.shrunk())


COLD_ROWS = tuple(map(ColdRow, JOB_ROWS))


def _first_steps(row: ColdRow, device: torch.device) -> Result:
    restrict_pytorch()
    torch.manual_seed(0)
    job = row.job.build(device)
    batches = [*job.steady, *job.fresh]
    # Stock's steps pay for what is not ours: cuBLAS, PyTorch's kernels, the allocator's memory and Inductor.
    job.step_seconds(batches)
    enabling = wall_seconds(enable, device)
    with compiled_kernels() as kernels:
        first = [job.step_seconds([batch]) for batch in batches]
    steady = [job.step_seconds([batch]) for batch in batches]
    stalls = [max(cold - warm, 0.0) for cold, warm in zip(first, steady, strict=True)]

    result = row.empty_result()
    fallbacks = fallback_note()
    if not stats().handled and UNTUNED.label not in stats().reasons:
        result.mark_wrong(OURS, filter(None, ("no call ran on our kernels", fallbacks)))
        return result
    result.seconds[OURS], result.longest_stall = enabling + sum(stalls), max(stalls[1:], default=0.0)
    result.compilations[OURS] = len(kernels)
    if fallbacks:
        result.notes[OURS] = fallbacks
    return result


@dataclass(frozen=True)
class ColdProcess:
    """Runs one job in a worker process, with Triton's cache in a folder of its own."""

    cache: str

    def measure(self, row: ColdRow, device: torch.device) -> Result | Failure:
        os.environ["TRITON_CACHE_DIR"] = self.cache
        use_unnamed_locks()
        try:
            return _first_steps(row, device)
        except Exception as error:
            return Failure(CRASHES, describe_error(error))


def measure_cold(row: ColdRow, device: torch.device) -> Result:
    result = row.empty_result()
    if note := row.job.missing_packages():
        result.notes[OURS] = note
        return result
    with tempfile.TemporaryDirectory(prefix="gemsattn-bench-") as cache:
        worker = Worker(ColdProcess(cache), TIMEOUT)
        try:
            answer = call_at_once({OURS: worker}, "measure", row, device)[OURS]
        finally:
            worker.stop()
    if not isinstance(answer, Failure):
        return answer
    result.mark_wrong(OURS, [f"it {answer.kind}: {answer.detail}"])
    return result
