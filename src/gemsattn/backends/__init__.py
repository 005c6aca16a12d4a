"""The attention kernels, and the registry of backends.

A backend is a folder with three modules that the rest of the package knows by name:

- `config`: its `KernelConfig`, with its settings and its reasons to refuse a call
- `search`: the configs that `gemsattn tune` tries, as `interface.SearchSpace` describes
- `launch`: the launches of its kernels, as `interface.Backend` describes

The first two import no Triton. `launch` and `helpers` do, and so they are loaded at their first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ..runtime.tables.config import register
from .ampere.config import AmpereConfig
from .hopper.config import HopperConfig
from .interface import Backend, SearchSpace
from .portable.config import PortableConfig

__all__ = ["helpers", "launches_of", "search_space_of"]

register(PortableConfig)
register(AmpereConfig)
register(HopperConfig)


def launches_of(name: str) -> Backend:
    return importlib.import_module(f".{name}.launch", __name__)


def search_space_of(name: str) -> SearchSpace:
    return importlib.import_module(f".{name}.search", __name__)


if TYPE_CHECKING:
    from . import helpers
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "helpers":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".helpers", __name__)
