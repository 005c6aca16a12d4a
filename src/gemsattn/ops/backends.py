"""The backends, and which of them a device can run. Tables and `stats()` call them families."""

import functools
import importlib
from typing import TYPE_CHECKING, Any, Protocol

from ..core.layout import TensorRef
from ..core.params import BwdRefs, FwdRefs, Gradients
from ..core.spec import Spec
from ..runtime.device import Device
from ..runtime.passes import PassBuilder
from ..runtime.tables.schema import Tiles
from .self_check.results import hopper_passes, is_trusted

if TYPE_CHECKING:
    from ..backends.helpers.statistics import Statistics


class Backend(Protocol):
    """A module that states a pass's launches. It is imported at first use, and Triton with it."""

    def accepts(self, params: FwdRefs, spec: Spec, tiles: Tiles) -> bool: ...

    def reads_bool_mask(self, params: FwdRefs, tiles: Tiles) -> bool:
        """Says whether the forward takes a bool mask as bytes. Otherwise it gets bits, as every backward does."""

    def forward(
        self, builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, tiles: Tiles
    ) -> None: ...

    def backward(
        self, builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: "Statistics", tiles: Tiles
    ) -> None: ...

    def bias_backward(
        self,
        builder: PassBuilder,
        params: BwdRefs,
        total: TensorRef,
        stats: "Statistics",
        has_stats: bool,
        tiles: Tiles,
    ) -> None: ...


def _runs_hopper(device: Device) -> bool:
    """Kernels are compiled for a GPU that is not there without a check: its first use will make that."""
    return device.arch == "sm90" and (device.cuda_index is None or is_trusted() or hopper_passes(device.name))


@functools.cache
def load_backend(name: str, device: Device) -> Any:
    """Returns `None` where the backend cannot run."""
    return (
        None
        if name == "hopper" and not _runs_hopper(device)
        else importlib.import_module(f"..backends.{name}.launch", __package__)
    )
