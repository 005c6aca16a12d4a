"""`vmap` over a pass: its samples join the batch where that gives the same result, and otherwise run one by one."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.params import FwdParams
from .flat_call import FlatCall, from_parts, unflatten
from .prepared import Tensors

_ROWS = ("q", "k", "v", "out", "lse")
_MATRICES = ("mask", "bias")
Dims = Sequence[int | None]  # along which the samples of each tensor lie; `None` where they share it


class Operands(NamedTuple):
    """Says how to read the tensors of a pass: first come its own, and then the call's."""

    names: Sequence[str]  # of its own. A gradient or a tangent has the name of its tensor
    options: tuple[Any, ...]  # the call's

    def split(self, tensors: Tensors) -> tuple[Any, FlatCall]:
        count = len(self.names)
        return tensors[:count], from_parts(tensors[count:], self.options)


def _sample(tensors: Tensors, dims: Dims, index: int) -> list[Tensor | None]:
    pairs = zip(tensors, dims, strict=True)
    return [each if each is None or dim is None else each.select(dim, index) for each, dim in pairs]


def _has_tokens_first(rows: Tensor) -> bool:
    """Says whether `(..., H, L, D)` is a view of `(..., L, H, D)`. Callers `view` a result, so copies keep that."""
    return rows.dim() >= 4 and rows.stride(-3) < rows.stride(-2)


def _stacked(samples: Sequence[Tensor]) -> Tensor:
    if _has_tokens_first(samples[0]):
        return torch.stack([each.transpose(-3, -2) for each in samples]).transpose(-3, -2)
    return torch.stack(list(samples))


def _folded(tensor: Tensor, dim: int | None, size: int, batch: int) -> Tensor:
    """Gives a tensor `size * batch` entries. It is a view if the strides nest."""
    samples = tensor[None] if dim is None else tensor.movedim(dim, 0)
    samples = samples[:, None] if samples.dim() == 2 else samples  # ALiBi's slopes may have no batch dimension
    samples = samples.expand(size, batch, *samples.shape[2:])
    if samples.dim() == 5 and _has_tokens_first(samples):
        return samples.transpose(2, 3).flatten(0, 1).transpose(1, 2)
    return samples.flatten(0, 1)


def _sample_shape(tensor: Tensor, dim: int | None) -> list[int]:
    return [length for axis, length in enumerate(tensor.shape) if axis != dim]


def _fold(name: str, tensor: Tensor, dim: int | None, size: int, batch: int, is_learned: bool) -> Tensor | None:
    """Returns a tensor as the one call for all samples takes it, or `None` if there can be no such call."""
    shape = _sample_shape(tensor, dim)
    broadcasts = name not in _ROWS and (len(shape) == 1 or shape[0] == 1)
    if broadcasts and dim is None and not is_learned:
        return tensor
    if name == "sinks" or (is_learned and shape[0] != batch):
        return None
    if name in _MATRICES and shape[2] > 1 and batch > 1 and (dim is None or broadcasts):  # it would be repeated
        return None
    return _folded(tensor, dim, size, batch)


def _may_fold(params: FwdParams) -> bool:
    """Says no if anything depends on a sample's place in the batch: sequences, dropout's pattern, or a function."""
    return not params.has_sequences and params.dropout is None and not params.has_mods


def over_samples(
    run: Callable[[Tensors], Sequence[Tensor]],
    operands: Operands,
    tensors: Tensors,
    dims: Dims,
    size: int,
    learned: Collection[str] = (),
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Runs a pass on `size` samples of its tensors, and returns what a `vmap` rule does.

    `learned` names the tensors whose gradients it returns, which each sample needs for itself.
    """
    _, first = operands.split(_sample(tensors, dims, 0))
    if len(first.sources) == 3 and _may_fold(unflatten(first)):
        batch, names = first.q.shape[0], (*operands.names, *first.tensor_names)
        folded = [
            None if each is None else _fold(name, each, dim, size, batch, name in learned)
            for name, each, dim in zip(names, tensors, dims, strict=True)
        ]
        if all((new is None) == (old is None) for new, old in zip(folded, tensors, strict=True)):
            results = [each.unflatten(0, (size, batch)) for each in run(folded)]
            return tuple(results), (0,) * len(results)
    samples = [run(_sample(tensors, dims, index)) for index in range(size)]
    results = [_stacked(each) for each in zip(*samples, strict=True)]
    return tuple(results), (0,) * len(results)
