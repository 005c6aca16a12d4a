"""out = softmax(scale * q @ k.T + bias) @ v. A program owns a block of queries and walks over the keys.

For decoding, the block holds the queries of several heads, which then share their keys' loads. And where that leaves
too few programs, each takes a part of the keys, and `combine_parts` joins their sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.block_mask import plan_route, visit_at
from ..common.block_range import key_span, needs_mask
from ..common.call import Call
from ..common.dropout import drop, rescaled
from ..common.masking import without_unseen_keys
from ..common.score_mod import per_head, score_descale
from ..common.seqlen_info import Corner, Sequence, flat_head, sequence_at
from ..common.softmax import NO_SHIFT, decay_to, softmax_finish, softmax_step
from ..common.tile_scheduler import is_taken, query_tile
from ..helpers.kv_loads import as_float16, load_column_pairs, load_keys
from ..helpers.malformed import has_bad_lengths, has_bad_pages
from ..helpers.scores import finish_scores, keeps, load_flags, query_offsets
from ..helpers.tiles import Rows, address_rows, dot, load_rows, narrow, padded, select_queries, steps
from .head_dim_splits import first_piece, from_column, side_by_side

try:
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:  # another vendor's build of Triton
    gdc_launch_dependents = gdc_wait = None

PART_TAIL = tl.constexpr(4)  # a part's shift and total follow its sums, and keep the next part aligned
OVERLAPPING = tl.constexpr(90)  # from this compute capability on, `combine_parts` starts early and waits on the GPU


class Output(NamedTuple):
    rows: Rows
    lse: tl.tensor  # may be null
    empty_lse: float


class Parts(NamedTuple):
    """float32 `(B, H, height, splits, padded(DIM_V) + PART_TAIL)`; unused if `splits` is 1."""

    base: tl.tensor
    height: int
    splits: int


@triton.jit
def _write(
    acc: tl.tensor,
    shift: tl.tensor,
    total: tl.tensor,
    is_malformed: tl.tensor,
    seq: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    real: tl.tensor,
    output: Output,
    call: Call,
    DIM_V: tl.constexpr,
) -> None:
    sink = None if call.sinks is None else per_head(call.sinks, seq.batch, head)
    norm, lse = softmax_finish(shift, total, call.scaling, sink, output.empty_lse)
    if is_malformed is not None:
        norm, lse = tl.where(is_malformed, float("nan"), norm), tl.where(is_malformed, float("nan"), lse)
    norm *= per_head(call.descales.v, seq.batch, head // call.sizes.group)
    pointers, inside = address_rows(select_queries(output.rows, seq, head), queries, real, DIM_V)
    tl.store(pointers, narrow(acc * rescaled(norm, call.dropout)[:, None], pointers.dtype.element_ty), inside)
    first = flat_head(seq, head, call.sizes, call.extents).to(tl.int64) * call.sizes.len_q + seq.q_start
    tl.store(output.lse + first + queries, lse, real & (output.lse.to(tl.int64) != 0))


@triton.jit
def _part_starts(parts: Parts, row: tl.tensor, part: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(parts.base + (row.to(tl.int64) * parts.splits + part) * (WIDTH + PART_TAIL), 16)


@triton.jit
def portable_forward(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    mask_rows: Rows,
    output: Output,
    parts: Parts,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    if parts is not None and CAPABILITY >= OVERLAPPING:
        gdc_launch_dependents()
    sizes, packing = call.sizes, call.packing
    index = tl.program_id(0) if parts is None else tl.program_id(0) % call.schedule.tiles
    seq, tile_head, number = query_tile(index, call.schedule, sizes, call.extents, packing, BLOCK_M)
    if call.extents.query_offsets is not None:  # noqa: SIM102
        if number < 0:
            return
    # A dense batch is checked here, as a launch of `fill_output_rows` would slow a short decoding.
    CHECKS: tl.constexpr = call.extents.sequences is not None and call.extents.query_offsets is None
    is_malformed = has_bad_lengths(seq.batch, sizes, call.extents) if CHECKS else None
    seq = without_unseen_keys(seq, call.band, call.dropout, call.extents)
    height = BLOCK_M if packing is None else packing.queries
    row, offsets = number * height, query_offsets(packing, BLOCK_M)
    queries, real = row + offsets, (offsets < height) & (row + offsets < seq.len_q)
    if packing is None:
        head, key_head = tile_head, tile_head // sizes.group
    else:
        head = tile_head * packing.heads + tl.arange(0, BLOCK_M) % packing.heads
        key_head = tile_head * packing.heads // sizes.group
    FLOAT8: tl.constexpr = k_rows.base.dtype.element_ty.is_fp8()
    # Padding costs decoding shared memory and products. Taller tiles use wgmma instead.
    IN_PIECES: tl.constexpr = BLOCK_M < 64 and not FLOAT8
    FIRST: tl.constexpr = first_piece(DIM) if IN_PIECES else DIM
    FIRST_V: tl.constexpr = first_piece(DIM_V) if IN_PIECES else DIM_V
    q_rows = select_queries(q_rows, seq, head)
    q = load_rows(q_rows, queries, real, FIRST)
    if FIRST < DIM:
        other_q = load_rows(from_column(q_rows, FIRST), queries, real, DIM - FIRST)
    if FLOAT8:
        q, units = as_float16(q)
        units *= score_descale(call.descales, seq.batch, key_head)

    route = plan_route(key_span(row, call.band, seq, height, BLOCK_N), call.lists, seq.batch, tile_head, number)
    first, stop = route.span.first, route.span.stop
    if parts is not None:
        part, share = tl.program_id(0) // call.schedule.tiles, tl.cdiv(stop - first, parts.splits)
        first += part * share
        stop = tl.minimum(first + share, stop)

    # Taller tiles convert the values on their way to shared memory, where Triton 3.6 garbles pairs.
    IN_PAIRS: tl.constexpr = FLOAT8 and BLOCK_M < 64 and DIM_V % 2 == 0 and DIM_V > 16
    acc = tl.zeros([BLOCK_M, padded(DIM_V // 2 if IN_PAIRS else FIRST_V)], tl.float32)
    other_acc = acc if IN_PAIRS else tl.zeros([BLOCK_M, padded(DIM_V - FIRST_V)], tl.float32)
    shift = tl.full([BLOCK_M], NO_SHIFT, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    HAS_FLAGS: tl.constexpr = False if mask_rows is None else mask_rows.base.dtype.element_ty == tl.uint8
    for step in steps(first, stop):
        block, partial = visit_at(step, route, call.lists, call.reads_whole_mask)
        corner = Corner(seq, head, row, block * BLOCK_N)
        if HAS_FLAGS:
            # Loaded after the product, their layout would spread to the softmax, which then takes five times as long.
            flags = load_flags(mask_rows, corner, queries, BLOCK_N)
        k = load_keys(k_rows, seq, key_head, corner.col, call, BLOCK_N, FIRST)
        product = dot(q, k.T, None, PRECISION)
        if FIRST < DIM:
            other_k = load_keys(from_column(k_rows, FIRST), seq, key_head, corner.col, call, BLOCK_N, DIM - FIRST)
            product = dot(other_q, other_k.T, product, PRECISION)
        if FLOAT8:
            product *= units[:, None]
        scores = finish_scores(product, mask_rows, None, corner, partial, needs_mask(block, route.span), call, False)
        if HAS_FLAGS:
            scores = tl.where(flags != 0, scores, -float("inf"))
        weights, shift, decay = softmax_step(scores, shift, call.scaling, partial)
        total = total * decay + tl.sum(weights, 1)
        if call.dropout is not None:
            weights = drop(weights, keeps(weights, corner, call, False))
        if IN_PAIRS:
            v, other_v = load_column_pairs(v_rows, seq, key_head, corner.col, call, BLOCK_N, DIM_V, CAPABILITY)
        else:
            v = load_keys(v_rows, seq, key_head, corner.col, call, BLOCK_N, FIRST_V)
        if FIRST_V < DIM_V:
            other_v = load_keys(from_column(v_rows, FIRST_V), seq, key_head, corner.col, call, BLOCK_N, DIM_V - FIRST_V)
        if IN_PAIRS or FIRST_V < DIM_V:
            other_acc = dot(narrow(weights, v.dtype), other_v, other_acc * decay[:, None], PRECISION)
        acc = dot(narrow(weights, v.dtype), v, acc * decay[:, None], PRECISION)
    if IN_PAIRS:
        acc = tl.interleave(acc, other_acc)
    elif FIRST_V < DIM_V:
        acc = side_by_side(acc, other_acc)

    if parts is not None:  # noqa: SIM102
        if parts.splits > 1:
            WIDTH: tl.constexpr = padded(DIM_V)
            starts = _part_starts(parts, (seq.batch * sizes.heads + head) * parts.height + queries, part, WIDTH)
            tl.store(starts[:, None] + tl.arange(0, WIDTH)[None, :], acc, real[:, None])
            tl.store(starts + WIDTH, shift, real)
            tl.store(starts + WIDTH + 1, total, real)
            return
    if CHECKS:  # the page numbers are in cache by now
        is_malformed |= has_bad_pages(seq, call.extents.pages, call.band)
    _write(acc, shift, total, is_malformed, seq, head, queries, real, output, call, DIM_V)


@triton.jit
def combine_parts(
    parts: Parts, output: Output, call: Call, DIM_V: tl.constexpr, BLOCK: tl.constexpr, CAPABILITY: tl.constexpr
) -> None:
    """A program joins the parts of one row, as the softmax joins blocks. A log-sum-exp might have lost their sums."""
    WIDTH: tl.constexpr = padded(DIM_V)
    row = tl.program_id(0)
    query, head = row % parts.height, row // parts.height % call.sizes.heads
    seq = sequence_at(row // parts.height // call.sizes.heads, call.sizes, call.extents)
    is_malformed = None
    if call.extents.sequences is not None and call.extents.query_offsets is None:  # while the forward is still running
        is_malformed = has_bad_lengths(seq.batch, call.sizes, call.extents)
        is_malformed |= has_bad_pages(seq, call.extents.pages, call.band)
    if CAPABILITY >= OVERLAPPING:
        gdc_wait()
    if call.extents.query_offsets is not None:  # noqa: SIM102
        if (query >= seq.len_q) | (is_taken(seq, call.extents) == 0):
            return

    acc, shift, total = tl.zeros([1, WIDTH], tl.float32), tl.full([1], NO_SHIFT, tl.float32), tl.zeros([1], tl.float32)
    for chunk in steps(0, tl.cdiv(parts.splits, BLOCK)):
        part = chunk * BLOCK + tl.arange(0, BLOCK)
        starts, real = _part_starts(parts, row, part, WIDTH), part < parts.splits
        sums = tl.load(starts[:, None] + tl.arange(0, WIDTH)[None, :], real[:, None], 0.0)
        shifts, totals = tl.load(starts + WIDTH, real, NO_SHIFT), tl.load(starts + WIDTH + 1, real, 0.0)
        top = tl.maximum(shift, tl.max(shifts, 0))
        decay, decays = decay_to(top, shift, call.scaling), decay_to(top, shifts, call.scaling)
        acc = acc * decay[:, None] + tl.sum(sums * decays[:, None], 0, keep_dims=True)
        shift, total = top, total * decay + tl.sum(totals * decays, 0)
    queries = query + tl.arange(0, 1)
    _write(acc, shift, total, is_malformed, seq, head, queries, queries >= 0, output, call, DIM_V)
