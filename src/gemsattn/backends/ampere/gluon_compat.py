"""Every Gluon name that the Ampere kernels use. Gluon is experimental, and this file absorbs its changes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..helpers.gluon_releases import async_load, barrier

__all__ = ["Shared", "async_copy", "async_load", "barrier", "gl", "gluon", "mma_v2"]
