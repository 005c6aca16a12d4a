import contextlib
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from gemsattn.runtime import device as device_module
from gemsattn.runtime import tables
from gemsattn.runtime.device import INTERPRETER, accelerators, from_target

describe = device_module.describe.__wrapped__  # its cache holds the devices of the other tests
XPU = torch.device("xpu", 1)
# A part of `torch.xpu.get_device_capability()`, to which Intel's driver adds "arch".
MAX_1100 = {
    "name": "Intel(R) Data Center GPU Max 1100",
    "vendor": "Intel(R) Corporation",
    "architecture": 13136561920,
    "gpu_subslice_count": 56,
    "sub_group_sizes": [16, 32],
    "arch": "pvc",
}


@pytest.fixture(autouse=True)
def _compiling(monkeypatch):
    monkeypatch.setattr(device_module, "interpreting", lambda: False)


@pytest.fixture
def intel(monkeypatch):
    """Intel's driver, which answers for the current device. The second of two is the Max 1100."""
    current, chips = [0], [{**MAX_1100, "name": "Intel(R) Graphics", "arch": "mtl"}, MAX_1100]
    limits = [{"max_shared_mem": 65536 * n, "multiprocessor_count": 28 * n, "mem_bus_width": 64} for n in (1, 2)]

    @contextlib.contextmanager
    def select(index):
        current.append(index)
        yield
        current.pop()

    active = SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=limits.__getitem__),
        get_current_device=lambda: current[-1],
        get_current_target=lambda: GPUTarget("xpu", chips[current[-1]], 32),
        get_active_torch_device=lambda: torch.device("xpu", current[-1]),
    )
    monkeypatch.setattr(driver, "_active", active)
    monkeypatch.setattr(torch.xpu, "device", select)
    monkeypatch.setattr(torch.xpu, "current_device", active.get_current_device)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: SimpleNamespace(**chips[index]))
    return active


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


def test_a_gpu_that_triton_cannot_drive_is_not_ours(monkeypatch):
    monkeypatch.setattr(device_module, "_ask_rocm_driver", no_compiler)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(UserWarning, match="cannot use cuda:99.*C compiler"):
        assert describe(torch.device("cuda", 99)) is None


def test_an_intel_gpu(intel):
    device = describe(XPU)
    assert device.name == "Intel Data Center GPU Max 1100"
    assert (device.vendor, device.model, device.arch) == ("intel", "data-center-gpu-max-1100", "pvc")
    assert (device.multiprocessors, device.shared_memory, device.target.arch) == (56, 131072, MAX_1100)
    assert (device.capability, device.has_float8, device.compiles_in_threads) == (0, False, False)
    assert [table.name for table in tables.in_force(device).tables] == ["default.yaml"]
    assert intel.get_current_device() == 0


def test_what_a_back_end_does_not_say_is_cautious(intel, monkeypatch):
    del intel.utils
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(current_device=lambda: 0))
    monkeypatch.setattr(torch.accelerator, "device_index", contextlib.nullcontext)
    device = describe(XPU)
    assert (device.name, device.multiprocessors, device.shared_memory) == ("xpu", 1, 32768)


def test_a_back_end_that_fails_is_warned_of(intel):
    intel.get_current_target = no_compiler
    with pytest.warns(UserWarning, match="cannot use xpu:1.*C compiler"):
        assert describe(XPU) is None


def test_the_interpreter_serves_only_what_triton_drives(intel, monkeypatch):
    monkeypatch.setattr(device_module, "interpreting", lambda: True)
    assert describe(XPU) is INTERPRETER
    assert describe(torch.device("mps")) is None


@pytest.mark.parametrize("kind", ["meta", "mps", "xpu", "cpu"])
def test_other_device_types_are_not_ours(kind):
    """Quietly: warnings are errors here."""
    assert describe(torch.device(kind)) is None


@pytest.mark.parametrize(
    ("backend", "arch", "device_type", "expected"),
    [
        ("cuda", 80, "cuda", ("nvidia", "sm80", 80, False, True)),
        ("cuda", 90, "cuda", ("nvidia", "sm90", 90, True, True)),
        ("hip", "gfx942", "cuda", ("amd", "gfx942", 0, True, True)),
        ("xpu", {**MAX_1100, "arch": ""}, "xpu", ("intel", "13136561920", 0, False, False)),
        ("xpu", {}, "xpu", ("intel", "unknown", 0, False, False)),
        ("maca", 80, "cuda", ("maca", "80", 0, False, False)),
        ("cuda", 90, "acme", ("acme", "90", 0, False, False)),
        ("Acme/NPU", "../Mk 2", "acme", ("acme-npu", "mk-2", 0, False, False)),
    ],
)
def test_what_follows_from_a_target(backend, arch, device_type, expected):
    device = from_target("A chip", GPUTarget(backend, arch, 32), 1, 1, device_type)
    assert (device.vendor, device.arch, device.capability, device.has_float8, device.compiles_in_threads) == expected


def test_accelerators_are_the_visible_gpus():
    assert accelerators() == [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
