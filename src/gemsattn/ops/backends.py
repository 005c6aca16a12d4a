"""Which of the registered backends a device can run."""

import functools

from ..backends import launches_of
from ..backends.interface import Backend
from ..runtime.device import Device
from ..runtime.tables.config import BACKENDS
from .self_check.results import is_trusted, passes_hopper_check


@functools.cache
def load_backend(name: str, device: Device) -> Backend | None:
    """Imports a backend's launches, and Triton with them. Returns `None` where the backend cannot run."""
    config_type = BACKENDS[name]
    if not config_type.runs_on(device):
        return None
    # Kernels are compiled for an absent GPU without the self-check, which runs at the GPU's first use.
    needs_check = config_type.needs_hopper_check and device.cuda_index is not None and not is_trusted()
    return None if needs_check and not passes_hopper_check(device.name) else launches_of(name)
