"""Stands in for `backends/hopper/gluon_compat.py`. Tensors are the interpreter's, and layouts are ignored."""

import builtins
import contextlib
import functools
import inspect
import types
import warnings
from unittest import mock

import torch
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime import interpreter

from . import scheduler
from .assembly import inline_asm_elementwise
from .memory import (
    Descriptor,
    Shared,
    allocate,
    async_copy,
    async_load,
    mbarrier,
    reinterpret,
    tma_load,
    tma_reduce_add,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from .values import TORCH_FLOATS, plain, rounded, scalar, to_floats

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


def _nothing(*args, **kwargs):
    return None


fence_async_shared = partition_barrier = _nothing


def _unwrapped(value):
    return value.value if isinstance(value, tl.constexpr) else value


def _to_tensor(value):
    value = _unwrapped(value)
    kinds = {bool: tl.int1, int: tl.int32, float: tl.float32}
    return scalar(value, kinds[type(value)]) if type(value) in kinds else value


def _warp_specialize(partitions, warps, registers):
    bodies = [functools.partial(function, *args) for function, args in partitions]
    scheduler.current().program.run(bodies, [4, *plain(warps)])


class _Language:
    """What is not named here is Triton's own."""

    allocate_shared_memory = staticmethod(allocate)
    arange = staticmethod(lambda start, stop, layout: tl.arange(plain(start), plain(stop)))
    convert_layout = staticmethod(lambda tile, layout, assert_trivial=False: tile)
    full = staticmethod(lambda shape, value, dtype, layout: tl.full(plain(shape), plain(value), dtype))
    inline_asm_elementwise = staticmethod(inline_asm_elementwise)
    num_warps = staticmethod(lambda: scheduler.current().warps)
    static_range = staticmethod(lambda *bounds: range(*plain(bounds)))
    to_tensor = staticmethod(_to_tensor)
    warp_specialize = staticmethod(_warp_specialize)

    def __getattr__(self, name):
        return _nothing if name.endswith("Layout") else getattr(tl, name)


gl = _Language()


def _argument(value):
    if isinstance(value, tuple):
        return type(value)(*map(_argument, value))
    if isinstance(value, TensorDescriptor):
        return Descriptor(value)
    return _to_tensor(value) if isinstance(value, float) else interpreter._implicit_cvt(value)


@contextlib.contextmanager
def _gluon_tensors():
    """They have a layout, and round to the nearest in every format, which the interpreter's do not."""
    builder, cast = interpreter.interpreter_builder, interpreter.interpreter_builder.cast_impl

    def rounding_cast(source, target):
        if source.dtype.scalar not in TORCH_FLOATS or target.scalar not in TORCH_FLOATS:
            return cast(source, target)
        data = rounded(to_floats(source.data, source.dtype.scalar), target.scalar)
        return interpreter.TensorHandle(data.view(interpreter._get_np_dtype(target.scalar)), target.scalar)

    with (
        mock.patch.object(builder, "cast_impl", rounding_cast),
        mock.patch.object(tl.dtype, "layout", None, create=True),
        mock.patch.object(tl, "inline_asm_elementwise", inline_asm_elementwise),
    ):
        yield


def _loop(*bounds):
    return map(_to_tensor, builtins.range(*plain(bounds)))


def _program(body):
    scheduler.start_program()
    body()
    if scheduler.current().copies or scheduler.current().copy_groups:
        raise scheduler.ProtocolError("a program ends with copies in flight")


class _Function:
    def __init__(self, function):
        self.fn, self.kinds = function, [p.annotation for p in inspect.signature(function).parameters.values()]
        function.__globals__["range"] = _loop

    def _converted(self, args, kind, convert):
        return [convert(arg) if kind(wanted) else arg for arg, wanted in zip(args, self.kinds, strict=False)]

    def __call__(self, *args):
        args = self._converted(args, lambda kind: kind is tl.constexpr, _unwrapped)  # for a dataclass's fields
        return self.fn(*self._converted(args, lambda kind: kind is tl.tensor, _to_tensor))

    def __getitem__(self, grid):
        def launch(*args):
            body = functools.partial(self.fn, *self._converted(args, lambda kind: kind is not tl.constexpr, _argument))
            with _gluon_tensors(), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "All-NaN")  # the forward's last step runs on stale buffers
                interpreter.GridExecutor(_program, ["body"], grid)(body)

        return launch


def _constexpr_function(function):
    """It sees plain values, and Python's own `range`."""

    def call(*args):
        own = types.FunctionType(
            function.__code__, {**function.__globals__, "range": range}, None, function.__defaults__
        )
        return own(*map(plain, args))

    return call


gluon = types.SimpleNamespace(jit=_Function, constexpr_function=_constexpr_function)
