"""Checks of the arguments that the dispatcher would have vetted, had the call come through it."""

import itertools
import numbers
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.torch_compat import has_own_memory
from .subclasses import lacks_values, redefines_functions


def dense(**tensors: object) -> None:
    """Raises unless each argument is a strided tensor that holds values."""
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
            if not tensor.is_nested and lacks_values(tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}, which holds no values; pass a plain tensor")
        # Dynamo traces no sparse tensor, and refuses to read a layout in an autograd function's backward.
        if tensor.is_nested or (not is_dynamo_compiling() and tensor.layout != torch.strided):
            raise TypeError(f"{name} must be a dense tensor, got a nested or sparse one")


def matrix(name: str, tensor: Tensor) -> None:
    """Checks a mask or a bias. Libraries describe these by subclasses whose memory is never filled."""
    dense(**{name: tensor})
    if type(tensor) is not Tensor and redefines_functions(tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose __torch_function__ may give it any meaning; "
            "if its memory holds its values, pass its as_subclass(torch.Tensor)"
        )


def dense_if_given(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            dense(**{name: tensor})


def integer(name: str, value: object) -> int:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.is_floating_point():  # as `lengths.max()` is
        value = value.item()
    if not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    return cast(int, value) if isinstance(value, (int, torch.SymInt)) else int(value)


def pair(name: str, value: Any) -> tuple[Any, Any]:
    """Returns the two sides of a window, which may also come as a tensor or an array."""
    sides = value.tolist() if not isinstance(value, (tuple, list)) and hasattr(value, "tolist") else value
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"{name} must be a pair (left, right), got {value!r}")
    return sides[0], sides[1]


def number(name: str, value: float) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:  # as PyTorch's own functions do
        return float(value)
    if not isinstance(value, (int, float, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return value if isinstance(value, (float, torch.SymFloat)) else float(value)


def flag(name: str, value: bool) -> bool:
    if (isinstance(value, Tensor) and value.dim()) or value not in (False, True, None):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def matches(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Raises unless a tensor is dense and has this shape, dtype and device."""
    dense(**{name: tensor})
    if tensor.dtype != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}; it must be on {device}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def writable(**tensors: Tensor | None) -> None:
    """Raises if results would overwrite themselves or each other.

    Interleaved views, as of one packed tensor, are fine.
    """
    if torch.compiler.is_compiling():  # a trace has no addresses
        return
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None and tensor.numel()]
    for name, tensor in given:
        if not tensor.is_contiguous() and _overlaps_itself(tensor):
            raise ValueError(f"{name} has strides {tensor.stride()}, which overlap; it cannot be written to")
    for (first_name, first), (name, second) in itertools.combinations(given, 2):
        if has_own_memory(first) and has_own_memory(second) and _overlap(first, second):
            raise ValueError(f"{first_name} and {name} share memory; each needs its own")


def destinations(**tensors: Tensor | None) -> None:
    """Checks as `writable` does, and refuses inference tensors outside inference mode.

    These tensors may be written by a copy, which PyTorch would refuse only after the kernels have run.
    """
    writable(**tensors)
    if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.is_inference():
                raise ValueError(f"{name} is an inference tensor; it can be written to only in inference mode")


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _overlap(first: Tensor, second: Tensor) -> bool:
    low, high = sorted((first, second), key=Tensor.data_ptr)
    return high.data_ptr() < low.data_ptr() + (low.nbytes if low.is_contiguous() else low.element_size())
