"""Every Gluon name that the Hopper kernels use. Gluon is experimental, and this file absorbs its changes."""

from triton._C.libtriton import ir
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

from ..helpers.gluon_releases import async_load, either
from ..helpers.gluon_releases import barrier as partition_barrier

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

tma_load = either(tma, "async_load", "async_copy_global_to_shared")
tma_store = either(tma, "async_store", "async_copy_shared_to_global")
tma_store_wait = tma.store_wait


@builtin
def tma_reduce_add(desc: Descriptor, coords: gl.tuple, source: Shared, _semantic: TritonSemantic = None) -> None:
    """Adds a block to global memory by TMA. Triton 3.6's builder has this operation, but Gluon does not expose it."""
    coords = _semantic._convert_to_ir_values(coords, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, coords, source.handle)


@builtin
def reinterpret(buffer: Shared, desc: Descriptor, _semantic: TritonSemantic = None) -> Shared:
    """Views the start of `buffer` as one block of `desc`."""
    view = either(buffer, "reinterpret", "_reinterpret")
    return view(desc.dtype, desc.block_shape, desc.layout, _semantic=_semantic)
