"""out = softmax(scale * q @ k.T + bias) @ v. A program owns a tile of queries and loops over blocks of keys.

For decoding, the tile holds the queries of several heads, which then share their keys' loads (PackGQA). Programs may
split the keys between them, as `common.split_kv` describes, and `combine_splits` then joins their results.
"""

import triton
import triton.language as tl

from ..common.band import trim_to_window
from ..common.block_mask import block_at, make_block_iterator
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.dropout import drop
from ..common.per_head import score_descale
from ..common.scores import dropout_mask
from ..common.seqlen_info import TileOffset
from ..common.softmax import NO_MAX, online_softmax
from ..common.split_kv import (
    LENGTHS_AT_ONCE,
    Balance,
    Split,
    SplitKv,
    even_split,
    has_splits_left,
    next_split,
    note_partials,
    open_share,
    partial_rows,
    split_steps,
)
from ..common.tile_scheduler import Tile, query_tile
from ..helpers.combine_splits import Output, let_join_start, write_output
from ..helpers.kv_loads import as_float16, load_column_pairs, load_kv
from ..helpers.malformed import PAGES_AT_ONCE, has_bad_lengths, has_bad_pages
from ..helpers.scores import DenseMask, block_scores, load_mask_block, row_queries, score_index
from ..helpers.tiles import Rows, dot, load_rows, loop_range, padded, round_to, select_queries
from .head_dim_splits import first_split_width, from_column, side_by_side, splits_forward


@triton.jit
def _attend(
    tile: Tile,
    split: Split,
    sources: tl.tuple,
    output: Output,
    split_kv: SplitKv,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    """Runs one split of a tile, or all its keys. Without `v_rows` the values are the keys' first head-dim split."""
    q_rows, k_rows, v_rows, mask_rows = sources
    sizes, pack_gqa = call.sizes, call.pack_gqa
    # Unless the queries are packed, this kernel finds malformed sequences itself: a launch would slow a short decoding.
    CHECKS: tl.constexpr = call.seqlens.sequences is not None and call.seqlens.cu_seqlens_q is None
    is_malformed = has_bad_lengths(tile.seq.batch, sizes, call.seqlens) if CHECKS else None
    seq = trim_to_window(tile.seq, call.band, call.trims_window)
    height = BLOCK_M if pack_gqa is None else pack_gqa.queries
    row, down = tile.number * height, row_queries(pack_gqa, BLOCK_M)
    queries, valid = row + down, (down < height) & (row + down < seq.len_q)
    if pack_gqa is None:
        head, key_head = tile.head, tile.head // sizes.group
    else:
        head = tile.head * pack_gqa.heads + tl.arange(0, BLOCK_M) % pack_gqa.heads
        key_head = tile.head * pack_gqa.heads // sizes.group
    FLOAT8: tl.constexpr = k_rows.base.dtype.element_ty.is_fp8()
    SPLIT_HEAD_DIM: tl.constexpr = splits_forward(DIM, BLOCK_M, FLOAT8)
    FIRST: tl.constexpr = first_split_width(DIM) if SPLIT_HEAD_DIM else DIM
    FIRST_V: tl.constexpr = first_split_width(DIM_V) if SPLIT_HEAD_DIM else DIM_V
    q_rows = select_queries(q_rows, seq, head)
    q = load_rows(q_rows, queries, valid, FIRST)
    if FIRST < DIM:
        other_q = load_rows(from_column(q_rows, FIRST), queries, valid, DIM - FIRST)
    if FLOAT8:
        q, q_scales = as_float16(q)
        q_scales *= score_descale(call.descales, seq.batch, key_head)

    iterator = make_block_iterator(
        key_block_range(row, call.band, seq, height, BLOCK_N), call.block_mask, seq.batch, tile.head, tile.number
    )
    first, stop = iterator.block_range.first, iterator.block_range.stop
    if split is not None:
        first, stop = split_steps(split, iterator.block_range)

    # Taller tiles convert the values on their way to shared memory, where Triton 3.6 garbles pairs.
    IN_PAIRS: tl.constexpr = FLOAT8 and BLOCK_M < 64 and DIM_V % 2 == 0 and DIM_V > 16
    acc = tl.zeros([BLOCK_M, padded(DIM_V // 2 if IN_PAIRS else FIRST_V)], tl.float32)
    other_acc = acc if IN_PAIRS else tl.zeros([BLOCK_M, padded(DIM_V - FIRST_V)], tl.float32)
    row_max = tl.full([BLOCK_M], NO_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    # A short call reads a bool mask as the caller gave it, which saves the launch that packs it into bits.
    READS_BYTES: tl.constexpr = False if mask_rows is None else mask_rows.base.dtype.element_ty == tl.uint8
    for step in loop_range(first, stop):
        entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
        offset = TileOffset(seq, head, row, entry.block * BLOCK_N)
        if READS_BYTES:
            # Loaded after the product, their layout would spread to the softmax, which then takes five times as long.
            flags = load_mask_block(mask_rows, offset, queries, BLOCK_N, 1)
        k = load_kv(k_rows, seq, key_head, offset.col, call, BLOCK_N, FIRST)
        qk = dot(q, k.T, None, PRECISION)
        if FIRST < DIM:
            other_k = load_kv(from_column(k_rows, FIRST), seq, key_head, offset.col, call, BLOCK_N, DIM - FIRST)
            qk = dot(other_q, other_k.T, qk, PRECISION)
        if FLOAT8:
            qk *= q_scales[:, None]
        mask = DenseMask(None if READS_BYTES else mask_rows, None)
        scores = block_scores(qk, offset, mask, entry, iterator.block_range, call, False)
        if READS_BYTES:
            scores = tl.where(flags != 0, scores, -float("inf"))
        p, row_max, rescale = online_softmax(scores, row_max, call.scaling, entry.partial)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        if call.dropout is not None:
            p = drop(p, dropout_mask(score_index(p, offset, call), call, False))
        if IN_PAIRS:
            v, other_v = load_column_pairs(v_rows, seq, key_head, offset.col, call, BLOCK_N, DIM_V, CAPABILITY)
        elif v_rows is None:
            v = k
        else:
            v = load_kv(v_rows, seq, key_head, offset.col, call, BLOCK_N, FIRST_V)
        if FIRST_V < DIM_V:
            other_v = load_kv(from_column(v_rows, FIRST_V), seq, key_head, offset.col, call, BLOCK_N, DIM_V - FIRST_V)
        if IN_PAIRS or FIRST_V < DIM_V:
            other_acc = dot(round_to(p, v.dtype), other_v, other_acc * rescale[:, None], PRECISION)
        acc = dot(round_to(p, v.dtype), v, acc * rescale[:, None], PRECISION)
    if IN_PAIRS:
        acc = tl.interleave(acc, other_acc)
    elif FIRST_V < DIM_V:
        acc = side_by_side(acc, other_acc)

    if CHECKS:  # the page numbers are in cache by now
        is_malformed |= has_bad_pages(seq, call.seqlens.pages, call.band, tl.arange(0, PAGES_AT_ONCE), split)
        row_sum = tl.where(is_malformed, float("nan"), row_sum)
    if split is None or split.count == 1:
        write_output(acc, row_max, row_sum, seq, head, queries, valid, output, call, DIM_V)
    else:
        WIDTH: tl.constexpr = padded(DIM_V)
        starts = partial_rows(split_kv, split.partial, head, queries, call, WIDTH)
        tl.store(starts[:, None] + tl.arange(0, WIDTH)[None, :], acc, valid[:, None])
        tl.store(starts + WIDTH, row_max, valid)
        tl.store(starts + WIDTH + 1, row_sum, valid)


@triton.jit
def portable_forward(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    mask_rows: Rows,
    output: Output,
    split_kv: SplitKv,
    balance: Balance,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    sources = (q_rows, k_rows, v_rows, mask_rows)
    if split_kv is not None:
        let_join_start(CAPABILITY)
    if balance is not None:
        cursor = open_share(balance, call, tl.arange(0, LENGTHS_AT_ONCE), BLOCK_N)
        while has_splits_left(cursor, balance, call):
            tile, split, cursor = next_split(cursor, balance, call, BLOCK_N)
            if tile.number >= 0:
                note_partials(split, tile.seq, balance)
                _attend(
                    tile, split, sources, output, split_kv, call, DIM, DIM_V, BLOCK_M, BLOCK_N, PRECISION, CAPABILITY
                )
    else:
        index = tl.program_id(0) if split_kv is None else tl.program_id(0) % call.scheduler.tiles
        tile = query_tile(index, call.scheduler, call.sizes, call.seqlens, call.pack_gqa, BLOCK_M)
        if call.seqlens.cu_seqlens_q is not None:  # noqa: SIM102
            if tile.number < 0:
                return
        split = None if split_kv is None else even_split(tile.seq, split_kv, call)
        _attend(tile, split, sources, output, split_kv, call, DIM, DIM_V, BLOCK_M, BLOCK_N, PRECISION, CAPABILITY)
