"""Converts BMK, BMHK and BMGHK tensors to `(B, M, H, K)`, with their biases and fp8 scales."""

import math

import torch
from torch import Tensor

from ..api import checks


def head_shape(tensor: Tensor) -> tuple[int, ...]:
    """Returns the dimensions between the rows and the head dim, as a log-sum-exp has them."""
    return tuple(tensor.shape[2:-1]) or (1,)


def with_flat_heads(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor.flatten(2, -2)


def check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Checks the shapes that flattening the heads would hide. `attention` checks the rest."""
    checks.dense(query=query, key=key, value=value)
    if query.dim() not in (3, 4, 5) or not query.dim() == key.dim() == value.dim():
        fault = "they must all be (B, M, K), (B, M, H, K) or (B, M, G, H, K)"
    elif key.shape[:-1] != value.shape[:-1]:
        fault = "the last two may differ only in the head dim"
    elif query.dim() == 5 and query.shape[2] != key.shape[2]:
        fault = "they must have the same number of groups"
    else:
        return
    shapes = ", ".join([str(tuple(tensor.shape)) for tensor in (query, key, value)])
    raise ValueError(f"query, key and value have shapes {shapes}; {fault}")


def repeats_one_head(tensor: Tensor) -> bool:
    """Says whether the first head of each group can stand for all. A leaf tensor needs a gradient for each head."""
    needs_gradient = tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()
    return tensor.dim() > 3 and tensor.stride(-2) == 0 and not needs_gradient


def flat_bias(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Reshapes a bias of the query's rank, or a matrix, to one that broadcasts to `(B, H, Mq, Mk)`."""
    checks.matrix("attn_bias", bias)
    if not bias.is_floating_point():
        raise TypeError(f"attn_bias has dtype {bias.dtype}; it is added to the scores, so it must be floating-point")
    scores = (query.shape[0], *query.shape[2:-1], query.shape[1], key.shape[1])
    sizes = zip(reversed(bias.shape), reversed(scores), strict=False)
    if bias.dim() not in (2, len(scores)) or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(f"attn_bias has shape {tuple(bias.shape)}; it must be {scores}, or have 1 for some of those")
    if bias.dim() == 3:
        return bias.unsqueeze(1)
    if bias.dim() == 5 and bias.shape[1] * bias.shape[2] != 1:
        bias = bias.expand(-1, *query.shape[2:4], -1, -1)
    return bias[None, None] if bias.dim() == 2 else bias.flatten(1, -3)


def unscaled(name: str, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the data of a `ScaledTensor`, ours or xformers', and its scale as a matrix."""
    if type(tensor) is Tensor or not hasattr(tensor, "dequant_func"):
        return tensor, None
    data, scale = tensor.unpack()  # type: ignore[attr-defined]
    checks.dense(**{f"{name}.scale": scale})
    return data, torch.atleast_2d(scale)


def descale(name: str, scale: Tensor | None, sequences: int, key: Tensor) -> Tensor | None:
    """Expands `scale` to `(sequences, key heads)`. A column may serve several adjacent heads, such as a group."""
    if scale is None:
        return None
    heads = math.prod(head_shape(key))
    if scale.dim() != 2 or scale.shape[0] not in (1, sequences) or scale.shape[1] == 0 or heads % scale.shape[1]:
        raise ValueError(f"{name}.scale has shape {tuple(scale.shape)}; it must broadcast to {(sequences, heads)}")
    return scale.unsqueeze(2).expand(sequences, -1, heads // scale.shape[1]).flatten(1)
