"""The steps of the self-check, which run in the worker process that `results.run_check` starts."""

import contextlib
import multiprocessing
import os
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from dataclasses import replace

import torch

from ... import runtime
from ...runtime.device import Device
from ...runtime.failures import gist, is_circumstantial, root_cause
from ...runtime.workers import heartbeat
from ..backends import load_backend
from ..devices import required_device
from . import results
from .calls import CheckCall, check_calls
from .comparison import Announce, CheckError, compare_backends, compile_on, passes_of
from .results import CheckResult, Step, Subject

_MOST_PROCESSES = 16


def use_gpu(index: int) -> torch.device:
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _compile(backend: str, call: CheckCall, direction: str, device: Device) -> None:
    compile_on(backend, call, direction, device)


def _compile_in_processes(backend: str, device: Device) -> None:
    """Fills Triton's cache. What fails here is compiled again by its own step, which then takes the blame.

    The children are forked, so they start with all imported, and they never touch the GPU.
    """
    if device.target is None:
        return
    runtime.triton_compat.hash_triton()
    absent, calls = replace(device, cuda_index=None), list(check_calls(backend, torch.device("meta")))
    compared = backend, "portable"
    jobs = [(name, call, direction) for name in compared for call in calls for direction in passes_of(call)]
    processes = min(len(os.sched_getaffinity(0)), len(jobs), _MOST_PROCESSES)
    with (
        contextlib.suppress(BrokenExecutor),
        ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool,
    ):
        wait([pool.submit(_compile, *job, absent) for job in jobs])


def _run_steps(subject: Subject, index: int, expected_fingerprint: str, announce: Announce) -> None:
    announce("opening the GPU", False)
    where = use_gpu(index)
    backend, device = subject.backend, required_device(where)
    if results.fingerprint(subject._replace(gpu_name=device.name)) != expected_fingerprint:
        raise CheckError("the new process found another GPU, or other versions of gemsattn, PyTorch or Triton")
    announce(f"importing the {backend.title()} kernels", True)
    results.trusted[backend].add(results.compilers(subject.capability))  # or this check would start another
    load_backend(backend, device)
    announce("compiling", False)
    _compile_in_processes(backend, device)
    announce("making the inputs", False)
    torch.manual_seed(0)
    for call in check_calls(backend, where):
        compare_backends(backend, call, announce)
        announce("making the inputs", False)


def check(subject: Subject, index: int, expected_fingerprint: str) -> CheckResult:
    """Runs all steps on one GPU. Each is announced to the parent, which blames the last for a crash or a hang."""
    step = results.FIRST_STEP

    def announce(name: str, tests_gluon: bool) -> None:
        nonlocal step
        heartbeat(step := Step(name, tests_gluon))

    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over
    try:
        _run_steps(subject, index, expected_fingerprint, announce)
    except Exception as error:
        cause = str(error) if isinstance(error, CheckError) else gist(root_cause(error))
        return CheckResult(f"{step.name}: {cause}", step.tests_gluon and not is_circumstantial(error))
    return CheckResult(None)
