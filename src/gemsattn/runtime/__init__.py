"""The device, its tables of configs, compiling and launching. Nothing here knows about attention kernels.

`import gemsattn` does not import Triton: it may be missing, and it reads TRITON_INTERPRET only once. So outside
`backends` only `triton_compat` imports it, and that module is loaded when `runtime.triton_compat` is first read.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["triton_compat"]

if TYPE_CHECKING:
    from . import triton_compat
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "triton_compat":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".triton_compat", __name__)
