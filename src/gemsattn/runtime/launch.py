"""One launch of a kernel, as a backend adds it: over named tensors, and so for every call of a layout.

Triton specialises on values: an integer that is 1 or a multiple of 16, a pointer that happens to be aligned. We
compile from the types alone, so a binary is valid for every length and address, and a kernel declares what it
assumes. Integers are 32 bits wide, except in tuple fields named `*_stride` or `*_i64`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.layout import TensorRef

WIDE = "_i64"


@dataclass(slots=True, eq=False)
class Constant:
    """Marks a field of a named tuple as known at compile time. It may be a device function."""

    value: Hashable


@dataclass(slots=True, eq=False)
class TensorMap:
    """Describes a tensor to TMA. Its shape and strides count elements, and need not be the tensor's."""

    base: TensorRef
    shape: Sequence[int]
    strides: Sequence[int]
    block: tuple[int, ...]
    swizzle: int  # in bytes


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]  # numbers, `TensorRef`s, `TensorMap`s, `Constant`s, `None`s and named tuples of them
    constants: tuple[Hashable, ...] = ()  # for the kernel's constexpr parameters, which come after all others
    options: tuple[tuple[str, int], ...] = ()  # the compiler's


class FlatLaunch:
    """Sorts a launch's arguments into numbers, pointers and tensor maps, each in the kernel's order."""

    __slots__ = ("key", "launch", "numbers", "pointers", "tensor_maps")

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.numbers: list[float] = []
        self.pointers: list[TensorRef] = []
        self.tensor_maps: list[TensorMap] = []
        types: list[Hashable] = [launch.kernel.fn, launch.constants, launch.options]
        self._flatten(launch.args, self.numbers, types)
        self.key: Hashable = tuple(types)  # all that the binary depends on, besides the device

    def _flatten(self, args: tuple[Any, ...], numbers: list[float], types: list[Hashable]) -> None:
        for arg in args:
            kind: Any = type(arg)
            if kind is int or kind is float:
                numbers.append(arg)
            elif arg is None:
                pass
            elif isinstance(arg, tuple):
                self._flatten(arg, numbers, types)
            elif kind is TensorRef:
                kind = arg.dtype
                self.pointers.append(arg)
            elif kind is TensorMap:
                kind = arg.base.dtype, arg.block, arg.swizzle
                self.tensor_maps.append(arg)
                numbers += (*arg.shape, *arg.strides)
            elif kind is Constant:
                kind = getattr(arg.value, "fn", arg.value)  # hashing a device function would fix its key too early
            else:  # a subclass of int or float
                numbers.append(arg)
            types.append(kind)
