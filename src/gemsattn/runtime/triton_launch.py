"""Launching through Triton's public calls: on other vendors' GPUs, and in the interpreter."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import runtime
from ..core.layout import TensorRef
from .cuda_launch import Step
from .device import selected
from .launch import Constant, Launch, TensorMap

_Filler = Callable[[Sequence[Any]], Any]  # makes an argument from the tensors of one call
_one_at_a_time = threading.RLock()


def _filler(arg: Any) -> _Filler | None:
    """Returns a function that makes an argument for a call, or `None` if Triton takes it as it is."""
    if isinstance(arg, TensorRef):
        return arg.in_memory
    if isinstance(arg, TensorMap):
        return lambda tensors: runtime.triton_compat.tensor_descriptor(arg, arg.base.in_memory(tensors))
    if isinstance(arg, Constant):
        return lambda _tensors: runtime.triton_compat.constexpr(arg.value)
    if not isinstance(arg, tuple) or not any(fillers := [_filler(field) for field in arg]):
        return None
    fields = list(zip(arg, fillers, strict=True))
    return lambda tensors: tuple.__new__(type(arg), [fill(tensors) if fill else field for field, fill in fields])


def compiled_step(launch: Launch, compiled: Any, where: torch.device) -> Step:
    """Launches by the one call that every Triton back end supports, on the current device and its stream."""
    fill = _filler(launch.args)
    assert fill is not None
    with _one_at_a_time, selected(where):
        launcher = compiled[launch.programs, 1, 1]  # the first time, this loads it

    def step(tensors: Sequence[Any], _addresses: Sequence[int], _stream: int) -> None:
        launcher(*fill(tensors), *launch.constants)

    return step


def interpreted_step(launch: Launch) -> Step:
    fill = _filler(launch.args)
    assert fill is not None

    def step(tensors: Sequence[Any], _addresses: Sequence[int], _stream: int) -> None:
        # The interpreter keeps its state in globals, and numpy warns of the infinities that a softmax relies on.
        with _one_at_a_time, np.errstate(all="ignore"), runtime.triton_compat.boolean_comparisons():
            launch.kernel[launch.programs,](*fill(tensors), *launch.constants)

    return step
