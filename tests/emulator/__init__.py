"""Runs the Gluon kernels' own source on a CPU, on top of Triton's interpreter.

It shows wrong indices, wrong sums, deadlocks, and buffers that are read too early or overwritten too soon. It knows
nothing of layouts, fences, the warps within a partition, other programs running at once, or the compiler.
"""

import contextlib
import importlib
import sys
import types
from unittest import mock

from gemsattn.backends import launches_of
from tests.watching import preparing_anew, with_all_backends

from . import ampere_compat, gluon_compat, scheduler

_COMPAT = {"ampere": ampere_compat, "hopper": gluon_compat}


def kernels(module, backend="hopper"):
    """Returns a second copy of a backend's module, which imports our `gluon_compat` in place of its own."""
    name = f"gemsattn.backends.emulated_{backend}"
    if name not in sys.modules:
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = importlib.import_module(f"gemsattn.backends.{backend}").__path__
        sys.modules[f"{name}.gluon_compat"] = _COMPAT[backend]
    return importlib.import_module(f"{name}.{module}")


def _kernel_patches(backend):
    """Yields a patch for each kernel in each of the backend's launch modules."""
    package = launches_of(backend).__package__
    for module in [module for name, module in sys.modules.items() if name.startswith(package) and "launch" in name]:
        for name, kernel in vars(module).items():
            if name.startswith(f"{backend}_"):
                emulated = kernels(kernel.fn.__module__.rpartition(".")[2], backend)
                yield mock.patch.object(module, name, getattr(emulated, name))


@contextlib.contextmanager
def emulating():
    """Makes the Gluon backends available to the interpreter."""
    scheduler.chance.seed(0)
    with preparing_anew(*(patch for backend in _COMPAT for patch in _kernel_patches(backend)), with_all_backends()):
        yield
