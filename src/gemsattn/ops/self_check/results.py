"""The trial's verdict: reached once for each set of versions and model of GPU, and kept on disk."""

import contextlib
import functools
import hashlib
import json
import sys
import warnings
from pathlib import Path

import filelock
import torch

from ... import runtime
from ...runtime import tables
from ...runtime.files import cache_folder, write_whole
from .process import Verdict, run_check

LOCK_SECONDS = 600.0  # the holder may have been suspended
_PACKAGE = Path(__file__).parents[2]


# The versions of Triton, each with its own ptxas, on which the kernel tests have passed on a GPU. Gluon changes between
# versions and ptxas has miscompiled it, so under any other pair the Hopper kernels must first pass a trial.
trusted = {("3.6", "12.8"), ("3.9", "13.4")}


def compilers() -> tuple[str, str]:
    return ".".join(runtime.triton_compat.version().split(".")[:2]), runtime.triton_compat.hopper_ptxas_version()


def is_trusted() -> bool:
    return compilers() in trusted


def _sources() -> list[Path]:
    """The kernels, and all that decides how they are launched."""
    code = [path for layer in ("backends", "core", "ops", "runtime") for path in (_PACKAGE / layer).rglob("*.py")]
    return [*sorted(code), *sorted(tables.SHIPPED.rglob("*.yaml"))]


def fingerprint(gpu_name: str) -> str:
    """Of all that could change the verdict."""
    digest = hashlib.sha256(
        repr(
            (
                runtime.triton_compat.version(),
                runtime.triton_compat.hopper_ptxas_version(),
                str(torch.__version__),
                gpu_name,
            )
        ).encode()
    )
    for path in _sources():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def gpu_index(gpu_name: str) -> int:
    """Among GPUs of that model, one that this process uses: the others may be somebody else's."""
    alike = [index for index in range(torch.cuda.device_count()) if torch.cuda.get_device_name(index) == gpu_name]
    return max(alike, key=lambda i: (torch.cuda.memory_reserved(i) > 0, i == torch.cuda.current_device()), default=0)


def _recall(path: Path) -> Verdict | None:
    try:
        failure = json.loads(path.read_bytes())["failure"]
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return Verdict(failure) if failure is None or isinstance(failure, str) else None


@functools.cache
def _verdict(gpu_name: str) -> tuple[Verdict, Path | None]:
    """With the file that holds it, if one does."""
    key = fingerprint(gpu_name)
    path = cache_folder() / f"hopper-trial-{key}.json"
    if verdict := _recall(path):
        return verdict, path
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a lock, each process goes ahead
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS))
        if verdict := _recall(path):
            return verdict, path
        notice = f"gemsattn: running a one-time check of its Hopper kernels on Triton {runtime.triton_compat.version()}"
        print(f"{notice} with ptxas {runtime.triton_compat.hopper_ptxas_version()}", file=sys.stderr, flush=True)
        verdict = run_check(gpu_index(gpu_name), key)
        if verdict.conclusive:
            with contextlib.suppress(OSError):
                write_whole(path, json.dumps({"failure": verdict.failure}).encode())
                return verdict, path
    return verdict, None


@functools.cache
def hopper_passes(gpu_name: str) -> bool:
    """Warns if not."""
    verdict, path = _verdict(gpu_name)
    if verdict.failure is not None:
        outcome = "failed their check" if verdict.conclusive else "could not be checked"
        retry = f"Delete {path} to try again" if path else "The next process will try again"
        message = (
            f"gemsattn goes on without its Hopper kernels, which {outcome} on Triton {runtime.triton_compat.version()}"
        )
        warnings.warn(f"{message} ({verdict.failure}). {retry}.", stacklevel=2)
    return verdict.failure is None
