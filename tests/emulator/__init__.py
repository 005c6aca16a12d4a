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


def _with_emulated_kernels(backend):
    launches = launches_of(backend)
    emulated = {
        name: getattr(kernels(kernel.fn.__module__.rpartition(".")[2], backend), name)
        for name, kernel in vars(launches).items()
        if name.startswith(f"{backend}_")
    }
    return mock.patch.multiple(launches, **emulated)


@contextlib.contextmanager
def emulating():
    """Makes the Gluon backends available to the interpreter."""
    scheduler.chance.seed(0)
    with preparing_anew(*map(_with_emulated_kernels, _COMPAT), with_all_backends()):
        yield
