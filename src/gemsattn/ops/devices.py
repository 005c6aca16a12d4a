"""Checks whether our kernels can run on a call's device, and adds those reasons to the ones of `core.support`."""

import functools
import importlib.util

import torch

from ..core.params import FLOAT8, FwdParams
from ..core.support import Names, UnsupportedReason, argument_reasons, has_float8_keys
from ..runtime.device import Device, describe

NO_TRITON = UnsupportedReason(
    "no Triton",
    "Triton is not installed. PyTorch's builds for GPUs bring their own; beside its build for the CPU, "
    "`pip install triton`",
    ModuleNotFoundError,
)


def unsupported_device(name: str, device: torch.device) -> UnsupportedReason:
    accepted = "accelerators that Triton drives, and the CPU with TRITON_INTERPRET=1"
    return UnsupportedReason(
        f"device {device.type}", f"{name} is on device {device}; accepted are {accepted}", ValueError
    )


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def required_device(where: torch.device) -> Device:
    if (device := describe(where)) is None:
        reason = unsupported_device("q", where)
        raise reason.error(reason.message)
    return device


def device_reasons(name: str, where: torch.device) -> list[UnsupportedReason]:
    """Returns the reason why no kernel can run on a device, if there is one."""
    if torch.compiler.is_compiling():  # a trace cannot ask the driver; the planner refuses when the graph runs
        return []
    if not has_triton():
        return [NO_TRITON]
    return [unsupported_device(name, where)] if describe(where) is None else []


def unsupported_reasons(params: FwdParams, names: Names) -> list[UnsupportedReason]:
    """Returns every reason why our kernels cannot run this forward on its device."""
    found, where = argument_reasons(params, names), params.q.device
    if of_device := device_reasons(names.q, where):
        return found + of_device
    if (
        has_float8_keys(params)
        and not torch.compiler.is_compiling()
        and not (device := required_device(where)).has_float8
    ):
        unable = "cannot" if device.capability else "is not known to"
        found.append(
            UnsupportedReason("fp8", f"{names.k} has dtype {FLOAT8}, which {device.name} {unable} compute with")
        )
    return found
