"""The kernel families, and which of them a device can run."""

import functools
import importlib
import warnings
from typing import TYPE_CHECKING, Any, Protocol

from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.rules import Query, Tiles
from .params import BwdParams, FwdParams, Gradients, Outputs

if TYPE_CHECKING:
    from ..kernels.portable.statistics import Statistics

# Gluon changes between versions, and the Hopper kernels have run on no other.
HOPPER_TRITON = "3.6"


class Family(Protocol):
    """A module that turns calls into launches. It is imported at first use, and Triton with it."""

    def accepts(self, params: FwdParams, query: Query, tiles: Tiles) -> bool: ...

    def forward(self, params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]: ...

    def backward(
        self, params: BwdParams, grads: Gradients, stats: "Statistics", tiles: Tiles, device: Device
    ) -> list[Launch]: ...


@functools.cache
def load_family(name: str, device: Device) -> Any:
    """`None` where the family cannot run."""
    if name == "hopper":
        import triton

        if device.arch != "sm90":
            return None
        if not triton.__version__.startswith(HOPPER_TRITON + "."):
            message = f"gemsattn's Hopper kernels need Triton {HOPPER_TRITON}, not {triton.__version__}"
            warnings.warn(f"{message}; going on without them", stacklevel=2)
            return None
    return importlib.import_module(f".{name}", __package__)
