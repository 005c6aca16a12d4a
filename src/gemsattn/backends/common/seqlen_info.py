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
    num_pages: int
    size: int
    # position // size == position * reciprocal >> shift
    reciprocal: int
    shift: int


class SeqlenInfo(NamedTuple):
    """Says how to find the sequences. All is `None` for a dense batch. A packed tensor has a batch stride of 0."""

    sequences: int | None = None  # how many
    cu_seqlens_q: tl.tensor | None = None
    cu_seqlens_k: tl.tensor | None = None
    seqused_k: tl.tensor | None = None
    appended: int | None = None  # new tokens, on top of `seqused_k`
    leftpad: tl.tensor | None = None
    batch_index: tl.tensor | None = None
    max_batch_index: int | None = None
    pages: Pages | None = None
    # A launch leaves out the packed sequences with fewer queries, or with more.
    min_len_q: int | None = None
    max_len_q: int | None = None
    # With a mask, a bias or segment ids: the lengths that the masks cover. Longer sequences are cut.
    mask_len_q: int | None = None
    mask_len_k: int | None = None


class Sequence(NamedTuple):
    """Says where one sequence's queries and keys lie in their tensors."""

    batch: tl.tensor
    q_start: tl.tensor
    len_q: tl.tensor
    k_batch: tl.tensor
    k_start: tl.tensor
    len_k: tl.tensor


class TileOffset(NamedTuple):
    """Says where a block of scores begins in its sequence: at multiples of 16, except under PackGQA."""

    seq: Sequence
    head: tl.tensor
    row: tl.tensor
    col: tl.tensor


@triton.jit
def load_clamped(pointer: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), low), high)


@triton.jit
def _start_and_length(cu_seqlens: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = load_clamped(cu_seqlens, 0, total)
    return start, load_clamped(cu_seqlens + 1, start, total) - start


@triton.jit
def sequence_at(batch: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo) -> Sequence:
    zero = batch * 0
    q_start, len_q, k_batch, k_start, len_k = zero, zero + sizes.len_q, batch, zero, zero + sizes.len_k
    if seqlens.cu_seqlens_q is not None:
        q_start, len_q = _start_and_length(seqlens.cu_seqlens_q + batch, sizes.len_q)
    if seqlens.batch_index is not None:
        k_batch = load_clamped(seqlens.batch_index + batch, 0, seqlens.max_batch_index)
    if seqlens.cu_seqlens_k is not None:
        if seqlens.pages is None:
            k_start, len_k = _start_and_length(seqlens.cu_seqlens_k + batch, sizes.len_k)
        else:
            len_k = tl.minimum(_start_and_length(seqlens.cu_seqlens_k + batch, 2**31 - 1)[1], len_k)
    if seqlens.seqused_k is not None:
        len_k = tl.minimum(load_clamped(seqlens.seqused_k + batch, 0, len_k) + seqlens.appended, len_k)
    if seqlens.leftpad is not None:
        padding = load_clamped(seqlens.leftpad + batch, 0, len_k)
        k_start, len_k = k_start + padding, len_k - padding
    if seqlens.mask_len_q is not None:
        len_q, len_k = tl.minimum(len_q, seqlens.mask_len_q), tl.minimum(len_k, seqlens.mask_len_k)
    return Sequence(batch, q_start, len_q, k_batch, k_start, len_k)


@triton.jit
def mask_size(sizes: Sizes, seqlens: SeqlenInfo) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many queries and keys a dense mask or the block mask covers."""
    DENSE: tl.constexpr = seqlens.mask_len_q is None
    return sizes.len_q if DENSE else seqlens.mask_len_q, sizes.len_k if DENSE else seqlens.mask_len_k


@triton.jit
def page_divmod(position: tl.tensor, pages: Pages) -> tuple[tl.tensor, tl.tensor]:
    """Returns a position's column in the page table and its row in the page. A division takes twenty instructions."""
    product = position.to(tl.uint32).to(tl.uint64) * tl.cast(pages.reciprocal, tl.uint32)
    column = (product >> tl.cast(pages.shift, tl.uint32)).to(tl.int32)
    return column, position - column * pages.size


@triton.jit
def find_pages(keys: tl.tensor, seq: Sequence, pages: Pages) -> tuple[tl.tensor, tl.tensor]:
    """Returns each key's page and its row there. Keys past the end repeat the last one."""
    column, row = page_divmod(tl.maximum(seq.k_start + tl.minimum(keys, seq.len_k - 1), 0), pages)
    pointers = pages.table + seq.k_batch.to(tl.int64) * pages.table_stride + column
    return load_clamped(pointers, 0, pages.num_pages - 1), row


@triton.jit
def flat_head(seq: Sequence, head: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo) -> tl.tensor:
    """Returns a head's index in an array `(B, H, ...)`, or `(1, H, ...)` if the queries are packed."""
    if seqlens.cu_seqlens_q is None:
        head = seq.batch * sizes.heads + head
    return head
