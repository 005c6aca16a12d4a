"""Masks for packed queries on a pool of pages, `(1, pages * page_size, ...)`.

Row b of `block_tables` lists the pages of sequence b. Diagonals end bottom right.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from .description import AttentionBias, paged_capacity
from .seqinfo import CachedRows, Device, PackedRows, checked_lengths, gappy_rows, padded_rows, relative_to_pages

PagedPadded = TypeVar("PagedPadded", bound="PagedBlockDiagonalPaddedKeysMask")
PagedGappy = TypeVar("PagedGappy", bound="PagedBlockDiagonalGappyKeysMask")


@dataclass(eq=False)
class _PagedMask(AttentionBias):
    _is_paged = True
    q_seqinfo: PackedRows
    k_seqinfo: CachedRows
    block_tables: Tensor
    page_size: int


class PagedBlockDiagonalPaddedKeysMask(_PagedMask):
    """A query sees the first `kv_seqlen[b]` keys in its sequence's pages."""

    _layout = "padded"

    @classmethod
    def from_seqlens(
        cls: type[PagedPadded],
        q_seqlen: Iterable[int],
        kv_seqlen: Iterable[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> PagedPadded:
        """Returns the mask for these lengths. `device` defaults to the table's."""
        capacity = paged_capacity(block_tables, page_size)
        return cls(*padded_rows(q_seqlen, capacity, kv_seqlen, device or block_tables.device), block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """Each sequence is causal."""

    _causal = True


@dataclass(eq=False)
class PagedBlockDiagonalCausalLocalPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """A query sees the `_window_size` keys that end on its sequence's diagonal."""

    _causal = True
    _window = "size"
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Iterable[int],
        kv_seqlen: Iterable[int],
        block_tables: Tensor,
        page_size: int,
        window_size: int,
        *,
        device: Device | None = None,
    ) -> "PagedBlockDiagonalCausalLocalPaddedKeysMask":
        capacity = paged_capacity(block_tables, page_size)
        rows = padded_rows(q_seqlen, capacity, kv_seqlen, device or block_tables.device)
        return cls(*rows, block_tables, page_size, window_size)


class PagedBlockDiagonalGappyKeysMask(_PagedMask):
    """A query sees `kv_seqlen[b]` keys in its sequence's pages, from row `kv_seqstarts[b]` of those."""

    _layout = "gappy"

    @classmethod
    def from_seqlens(
        cls: type[PagedGappy],
        q_seqlen: Iterable[int],
        kv_seqstarts: Iterable[int],
        kv_seqlen: Iterable[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> PagedGappy:
        """Returns the mask for these ranges of keys, one for each sequence. `device` defaults to the table's."""
        capacity = paged_capacity(block_tables, page_size)
        starts = [*checked_lengths("kv_seqstarts", kv_seqstarts, len(block_tables)), capacity]
        queries, keys = gappy_rows(q_seqlen, starts, kv_seqlen, device or block_tables.device)
        return cls(queries, relative_to_pages(keys, capacity), block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    """Each sequence is causal."""

    _causal = True
