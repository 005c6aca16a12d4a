"""The kernels."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["helpers"]

if TYPE_CHECKING:
    from . import helpers
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "helpers":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".helpers", __name__)
