"""The graph of a traced function. It is text, so that it can be an op's argument and part of any cache's key.

Nodes are separated by semicolons, and numbered from 5 on: `score, b, h, q_idx, kv_idx` are 0 to 4. A node is an op, for
some a colon and a detail, and the numbers of its operands. The last node is the result. Captured tensors and numbers
appear only by their place in a list. `score + slopes[h] * 2` is

    load:0 2;int:0;mul 5 6;add 0 7;to:float32 8
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..params import Mod, T

SCORE, BATCH, HEAD, QUERY, KEY = range(5)
INPUTS = ("score", "b", "h", "q_idx", "kv_idx")

NUMBERS = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift", "bitwise_right_shift")
FLOAT_FUNCTIONS = (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "sqrt",
    "rsqrt",
    "tanh",
    "sigmoid",
    "sin",
    "cos",
    "erf",
)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Node(NamedTuple):
    op: str  # PyTorch's name for it, or "input", "load", or a kind of number
    operands: tuple[int, ...]
    place: int  # of a load's tensor or of a number, among those captured
    dtype: torch.dtype
    common: torch.dtype  # to which the operands are promoted, apart from a condition and indices
    inputs: int  # has a bit for each input on which it depends

    def reads(self, input: int) -> bool:
        return bool(self.inputs >> input & 1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _promoted(operands: Sequence[Node]) -> torch.dtype:
    """Promotes as PyTorch does: a Python number counts only if it is of a higher kind than all tensors."""
    dtype = torch.bool
    for operand in operands:
        if operand.op not in NUMBERS:
            dtype = torch.promote_types(dtype, operand.dtype)
    for operand in operands:
        if _kind(operand.dtype) > _kind(dtype):
            dtype = operand.dtype
    return dtype


def typed_node(text: str, nodes: Sequence[Node], dtypes: Sequence[torch.dtype]) -> Node:
    """Reads one node, given those before it and the dtypes of the captured tensors."""
    name, *numbers = text.split()
    op, _, detail = name.partition(":")
    operands = tuple([int(number) for number in numbers])
    sources, inputs = [nodes[operand] for operand in operands], 0
    for source in sources:
        inputs |= source.inputs
    place = int(detail) if op == "load" or op in NUMBERS else 0
    if op in NUMBERS:
        common = NUMBERS[op]
    elif op == "load":
        common = dtypes[place]
    elif op == "to":
        common = getattr(torch, detail)
    else:
        common = _promoted(sources[1:] if op == "where" else sources)
    if (op in FLOAT_FUNCTIONS or op == "true_divide") and not common.is_floating_point:
        common = torch.float32
    return Node(op, operands, place, torch.bool if op in COMPARISONS else common, common, inputs)


INPUT_NODES = tuple(
    Node("input", (), 0, dtype, dtype, 1 << number) for number, dtype in enumerate([torch.float32] + [torch.int64] * 4)
)


def typed_nodes(graph: str, dtypes: Sequence[torch.dtype]) -> tuple[Node, ...]:
    """Returns the inputs and then the nodes, given the dtypes of the captured tensors."""
    nodes = list(INPUT_NODES)
    for text in graph.split(";"):
        nodes.append(typed_node(text, nodes, dtypes))
    return tuple(nodes)


_cached_nodes = functools.lru_cache(maxsize=256)(typed_nodes)


def nodes_of(mod: Mod[T]) -> tuple[Node, ...]:
    return _cached_nodes(mod.graph, tuple([tensor.dtype for tensor in mod.tensors]))


@functools.lru_cache(maxsize=256)
def captured_counts(graph: str) -> tuple[int, int]:
    """Returns how many tensors and how many numbers a graph reads."""
    names = {text.split()[0] for text in graph.split(";") if text}
    ops = [name.partition(":")[0] for name in names]
    return ops.count("load"), sum(op in NUMBERS for op in ops)


def with_factor(graph: str) -> tuple[str, int]:
    """Multiplies a graph's result, or the score if it is empty, by a new number. Returns that number's place too."""
    nodes = graph.split(";") if graph else ["to:float32 0"]
    place, result = len([text for text in nodes if text.partition(":")[0] in NUMBERS]), KEY + len(nodes)
    return ";".join([*nodes, f"float:{place}", f"mul {result} {result + 1}"]), place


def type_faults(mod: Mod) -> list[str]:
    """Describes each op whose operands have dtypes that it does not take."""
    faults, nodes = [], typed_nodes(mod.graph, [tensor.dtype for tensor in mod.tensors])
    for node in nodes:
        dtypes = [nodes[operand].dtype for operand in node.operands]
        if node.op == "load" and any(dtype not in (torch.int32, torch.int64) for dtype in dtypes):
            faults.append("indexes a tensor by something other than int32 or int64")
        elif node.op == "where" and dtypes[0] != torch.bool:
            faults.append(f"gives torch.where a condition of {dtypes[0]}")
        elif node.op == "to" and node.dtype not in DTYPES:
            faults.append(f"converts a value to {node.dtype}")
        elif node.op in BITWISE and node.common.is_floating_point:
            faults.append(f"applies {node.op} to {node.common}")
    return faults
