"""The two worker processes of a comparison by the wall clock: one without hooks for stock PyTorch, one for gemsattn."""

import contextlib
import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import disable, enable, reset_stats, stand_in, stats
from ...ops.plan import UNTUNED
from ...runtime.workers import CRASHES, Failure, Worker, failure_of, finished
from ..simulation import restrict_pytorch
from .timing import NO_CUDNN, OURS

TIMEOUT = 300  # seconds
# Cores differ in speed, so both processes are timed on the same ones: enough for Python, autograd and the driver.
_TIMED_CORES = 3
_FRAMES, _MESSAGE_LENGTH = 25, 600  # of an error in a note


class Workload(Protocol):
    def outputs(self) -> list[Tensor]:
        """Returns results that depend on the seed alone, for comparing the two processes."""

    def warm_up(self) -> None:
        """Runs the work untimed, so that its kernels are compiled and its plans cached."""

    def seconds(self, timed: str) -> float:
        """Times one round of the pass, and returns the seconds of a step or a call."""


class Prepared(NamedTuple):
    outputs: list[numpy.ndarray[Any, Any]]  # a tensor would travel through shared memory
    passes: int  # of the warm-up that ran on our kernels, through a hook or a stand-in
    is_untuned: bool = False  # calls were handed back for want of a measured table


class Raised(NamedTuple):
    """Reports an exception after which the process can go on. After a `Failure` the process is replaced."""

    detail: str


def describe_error(error: Exception) -> str:
    """Returns the message, the innermost frames and the root cause, since nothing that a worker prints is seen."""
    frames = traceback.extract_tb(error.__traceback__, -_FRAMES)
    places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames)
    note = f"{type(error).__name__}: {str(error).strip()[:_MESSAGE_LENGTH]}\n  at {places}"
    cause = failure_of(error).detail
    return note if cause in note else f"{note}\n  caused by {cause}"


def call_at_once(workers: Mapping[str, Worker], method: str, *args: Any) -> dict[str, Any]:
    """Calls the method in all the workers concurrently, and sleeps until the last has answered."""
    for worker in workers.values():
        worker.submit(method, *args)
    answers: dict[Worker, Any] = {}
    while len(answers) < len(workers):
        answers.update((worker, answer) for worker, _, answer in finished(workers.values(), 1))
    return {name: answers[worker] for name, worker in workers.items()}


def use_unnamed_locks() -> None:
    """Keeps a worker from naming its locks, such as tqdm's, which Python would report as leaked once it is killed."""
    multiprocessing.set_start_method("fork", force=True)


def _move_threads(cores: Collection[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def _backends(name: str) -> contextlib.AbstractContextManager[object]:
    if name != NO_CUDNN:
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class Runner:
    """Runs one row's workload at a time in a worker process. Only the runner named `OURS` calls `enable()`."""

    _workload: Workload | None = None

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device, self._cores = name, device, sorted(os.sched_getaffinity(0))

    def attempt(self, method: str, *args: Any) -> Any:
        """Calls a method, and keeps the process after an exception unless the GPU's context is lost."""
        try:
            return getattr(self, method)(*args)
        except Exception as error:
            detail = describe_error(error)
        try:
            torch.get_device_module(self._device).synchronize()
        except RuntimeError:
            return Failure(CRASHES, detail)
        self.release()
        return Raised(detail)

    def prepare(self, build: Callable[[torch.device], Workload], baselines: Sequence[str], disabled: bool) -> Prepared:
        """Builds the workload, warms it up, and pins the process to the cores on which it is timed."""
        use_unnamed_locks()
        restrict_pytorch()
        _move_threads(self._cores)
        if self._name == OURS:
            stand_in("flash_attn")  # for any row, since it is too late once an earlier one has imported its model
            enable()
            if disabled:
                disable()
        torch.manual_seed(0)
        self._workload = workload = build(self._device)
        names = [OURS] if self._name == OURS else baselines
        with _backends(names[0]):
            outputs = [tensor.detach().float().cpu().numpy() for tensor in workload.outputs()]
        reset_stats()
        for name in names:
            with _backends(name):
                workload.warm_up()
        torch.get_device_module(self._device).synchronize()
        _move_threads(self._cores[-_TIMED_CORES:])
        return Prepared(outputs, sum(stats().kernels.values()), UNTUNED.label in stats().reasons)

    def seconds(self, name: str, timed: str) -> float:
        assert self._workload is not None
        with _backends(name):
            return self._workload.seconds(timed)

    def release(self) -> str | None:
        """Frees the workload's memory, and returns the note on its fallbacks if it had any."""
        self._workload = None
        gc.collect()
        torch.cuda.empty_cache()
        return fallback_note()


def fallback_note() -> str | None:
    """Says which calls of this process fell back to PyTorch since its counters were reset, if any did."""
    counts = stats()
    if not counts.fallbacks:
        return None
    reasons = ", ".join(f"{reason} ({calls})" for reason, calls in counts.reasons.items())
    return f"{counts.fallbacks} of {counts.fallbacks + counts.handled} calls fell back: {reasons}"
