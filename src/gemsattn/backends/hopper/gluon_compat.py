"""Every Gluon name that the Hopper kernels use. Gluon is experimental, and this file absorbs its changes."""

import functools
import gc
import sys
import weakref
from typing import Any

from triton._C.libtriton import gluon_ir, ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as Descriptor
from triton.language.semantic import TritonSemantic

__all__ = [
    "Descriptor",
    "Shared",
    "async_copy",
    "async_load",
    "fence_async_shared",
    "gl",
    "gluon",
    "mbarrier",
    "partition_barrier",
    "reinterpret",
    "tma_load",
    "tma_reduce_add",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]


def _either(owner: Any, newer: str, older: str) -> Any:
    """Looks up the newer name first: Triton leaves some older ones behind, to raise when they are called."""
    return getattr(owner, newer if hasattr(owner, newer) else older)


partition_barrier = _either(gl, "barrier", "thread_barrier")
async_load = _either(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
tma_store = _either(tma, "async_store", "async_copy_shared_to_global")
tma_store_wait = tma.store_wait


@builtin
def tma_reduce_add(desc: Descriptor, coords: gl.tuple, source: Shared, _semantic: TritonSemantic = None) -> None:
    """Adds a block to global memory by TMA. Triton 3.6's builder has this operation, but Gluon does not expose it."""
    coords = _semantic._convert_to_ir_values(coords, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, coords, source.handle)


@builtin
def reinterpret(buffer: Shared, desc: Descriptor, _semantic: TritonSemantic = None) -> Shared:
    """Views the start of `buffer` as one block of `desc`."""
    view = _either(buffer, "reinterpret", "_reinterpret")
    return view(desc.dtype, desc.block_shape, desc.layout, _semantic=_semantic)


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
