"""The kernel families, and which of them a device can run."""

import functools
import importlib
from typing import TYPE_CHECKING, Any, Protocol

from ..core.params import BwdParams, FwdParams, Gradients, Outputs
from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.rules import Query, Tiles
from .trial.verdicts import hopper_passes

if TYPE_CHECKING:
    from ..backends.helpers.statistics import Statistics

# Gluon changes between versions. On any other, the Hopper kernels must first pass a trial.
trusted_tritons = {"3.6"}


class Family(Protocol):
    """A module that turns calls into launches. It is imported at first use, and Triton with it."""

    def accepts(self, params: FwdParams, query: Query, tiles: Tiles) -> bool: ...

    def forward(self, params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]: ...

    def backward(
        self, params: BwdParams, grads: Gradients, stats: "Statistics", tiles: Tiles, device: Device
    ) -> list[Launch]: ...


def triton_series() -> str:
    import triton

    return ".".join(triton.__version__.split(".")[:2])


def _runs_hopper(device: Device) -> bool:
    return device.arch == "sm90" and (triton_series() in trusted_tritons or hopper_passes(device.name))


@functools.cache
def load_family(name: str, device: Device) -> Any:
    """`None` where the family cannot run."""
    if name == "hopper" and not _runs_hopper(device):
        return None
    return importlib.import_module(f"..backends.{name}.launch", __package__)
