"""Which tile of which sequence a program works on.

Packed sequences are not padded to the longest one. Their tiles lie in slots, those of sequence b from slot
`offsets[b] // ROWS + b` on. That leaves room for all and at most one slot empty for each, and needs no pre-pass.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core import layout
from .seqlen_info import SeqlenInfo, Sequence, Sizes, flat_head, load_clamped, sequence_at

ROW_PADDING = tl.constexpr(layout.ROW_PADDING)


class TileScheduler(NamedTuple):
    """The order of the tiles: heads go in sections, and a section runs all its tiles of rank 0 first.

    Rank 0 is the longest causal tile, so the grid ends on short ones, while a section's operands stay in L2.
    The one section that may be incomplete leads, for the same reason.
    """

    tiles: int
    tiles_per_head: int  # tiles or slots per head
    heads: int  # per batch entry
    swizzle_heads: int
    residual_heads: int


class PackGQA(NamedTuple):
    """For decoding: a tile's rows hold `queries` queries, each for `heads` heads of one group."""

    heads: int
    queries: int


class Place(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    rank: tl.tensor


class Tile(NamedTuple):
    seq: Sequence
    head: tl.tensor
    number: tl.tensor  # within the sequence; negative if there is nothing to do


@triton.jit
def locate(index: tl.tensor, scheduler: TileScheduler) -> Place:
    beyond_lead = index - scheduler.residual_heads * scheduler.tiles_per_head
    leading = beyond_lead < 0
    section = beyond_lead // (scheduler.swizzle_heads * scheduler.tiles_per_head)
    first_head = tl.where(leading, 0, scheduler.residual_heads + section * scheduler.swizzle_heads)
    width = tl.where(leading, scheduler.residual_heads, scheduler.swizzle_heads)
    within = index - first_head * scheduler.tiles_per_head
    head = first_head + within % width
    return Place(head // scheduler.heads, head % scheduler.heads, within // width)


@triton.jit
def find_slot(
    slot: tl.tensor, offsets: tl.tensor, count: tl.tensor, total: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that a slot belongs to, and the slot's number within it."""
    low, high = slot * 0, slot * 0 + count
    while high - low > 1:
        middle = (low + high) // 2
        reached = load_clamped(offsets + middle, 0, total) // ROWS + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, slot - load_clamped(offsets + low, 0, total) // ROWS - low


@triton.jit
def is_taken(seq: Sequence, seqlens: SeqlenInfo) -> tl.tensor:
    return (seq.len_q >= seqlens.shortest) & (seq.len_q <= seqlens.longest)


@triton.jit
def query_tile(
    index: tl.tensor, scheduler: TileScheduler, sizes: Sizes, seqlens: SeqlenInfo, pack_gqa: PackGQA, ROWS: tl.constexpr
) -> Tile:
    """Tiles that pack heads have few queries to cover, and each sequence gets as many as the longest."""
    batch, head, rank = locate(index, scheduler)
    number = scheduler.tiles_per_head - 1 - rank
    if seqlens.query_offsets is not None and pack_gqa is None:
        batch, number = find_slot(number, seqlens.query_offsets, seqlens.sequences, sizes.len_q, ROWS)
    seq = sequence_at(batch, sizes, seqlens)
    if seqlens.query_offsets is not None:
        row = number * (ROWS if pack_gqa is None else pack_gqa.queries)
        number = tl.where((row < seq.len_q) & is_taken(seq, seqlens), number, -1)
    return Tile(seq, head, number)


@triton.jit
def key_tile(index: tl.tensor, scheduler: TileScheduler, sizes: Sizes, seqlens: SeqlenInfo, ROWS: tl.constexpr) -> Tile:
    batch, head, number = locate(index, scheduler)
    if seqlens.key_offsets is not None:
        batch, number = find_slot(number, seqlens.key_offsets, seqlens.sequences, sizes.len_k, ROWS)
    seq = sequence_at(batch, sizes, seqlens)
    if seqlens.sequences is not None:
        number = tl.where(number * ROWS < seq.len_k, number, -1)
    return Tile(seq, head, number)


@triton.jit
def padded_row(
    seq: Sequence, head: tl.tensor, row: tl.tensor, padded_len: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo
) -> tl.tensor:
    """In the backward's statistics and its dq accumulator."""
    if seqlens.query_offsets is not None:
        row += (seq.q_start // ROW_PADDING + seq.batch) * ROW_PADDING
    return flat_head(seq, head, sizes, seqlens).to(tl.int64) * padded_len + row
