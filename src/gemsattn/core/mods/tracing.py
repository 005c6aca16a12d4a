"""Traces a `score_mod` or a `mask_mod`.

Every call does this anew, at about a microsecond an op, so that whatever the function reads is seen as it is now:
closures, globals and attributes. What is cached is the translation of the graph. Ops on captured tensors alone, such
as `table.exp()`, run in PyTorch as usual.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..params import Mod
from .symbols import Trace, Value
from .under_dynamo import call_under_dynamo


def _traced(name: str, function: Callable[..., Any], device: torch.device, inputs: range, cast: str) -> Mod:
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    trace = Trace(name, device)
    symbols = [Value(trace, node) for node in inputs]
    trace.emit(
        cast, call_under_dynamo(function, symbols) if torch.compiler.is_dynamo_compiling() else function(*symbols)
    )
    return Mod(";".join(trace.nodes), tuple(trace.tensors), tuple(trace.numbers))


def trace_score_mod(score_mod: Callable[..., Any], device: torch.device) -> Mod:
    return _traced("score_mod", score_mod, device, range(5), "to:float32")


def trace_mask_mod(mask_mod: Callable[..., Any], device: torch.device) -> Mod:
    return _traced("mask_mod", mask_mod, device, range(1, 5), "to:bool")
