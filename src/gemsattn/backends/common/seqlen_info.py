"""Where a sequence's queries and keys lie: in a dense batch, packed, in a cache or in pages.

Whatever is read from the device is clamped, so that no value can lead outside a tensor. `helpers.malformed`
finds the sequences that this changes.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Sizes(NamedTuple):
    heads: int  # query heads
    group: int  # query heads per key head
    len_q: int  # the rows of the tensor, whichever sequences they belong to
    len_k: int  # likewise, or of the pages in a row of the table


class Pages(NamedTuple):
    table: tl.tensor
    table_stride: int
    in_pool: int
    size: int
    # position // size == position * reciprocal >> shift
    reciprocal: int
    shift: int


class SeqlenInfo(NamedTuple):
    """All `None` for a dense batch. A packed tensor has a batch stride of 0."""

    sequences: int | None = None  # how many
    query_offsets: tl.tensor | None = None
    key_offsets: tl.tensor | None = None
    used: tl.tensor | None = None
    appended: int | None = None
    leftpad: tl.tensor | None = None
    batch_index: tl.tensor | None = None
    last_entry: int | None = None  # that it may name
    pages: Pages | None = None
    # A launch leaves out the packed sequences with fewer queries, or with more.
    shortest: int | None = None
    longest: int | None = None
    # With block lists: what they and a mask have room for. Longer sequences are cut.
    most_queries: int | None = None
    most_keys: int | None = None


class Sequence(NamedTuple):
    batch: tl.tensor
    q_start: tl.tensor
    len_q: tl.tensor
    k_batch: tl.tensor
    k_start: tl.tensor
    len_k: tl.tensor


class TileOffset(NamedTuple):
    """Where a block of scores begins in its sequence: multiples of 16, unless a tile packs several heads."""

    seq: Sequence
    head: tl.tensor
    row: tl.tensor
    col: tl.tensor


@triton.jit
def load_clamped(pointer: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), low), high)


@triton.jit
def _between(offsets: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = load_clamped(offsets, 0, total)
    return start, load_clamped(offsets + 1, start, total) - start


@triton.jit
def sequence_at(batch: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo) -> Sequence:
    zero = batch * 0
    q_start, len_q, k_batch, k_start, len_k = zero, zero + sizes.len_q, batch, zero, zero + sizes.len_k
    if seqlens.query_offsets is not None:
        q_start, len_q = _between(seqlens.query_offsets + batch, sizes.len_q)
    if seqlens.batch_index is not None:
        k_batch = load_clamped(seqlens.batch_index + batch, 0, seqlens.last_entry)
    if seqlens.key_offsets is not None:
        if seqlens.pages is None:
            k_start, len_k = _between(seqlens.key_offsets + batch, sizes.len_k)
        else:
            len_k = tl.minimum(_between(seqlens.key_offsets + batch, 2**31 - 1)[1], len_k)
    if seqlens.used is not None:
        len_k = tl.minimum(load_clamped(seqlens.used + batch, 0, len_k) + seqlens.appended, len_k)
    if seqlens.leftpad is not None:
        padding = load_clamped(seqlens.leftpad + batch, 0, len_k)
        k_start, len_k = k_start + padding, len_k - padding
    if seqlens.most_queries is not None:
        len_q, len_k = tl.minimum(len_q, seqlens.most_queries), tl.minimum(len_k, seqlens.most_keys)
    return Sequence(batch, q_start, len_q, k_batch, k_start, len_k)


@triton.jit
def mask_size(sizes: Sizes, seqlens: SeqlenInfo) -> tuple[tl.tensor, tl.tensor]:
    """The queries and keys that a mask or the block lists cover."""
    DENSE: tl.constexpr = seqlens.most_queries is None
    return sizes.len_q if DENSE else seqlens.most_queries, sizes.len_k if DENSE else seqlens.most_keys


@triton.jit
def split_position(position: tl.tensor, pages: Pages) -> tuple[tl.tensor, tl.tensor]:
    """Into the table's column and the page's row. A division would take twenty instructions."""
    product = position.to(tl.uint32).to(tl.uint64) * tl.cast(pages.reciprocal, tl.uint32)
    column = (product >> tl.cast(pages.shift, tl.uint32)).to(tl.int32)
    return column, position - column * pages.size


@triton.jit
def find_pages(keys: tl.tensor, seq: Sequence, pages: Pages) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page and its row there. Keys past the end repeat the last one."""
    column, row = split_position(tl.maximum(seq.k_start + tl.minimum(keys, seq.len_k - 1), 0), pages)
    return load_clamped(pages.table + seq.k_batch.to(tl.int64) * pages.table_stride + column, 0, pages.in_pool - 1), row


@triton.jit
def flat_head(seq: Sequence, head: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo) -> tl.tensor:
    """In an array `(B, H, ...)`, or `(1, H, ...)` if the queries are packed."""
    if seqlens.query_offsets is None:
        head = seq.batch * sizes.heads + head
    return head
