"""Runs the Hopper kernels' own source on a CPU, on top of Triton's interpreter.

It shows wrong indices, wrong sums, deadlocks, and buffers that are read too early or overwritten too soon. It knows
nothing of layouts, fences, the warps within a partition, other programs running at once, or the compiler.
"""

import contextlib
import functools
import importlib
import sys
import types
from unittest import mock

from gemsattn.backends import hopper
from gemsattn.ops import plan
from tests.watching import preparing_anew

from . import gluon_compat, scheduler

_PACKAGE = "gemsattn.backends.emulated"


def kernels(module):
    """Returns a second copy of a module of `backends.hopper`, which imports our `gluon_compat` in place of its own."""
    if _PACKAGE not in sys.modules:
        package = sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
        package.__path__ = hopper.__path__
        sys.modules[f"{_PACKAGE}.gluon_compat"] = gluon_compat
    return importlib.import_module(f"{_PACKAGE}.{module}")


def _emulated(kernel):
    return getattr(kernels(kernel.fn.__module__.rpartition(".")[2]), kernel.fn.__name__)


@contextlib.contextmanager
def emulating():
    """Makes the Hopper backend available to the interpreter."""
    from gemsattn.backends.hopper import launch as launches

    emulated = {name: _emulated(value) for name, value in vars(launches).items() if name.startswith("hopper_")}
    load_backend = functools.cache(lambda name, device: importlib.import_module(f"gemsattn.backends.{name}.launch"))
    scheduler.chance.seed(0)
    with preparing_anew(
        mock.patch.multiple(launches, **emulated), mock.patch.object(plan, "load_backend", load_backend)
    ):
        yield
