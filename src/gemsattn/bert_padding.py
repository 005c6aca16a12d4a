"""Converts between a padded batch `(B, L, ...)` and packed tokens `(total, ...)`, as `flash_attn.bert_padding` does.

All of it is differentiable. Unpadding waits for the device, since the number of tokens decides a shape.
"""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Returns `input[indices]`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Returns `first_axis_dim` rows of zeros, with `values` in the rows `indices`."""
    if indices.shape != values.shape[:1]:
        raise ValueError(f"indices has shape {tuple(indices.shape)}; it must be {tuple(values.shape[:1])}")
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `input[indices]`, and `input` for a residual connection."""
    return index_first_axis(input, indices), input


def _check_covers(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        shapes = f"{name} has shape {tuple(mask.shape)}, and hidden_states {tuple(hidden_states.shape)}"
        raise ValueError(f"{shapes}; they must be (B, L) and (B, L, ...)")


def _unpad(hidden_states: Tensor, taken: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = taken.flatten().nonzero().squeeze(1)
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens at which either mask `(B, L)` is nonzero.

    Returns `(tokens, indices, cu_seqlens, max_seqlen, used_lengths)`. `indices` are the tokens' places among the
    `B * L`, and `used_lengths` count those of `attention_mask` alone.
    """
    _check_covers("attention_mask", attention_mask, hidden_states)
    taken = used = attention_mask != 0
    if unused_mask is not None:
        _check_covers("unused_mask", unused_mask, hidden_states)
        taken = used | (unused_mask != 0)
    return *_unpad(hidden_states, taken, taken.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Packs the tokens of rows that each begin with several sequences, end to end.

    A row of `attention_mask_in_length` `(B, L)` lists their lengths, and is otherwise zeros.
    Returns `(tokens, indices, cu_seqlens, max_seqlen)`.
    """
    lengths = attention_mask_in_length
    _check_covers("attention_mask_in_length", lengths, hidden_states)
    taken = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _unpad(hidden_states, taken, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`. Returns `(batch, seqlen, ...)`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
