"""Which of the registered backends a device can run."""

import functools

from ..backends import launches_of
from ..backends.interface import Backend
from ..runtime.device import Device
from ..runtime.tables.config import BACKENDS
from .self_check.results import Subject, is_trusted, passes_self_check


@functools.cache
def load_backend(name: str, device: Device) -> Backend | None:
    """Imports a backend's launches, and Triton with them. Returns `None` where the backend cannot run."""
    config_type = BACKENDS[name]
    if not config_type.runs_on(device):
        return None
    # Kernels are compiled for an absent GPU without the self-check, which runs at the GPU's first use.
    if config_type.needs_self_check and device.cuda_index is not None:
        subject = Subject.of(name, device)
        if not is_trusted(subject) and not passes_self_check(subject):
            return None
    return launches_of(name)
