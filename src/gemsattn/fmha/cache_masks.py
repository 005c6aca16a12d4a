"""Masks for packed queries on a cache `(1, rows, ...)` with unused rows. Diagonals end bottom right."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from .description import AttentionBias, paged_capacity
from .paged_masks import PagedGappy, PagedPadded
from .seqinfo import (
    CachedRows,
    Device,
    PackedRows,
    at_least,
    checked_lengths,
    gappy_rows,
    padded_rows,
    relative_to_pages,
)

Padded = TypeVar("Padded", bound="BlockDiagonalPaddedKeysMask")
Gappy = TypeVar("Gappy", bound="BlockDiagonalGappyKeysMask")


@dataclass(eq=False)
class _CacheMask(AttentionBias):
    q_seqinfo: PackedRows
    k_seqinfo: CachedRows

    def _paged(self, paged_type: Any, keys: CachedRows, block_tables: Tensor, page_size: int) -> Any:
        is_paged = isinstance(paged_type, type) and issubclass(paged_type, AttentionBias) and paged_type._is_paged
        if not is_paged or (paged_type._layout, paged_type._window) != (self._layout, self._window):
            wanted = f"a paged mask class with the {self._layout} keys and the window of {type(self).__name__}"
            raise TypeError(f"paged_type must be {wanted}, got {paged_type!r}")
        window = [vars(self)["_window_size"]] if self._window else []
        return paged_type(self.q_seqinfo, keys, block_tables, page_size, *window)


class BlockDiagonalPaddedKeysMask(_CacheMask):
    """Each sequence has a capacity of `kv_padding` keys, and a query sees the first `kv_seqlen[b]` of those."""

    _layout = "padded"

    @classmethod
    def from_seqlens(
        cls: type[Padded],
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        causal_diagonal: None = None,
        *,
        device: Device | None = None,
    ) -> Padded:
        """Returns the mask for these lengths. `device` defaults to the accelerator."""
        if causal_diagonal is not None:
            raise ValueError("causal_diagonal must be None: the diagonal ends at each sequence's last key")
        return cls(*padded_rows(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(self, window_left: int, window_right: int) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type[PagedPadded]) -> PagedPadded:
        """Returns this mask on a paged cache.

        The two share their tensors of lengths. `paged_type` says whether the new one is causal.
        """
        capacity = paged_capacity(block_tables, page_size)
        checked_lengths("kv_seqlen", self.k_seqinfo.seqlen_py, capacity=capacity)
        return self._paged(paged_type, replace(self.k_seqinfo, padding=capacity), block_tables, page_size)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Each sequence is causal."""

    _causal = True


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """A query sees the key on its sequence's diagonal, `window_left` before it and `window_right` after."""

    _window = "sides"
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        window_left: int,
        window_right: int,
        *,
        device: Device | None = None,
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return cls(*padded_rows(q_seqlen, kv_padding, kv_seqlen, device), window_left, window_right)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """A query sees the `_window_size` keys that end on its sequence's diagonal."""

    _causal = True
    _window = "size"
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        window_size: int,
        *,
        device: Device | None = None,
    ) -> "BlockDiagonalCausalLocalAttentionPaddedKeysMask":
        return cls(*padded_rows(q_seqlen, kv_padding, kv_seqlen, device), window_size)


class BlockDiagonalGappyKeysMask(_CacheMask):
    """A query sees `kv_seqlen[b]` keys from row `kv_seqstarts[b]`. The ranges may overlap and come in any order."""

    _layout = "gappy"

    @classmethod
    def from_seqlens(
        cls: type[Gappy],
        q_seqlen: Iterable[int],
        kv_seqstarts: Iterable[int],
        kv_seqlen: Iterable[int],
        *,
        device: Device | None = None,
    ) -> Gappy:
        """Returns the mask for these ranges of keys.

        `kv_seqstarts` ends with one more entry, the number of all keys. `device` defaults to the accelerator.
        """
        return cls(*gappy_rows(q_seqlen, kv_seqstarts, kv_seqlen, device))

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[PagedGappy]
    ) -> PagedGappy:
        """Returns this mask on a paged cache.

        Sequence b's pages hold what were the rows from `b * notional_padding`.
        """
        spacing = at_least("notional_padding", notional_padding, 0)
        keys = relative_to_pages(self.k_seqinfo, paged_capacity(block_tables, page_size), spacing)
        return self._paged(paged_type, keys, block_tables, page_size)


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    """Each sequence is causal."""

    _causal = True


@dataclass(eq=False)
class BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask(BlockDiagonalGappyKeysMask):
    """A query sees the key on its sequence's diagonal, `window_left` before it and `window_right` after."""

    _window = "sides"
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local_gappy(
        cls,
        q_seqlen: Iterable[int],
        kv_seqstarts: Iterable[int],
        kv_seqlen: Iterable[int],
        window_left: int,
        window_right: int,
        device: Device | None = None,
    ) -> "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask":
        return cls(*gappy_rows(q_seqlen, kv_seqstarts, kv_seqlen, device), window_left, window_right)
