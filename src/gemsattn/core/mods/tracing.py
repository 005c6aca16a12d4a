"""Traces a `score_mod` or a `mask_mod`, so that whatever the function reads is seen as it is now.

A trace takes about a microsecond an op. It is reused, with each call's own tensors, if the function has a `trace_key`
and gives its tensors only to ops on symbols. Any other function is traced in every call, and its ops on captured
tensors alone, such as `table.exp()`, run in PyTorch as usual.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, has_torch_function_unary

from ..params import Mod
from ..torch_compat import hide_from_dynamo
from .symbols import Trace, Value, trace_among
from .trace_key import extend_key
from .under_dynamo import call_under_dynamo

_INPUTS_AND_CAST = {"score_mod": (range(5), "to:float32"), "mask_mod": (range(1, 5), "to:bool")}
_READS_OF_KEY = (Tensor.dim, Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]

REMEMBERED = 1024
# For each tensor a trace holds its place among the captured objects. `None` says that it cannot be reused.
_traces: dict[tuple[Any, ...], Mod[Any] | None] = {}


class _TensorUseMode(TorchFunctionMode):
    """Notes whether a trace makes a tensor, computes with one, or reads more of one than its key holds."""

    uses_tensors = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (trace := trace_among((*args, *kwargs.values()))) is not None:
            with self:  # the trace itself reads a scalar that lies on the CPU
                return trace.apply(function, args, kwargs)
        self.uses_tensors |= function not in _READS_OF_KEY
        return function(*args, **kwargs)


def _traced(name: str, function: Callable[..., Any], device: torch.device) -> Mod:
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    trace, (inputs, cast) = Trace(name, device), _INPUTS_AND_CAST[name]
    symbols = [Value(trace, node) for node in inputs]
    trace.emit(cast, call_under_dynamo(function, symbols) if is_dynamo_compiling() else function(*symbols))
    return Mod(";".join(trace.nodes), tuple(trace.tensors), tuple(trace.numbers))


def _traced_and_cached(
    name: str, function: Callable[..., Any], device: torch.device, key: tuple[Any, ...], objects: list[Any]
) -> Mod:
    with _TensorUseMode() as mode:
        mod = _traced(name, function, device)
        is_watched = has_torch_function_unary(None)  # the caller may have switched all modes off
    parts: list[Any] = [name, device]
    is_unchanged = extend_key(function, parts, []) and tuple(parts) == key  # another thread may have set a variable
    if not (is_watched and is_unchanged):
        return mod
    places = {id(each): place for place, each in enumerate(objects)}
    found: tuple[Any, ...] = tuple([places.get(id(tensor)) for tensor in mod.tensors])
    if len(_traces) >= REMEMBERED:
        _traces.clear()
    _traces[key] = None if mode.uses_tensors or None in found else mod._replace(tensors=found)
    return mod


@hide_from_dynamo
def _cached(name: str, function: Callable[..., Any], device: torch.device) -> Mod:
    parts: list[Any] = [name, device]
    objects: list[Any] = []
    # A mode of the caller's may give an op another meaning.
    if has_torch_function_unary(None) or not extend_key(function, parts, objects):
        return _traced(name, function, device)
    try:
        mod = _traces[key := tuple(parts)]
    except KeyError:
        pass
    else:
        if mod is None:
            return _traced(name, function, device)
        graph, places, numbers = mod
        return Mod(graph, tuple([objects[place] for place in places]), numbers) if places else mod
    return _traced_and_cached(name, function, device, key, objects)


def trace_score_mod(score_mod: Callable[..., Any], device: torch.device) -> Mod:
    return (_traced if is_dynamo_compiling() else _cached)("score_mod", score_mod, device)


def trace_mask_mod(mask_mod: Callable[..., Any], device: torch.device) -> Mod:
    return (_traced if is_dynamo_compiling() else _cached)("mask_mod", mask_mod, device)
