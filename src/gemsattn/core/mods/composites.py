"""PyTorch's elementwise ops, by their names, each spelled with the ops of a graph.

Every function takes the trace and then PyTorch's own arguments. At a kink it has the derivative of torch 2.11.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .graph import BITWISE, COMPARISONS, FLOAT_FUNCTIONS, dtype_name

Rule = Callable[..., Any]


class Emitter(Protocol):
    def emit(self, op: str, *operands: Any) -> Any:
        """Adds a node, and returns its symbol."""

    def untranslatable(self, what: str) -> Exception:
        """Returns the error for something that the function does."""


def _unary(op: str) -> Rule:
    return lambda trace, input: trace.emit(op, input)


def _binary(op: str) -> Rule:
    return lambda trace, input, other: trace.emit(op, input, other)


def _with_alpha(op: str) -> Rule:
    def rule(trace: Emitter, input: Any, other: Any, *, alpha: float | None = None) -> Any:
        return trace.emit(op, input, other if alpha is None else other * alpha)

    return rule


def _logical(op: str) -> Rule:
    return lambda trace, *operands: trace.emit(op, *[trace.emit("to:bool", operand) for operand in operands])


def _cast(dtype: torch.dtype) -> Rule:
    op = f"to:{dtype_name(dtype)}"
    return lambda trace, input: trace.emit(op, input)


def _to(trace: Emitter, input: Any, *args: Any, dtype: torch.dtype | None = None, **_placement: Any) -> Any:
    """Takes the dtype from any form of `Tensor.to`. All values are on the call's device."""
    for arg in args:
        dtype = arg if isinstance(arg, torch.dtype) else getattr(arg, "dtype", dtype)
    return input if dtype is None else trace.emit(f"to:{dtype_name(dtype)}", input)


def _full_like(trace: Emitter, input: Any, fill_value: Any, *, dtype: Any = None, **_placement: Any) -> Any:
    return _to(trace, fill_value, dtype=input.dtype if dtype is None else dtype)


def _new_full(trace: Emitter, input: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if not isinstance(size, (tuple, list)) or len(size):
        raise trace.untranslatable(f"a new tensor of size {size}")
    return _full_like(trace, input, fill_value, **options)


def _div(trace: Emitter, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    return trace.emit(
        {None: "true_divide", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], input, other
    )


def _pow(trace: Emitter, input: Any, exponent: Any) -> Any:
    """Spells a root, a square or a cube without a power, as PyTorch does. That is exact, and far cheaper."""
    if type(exponent) is float and exponent == 0.5:
        return trace.emit("sqrt", input)
    if type(exponent) in (int, float) and exponent in (2, 3):
        input = input * 1.0 if type(exponent) is float else input
        square = trace.emit("mul", input, input)
        return square if exponent == 2 else trace.emit("mul", square, input)
    return trace.emit("pow", input, exponent)


def _clamp(trace: Emitter, input: Any, min: Any = None, max: Any = None) -> Any:
    low = input if min is None else trace.emit("clamp_min", input, min)
    return low if max is None else trace.emit("clamp_max", low, max)


def _extreme(op: str) -> Rule:
    """Returns `torch.min` or `torch.max` of two values. Of one, or along a dimension, they are reductions."""

    def rule(trace: Emitter, input: Any, other: Any = None, **options: Any) -> Any:
        if other is None or isinstance(other, int) or options:
            raise trace.untranslatable(f"{op[:3]} as a reduction")
        return trace.emit(op, input, other)

    return rule


def _where(trace: Emitter, condition: Any, input: Any, other: Any) -> Any:
    return trace.emit("where", condition, input, other)


def _softplus(trace: Emitter, input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = input * beta
    is_large = scaled > threshold
    return _where(trace, is_large, input, _where(trace, is_large, 0.0, scaled).exp().log1p() / beta)


def _logsigmoid(trace: Emitter, input: Any) -> Any:
    return -_softplus(trace, -input)


def _sign(trace: Emitter, input: Any) -> Any:
    return _to(trace, (input > 0).int() - (input < 0).int(), dtype=input.dtype)


def _in_place(rule: Rule) -> Rule:
    def changing(trace: Emitter, input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, torch.Tensor):
            raise trace.untranslatable("an in-place op on a captured tensor")
        input.node = _to(trace, rule(trace, input, *args, **kwargs), dtype=input.dtype).node
        return input

    return changing


def _reflected(rule: Rule) -> Rule:
    return lambda trace, input, other: rule(trace, other, input)


def _activation(rule: Rule) -> Rule:
    return lambda trace, input, inplace=False: (_in_place(rule) if inplace else rule)(trace, input)


_PLAIN_BINARY = ("mul", "true_divide", "floor_divide", "remainder", "fmod", "minimum", "maximum", *COMPARISONS)
_CASTS = {"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32}
_CASTS |= {"long": torch.int64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"float": torch.float32, "double": torch.float64}

RULES: dict[str, Rule] = {
    **{op: _binary(op) for op in (*_PLAIN_BINARY, *BITWISE)},
    **{op: _unary(op) for op in (*FLOAT_FUNCTIONS, "neg", "abs", "floor", "ceil", "round", "bitwise_not", "detach")},
    **{f"logical_{op}": _logical(f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    **{name: _cast(dtype) for name, dtype in _CASTS.items()},
    "add": _with_alpha("add"),
    "sub": _with_alpha("sub"),
    "div": _div,
    "pow": _pow,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda trace, input, max: _clamp(trace, input, max=max),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "where": _where,
    "masked_fill": lambda trace, input, mask, value: _where(trace, mask, _full_like(trace, input, value), input),
    "square": lambda trace, input: input * input,
    "reciprocal": lambda trace, input: 1 / input,
    "log10": lambda trace, input: input.log2() * math.log10(2),
    "trunc": lambda trace, input: _where(trace, input < 0, input.ceil(), input.floor()),
    "sign": _sign,
    "isnan": lambda trace, input: input != input,
    "isinf": lambda trace, input: input.abs() == math.inf,
    "isfinite": lambda trace, input: input.abs() < math.inf,
    "relu": _activation(lambda trace, input: _where(trace, input <= 0, 0, input)),
    "silu": _activation(lambda trace, input: input * input.sigmoid()),
    "softplus": _softplus,
    "log_sigmoid": _logsigmoid,
    "to": _to,
    "type_as": _to,
    "clone": lambda trace, input: _to(trace, input, dtype=input.dtype),
    "full_like": _full_like,
    "zeros_like": lambda trace, input, **options: _full_like(trace, input, 0, **options),
    "ones_like": lambda trace, input, **options: _full_like(trace, input, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda trace, input, size, **options: _new_full(trace, input, size, 0, **options),
    "new_ones": lambda trace, input, size, **options: _new_full(trace, input, size, 1, **options),
    "new_tensor": _full_like,
}
_ALIASES = {
    "multiply": "mul",
    "subtract": "sub",
    "divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
}
_ALIASES |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"}
_ALIASES |= {"expit": "sigmoid"}
RULES |= {alias: RULES[name] for alias, name in _ALIASES.items()}

# Python's operators, by the names of their methods
OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "true_divide", "floordiv": "floor_divide"}
OPERATORS |= {"mod": "remainder", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
OPERATORS |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "pow": "pow"}


# A tensor's operators arrive under these names.
RULES |= {f"__{op}__": RULES[op] for op in (*COMPARISONS, "neg", "abs")} | {"__invert__": RULES["bitwise_not"]}
for _name, _op in (*OPERATORS.items(), ("div", "div")):
    RULES[f"__{_name}__"], RULES[f"__r{_name}__"] = RULES[_op], _reflected(RULES[_op])
    RULES[f"__i{_name}__"] = RULES[f"{_op}_"] = _in_place(RULES[_op])
