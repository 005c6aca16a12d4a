"""What any backend in Gluon needs to work on several releases of Triton."""

import functools
import gc
import sys
import weakref
from typing import Any

import triton
from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy


def either(owner: Any, newer: str, older: str) -> Any:
    """Looks up the newer name first: Triton leaves some older ones behind, to raise when they are called."""
    return getattr(owner, newer if hasattr(owner, newer) else older)


# Triton 3.9 copies a left operand in registers for each product that is in flight, and 3.6 does not.
COPIES_OPERANDS = gl.constexpr(not triton.__version__.startswith("3.6."))

barrier = either(gl, "barrier", "thread_barrier")
async_load = either(async_copy, "async_load", "async_copy_global_to_shared")


class _DefaultArguments:
    """Once Triton 3.9 has compiled any Gluon kernel, its library keeps the builder's class alive to the end, and
    nanobind reports the default arguments of some methods as leaked. This lets go of those methods at exit."""

    def __init__(self, builder: type) -> None:
        self._builder = builder
        self._methods = [
            name for name, method in vars(builder).items() if ir.attribute in map(type, gc.get_referents(method))
        ]
        # After the handlers of `atexit`, which may still compile, Python drops this module, or else empties it.
        self._module = weakref.ref(sys.modules[__name__], functools.partial(self._release, builder, self._methods))

    @staticmethod
    def _release(builder: type, methods: list[str], _module: object = None) -> None:
        while methods:
            delattr(builder, methods.pop())

    def __del__(self) -> None:
        self._release(self._builder, self._methods)


_DEFAULT_ARGUMENTS = _DefaultArguments(gluon_ir.GluonOpBuilder)
