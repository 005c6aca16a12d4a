"""Computes a traced function for all scores at once with PyTorch's ops, for unfused attention."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..params import BlockLists, FwdParams, Mod
from .graph import COMPARISONS, KEY, NUMBERS, Node, nodes_of

_SPECIAL: dict[str, Any] = {"trunc_divide": functools.partial(torch.div, rounding_mode="trunc"), "to": torch.clone}


def _load(tensor: Tensor, indices: list[Tensor]) -> Tensor:
    """Clamps the indices: those of hidden scores may lie anywhere."""
    return tensor[tuple(index.clamp(-size, size - 1) for index, size in zip(indices, tensor.shape, strict=True))]


def _computed_in(dtype: torch.dtype, floats: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, floats) if dtype.is_floating_point else dtype


def _compute(node: Node, operands: list[Tensor], floats: torch.dtype) -> Tensor:
    if node.op == "to" and node.dtype in (torch.float16, torch.bfloat16):  # it rounds, but its gradient is not rounded
        value = operands[0].to(floats)
        return value + (value.to(node.dtype).to(floats) - value).nan_to_num(0.0).detach()
    common = _computed_in(node.common, floats)
    if node.op in COMPARISONS:
        operands = [operand.to(node.common) if node.common.itemsize == 2 else operand for operand in operands]
    condition = operands[:1] if node.op == "where" else []
    function = _SPECIAL.get(node.op) or getattr(torch, node.op)
    return function(*condition, *[operand.to(common) for operand in operands[len(condition) :]])


def evaluate(mod: Mod, params: FwdParams, scores: Tensor, visible: Tensor | None = None) -> Tensor:
    """Returns what the function gives for each score, with floats of at least 32 bits.

    No gradient leaves a score that is not `visible`, where the function's derivative may be infinite.
    """
    floats, where = torch.promote_types(scores.dtype, torch.float32), scores.device
    sizes = params.batch, params.q.shape[1], *params.longest

    def guarded(value: Tensor) -> Tensor:
        return value if visible is None or not value.requires_grad else value.where(visible, value.detach())

    values = [guarded(scores.to(floats))]
    values += [torch.arange(size, device=where).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes)]
    for node in nodes_of(mod)[KEY + 1 :]:
        operands, dtype = [values[operand] for operand in node.operands], _computed_in(node.dtype, floats)
        if node.op in NUMBERS:
            values.append(
                torch.full((), mod.numbers[node.place], dtype=_computed_in(dtype, torch.float64), device=where)
            )
        elif node.op == "load":
            values.append(guarded(_load(mod.tensors[node.place].to(dtype), operands)))
        else:
            values.append(_compute(node, operands, floats))
    return values[-1].expand(sizes)


def listed_blocks(lists: BlockLists, len_q: int, len_k: int) -> tuple[Tensor, Tensor]:
    """Says of each score whether its block is listed as partial, and whether as full."""
    (height, width), where = lists.block_size, lists.tensors[0].device
    rows, columns = torch.arange(len_q, device=where) // height, torch.arange(len_k, device=where) // width
    beyond, found = -(-len_k // width), []
    for counts, listed in zip(lists.tensors[::2], lists.tensors[1::2], strict=True):
        places = listed.where(torch.arange(listed.shape[3], device=where) < counts[..., None], beyond).clamp(0, beyond)
        blocks = counts.new_zeros((*counts.shape, beyond + 1), dtype=torch.bool).scatter(3, places.long(), True)
        found.append(blocks[:, :, rows][..., columns])
    return found[0], found[1] if len(found) > 1 else torch.zeros_like(found[0])
