"""Runs the self-check once for each backend, set of versions and model of GPU, and keeps its result on disk."""

import contextlib
import functools
import hashlib
import json
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import filelock
import torch

from ... import runtime
from ...runtime import tables
from ...runtime.device import Device
from ...runtime.failures import last_line
from ...runtime.files import cache_folder, write_whole
from ...runtime.workers import EXIT_SECONDS, HANGS, Failure, Worker, finished

LOCK_SECONDS = 600.0  # the holder may have been suspended
STEP_SECONDS = 120.0  # a step compiles and runs one pass, which takes some seconds
_HANDLER = f"{__package__}.steps"  # by name, since it imports the planner, which imports this module
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # the first is the OOM killer's
_NOT_INHERITED = ("GEMSATTN_VENDOR", "TRITON_INTERPRET", "PYTHONWARNINGS")
_PACKAGE = Path(__file__).parents[2]

# The versions of Triton and ptxas, and their target, with which a backend's tests have passed on a GPU. Gluon changes
# between versions and ptxas has miscompiled it, so with any others the backend must pass the self-check.
trusted = {
    "ampere": {("3.6", "12.8", 90)},
    "hopper": {("3.6", "12.8", 90)},
}


class Subject(NamedTuple):
    """Names what is checked: a Gluon backend on a model of GPU."""

    backend: str
    gpu_name: str  # a simulation has its own, and so its own result
    capability: int  # of Triton's target, which chooses the ptxas. A simulation's is that of the real GPU

    @classmethod
    def of(cls, backend: str, device: Device) -> "Subject":
        return cls(backend, device.name, device.target.arch)


class CheckResult(NamedTuple):
    failure: str | None
    conclusive: bool = True  # otherwise it says nothing about the Gluon kernels


class Step(NamedTuple):
    name: str
    tests_gluon: bool  # whether a failure in it counts against the Gluon kernels


FIRST_STEP = Step("starting Python", False)


def compilers(capability: int) -> tuple[str, str, int]:
    """Returns the minor version of Triton, the version of its ptxas for a target, and that target."""
    compat = runtime.triton_compat
    return ".".join(compat.version().split(".")[:2]), compat.ptxas_version(capability), capability


def is_trusted(subject: Subject) -> bool:
    return compilers(subject.capability) in trusted[subject.backend]


def _sources() -> list[Path]:
    """Lists the kernels, and all that decides how they are launched."""
    code = [path for layer in ("backends", "core", "ops", "runtime") for path in (_PACKAGE / layer).rglob("*.py")]
    return [*sorted(code), *sorted(tables.SHIPPED.rglob("*.yaml"))]


def fingerprint(subject: Subject) -> str:
    """Returns a hash of all that could change the result."""
    compat = runtime.triton_compat
    versions = compat.version(), compat.ptxas_version(subject.capability), str(torch.__version__)
    digest = hashlib.sha256(repr((*versions, *subject)).encode())
    for path in _sources():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def gpu_index(gpu_name: str) -> int:
    """Picks a GPU of that model that this process uses: the others may be somebody else's."""
    real_name = gpu_name.rpartition(" simulated on ")[2]
    alike = [index for index in range(torch.cuda.device_count()) if torch.cuda.get_device_name(index) == real_name]
    return max(alike, key=lambda i: (torch.cuda.memory_reserved(i) > 0, i == torch.cuda.current_device()), default=0)


def _blame(step: Step, status: int | None, output: str) -> CheckResult:
    """Puts the end of the worker down to a step. A `status` of `None` is a hang."""
    if status is None:
        return CheckResult(f"{step.name}: not finished after {STEP_SECONDS:g} s", step.tests_gluon)
    ending = f"signal {-status}" if status < 0 else f"exit status {status}"
    failure = ": ".join(filter(None, [step.name, f"the process ended with {ending}", last_line(output)]))
    return CheckResult(failure, step.tests_gluon and -status not in _FROM_OUTSIDE)


def run_check(subject: Subject, index: int, expected_fingerprint: str) -> CheckResult:
    """Runs the self-check on one GPU in a worker process, so that a crash or a hang cannot harm this one."""
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    try:
        with tempfile.TemporaryFile() as output, contextlib.ExitStack() as stack:
            worker = Worker(_HANDLER, STEP_SECONDS, env, output)
            stack.callback(worker.stop)
            worker.submit("check", subject, index, expected_fingerprint)
            while not (ended := finished([worker], 1)):
                pass
            worker.stop(EXIT_SECONDS)
            ((_, _, result),) = ended
            if not isinstance(result, Failure):
                return result
            output.seek(0)
            status = None if result.kind == HANGS else worker.exit_status
            return _blame(worker.step or FIRST_STEP, status, output.read().decode(errors="replace"))
    except OSError as error:
        return CheckResult(f"{FIRST_STEP.name}: {error}", conclusive=False)


def _read_result(path: Path) -> CheckResult | None:
    try:
        failure = json.loads(path.read_bytes())["failure"]
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return CheckResult(failure) if failure is None or isinstance(failure, str) else None


@functools.cache
def _cached_result(subject: Subject) -> tuple[CheckResult, Path | None]:
    """Returns the result, from disk or from a new check, and the file that holds it if one does."""
    key = fingerprint(subject)
    path = cache_folder() / f"{subject.backend}-self-check-{key}.json"
    if result := _read_result(path):
        return result, path
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a lock, each process goes ahead
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS))
        if result := _read_result(path):
            return result, path
        version, ptxas = runtime.triton_compat.version(), runtime.triton_compat.ptxas_version(subject.capability)
        notice = f"gemsattn: running a one-time check of its {subject.backend.title()} kernels"
        print(f"{notice} on Triton {version} with ptxas {ptxas}", file=sys.stderr, flush=True)
        result = run_check(subject, gpu_index(subject.gpu_name), key)
        if result.conclusive:
            with contextlib.suppress(OSError):
                write_whole(path, json.dumps({"failure": result.failure}).encode())
                return result, path
    return result, None


@functools.cache
def passes_self_check(subject: Subject) -> bool:
    """Says whether a backend's kernels pass the self-check on a model of GPU, and warns if they do not."""
    result, path = _cached_result(subject)
    if result.failure is not None:
        outcome = "failed their check" if result.conclusive else "could not be checked"
        retry = f"Delete {path} to try again" if path else "The next process will try again"
        version = runtime.triton_compat.version()
        message = f"gemsattn goes on without its {subject.backend.title()} kernels, which {outcome} on Triton {version}"
        warnings.warn(f"{message} ({result.failure}). {retry}.", stacklevel=2)
    return result.failure is None
