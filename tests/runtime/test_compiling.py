"""Compiling a pass's kernels: side by side, once each, and with a word to the user if that takes long."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget

import gemsattn
from gemsattn.core.layout import TensorRef
from gemsattn.ops.prepared import prepared
from gemsattn.runtime import compile as compiling
from gemsattn.runtime import triton_compat
from gemsattn.runtime.device import from_target
from gemsattn.runtime.launch import FlatLaunch, Launch
from tests.helpers import run_python

SM90 = from_target("A chip", GPUTarget("cuda", 90, 32), 1, 1000)


def launch_of(name, *args):
    return Launch(SimpleNamespace(fn=name), 1, args)


def binaries(*launches, device=SM90, later=()):
    return compiling.find_binaries([*map(FlatLaunch, launches)], device, lambda: later)


@pytest.fixture
def compiler(monkeypatch):
    """Notes each kernel's name and thread, after a `pause`."""
    notes = SimpleNamespace(compiled=[], threads=set(), pause=lambda: None)

    def compile_(launch, _source, _device):
        notes.pause()
        notes.compiled.append(launch.kernel.fn)
        notes.threads.add(threading.current_thread())
        return SimpleNamespace(name=launch.kernel.fn, metadata=SimpleNamespace(shared=len(launch.kernel.fn)))

    monkeypatch.setattr(compiling, "_binaries", {})
    monkeypatch.setattr(compiling, "_source", lambda _: None)
    monkeypatch.setattr(compiling, "_compile", compile_)
    triton_compat.hash_triton()
    return notes


def test_a_pass_and_what_it_needs_later_compile_run_in_threads_and_once(compiler, capsys):
    compiler.pause = threading.Barrier(3, timeout=30).wait
    first, second, later = map(launch_of, ("first", "second", "later"))
    for _ in range(2):
        assert [each.compiled.name for each in binaries(first, second, first, later=[later])] == [
            "first",
            "second",
            "first",
        ]
    assert binaries(later)[0].fits
    assert (sorted(compiler.compiled), capsys.readouterr().err) == (["first", "later", "second"], "")


def test_types_change_the_binary_and_values_do_not(compiler):
    def pointer(slot, dtype):
        return TensorRef(slot, 16 * slot, (slot,), (1,), dtype)

    binaries(*(launch_of("kernel", n, (0.5 * n, None), pointer(n, torch.half)) for n in (1, 16, 17)))
    assert len(compiler.compiled) == 1
    for args in [(1.0, (0.5, None), pointer(1, torch.half)), (1, (None, 0.5), pointer(1, torch.half))]:
        binaries(launch_of("kernel", *args))
    binaries(launch_of("kernel", 1, (0.5, None), pointer(1, torch.float)))
    assert len(compiler.compiled) == 4


def test_a_long_wait_is_explained_in_one_line(compiler, monkeypatch, capsys):
    monkeypatch.setattr(compiling, "NOTICE_SECONDS", 0.05)
    compiler.pause = lambda: time.sleep(0.5)
    binaries(launch_of("first"), launch_of("second"))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("gemsattn: compiling 2 kernels")


def test_ctrl_c_stops_the_compiler_and_is_not_remembered(compiler, monkeypatch):
    monkeypatch.setattr(sys, "gettrace", lambda: None)  # as without coverage

    def compile_until_stopped():
        try:
            time.sleep(0.2)  # the caller is waiting by now
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            for _ in range(6000):
                time.sleep(0.01)
        finally:
            stopped.set()

    compiler.pause, stopped = compile_until_stopped, threading.Event()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            binaries(launch_of("kernel"))
    finally:
        signal.signal(signal.SIGINT, before)
    assert stopped.wait(30)
    compiler.pause = lambda: None
    assert binaries(launch_of("kernel"))[0].fits
    assert compiler.compiled == ["kernel"]


def test_after_ctrl_c_a_program_ends_without_a_pass_that_cannot_be_stopped():
    script = """
import atexit, signal, threading, time
from gemsattn.runtime import compile
def long_pass():
    time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(120)
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(lambda: print(time.monotonic() - began))
try:
    compile._run_in_threads([lambda: time.sleep(120), long_pass], began := time.monotonic())
except KeyboardInterrupt:
    pass
"""
    assert float(run_python("-c", script)) < 60


def test_a_failure_is_raised_only_for_whoever_needs_that_binary(compiler, monkeypatch):
    def compile_(launch, *rest, working=compiling._compile):
        return 1 / 0 if launch.kernel.fn == "broken" else working(launch, *rest)

    monkeypatch.setattr(compiling, "_compile", compile_)
    assert binaries(launch_of("fine"), later=[launch_of("broken")])
    with pytest.raises(compiling.CompileError, match="ZeroDivisionError"):
        binaries(launch_of("broken"))


@pytest.mark.parametrize(("error", "is_retried"), [(OSError("No space left on device"), True), (ValueError(), False)])
def test_only_a_failure_of_the_machine_is_tried_again_at_the_next_enable(compiler, monkeypatch, error, is_retried):
    def fail():
        raise error

    def prepare(_tensors):
        try:
            return binaries(launch_of("kernel"))[0].compiled.name
        except compiling.CompileError:
            return "fallback"

    compiler.pause = fail
    assert prepared(prepare, (), ())[0] == "fallback"
    compiler.pause = lambda: None
    assert prepared(prepare, (), ())[0] == "fallback"
    gemsattn.enable()
    assert prepared(prepare, (), ())[0] == ("kernel" if is_retried else "fallback")


def test_other_back_ends_compile_in_the_callers_thread(compiler):
    binaries(launch_of("first"), launch_of("second"), device=from_target("A", GPUTarget("xpu", {}, 32), 1, 1, "xpu"))
    assert compiler.threads == {threading.current_thread()}


def test_a_process_that_may_start_no_thread_still_compiles(compiler, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert len(binaries(launch_of("first"), launch_of("second"))) == 2


@pytest.mark.parametrize(("folder", "is_seen"), [(Path(torch.__file__).parent / "bin", False), (Path("/opt"), True)])
def test_a_ptxas_counts_if_the_user_chose_it_and_not_if_inductor_did(compiler, monkeypatch, folder, is_seen):
    monkeypatch.setenv("TRITON_PTXAS_PATH", path := str(folder / "ptxas"))
    seen = []
    compiler.pause = lambda: seen.append(os.environ.get("TRITON_PTXAS_PATH"))
    binaries(launch_of("kernel"))
    assert (seen, os.environ["TRITON_PTXAS_PATH"]) == ([path if is_seen else None], path)


def test_callees_within_comprehensions_are_found():
    code = compile("[outer([inner(y) for y in x]) for x in pieces]", "", "eval")
    assert {"outer", "inner"} <= set(triton_compat._names_in(code))
