"""The symbols on which a function is traced. They behave as tensors do, and note each op in their trace."""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .composites import OPERATORS, RULES
from .graph import COMPARISONS, INPUT_NODES, INPUTS, typed_node

_LAST_INPUT = len(INPUTS) - 1


class UntranslatableError(NotImplementedError):
    """Says that a function does something for which the kernels have no code."""


class Trace:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.nodes: list[str] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self._typed = INPUT_NODES  # as far as the function has asked for dtypes

    def dtype_of(self, node: int) -> torch.dtype:
        for number in range(len(self._typed), node + 1):
            dtypes = [tensor.dtype for tensor in self.tensors]
            self._typed = (*self._typed, typed_node(self.nodes[number - len(INPUTS)], self._typed, dtypes))
        return self._typed[node].dtype

    def untranslatable(self, what: str) -> Exception:
        return UntranslatableError(f"{self.name} uses {what}, which gemsattn cannot translate")

    def add(self, text: str) -> "Value":
        self.nodes.append(text)
        return Value(self, len(self.nodes) + _LAST_INPUT)

    def emit(self, op: str, *operands: Any) -> "Value":
        for operand in operands:
            op = f"{op} {operand.node if type(operand) is Value else self.captured(operand).node}"
        return self.add(op)

    def _number(self, kind: str, value: Any) -> "Value":
        self.numbers.append(value)
        return self.add(f"{kind}:{len(self.numbers) - 1}")

    def captured(self, value: Any) -> "Value":
        """Returns the symbol of a number, or of a tensor that is used without an index."""
        if isinstance(value, bool):
            return self._number("bool", value)
        if isinstance(value, (int, torch.SymInt)):
            return self._number("int", value)
        if isinstance(value, (float, torch.SymFloat)):
            return self._number("float", value)
        if isinstance(value, Tensor):
            if value.dim() and value.numel() != 1:
                raise self.untranslatable(f"all of a tensor of shape {tuple(value.shape)}, without an index")
            return self.load(value, (0,) * value.dim())
        if isinstance(value, numbers.Real):  # numpy's
            return self.captured(int(value) if isinstance(value, numbers.Integral) else float(value))
        raise self.untranslatable("a whole row of a tensor" if type(value) is Row else f"a {type(value).__name__}")

    def load(self, tensor: Tensor, index: tuple[Any, ...]) -> "Value":
        if not index and tensor.device != self.device and tensor.is_cpu:  # PyTorch's ops take such a scalar too
            if torch.compiler.is_compiling() or tensor.requires_grad:
                tensor = tensor.to(self.device)
            else:
                return RULES["to"](self, tensor.item(), tensor.dtype)
        for place, known in enumerate(self.tensors):
            if known is tensor:
                return self.emit(f"load:{place}", *index)
        self.tensors.append(tensor)
        return self.emit(f"load:{len(self.tensors) - 1}", *index)

    def index(self, tensor: "Tensor | Symbol", index: tuple[Any, ...]) -> "Value | Row":
        if isinstance(tensor, Row):
            return self.index(tensor.tensor, (*tensor.given, *index))
        if not isinstance(tensor, Tensor):
            raise self.untranslatable("an index on a single value")
        while type(index[-1]) is slice and index[-1] == slice(None):
            index = index[:-1]
        if len(index) < (rank := tensor.dim()):
            return Row(self, tensor, index)
        if len(index) > rank:
            raise self.untranslatable(f"{len(index)} indices on a tensor of shape {tuple(tensor.shape)}")
        return self.load(tensor, index)

    def apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Traces one of PyTorch's functions or methods."""
        name = function.__name__.removeprefix("special_")
        if name == "__getitem__":
            return self.index(args[0], _as_tuple(args[1]))
        if hasattr(function, "op"):  # it may have the name of one of ours
            raise self.untranslatable(f"the registered op {name}")
        if name == "where" and function is not torch.where:  # the method has the condition second
            args = (args[1], args[0], *args[2:])
        return self.call(name, args, kwargs)

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        if name not in RULES:
            raise self.untranslatable(name)
        if type(args[0] if args else None) is Row:
            raise self.untranslatable(f"{name} on a whole row of a tensor")
        try:
            return RULES[name](self, *args, **kwargs)
        except TypeError:
            raise self.untranslatable(f"{name} with these arguments") from None


def trace_among(values: Any) -> Trace | None:
    for value in values:
        if isinstance(value, Symbol):
            return value.trace
        if isinstance(value, (tuple, list)) and (trace := trace_among(value)) is not None:
            return trace
    return None


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


class Symbol:
    """Takes part in PyTorch's functions as a tensor would."""

    trace: Trace

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace = trace_among(args) or trace_among(kwargs.values())
        assert trace is not None
        return trace.apply(function, args, kwargs)

    def __getitem__(self, index: Any) -> "Value | Row":
        return self.trace.index(self, _as_tuple(index))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in RULES:
            raise self.trace.untranslatable(name)
        return lambda *args, **kwargs: self.trace.call(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise self.trace.untranslatable("`if`, `and`, `or` or `not` on a value (in place of torch.where, &, | or ~)")

    def __int__(self) -> NoReturn:
        raise self.trace.untranslatable("a value as a Python number")

    __float__ = __int__
    __iter__ = None  # or Python would iterate by `__getitem__`


class Row(Symbol):
    """Stands for a captured tensor that awaits more indices, as `table[h]` does in `table[h][q_idx]`."""

    def __init__(self, trace: Trace, tensor: Tensor, index: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.given = trace, tensor, index


class Value(Symbol):
    """Stands for a tensor without dimensions."""

    shape, ndim = torch.Size(), 0

    def __init__(self, trace: Trace, node: int) -> None:
        self.trace, self.node = trace, node

    @property
    def device(self) -> torch.device:
        return self.trace.device

    @property
    def dtype(self) -> torch.dtype:
        return self.trace.dtype_of(self.node)

    def where(self, condition: Any, other: Any) -> "Value":
        return self.trace.emit("where", condition, self, other)


def _binary_operator(op: str) -> Callable[..., Value]:
    """Returns a method that does what `emit` would in half the time. Most ops of most functions come this way."""

    def method(self: Value, other: Any) -> Value:
        trace = self.trace
        return trace.add(f"{op} {self.node} {(other if type(other) is Value else trace.captured(other)).node}")

    return method


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.trace.call(name, (self, *args), {})


for _name in RULES:
    if _name.startswith("__"):
        setattr(Symbol, _name, _method(_name))
for _name, _op in (*OPERATORS.items(), *zip(COMPARISONS, COMPARISONS, strict=True)):
    if _op != "pow":
        setattr(Value, f"__{_name}__", _binary_operator(_op))
