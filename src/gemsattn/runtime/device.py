"""What a tensor's device is, read from the device itself at its first use."""

import functools
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch

_VENDORS = {"cuda": "nvidia", "hip": "amd"}


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    vendor: str
    arch: str
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    target: Any = None  # Triton's GPUTarget; None under the interpreter

    @property
    def model(self) -> str:
        """The name as a file name: `NVIDIA H100 80GB HBM3` is `h100-80gb-hbm3`."""
        return "-".join(word for word in re.findall("[a-z0-9]+", self.name.lower()) if word != self.vendor)

    @property
    def has_float8(self) -> bool:
        return self.vendor != "nvidia" or self.capability >= 89

    @property
    def capability(self) -> int:
        """NVIDIA's, as in 90; 0 for other vendors."""
        return self.target.arch if self.vendor == "nvidia" else 0


INTERPRETER = Device("Triton interpreter", "cpu", "interpreter", multiprocessors=1, shared_memory=0)


@functools.cache
def interpreting() -> bool:
    """Whether TRITON_INTERPRET is set. Triton reads it once, when it is imported, and so do we."""
    import triton

    return bool(triton.knobs.runtime.interpret)


def from_target(name: str, target: Any, multiprocessors: int, shared_memory: int) -> Device:
    arch = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
    return Device(name, _VENDORS.get(target.backend, target.backend), arch, multiprocessors, shared_memory, target)


@functools.cache
def describe(device: torch.device) -> Device | None:
    """`None` where our kernels cannot run."""
    if device.type not in ("cpu", "cuda"):
        return None
    if interpreting():
        return INTERPRETER
    if device.type == "cpu":
        return None
    try:
        return _ask_driver(device)
    except Exception as error:  # most often there is no C compiler, with which Triton builds its launcher
        warnings.warn(f"gemsattn cannot use {device}, because Triton cannot: {error!r}", stacklevel=2)
        return None


def _ask_driver(device: torch.device) -> Device:
    from triton.runtime import driver

    with torch.cuda.device(device):
        limits = driver.active.utils.get_device_properties(torch.cuda.current_device())
        target = driver.active.get_current_target()
    name = torch.cuda.get_device_name(device)
    return from_target(name, target, limits["multiprocessor_count"], limits["max_shared_mem"])
