"""Which sequences are malformed: those whose offsets, lengths or pages `sequence_at` and `find_pages` have to clamp.

Their rows get NaN. The host could find them only by waiting for the device.
"""

import triton
import triton.language as tl

from ..common.band import Band, window_start, window_stop
from ..common.seqlen_info import Pages, SeqlenInfo, Sequence, Sizes, page_divmod, sequence_at
from ..common.split_kv import Split

PAGES_AT_ONCE = tl.constexpr(512)


@triton.jit
def has_bad_offsets(cu_seqlens: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Says whether the offset at the pointer and the next one fail to mark rows of a tensor."""
    start, stop = tl.load(cu_seqlens), tl.load(cu_seqlens + 1)
    return (start < 0) | (stop < start) | (stop > total)


@triton.jit
def has_bad_lengths(batch: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo) -> tl.tensor:
    """Says whether a sequence, or each of a vector, differs from what the caller stated.

    Where an empty sequence lies does not matter, so an idle slot of a batch may hold any entry and any padding.
    """
    seq = sequence_at(batch, sizes, seqlens)
    is_bad, has_bad_keys, is_misplaced = batch < 0, batch < 0, batch < 0
    # 64 bits hold the sums and differences of any offsets and lengths.
    len_k = (batch * 0 + sizes.len_k).to(tl.int64)
    if seqlens.cu_seqlens_q is not None:
        start, stop = tl.load(seqlens.cu_seqlens_q + batch), tl.load(seqlens.cu_seqlens_q + batch + 1)
        is_bad |= (stop - start != seq.len_q) | (seq.len_q > seqlens.max_len_q)
    if seqlens.cu_seqlens_k is not None:
        first = tl.load(seqlens.cu_seqlens_k + batch)
        len_k = tl.load(seqlens.cu_seqlens_k + batch + 1).to(tl.int64) - first
        is_bad, is_misplaced = is_bad | (len_k < 0), first < 0
    if seqlens.seqused_k is not None:
        len_k = tl.load(seqlens.seqused_k + batch).to(tl.int64)
        has_bad_keys |= len_k < 0
        len_k += seqlens.appended
    if seqlens.leftpad is not None:
        padding = tl.load(seqlens.leftpad + batch)
        is_misplaced |= padding < 0
        len_k = tl.where(len_k > 0, tl.maximum(len_k - padding, 0), 0)
    if seqlens.batch_index is not None:
        is_misplaced |= tl.load(seqlens.batch_index + batch) != seq.k_batch
    has_bad_keys |= (len_k != seq.len_k) | (is_misplaced & (len_k > 0))
    if seqlens.seqused_k is not None or seqlens.leftpad is not None:  # otherwise dk would have rows that nothing writes
        has_bad_keys &= seq.len_q > 0
    return is_bad | has_bad_keys


@triton.jit
def has_bad_pages(seq: Sequence, pages: Pages, band: Band, lanes: tl.tensor, split: Split) -> tl.tensor:
    """Says whether a key of the sequence lies outside the pool. The pages outside its band may have been freed.

    `lanes` counts from 0, and sets how many pages are read at once. The splits of a sequence take turns.
    """
    is_bad = seq.batch < 0
    if pages is not None:
        start, stop = seq.k_start + window_start(seq, band), seq.k_start + window_stop(seq, band)
        first, last = page_divmod(start, pages)[0], page_divmod(tl.maximum(stop - 1, 0), pages)[0]
        count = tl.where(start < stop, last - first + 1, 0)
        table = pages.table + seq.k_batch.to(tl.int64) * pages.table_stride + first
        chunk, outside = count * 0 if split is None else split.number, lanes * 0
        while chunk < (count + lanes.shape[0] - 1) // lanes.shape[0]:
            columns = chunk * lanes.shape[0] + lanes
            numbers = tl.load(table + columns, columns < count, 0)
            outside |= ((numbers < 0) | (numbers >= pages.num_pages)).to(tl.int32)
            chunk += 1 if split is None else split.count
        is_bad = tl.max(outside, 0) != 0
    return is_bad
