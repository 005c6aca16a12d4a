"""Segment ids: a query sees the keys with its own id, and a negative id is padding."""

from typing import NamedTuple

import triton
import triton.language as tl

from .seqlen_info import Sequence


class Segments(NamedTuple):
    """Points to an id for each row of q, and for each of k or of a sequence's pages. Packed ones have stride 0."""

    of_queries: tl.tensor
    of_keys: tl.tensor
    query_stride: int
    key_stride: int


@triton.jit
def _load_ids(first: tl.tensor, positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Loads ids. Positions past the end repeat the last one, which changes no block's class."""
    positions = tl.minimum(positions, length - 1)
    return tl.load(first + positions, positions >= 0, -1)


@triton.jit
def query_ids(segments: Segments, seq: Sequence, queries: tl.tensor) -> tl.tensor:
    return _load_ids(segments.of_queries + (seq.batch * segments.query_stride + seq.q_start), queries, seq.len_q)


@triton.jit
def key_ids(segments: Segments, seq: Sequence, keys: tl.tensor) -> tl.tensor:
    return _load_ids(segments.of_keys + (seq.batch * segments.key_stride + seq.k_start), keys, seq.len_k)


@triton.jit
def mask_by_segment(
    scores: tl.tensor, segments: Segments, seq: Sequence, queries: tl.tensor, keys: tl.tensor, BY_KEY: tl.constexpr
) -> tl.tensor:
    of_queries, of_keys = query_ids(segments, seq, queries), key_ids(segments, seq, keys)
    down, across = (of_keys if BY_KEY else of_queries)[:, None], (of_queries if BY_KEY else of_keys)[None, :]
    return tl.where((down == across) & (down >= 0), scores, -float("inf"))


@triton.jit
def _overlaps(ids: tl.tensor, others: tl.tensor) -> tl.tensor:
    """Says for each row whether any of its `ids` lies within the range of the `others`."""
    high = tl.max(others, 1, keep_dims=True)
    lowest = tl.min(tl.where(others < 0, high, others), 1, keep_dims=True)
    return tl.max(((ids >= 0) & (ids >= lowest) & (ids <= high)).to(tl.int32), 1) != 0


@triton.jit
def classify_by_segment(own: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Says for each block whether any pair may match, and whether any does not.

    `own` holds the tile's ids in one row, and `blocks` has a row for each block. The first answer is exact if the ids
    are sorted, or if the tile or the block has only one.
    """
    low, high = tl.min(own), tl.max(own)
    is_mixed = (low != high) | (low < 0) | (tl.min(blocks, 1) != low) | (tl.max(blocks, 1) != low)
    return _overlaps(own, blocks) & _overlaps(blocks, own), is_mixed
