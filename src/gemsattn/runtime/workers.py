"""Processes that run jobs, and that are killed and replaced when a job crashes or hangs.

A bad kernel poisons its process's GPU context or blocks in the driver, so a pool of the standard library will not do.
Nor will a `multiprocessing.Process`: the self-check starts inside a user's program, which may be a daemonic process,
and whose main module must not be imported again.
"""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO, Any, NamedTuple

from .failures import gist, is_circumstantial, root_cause

CRASHES, HANGS, NOT_TRIED = "crashes", "hangs", "could not be tried"
EXIT_SECONDS = 10  # for a process that is ending by itself
_MOST_WORKERS = 16
_START_SECONDS = 300  # many processes import PyTorch at once, perhaps from a network drive
# Its arguments are the pipe's descriptor and the parent's path. `-m` would import from the current folder first.
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as workers; workers._serve(int(sys.argv[1]))"

_parent: Connection | None = None


class Failure(NamedTuple):
    kind: str
    detail: str


class _Heartbeat(NamedTuple):
    step: Any


def failure_of(error: Exception, kind: str = CRASHES) -> Failure:
    return Failure(NOT_TRIED if is_circumstantial(error) else kind, gist(root_cause(error)))


def heartbeat(step: Any = None) -> None:
    """Sends the parent a heartbeat, which restarts the job's timeout and may name the step that begins."""
    if _parent is not None:
        _parent.send(_Heartbeat(step))


def _die_with_parent() -> None:
    """Kills this process group once standard input closes, so that a hung kernel cannot outlive a killed parent."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: int) -> None:
    global _parent
    _parent = parent = Connection(descriptor)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        if isinstance(handler := parent.recv(), str):
            handler = pkgutil.resolve_name(handler)
        while True:
            method, args = parent.recv()
            heartbeat()
            try:
                result = getattr(handler, method)(*args)
            except Exception as error:
                result = failure_of(error)
            parent.send(result)


def _import_path() -> list[str]:
    """Returns a path on which a worker finds the packages that this process found, installed or not."""
    home, folders = str(Path(__file__).parents[2]), [*map(str, sys.path)]
    return folders if home in folders else [home, *folders]


class Worker:
    """Calls methods of `handler` in another process. That is an object, which is pickled, or the name of a module.

    A job hangs if it goes `timeout` seconds without a heartbeat. What it prints goes to `output`, or nowhere: a
    compiler that fails prints the whole kernel.
    """

    def __init__(
        self, handler: Any, timeout: float, env: Mapping[str, str] | None = None, output: IO[bytes] | None = None
    ) -> None:
        self._handler, self._timeout, self._env, self._output = handler, timeout, env, output
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._deadline = 0.0
        self.job: tuple[Any, ...] | None = None  # the arguments of the running job
        self.step: Any = None  # from the last heartbeat
        self.exit_status: int | None = None  # of the last process that was stopped

    def start(self) -> Connection:
        if self._child is None:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _MAIN, str(theirs.fileno()), *_import_path()],
                    env=self._env,
                    stdin=subprocess.PIPE,
                    stdout=self._output or subprocess.DEVNULL,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is the parent's to handle, and ptxas dies with this group
                )
            self._child = process, ours
            with contextlib.suppress(ConnectionError):  # `poll` reports the death
                ours.send(self._handler)
        return self._child[1]

    def submit(self, method: str, *args: Any) -> None:
        self.job, self._deadline = args, time.monotonic() + _START_SECONDS
        with contextlib.suppress(ConnectionError):
            self.start().send((method, args))

    def stop(self, grace: float = 0) -> None:
        """Kills the process and its children, after `grace` seconds to exit in. The next job starts a new one."""
        if self._child is None:
            return
        process, connection = self._child
        connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self._child = self.job = None
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold even a killed process
            process.communicate(timeout=self._timeout)
        self.exit_status = process.returncode

    def poll(self) -> tuple[Any] | None:
        """Returns the job's result or its `Failure` in a tuple, or `None` while the job runs."""
        connection = self.start()
        # Children that it forked keep the pipe open after its death.
        has_died = self._child is not None and self._child[0].poll() is not None
        try:
            while connection.poll():
                self._deadline = time.monotonic() + self._timeout
                if isinstance(message := connection.recv(), _Heartbeat):
                    self.step = message.step
                    continue
                self.job = None
                if isinstance(message, Failure):
                    self.stop()
                return (message,)
        except (EOFError, ConnectionError):
            has_died = True
        if has_died:
            self.stop(EXIT_SECONDS)
            return (Failure(CRASHES, f"its process ended with status {self.exit_status}"),)
        if time.monotonic() > self._deadline:
            self.stop()
            return (Failure(HANGS, f"no progress for {self._timeout:g} s"),)
        return None


def finished(workers: Iterable[Worker], seconds: float) -> list[tuple[Worker, tuple[Any, ...], Any]]:
    """Waits up to `seconds` for a job to end. Returns the worker, the arguments and the result of each that has."""
    busy, until = {worker: worker.job for worker in workers if worker.job is not None}, time.monotonic() + seconds
    while True:
        wait([worker.start() for worker in busy], max(until - time.monotonic(), 0))
        ended = [(worker, job, answer[0]) for worker, job in busy.items() if (answer := worker.poll()) is not None]
        if ended or time.monotonic() >= until:
            return ended


def spare_cores() -> int:
    return max(1, min(len(os.sched_getaffinity(0)) - 1, _MOST_WORKERS))


def in_workers(
    handler: Any, method: str, jobs: Sequence[Any], processes: int, timeout: float
) -> Iterator[tuple[Any, Any]]:
    """Calls a method with each job, in that many processes. Yields each job with its result or its `Failure`."""
    waiting, workers = list(jobs), [Worker(handler, timeout) for _ in range(min(processes, len(jobs)))]
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.stop)
        while (workers and waiting) or any(worker.job is not None for worker in workers):
            for worker in workers:
                if worker.job is None and waiting:
                    worker.submit(method, waiting.pop(0))
            yield from ((job, result) for _, (job,), result in finished(workers, 1))
