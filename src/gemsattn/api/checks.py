"""Checks of the arguments that the dispatcher would have vetted, had the call come through it."""

import itertools
import numbers

import torch
from torch import Tensor

from ..ops.internals import has_own_memory


def dense(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got a nested or sparse one")


def number(name: str, value: float) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:  # as PyTorch's own functions do
        return float(value)
    if not isinstance(value, (int, float, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return value if isinstance(value, (float, torch.SymFloat)) else float(value)


def flag(name: str, value: bool) -> bool:
    if value not in (False, True, None):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def matches(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    dense(**{name: tensor})
    if tensor.dtype != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}; it must be on {device}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def in_memory(**tensors: Tensor | None) -> None:
    """For the calls that go around the dispatcher, where nothing would unwrap a tensor."""
    for name, tensor in tensors.items():
        if tensor is not None and not torch.compiler.is_compiling() and not has_own_memory(tensor):
            raise TypeError(f"{name} must be a plain tensor, got a fake, transformed or wrapped one")


def apart(**tensors: Tensor | None) -> None:
    """Results must not overwrite each other. Interleaved views, as of one packed tensor, are fine."""
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None and tensor.numel()]
    for (first_name, first), (name, second) in itertools.combinations(given, 2):
        low, high = sorted((first, second), key=Tensor.data_ptr)
        gapless = low.nbytes if low.is_contiguous() else low.element_size()
        if high.data_ptr() < low.data_ptr() + gapless:
            raise ValueError(f"{first_name} and {name} share memory; each needs its own")


def destination(name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    """A tensor that the caller wants a result written to."""
    matches(name, tensor, shape, like.dtype, like.device)
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach and tensor.numel():
            raise ValueError(f"{name} has strides {tensor.stride()}, which overlap; it cannot be written to")
        reach += stride * (size - 1)
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} is an inference tensor; it can be written to only in inference mode")
