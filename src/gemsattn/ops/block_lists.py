"""Makes the lists of a `BlockMask` from a traced `mask_mod`: eagerly, or as an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..core.params import Mod
from ..core.torch_compat import hide_from_dynamo, is_observed
from ..runtime.passes import PreparedPass
from .copies import without_negation
from .plan import new_planner
from .prepared import Tensors, prepared
from .torch_ops import call_op, define


def _prepare(tensors: Tensors, mod: Mod, where: torch.device, *options: Any) -> tuple[PreparedPass, list[int]]:
    builder = new_planner(tensors, where).builder
    captured = tuple(without_negation(builder, builder.ref(slot)) for slot in range(len(mod.tensors)))
    results = backends.helpers.block_lists(builder, Mod(mod.graph, captured, mod.numbers), *options)
    builder.count_as("block mask")
    return builder.build(), [result.slot for result in results]


@hide_from_dynamo
def _run(
    like: Tensor,
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
    graph: str,
    sizes: Sequence[int],
    block_size: Sequence[int],
    separates_full: bool,
) -> list[Tensor]:
    """Runs on the device of `like`, since a function may capture no tensor."""
    mod = Mod(graph, tuple(tensors), tuple(numbers))
    options = like.device, tuple(sizes), tuple(block_size), separates_full
    (lists_pass, slots), addresses = prepared(_prepare, tensors, (graph, mod.numbers, options), mod, *options)
    results = lists_pass.run(tensors, addresses)
    return [results[slot] for slot in slots]


def _fake(
    like: Tensor, _tensors: Any, _numbers: Any, _graph: str, sizes: Any, block_size: Any, separates_full: bool
) -> list[Tensor]:
    rows, columns = ((length + side - 1) // side for length, side in zip(sizes[2:], block_size, strict=True))
    results: list[Tensor] = []
    for lines, length in ((rows, columns), (columns, rows)):
        for _ in range(1 + separates_full):
            results += like.new_empty((*sizes[:2], lines)), like.new_empty((*sizes[:2], lines, length))
    return results


_ARGS = (
    "Tensor like, Tensor[] tensors, Scalar[] numbers, str graph, SymInt[] sizes, int[] block_size, bool separates_full"
)
_block_lists_op = define("_block_lists", f"({_ARGS}) -> Tensor[]", _run, _fake, lambda *_: 0)


def block_lists(
    mod: Mod, device: torch.device, sizes: Sequence[int], block_size: Sequence[int], separates_full: bool
) -> list[Tensor]:
    """Returns counts and lists in the order of `BlockMask`'s arguments, with or without those of full blocks."""
    like, tensors = torch.empty(0, dtype=torch.int32, device=device), [tensor.detach() for tensor in mod.tensors]
    args = like, tensors, mod.numbers, mod.graph, sizes, block_size, separates_full
    return call_op(_block_lists_op, *args) if is_observed(like, *tensors) else _run(*args)
