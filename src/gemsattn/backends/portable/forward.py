"""out = softmax(scale * q @ k.T + bias) @ v. A program owns a tile of queries and loops over blocks of keys.

For decoding, the tile holds the queries of several heads, which then share their keys' loads (PackGQA). Where that
leaves too few programs, each takes some of the keys (split-KV), and `combine_splits` joins their results.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.band import trim_to_window
from ..common.block_mask import block_at, make_block_iterator
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.dropout import apply_keep_scale, drop
from ..common.per_head import per_head, score_descale
from ..common.scores import dropout_mask
from ..common.seqlen_info import Sequence, TileOffset, flat_head, sequence_at
from ..common.softmax import NO_MAX, finalize_softmax, online_softmax, rescale_factor
from ..common.tile_scheduler import is_in_launch, query_tile
from ..helpers.kv_loads import as_float16, load_column_pairs, load_kv
from ..helpers.malformed import has_bad_lengths, has_bad_pages
from ..helpers.scores import DenseMask, block_scores, load_mask_block, row_queries, score_index
from ..helpers.tiles import Rows, address_rows, dot, load_rows, loop_range, padded, round_to, select_queries
from .head_dim_splits import first_split_width, from_column, side_by_side

try:
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:  # another vendor's build of Triton
    gdc_launch_dependents = gdc_wait = None

SPLIT_TAIL = tl.constexpr(4)  # `row_max` and `row_sum` follow a split's accumulator, and keep the next one aligned
PDL_CAPABILITY = tl.constexpr(90)  # from here on `combine_splits` starts early (programmatic dependent launch)


class Output(NamedTuple):
    rows: Rows
    lse: tl.tensor  # may be null
    empty_lse: float


class SplitKv(NamedTuple):
    """Holds the partial results: float32 `(B, H, height, num_splits, padded(DIM_V) + SPLIT_TAIL)`, unused for 1."""

    base: tl.tensor
    height: int
    num_splits: int


@triton.constexpr_function
def _checks_lengths(sequences: tl.tensor, cu_seqlens_q: tl.tensor) -> bool:
    """Says whether these kernels look for malformed sequences themselves, as they do if the queries are not packed.

    A launch of `fill_output_rows` would slow a short decoding.
    """
    return sequences is not None and cu_seqlens_q is None


@triton.jit
def _epilogue(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    is_malformed: tl.tensor,
    seq: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    valid: tl.tensor,
    output: Output,
    call: Call,
    DIM_V: tl.constexpr,
) -> None:
    """Normalises the accumulator, and writes the output and the log-sum-exp."""
    sink = None if call.sinks is None else per_head(call.sinks, seq.batch, head)
    norm, lse = finalize_softmax(row_max, row_sum, call.scaling, sink, output.empty_lse)
    if is_malformed is not None:
        norm, lse = tl.where(is_malformed, float("nan"), norm), tl.where(is_malformed, float("nan"), lse)
    norm *= per_head(call.descales.v, seq.batch, head // call.sizes.group)
    pointers, inside = address_rows(select_queries(output.rows, seq, head), queries, valid, DIM_V)
    tl.store(pointers, round_to(acc * apply_keep_scale(norm, call.dropout)[:, None], pointers.dtype.element_ty), inside)
    first = flat_head(seq, head, call.sizes, call.seqlens).to(tl.int64) * call.sizes.len_q + seq.q_start
    tl.store(output.lse + first + queries, lse, valid & (output.lse.to(tl.int64) != 0))


@triton.jit
def _split_pointers(split_kv: SplitKv, row: tl.tensor, split: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(split_kv.base + (row.to(tl.int64) * split_kv.num_splits + split) * (WIDTH + SPLIT_TAIL), 16)


@triton.jit
def portable_forward(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    mask_rows: Rows,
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
    if split_kv is not None and CAPABILITY >= PDL_CAPABILITY:
        gdc_launch_dependents()
    sizes, pack_gqa = call.sizes, call.pack_gqa
    index = tl.program_id(0) if split_kv is None else tl.program_id(0) % call.scheduler.tiles
    seq, tile_head, number = query_tile(index, call.scheduler, sizes, call.seqlens, pack_gqa, BLOCK_M)
    if call.seqlens.cu_seqlens_q is not None:  # noqa: SIM102
        if number < 0:
            return
    CHECKS: tl.constexpr = _checks_lengths(call.seqlens.sequences, call.seqlens.cu_seqlens_q)
    is_malformed = has_bad_lengths(seq.batch, sizes, call.seqlens) if CHECKS else None
    seq = trim_to_window(seq, call.band, call.dropout, call.score_mod, call.seqlens)
    height = BLOCK_M if pack_gqa is None else pack_gqa.queries
    row, down = number * height, row_queries(pack_gqa, BLOCK_M)
    queries, valid = row + down, (down < height) & (row + down < seq.len_q)
    if pack_gqa is None:
        head, key_head = tile_head, tile_head // sizes.group
    else:
        head = tile_head * pack_gqa.heads + tl.arange(0, BLOCK_M) % pack_gqa.heads
        key_head = tile_head * pack_gqa.heads // sizes.group
    FLOAT8: tl.constexpr = k_rows.base.dtype.element_ty.is_fp8()
    # Padding costs decoding shared memory and products. Taller tiles use wgmma instead.
    SPLIT_HEAD_DIM: tl.constexpr = BLOCK_M < 64 and not FLOAT8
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
        key_block_range(row, call.band, seq, height, BLOCK_N), call.block_mask, seq.batch, tile_head, number
    )
    first, stop = iterator.block_range.first, iterator.block_range.stop
    if split_kv is not None:
        split, per_split = tl.program_id(0) // call.scheduler.tiles, tl.cdiv(stop - first, split_kv.num_splits)
        first += split * per_split
        stop = tl.minimum(first + per_split, stop)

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

    if split_kv is not None:  # noqa: SIM102
        if split_kv.num_splits > 1:
            WIDTH: tl.constexpr = padded(DIM_V)
            flat_rows = (seq.batch * sizes.heads + head) * split_kv.height + queries
            starts = _split_pointers(split_kv, flat_rows, split, WIDTH)
            tl.store(starts[:, None] + tl.arange(0, WIDTH)[None, :], acc, valid[:, None])
            tl.store(starts + WIDTH, row_max, valid)
            tl.store(starts + WIDTH + 1, row_sum, valid)
            return
    if CHECKS:  # the page numbers are in cache by now
        is_malformed |= has_bad_pages(seq, call.seqlens.pages, call.band)
    _epilogue(acc, row_max, row_sum, is_malformed, seq, head, queries, valid, output, call, DIM_V)


@triton.jit
def combine_splits(
    split_kv: SplitKv, output: Output, call: Call, DIM_V: tl.constexpr, BLOCK: tl.constexpr, CAPABILITY: tl.constexpr
) -> None:
    """Joins the splits of one row, as the softmax joins blocks. A log-sum-exp might have lost their `row_sum`."""
    WIDTH: tl.constexpr = padded(DIM_V)
    row = tl.program_id(0)
    query, head = row % split_kv.height, row // split_kv.height % call.sizes.heads
    seq = sequence_at(row // split_kv.height // call.sizes.heads, call.sizes, call.seqlens)
    is_malformed = None
    if _checks_lengths(call.seqlens.sequences, call.seqlens.cu_seqlens_q):  # while the forward is still running
        is_malformed = has_bad_lengths(seq.batch, call.sizes, call.seqlens)
        is_malformed |= has_bad_pages(seq, call.seqlens.pages, call.band)
    if CAPABILITY >= PDL_CAPABILITY:
        gdc_wait()
    if call.seqlens.cu_seqlens_q is not None:  # noqa: SIM102
        if (query >= seq.len_q) | (is_in_launch(seq, call.seqlens) == 0):
            return

    acc = tl.zeros([1, WIDTH], tl.float32)
    row_max, row_sum = tl.full([1], NO_MAX, tl.float32), tl.zeros([1], tl.float32)
    for chunk in loop_range(0, tl.cdiv(split_kv.num_splits, BLOCK)):
        split = chunk * BLOCK + tl.arange(0, BLOCK)
        starts, valid = _split_pointers(split_kv, row, split, WIDTH), split < split_kv.num_splits
        split_accs = tl.load(starts[:, None] + tl.arange(0, WIDTH)[None, :], valid[:, None], 0.0)
        split_maxes, split_sums = tl.load(starts + WIDTH, valid, NO_MAX), tl.load(starts + WIDTH + 1, valid, 0.0)
        new_max = tl.maximum(row_max, tl.max(split_maxes, 0))
        rescale = rescale_factor(new_max, row_max, call.scaling)
        rescales = rescale_factor(new_max, split_maxes, call.scaling)
        acc = acc * rescale[:, None] + tl.sum(split_accs * rescales[:, None], 0, keep_dims=True)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(split_sums * rescales, 0)
    queries = query + tl.arange(0, 1)
    _epilogue(acc, row_max, row_sum, is_malformed, seq, head, queries, queries >= 0, output, call, DIM_V)
