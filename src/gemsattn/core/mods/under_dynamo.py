"""Calls a function on symbols while Dynamo is tracing it, so that the graph and what it captures join Dynamo's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..flex_compat import dynamo_inverts_objects, with_side_effects
from .symbols import Row, Symbol


class _SymbolMode(TorchFunctionMode):
    """Finds the symbols in an index, where Dynamo does not look for overrides.

    An older Dynamo can apply `~` only to tensors, so there the function gets a tensor in the place of each symbol. That
    tensor is empty: if Dynamo computes with it and bypasses this mode, the trace refuses the result.
    """

    def __init__(self) -> None:
        super().__init__()
        self._placeholders: list[tuple[Tensor, Symbol]] = []

    def wrap(self, symbol: Any) -> Any:
        if dynamo_inverts_objects():
            return symbol
        dtype = (symbol.tensor if isinstance(symbol, Row) else symbol).dtype
        self._placeholders.append((tensor := torch.empty(0, dtype=dtype, device=symbol.trace.device), symbol))
        return tensor

    def unwrap(self, value: Any, found: list[Symbol]) -> Any:
        """Replaces each placeholder in a value by its symbol, and adds all symbols to `found`."""
        if type(value) in (tuple, list):
            return tuple([self.unwrap(each, found) for each in value])
        for tensor, symbol in self._placeholders:
            if isinstance(value, Tensor) and tensor is value:
                value = symbol
        if isinstance(value, Symbol):
            found.append(value)
        return value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: list[Symbol] = []
        kwargs = kwargs or {}
        on_symbols = self.unwrap(args, found), {name: self.unwrap(each, found) for name, each in kwargs.items()}
        if not found:
            return function(*args, **kwargs)
        if function.__name__ == "__get__":
            if not isinstance(attribute := function(*args), (torch.dtype, torch.device)):
                raise found[0].trace.untranslatable("a value's shape")
            return attribute
        return self.wrap(found[0].trace.apply(function, *on_symbols))


def _call_in_mode(function: Callable[..., Any], symbols: Sequence[Symbol]) -> Any:
    mode = _SymbolMode()
    arguments = [mode.wrap(symbol) for symbol in symbols]
    with mode:
        result = function(*arguments)
    return mode.unwrap(result, [])


def call_under_dynamo(function: Callable[..., Any], symbols: Sequence[Symbol]) -> Any:
    return with_side_effects(_call_in_mode, function, symbols)
