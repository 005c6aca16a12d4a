"""Processes that run jobs, and that are killed and replaced when a job crashes or hangs.

A bad kernel poisons its process's GPU context or blocks in the driver, so a pool of the standard library will not do.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from .failures import gist, is_circumstantial, root_cause

CRASHES, HANGS, HINDERED = "crashes", "hangs", "could not be tried"
_MOST_WORKERS = 16
_START_SECONDS = 300  # many processes import PyTorch at once, perhaps from a network drive

_parent: Connection | None = None


class Failure(NamedTuple):
    kind: str
    detail: str


def failure_of(error: Exception, kind: str = CRASHES) -> Failure:
    return Failure(HINDERED if is_circumstantial(error) else kind, gist(root_cause(error)))


def beat() -> None:
    """Tells the parent that a long job is getting on."""
    if _parent is not None:
        _parent.send(None)


def _die_with_parent() -> None:
    """A parent that is killed cannot stop its workers, and a kernel that hangs would hold the GPU for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _fall_silent() -> None:
    """A compiler that fails prints the whole kernel, from Python or from C++."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)


def _serve(parent: Connection, servant: Any) -> None:
    global _parent
    _parent = parent
    os.setsid()  # Ctrl-C is the parent's to handle, and ptxas dies with this group
    _fall_silent()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, args = parent.recv()
            beat()
            try:
                result = getattr(servant, method)(*args)
            except Exception as error:
                result = failure_of(error)
            parent.send((result,))


class Worker:
    """Calls methods of its own copy of `servant`. A job hangs if it goes `patience` seconds without a beat."""

    def __init__(self, servant: Any, patience: float) -> None:
        self._servant, self._patience = servant, patience
        self._child: tuple[BaseProcess, Connection] | None = None
        self._deadline = 0.0
        self.job: tuple[Any, ...] | None = None  # the arguments

    def start(self) -> Connection:
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._servant), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
        return self._child[1]

    def submit(self, method: str, *args: Any) -> None:
        self.job, self._deadline = args, time.monotonic() + _START_SECONDS
        with contextlib.suppress(ConnectionError):  # `poll` reports the death
            self.start().send((method, args))

    def stop(self) -> int | None:
        """Returns the exit code. The next job starts a new process."""
        child, self._child, self.job = self._child, None, None
        if child is None:
            return None
        process, connection = child
        with contextlib.suppress(ProcessLookupError):  # it has no group until it has started
            os.killpg(process.pid or 0, signal.SIGKILL)
        process.kill()
        process.join(self._patience)
        connection.close()
        return process.exitcode

    def poll(self) -> tuple[Any] | None:
        """The job's result, or its `Failure`, once there is one."""
        connection = self.start()
        try:
            while connection.poll():
                self._deadline = time.monotonic() + self._patience
                if (answer := connection.recv()) is not None:
                    self.job = None
                    if isinstance(answer[0], Failure):
                        self.stop()
                    return answer
        except (EOFError, ConnectionError):
            return (Failure(CRASHES, f"its process ended with status {self.stop()}"),)
        if time.monotonic() > self._deadline:
            self.stop()
            return (Failure(HANGS, f"no progress for {self._patience:g} s"),)
        return None


def finished(workers: Iterable[Worker], seconds: float) -> list[tuple[Worker, tuple[Any, ...], Any]]:
    """Each worker whose job has ended, with the job's arguments and its result. Waits up to `seconds` for one."""
    busy, until = {worker: worker.job for worker in workers if worker.job is not None}, time.monotonic() + seconds
    while True:
        wait([worker.start() for worker in busy], max(until - time.monotonic(), 0))
        ended = [(worker, job, answer[0]) for worker, job in busy.items() if (answer := worker.poll()) is not None]
        if ended or time.monotonic() >= until:
            return ended


def spare_cores() -> int:
    return max(1, min(len(os.sched_getaffinity(0)) - 1, _MOST_WORKERS))


def in_workers(
    servant: Any, method: str, jobs: Sequence[Any], processes: int, patience: float
) -> Iterator[tuple[Any, Any]]:
    """Calls a method with each job, in that many processes. Yields each job with its result or its `Failure`."""
    waiting, workers = list(jobs), [Worker(servant, patience) for _ in range(min(processes, len(jobs)))]
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.stop)
        while (workers and waiting) or any(worker.job is not None for worker in workers):
            for worker in workers:
                if worker.job is None and waiting:
                    worker.submit(method, waiting.pop(0))
            yield from ((job, result) for _, (job,), result in finished(workers, 1))
