"""What each kind of back end's launcher is handed, the first time and in a replay."""

import contextlib
import threading
from typing import NamedTuple

import pytest
import torch
from triton.backends.compiler import GPUTarget

from gemsattn.runtime import launch
from gemsattn.runtime.device import from_target
from gemsattn.runtime.launch import Batch, Launch, run, scratch
from gemsattn.runtime.replay import repeat


class Pointers(NamedTuple):
    source: torch.Tensor
    result: torch.Tensor
    spare: torch.Tensor


class Binary:
    function, packed_metadata = "function", "metadata"

    def __init__(self):
        self.direct, self.public = [], []

    def run(self, *args):
        self.direct.append(args)

    def __getitem__(self, grid):
        return lambda *args: self.public.append((grid, *args))


def run_twice(target, device_type):
    """The binary, and the tensors of the second call."""
    binary, device, calls = Binary(), from_target("A chip", target, 1, 1, device_type), []

    def call(source):
        calls.append(1)
        pointers = Pointers(source, scratch(torch.empty(16)), scratch(torch.empty(16), optional=True))
        launches = [Launch(None, programs, (pointers, 7), {}) for programs in (3, 0)]
        run(Batch(None, [binary, binary], launches, device), source.device)
        return pointers.result

    repeat(call, torch.empty(16))
    source = torch.empty(16)
    result = repeat(call, source)
    assert len(calls) == 1
    return binary, source, result


@pytest.mark.parametrize("target", [GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)])
def test_cuda_and_rocm_are_launched_directly_with_addresses(monkeypatch, target):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)  # the index of a CPU tensor
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: "stream", raising=False)
    monkeypatch.setattr(launch._thread, "device", None)
    binary, source, result = run_twice(target, "cuda")
    assert (len(binary.direct), binary.public) == (2, [])
    addresses = source.data_ptr(), result.data_ptr(), 0
    assert binary.direct[1] == (3, 1, 1, "stream", "function", "metadata", None, None, None, addresses, 7)


class Kernel:
    hash, params = "known", ()


@pytest.fixture
def sm90(monkeypatch):
    monkeypatch.setattr(launch, "_binaries", {})
    return from_target("A chip", GPUTarget("cuda", 90, 32), 1, 1)


def test_new_kernels_and_their_launchers_are_built_side_by_side_and_once_each(monkeypatch, sm90):
    launchers, all_started = [], threading.Barrier(4, timeout=30)

    def compile_(variant):
        all_started.wait()
        return variant.kernel

    def build_launcher(source, target):
        all_started.wait()
        launchers.append(source)

    monkeypatch.setattr(launch, "_source", lambda variant: variant.kernel)
    monkeypatch.setattr(launch, "_compile", compile_)
    monkeypatch.setattr(launch, "build_launcher", build_launcher)
    first, second = (Launch(Kernel(), 1, (), {}) for _ in range(2))
    for _ in range(2):
        launch.compile_ahead([first, second, first], sm90)
    assert sorted(launchers, key=id) == sorted([first.kernel, second.kernel], key=id)
    assert launch.compile_launch(second, sm90) is second.kernel


def test_what_fails_in_a_thread_fails_again_for_whoever_needs_it(monkeypatch, sm90):
    monkeypatch.setattr(launch, "_compile", lambda _: 1 / 0)
    broken = Launch(Kernel(), 1, (), {})
    launch.compile_ahead([broken], sm90)
    with pytest.raises(ZeroDivisionError):
        launch.compile_launch(broken, sm90)


def test_other_back_ends_compile_nothing_ahead(monkeypatch):
    compiled = []
    monkeypatch.setattr(launch, "_compile", compiled.append)
    launch.compile_ahead([Launch(Kernel(), 1, (), {})], from_target("A chip", GPUTarget("xpu", {}, 32), 1, 1, "xpu"))
    assert compiled == []


def test_other_back_ends_get_tensors_in_named_tuples(monkeypatch):
    monkeypatch.setattr(launch, "selected", contextlib.nullcontext)
    binary, source, result = run_twice(GPUTarget("xpu", {}, 32), "xpu")
    assert (binary.direct, len(binary.public)) == ([], 2)
    grid, pointers, number = binary.public[1]
    assert (grid, type(pointers), number) == ((3, 1, 1), Pointers, 7)
    assert pointers.source is source
    assert pointers.result is result
    assert pointers.spare.shape == (16,)


def test_callees_within_comprehensions_are_found():
    code = compile("[outer([inner(y) for y in x]) for x in pieces]", "", "eval")
    assert {"outer", "inner"} <= set(launch._names_in(code))
