"""Masks for sequences that follow one another in `(1, total, ...)`. A query sees only keys of its own sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..api import checks
from .description import AttentionBias
from .seqinfo import Device, PackedRows, packed_rows

Packed = TypeVar("Packed", bound="BlockDiagonalMask")


def _joined(name: str, tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 0:
        raise ValueError(f"{name} is empty; it needs a tensor")
    for tensor in tensors:
        checks.dense(**{f"each entry of {name}": tensor})
        if tensor.dim() < 2 or tensor.shape[2:] != tensors[0].shape[2:]:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise ValueError(f"{name} has shapes {shapes}; they must be (batch, length, ...) and differ only in those")
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors]).unsqueeze(0)


def _lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors for _ in range(tensor.shape[0])]


@dataclass(eq=False)
class BlockDiagonalMask(AttentionBias):
    """A query sees all keys of its sequence."""

    _layout = "packed"
    q_seqinfo: PackedRows
    k_seqinfo: PackedRows
    _batch_sizes: Sequence[int] | None = None  # of the tensors that were joined, for `split`

    @classmethod
    def from_seqlens(
        cls: type[Packed],
        q_seqlen: Iterable[int],
        kv_seqlen: Iterable[int] | None = None,
        *,
        device: Device | None = None,
    ) -> Packed:
        """Returns the mask for these lengths.

        The keys have the queries' lengths unless given. `device` defaults to the accelerator.
        """
        queries = packed_rows("q_seqlen", q_seqlen, device)
        if kv_seqlen is None:
            return cls(queries, queries)
        return cls(queries, packed_rows("kv_seqlen", kv_seqlen, device, queries.count))

    @classmethod
    def from_tensor_list(cls: type[Packed], tensors: Sequence[Tensor]) -> tuple[Packed, Tensor]:
        """Returns the mask for batches `(batch, length, ...)`, and all their rows as `(1, total, ...)`."""
        joined = _joined("tensors", tensors)
        mask = cls.from_seqlens(_lengths(tensors), device=joined.device)
        mask._batch_sizes = [tensor.shape[0] for tensor in tensors]
        return mask, joined

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[Packed],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Packed, Tensor, Tensor, Tensor | None]:
        """Does what `from_tensor_list` does, for keys that have lengths of their own."""
        q, k = _joined("tensors_q", tensors_q), _joined("tensors_k", tensors_k)
        v = None if tensors_v is None else _joined("tensors_v", tensors_v)
        batch_sizes, key_batch_sizes = ([len(tensor) for tensor in tensors] for tensors in (tensors_q, tensors_k))
        if key_batch_sizes != batch_sizes:
            raise ValueError(f"tensors_k has batch sizes {key_batch_sizes}, but tensors_q has {batch_sizes}")
        if tensors_v is not None and _lengths(tensors_v) != _lengths(tensors_k):
            raise ValueError(f"tensors_v has lengths {_lengths(tensors_v)}, but tensors_k has {_lengths(tensors_k)}")
        mask = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k), device=q.device)
        mask._batch_sizes = batch_sizes
        return mask, q, k, v

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Undoes `from_tensor_list`."""
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("the queries and keys have different lengths: use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._blocks())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._blocks())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._blocks(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._blocks(), window_size)

    def _blocks(self) -> tuple[PackedRows, PackedRows, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Each sequence is causal from the top left."""

    _causal = "top_left"


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Each sequence is causal from the bottom right."""

    _causal = True


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """A query sees the `_window_size` keys that end on its sequence's top-left diagonal."""

    _window = "size"
    _window_size: int = 0


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """A query sees the `_window_size` keys that end on its sequence's bottom-right diagonal."""

    _window = "size"
    _window_size: int = 0
