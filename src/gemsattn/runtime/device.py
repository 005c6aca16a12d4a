"""What a tensor's device is, read from the device itself at its first use."""

import functools
import os
import re
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import runtime

_VENDORS = {"cuda": "nvidia", "hip": "amd", "xpu": "intel"}
_CUDA_BACKENDS = ("cuda", "hip")  # the two that PyTorch calls "cuda"
_CAUTIOUS_SHARED_MEMORY = 32 * 1024
# The multiprocessors of a usual model, which change no binary, and the shared memory that one program may use
ARCHITECTURES = {
    "sm75": (40, 65536),
    "sm80": (108, 166912),
    "sm86": (82, 101376),
    "sm87": (16, 166912),
    "sm89": (128, 101376),
    "sm90": (132, 232448),
    "sm100": (148, 232448),
    "sm103": (148, 232448),
    "sm120": (170, 101376),
    "sm121": (48, 101376),
    "gfx90a": (104, 65536),
    "gfx942": (304, 65536),
    "gfx950": (256, 163840),
    "gfx1100": (48, 65536),
}
SIMULATED = ("sm80", "sm86", "sm89", "sm120")  # they multiply with `mma.sync`, which Hopper has too
AS_ARCH = "_GEMSATTN_AS_ARCH"  # the variable that takes `--as-arch` to the worker processes


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    vendor: str
    arch: str
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    target: Any = None  # Triton's GPUTarget; None under the interpreter
    cuda_index: int | None = None  # of an NVIDIA GPU that is there, on which we launch through the driver
    is_simulated: bool = False  # `target` is then a Hopper GPU's, which stands in for `arch`

    @property
    def model(self) -> str:
        """Spells the name as a file name: `NVIDIA H100 80GB HBM3` is `h100-80gb-hbm3`."""
        return "-".join(word for word in re.findall("[a-z0-9]+", self.name.lower()) if word != self.vendor)

    @property
    def has_float8(self) -> bool:
        """Says whether fp8 is safe here. Other Triton back ends may misread its bits, or silently lose them."""
        return self.target is None or self.vendor == "amd" or self.capability >= 89

    @property
    def compiles_in_threads(self) -> bool:
        """Says whether threads may compile at once. Only Triton's own two back ends are known to allow that."""
        return self.vendor in ("nvidia", "amd")

    @property
    def capability(self) -> int:
        """Returns NVIDIA's compute capability, as in 90, or 0 for other vendors. A simulation has its `arch`'s."""
        if self.is_simulated:
            return int(self.arch.removeprefix("sm"))
        return self.target.arch if self.vendor == "nvidia" else 0


INTERPRETER = Device("Triton interpreter", "cpu", "interpreter", multiprocessors=1, shared_memory=0)


@functools.cache
def interpreting() -> bool:
    """Says whether TRITON_INTERPRET is set. Triton reads it once, when it is imported, and so do we."""
    return bool(runtime.triton_compat.knobs().runtime.interpret)


def accelerators() -> list[torch.device]:
    """Lists the visible devices of PyTorch's current accelerator type, whether or not Triton drives them."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [] if kind is None else [torch.device(kind.type, i) for i in range(torch.accelerator.device_count())]


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a device the current one, which is where Triton loads and launches."""
    return getattr(torch.get_device_module(device), "device", torch.accelerator.device_index)(device.index)


def _file_name(label: object) -> str:
    return "-".join(re.findall("[a-z0-9_]+", str(label).lower())) or "unknown"


def from_target(name: str, target: Any, multiprocessors: int, shared_memory: int, device_type: str = "cuda") -> Device:
    backend, arch = target.backend, target.arch
    if backend in _CUDA_BACKENDS:
        if device_type == "cuda":
            arch = f"sm{arch}" if backend == "cuda" else str(arch)
            return Device(name, _VENDORS[backend], arch, multiprocessors, shared_memory, target)
        backend = device_type  # a fork that kept the name
    if isinstance(arch, dict):  # Intel's holds all the device's properties, and a name if Triton knows the chip
        arch = arch.get("arch") or arch.get("architecture", "")
    vendor = _VENDORS.get(backend) or _file_name(backend)
    return Device(name, vendor, _file_name(arch), multiprocessors, shared_memory, target)


def simulated_arch() -> str | None:
    return os.environ.get(AS_ARCH)


def simulated(hopper: Device, arch: str) -> Device:
    """Returns a Hopper GPU with another's architecture and shared memory. Its name gives it tables of its own."""
    name, (_, shared_memory) = f"{arch} simulated on {hopper.name}", ARCHITECTURES[arch]
    return replace(hopper, name=name, arch=arch, shared_memory=shared_memory, is_simulated=True)


@functools.cache
def describe(device: torch.device) -> Device | None:
    """Describes a PyTorch device, or returns `None` where our kernels cannot run."""
    if device.type == "cpu":
        return INTERPRETER if interpreting() else None
    try:
        if device.type != "cuda" and not _is_driven(device.type):
            return None
        if interpreting():
            return INTERPRETER
        if device.type != "cuda":
            return _ask_other_driver(device)
        return _ask_rocm_driver(device) if torch.version.hip else _ask_pytorch(device)
    except Exception as error:  # most often there is no C compiler, with which Triton builds other vendors' launchers
        warnings.warn(f"gemsattn cannot use {device}, because Triton cannot: {error!r}", stacklevel=2)
        return None


def _is_driven(device_type: str) -> bool:
    if device_type == "meta":  # asking would start the driver of some GPU
        return False
    try:
        active = runtime.triton_compat.active_driver()
    except Exception:  # none of Triton's back ends is for this machine
        return False
    return bool(active.get_active_torch_device().type == device_type)


def _ask_pytorch(device: torch.device) -> Device:
    """Describes an NVIDIA GPU without Triton's driver, which needs a C compiler to start."""
    index = torch.cuda.current_device() if device.index is None else device.index
    gpu = torch.cuda.get_device_properties(index)
    target = runtime.triton_compat.gpu_target("cuda", 10 * gpu.major + gpu.minor, gpu.warp_size)
    shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    real = replace(from_target(gpu.name, target, gpu.multi_processor_count, shared_memory), cuda_index=index)
    return simulated(real, arch) if (arch := simulated_arch()) else real


def _ask_rocm_driver(device: torch.device) -> Device:
    with torch.cuda.device(device):
        driver = runtime.triton_compat.active_driver()
        limits = driver.utils.get_device_properties(torch.cuda.current_device())
        target = driver.get_current_target()
    name = torch.cuda.get_device_name(device)
    return from_target(name, target, limits["multiprocessor_count"], limits["max_shared_mem"])


def _call_if_present(owner: object, method: str, *args: object) -> Any:
    """Calls a method, or returns `None` if a Triton back end does not have it."""
    try:
        return getattr(owner, method)(*args)
    except (AttributeError, NotImplementedError):
        return None


def _ask_other_driver(device: torch.device) -> Device:
    """Describes another vendor's device. Only its target is certain: PyTorch and Triton leave the rest optional."""
    module = torch.get_device_module(device)
    with selected(device):
        driver = runtime.triton_compat.active_driver()
        target, index = driver.get_current_target(), module.current_device()
        utils = getattr(driver, "utils", None)
        limits = _call_if_present(utils, "get_device_properties", driver.get_current_device()) or {}
    properties = _call_if_present(module, "get_device_properties", index)
    name = _call_if_present(module, "get_device_name", index) or getattr(properties, "name", device.type)
    multiprocessors = limits.get("multiprocessor_count") or getattr(properties, "multi_processor_count", 1)
    shared_memory = limits.get("max_shared_mem") or _CAUTIOUS_SHARED_MEMORY
    return from_target(re.sub(r"\((R|TM)\)", "", name), target, max(1, multiprocessors), shared_memory, device.type)
