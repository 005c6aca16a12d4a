"""Finds the range of each integer of a graph that follows from positions and numbers alone.

PyTorch's positions are int64, and it checks every index. Where the ranges allow, kernels use int32 and check nothing.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .graph import KEY, Node

Range = tuple[int, int]  # the least and the most
_UNKNOWN = (-(2**64), 2**64)


class Proof(NamedTuple):
    """Says what holds for all nodes that `follows_from_positions`."""

    fits_int32: bool  # as does any offset into a captured tensor; and a number that divides is positive
    is_in_range: bool  # as an index, without counting from the end


def follows_from_positions(nodes: Sequence[Node]) -> list[bool]:
    """Says of each node whether it is an integer that depends on no integer in memory, or a bool."""
    found: list[bool] = []
    for node in nodes:
        is_derived = node.op != "load" and not node.dtype.is_floating_point
        found.append(node.dtype == torch.bool or (is_derived and all(found[operand] for operand in node.operands)))
    return found


def divides_by_number(node: Node, nodes: Sequence[Node]) -> bool:
    is_division = node.op in ("floor_divide", "remainder") and not node.dtype.is_floating_point
    return is_division and nodes[node.operands[1]].op == "int"


def _at_corners(function: Callable[..., int], *ranges: Range) -> Range:
    """Returns the range of a function that is monotonic in each operand."""
    values = [*itertools.starmap(function, itertools.product(*ranges))]
    return min(values), max(values)


def _magnitude(*ranges: Range) -> int:
    return max(abs(bound) for each in ranges for bound in each)


def _divided(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    return lambda a, b: _UNKNOWN if b[0] <= 0 <= b[1] else _at_corners(function, a, b)


def _trunc_divide(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _remainder(a: Range, b: Range) -> Range:
    if b[0] <= 0:
        return _UNKNOWN if b[1] >= 0 else (b[0] + 1, 0)
    return 0, min(b[1] - 1, a[1]) if a[0] >= 0 else b[1] - 1


def _fmod(a: Range, b: Range) -> Range:
    return (
        _UNKNOWN if b[0] <= 0 <= b[1] else (max(min(a[0], 0), 1 - _magnitude(b)), min(max(a[1], 0), _magnitude(b) - 1))
    )


def _bits(a: Range, b: Range) -> Range:
    limit = 2 ** _magnitude(a, b).bit_length()
    return 0 if a[0] >= 0 and b[0] >= 0 else -limit, limit - 1


def _shifted(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    return lambda a, b: _at_corners(function, a, b) if b[0] >= 0 and b[1] < 32 else _UNKNOWN


def _power(a: Range, b: Range) -> Range:
    most = max(_magnitude(a), 1) ** b[1] if b[0] >= 0 and b[1] < 64 else _UNKNOWN[1]
    return 0 if a[0] >= 0 else -most, most


def _monotonic(function: Callable[..., int]) -> Callable[..., Range]:
    return lambda *ranges: _at_corners(function, *ranges)


_RULES: dict[str, Callable[..., Range]] = {
    **{op: _monotonic(getattr(operator, op)) for op in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("minimum", "clamp_max"), _monotonic(min)),
    **dict.fromkeys(("maximum", "clamp_min"), _monotonic(max)),
    **dict.fromkeys(("to", "detach", "floor", "ceil", "round"), lambda a: a),
    **dict.fromkeys(("bitwise_or", "bitwise_xor"), _bits),
    "bitwise_and": lambda a, b: (
        (0, min(each[1] for each in (a, b) if each[0] >= 0)) if max(a[0], b[0]) >= 0 else _bits(a, b)
    ),
    "bitwise_not": _monotonic(operator.invert),
    "bitwise_left_shift": _shifted(operator.lshift),
    "bitwise_right_shift": _shifted(operator.rshift),
    "abs": lambda a: (0, _magnitude(a)),
    "floor_divide": _divided(operator.floordiv),
    "trunc_divide": _divided(_trunc_divide),
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "where": lambda _condition, a, b: (min(a[0], b[0]), max(a[1], b[1])),
}


def _wrapped(found: Range, dtype: torch.dtype) -> Range:
    """Returns a range as it is if the dtype holds it, and otherwise all of the dtype's."""
    limits = torch.iinfo(dtype)
    return found if limits.min <= found[0] and found[1] <= limits.max else (limits.min, limits.max)


def _range_of(node: Node, ranges: Sequence[Range], numbers: Sequence[float]) -> Range:
    if node.dtype == torch.bool:
        return 0, 1
    if node.op == "int":
        return int(numbers[node.place]), int(numbers[node.place])
    return _wrapped(_RULES[node.op](*[_wrapped(ranges[operand], node.common) for operand in node.operands]), node.dtype)


def prove(
    nodes: Sequence[Node], numbers: Sequence[float], shapes: Sequence[Sequence[int]], sizes: Sequence[int]
) -> Proof:
    """Says what holds while b, h, q_idx and kv_idx stay below `sizes`. `shapes` are those of the captured tensors."""
    known, ranges = follows_from_positions(nodes), [_UNKNOWN, *[(0, max(size - 1, 0)) for size in sizes]]
    fits_int32 = is_in_range = True
    for number, node in enumerate(nodes[KEY + 1 :], KEY + 1):
        ranges.append(_range_of(node, ranges, numbers) if known[number] else _UNKNOWN)
        fits_int32 &= not known[number] or _wrapped(ranges[-1], torch.int32) == ranges[-1]
        if divides_by_number(node, nodes):
            fits_int32 &= numbers[nodes[node.operands[1]].place] > 0
        if node.op == "load":
            for operand, size in zip(node.operands, shapes[node.place], strict=True):
                is_in_range &= not known[operand] or (ranges[operand][0] >= 0 and ranges[operand][1] < size)
    return Proof(fits_int32, is_in_range)
