"""Offers xformers' indexing helpers in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Returns the slices of `x` along `dim`, as views."""
    return x.unbind(dim)


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds `alpha * scaling * source` to `input[index]` in place, and returns `input`."""
    if scaling is not None:
        # Under mixed precision a layer's scale is float32 while its activations are not.
        source = (source * scaling).to(input.dtype)
    return input.index_add_(0, index, source, alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """Returns the indexed rows of each source, one after another in a flat tensor."""
    if len(sources) != len(indices):
        raise ValueError(f"sources has {len(sources)} tensors and indices {len(indices)}; they need as many")
    return torch.cat([source.index_select(0, index).flatten() for source, index in zip(sources, indices, strict=True)])
