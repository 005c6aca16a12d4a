"""Which tile of which sequence a program works on.

A tile is the rows that a program owns, and a block is what it visits on the other side in one step.

Packed sequences are not padded to the longest one. Their tiles lie in slots, those of sequence b from slot
`cu_seqlens[b] // ROWS + b` on. That fits all, leaves at most one slot empty for each, and needs no pre-pass.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core import layout
from .seqlen_info import SeqlenInfo, Sequence, Sizes, flat_head, load_clamped, sequence_at

ROW_PADDING = tl.constexpr(layout.ROW_PADDING)


class TileScheduler(NamedTuple):
    """Orders the tiles, longest first with an L2 swizzle.

    Heads go in sections of `swizzle_heads`, and a section runs the first tile of all its heads before any second. The
    first is the longest causal tile, so the grid ends on short ones, while a section's operands stay in L2. The
    incomplete section, of `residual_heads`, leads for the same reason.
    """

    tiles: int
    tiles_per_head: int  # tiles or slots per head
    heads: int  # per batch entry
    swizzle_heads: int
    residual_heads: int


class PackGQA(NamedTuple):
    """Packs a GQA group into a tile, for decoding: its rows hold `queries` queries, each for `heads` heads."""

    heads: int
    queries: int
    is_unpadded: int  # 1 if packed sequences lie in slots; 0 if each has as many tiles as the longest


class TileCoord(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    tile_in_head: tl.tensor  # in the scheduler's order: 0 is the longest causal tile


class Tile(NamedTuple):
    seq: Sequence
    head: tl.tensor
    number: tl.tensor  # within the sequence; negative if there is nothing to do


@triton.jit
def tile_coord(index: tl.tensor, scheduler: TileScheduler) -> TileCoord:
    """Returns the coordinates of the tile that comes at `index` in the scheduler's order."""
    past_residual = index - scheduler.residual_heads * scheduler.tiles_per_head
    in_residual = past_residual < 0
    section = past_residual // (scheduler.swizzle_heads * scheduler.tiles_per_head)
    first_head = tl.where(in_residual, 0, scheduler.residual_heads + section * scheduler.swizzle_heads)
    width = tl.where(in_residual, scheduler.residual_heads, scheduler.swizzle_heads)
    within = index - first_head * scheduler.tiles_per_head
    head = first_head + within % width
    return TileCoord(head // scheduler.heads, head % scheduler.heads, within // width)


@triton.jit
def find_slot(
    slot: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sequence that a slot belongs to, and the slot's number within it, by binary search."""
    low, high = slot * 0, slot * 0 + sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = load_clamped(cu_seqlens + middle, 0, total) // rows + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, slot - load_clamped(cu_seqlens + low, 0, total) // rows - low


@triton.jit
def is_in_launch(seq: Sequence, seqlens: SeqlenInfo) -> tl.tensor:
    """Says whether this launch takes a packed sequence of that length."""
    return (seq.len_q >= seqlens.min_len_q) & (seq.len_q <= seqlens.max_len_q)


@triton.jit
def query_tile(
    index: tl.tensor, scheduler: TileScheduler, sizes: Sizes, seqlens: SeqlenInfo, pack_gqa: PackGQA, ROWS: tl.constexpr
) -> Tile:
    """Returns the tile of queries at `index`."""
    batch, head, tile_in_head = tile_coord(index, scheduler)
    number = scheduler.tiles_per_head - 1 - tile_in_head
    if seqlens.cu_seqlens_q is not None:
        if pack_gqa is None:
            batch, number = find_slot(number, seqlens.cu_seqlens_q, seqlens.sequences, sizes.len_q, ROWS)
        elif pack_gqa.is_unpadded != 0:
            batch, number = find_slot(number, seqlens.cu_seqlens_q, seqlens.sequences, sizes.len_q, pack_gqa.queries)
    seq = sequence_at(batch, sizes, seqlens)
    if seqlens.cu_seqlens_q is not None:
        row = number * (ROWS if pack_gqa is None else pack_gqa.queries)
        number = tl.where((row < seq.len_q) & is_in_launch(seq, seqlens), number, -1)
    return Tile(seq, head, number)


@triton.jit
def key_tile(index: tl.tensor, scheduler: TileScheduler, sizes: Sizes, seqlens: SeqlenInfo, ROWS: tl.constexpr) -> Tile:
    """Returns the tile of keys at `index`."""
    batch, head, number = tile_coord(index, scheduler)
    if seqlens.cu_seqlens_k is not None:
        batch, number = find_slot(number, seqlens.cu_seqlens_k, seqlens.sequences, sizes.len_k, ROWS)
    seq = sequence_at(batch, sizes, seqlens)
    if seqlens.sequences is not None:
        number = tl.where(number * ROWS < seq.len_k, number, -1)
    return Tile(seq, head, number)


@triton.jit
def padded_row(
    seq: Sequence, head: tl.tensor, row: tl.tensor, padded_len: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo
) -> tl.tensor:
    """Returns a query's row in the backward's row statistics and its dQ accumulator."""
    if seqlens.cu_seqlens_q is not None:
        row += (seq.q_start // ROW_PADDING + seq.batch) * ROW_PADDING
    return flat_head(seq, head, sizes, seqlens).to(tl.int64) * padded_len + row
