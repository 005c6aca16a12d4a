"""The calls of the first-use check compile, on any Triton, and reach the mechanisms that they are meant to."""

import json

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.no_gpu

# The forward's rows, whether it has buffers for its output, and whether there is a backward
CALLS = [(192, True, True), (128, False, True), (128, True, True), (128, True, False), (128, True, False)]
CALLS += [(128, True, True), (128, True, True), (64, True, False)]
AMPERE_BACKWARDS = [True, True, True, False, True, True]


def plans(backend, index, arch="sm90"):
    output = run_python("-m", "tests.backends.compiled.compile_self_check", backend, index, arch)
    found = [json.loads(line) for line in output.splitlines()]
    has_backward = CALLS[index][2] if arch == "sm90" else AMPERE_BACKWARDS[index]
    directions = ["forward", "backward"] if has_backward else ["forward"]
    assert [plan["plan"] for plan in found] == [f"{backend} {direction}" for direction in directions]
    return found


@pytest.mark.parametrize("index", range(len(CALLS)))
def test_the_hopper_kernels_compile(index):
    found = plans("hopper", index)
    assert (found[0]["rows"], found[0]["out_buffers"]) == CALLS[index][:2]
    assert not any(plan["serialised"] for plan in found)


@pytest.mark.parametrize("index", range(len(CALLS)))
def test_the_portable_kernels_compile(index):
    assert plans("portable", index)


@pytest.mark.parametrize("backend", ["ampere", "portable"])
@pytest.mark.parametrize("index", range(len(AMPERE_BACKWARDS)))
def test_the_calls_of_the_ampere_check_compile(backend, index):
    assert plans(backend, index, "sm86")


@pytest.mark.parametrize("kept", ["None", "[*sys.modules.values()]"])
def test_a_process_that_has_compiled_a_hopper_kernel_exits_in_silence(kept):
    """Triton 3.9 would list the objects that it has leaked. Some libraries keep modules alive to the end."""
    compiling = "from tests.backends.compiled.compile_self_check import main; main('hopper', 4)"
    quiet = f"import ctypes, os, sys; os.dup2(1, 2); {compiling}"
    keeping = f"ctypes.pythonapi.Py_IncRef(ctypes.py_object({kept}))"
    assert "leaked" not in run_python("-c", f"{quiet}; {keeping}", TRITON_ALWAYS_COMPILE="1")
