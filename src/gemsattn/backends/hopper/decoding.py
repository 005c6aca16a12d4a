"""Decoding on wgmma: a tile's 64 rows hold the heads of a group (PackGQA), and the keys may be split.

Even a tile that is mostly empty pays on a cache, since the producer loads the next sequence during this one's end.

One warpgroup, the leader, computes the scores, the softmax, and P @ V for the first 256 columns. Its registers hold no
more, so for wider values it hands P to a follower, which takes the rest. In latent attention the values are the first
columns of the keys, and are read from the keys' buffers.

A row goes through the same arithmetic as in `forward`, on which `batch_invariant` relies.
"""

from typing import NamedTuple

from ..common.block_mask import block_at
from ..common.call import Call
from ..common.seqlen_info import flat_head
from ..common.softmax import NO_MAX, rescale_factor
from ..common.split_kv import (
    LENGTHS_AT_ONCE,
    Balance,
    Cursor,
    Split,
    SplitKv,
    has_splits_left,
    note_partials,
    open_share,
    partial_rows,
)
from ..common.tile_scheduler import Tile
from ..helpers.combine_splits import Output
from ..helpers.gluon_releases import COPIES_OPERANDS
from ..helpers.lagging_max import rounding_correction, thread_sums
from ..helpers.malformed import PAGES_AT_ONCE, has_bad_lengths, has_bad_pages
from ..helpers.tiles import Rows, padded, select_queries
from .decoding_producer import BOX, COPIERS, PackedRows, Pipelines, next_work, packed_rows, producer
from .forward_producer import Source
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    warpgroup_mma_wait,
)
from .head_dim_splits import issue_accumulate, issue_qk, make_box_pipeline, splits_at, wait_splits, zero_splits
from .pipeline import (
    ROWS,
    Barriers,
    Pipeline,
    accumulator_layout,
    await_phase,
    consumer_release,
    make_pipeline_barriers,
    operand_layout,
    producer_acquire,
)
from .ptx import launch_dependents, multiply_unless_one, unpack
from .softmax import (
    SoftmaxState,
    WorkTile,
    by_row,
    finalize_rows,
    forward_scores,
    make_softmax_state,
    softmax_block,
    speculative_softmax_block,
)

LEADER_BOXES = gl.constexpr(4)


class Handover(NamedTuple):
    """Carries P and each row's rescale factor to the follower, and in the end the factor of the output."""

    barriers: Barriers
    p: Shared
    factors: Shared


class Destination(NamedTuple):
    output: Output
    split_kv: SplitKv
    balance: Balance
    columns: gl.tensor  # of the output


@gluon.constexpr_function
def is_small_tile(dim_v: int, block_n: int) -> bool:
    """Says whether a tile leaves a multiprocessor the registers for a second program, which hides the first's start."""
    return dim_v <= 128 and block_n <= 64


@gluon.constexpr_function
def _row_layout(width: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, accumulator_layout(width))


@gluon.jit
def _hand_over(handover: Handover, count: gl.tensor, p: gl.tensor, factors: gl.tensor) -> None:
    full = producer_acquire(handover.barriers, count)
    if p is not None:
        handover.p.store(p)
    handover.factors.store(factors)
    partition_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _wait_tile(pipeline: Pipeline, count: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    splits = wait_splits(pipeline, count, DIM)
    fence_async_shared()  # threads may have written it, not TMA
    return splits


@gluon.jit
def _store_columns(acc: gl.tuple, factors: gl.tensor, starts: gl.tensor, valid: gl.tensor, columns: gl.tensor) -> None:
    """Scales a warpgroup's splits of the head dim, and stores them side by side as far as `columns`."""
    column = 0
    for i in gl.static_range(len(acc)):
        tile = acc[i] * by_row(factors, acc[i])
        cols = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout)) + column
        pointers, inside = by_row(starts, tile) + cols[None, :], by_row(valid, tile)
        if i == len(acc) - 1:
            inside = inside & (cols < columns // 8 * 8)[None, :]
        gl.store(pointers, tile.to(starts.dtype.element_ty), inside)
        column += tile.shape[1]


@gluon.jit
def _store_rows(
    acc: gl.tuple,
    factors: gl.tensor,
    work: WorkTile,
    rows: PackedRows,
    split: Split,
    into: Destination,
    call: Call,
    FIRST: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    """Stores the columns from FIRST on: of the output, or of a partial result of WIDTH columns."""
    if split.count == 1:
        out = select_queries(into.output.rows, work.tile.seq, rows.heads)
        starts = gl.multiple_of(out.base + rows.queries.to(gl.int64) * out.row_stride, 16)
        _store_columns(acc, factors, starts + FIRST, rows.valid, into.columns - FIRST)
    else:
        partials = partial_rows(into.split_kv, split.partial, rows.heads, rows.queries, call, WIDTH)
        _store_columns(acc, factors, partials + FIRST, rows.valid, into.columns - FIRST)


@gluon.jit
def _store_statistics(
    softmax: SoftmaxState,
    work: WorkTile,
    rows: PackedRows,
    split: Split,
    into: Destination,
    call: Call,
    DTYPE: gl.constexpr,
    SPECULATIVE: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    """Stores the log-sum-exp, or a partial result's maximum and sum. Returns the factor for each row's values."""
    LAYOUT: gl.constexpr = softmax.row_max.type.layout
    seq = work.tile.seq
    if split.count == 1:
        factors, lse = finalize_rows(softmax, work, into.output.empty_lse, call, DTYPE, SPECULATIVE)
        first = flat_head(seq, rows.heads, call.sizes, call.seqlens).to(gl.int64) * call.sizes.len_q + seq.q_start
        gl.store(into.output.lse + first + rows.queries, lse, rows.valid & (into.output.lse.to(gl.int64) != 0))
    else:
        starts = partial_rows(into.split_kv, split.partial, rows.heads, rows.queries, call, WIDTH)
        gl.store(starts + WIDTH, softmax.row_max, rows.valid)
        gl.store(starts + WIDTH + 1, gl.convert_layout(gl.sum(softmax.row_sum, 1), LAYOUT), rows.valid)
        factors = gl.full([ROWS], 1.0, gl.float32, LAYOUT)
        if SPECULATIVE:
            factors = gl.convert_layout(rounding_correction(softmax.p_max, softmax.row_sum, DTYPE), LAYOUT)
    return factors


@gluon.jit
def _empty_softmax(
    work: WorkTile, split: Split, call: Call, BLOCK_N: gl.constexpr, DTYPE: gl.constexpr
) -> SoftmaxState:
    """Returns the state before any key. Unless the queries are packed, a malformed sequence starts from sums of NaN."""
    zeros, first = gl.full([ROWS, BLOCK_N], 0.0, gl.float32, accumulator_layout(BLOCK_N)), gl.to_tensor(0.0)
    if call.seqlens.sequences is not None and call.seqlens.cu_seqlens_q is None:
        seq, lanes = work.tile.seq, gl.arange(0, PAGES_AT_ONCE, gl.BlockedLayout([1], [32], [4], [0]))
        is_malformed = has_bad_lengths(seq.batch, call.sizes, call.seqlens)
        is_malformed |= has_bad_pages(seq, call.seqlens.pages, call.band, lanes, split)
        first = gl.where(is_malformed, float("nan"), 0.0)
    no_max = gl.full([ROWS], NO_MAX, gl.float32, _row_layout(BLOCK_N))
    return make_softmax_state(zeros, no_max, thread_sums(zeros) + first, DTYPE)


@gluon.jit
def _leader(
    pipelines: Pipelines,
    handover: Handover,
    cursor: Cursor,
    into: Destination,
    call: Call,
    DIMS: gl.constexpr,
    SPECULATIVE: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = pipelines.k.buffers.shape[-2]
    DTYPE: gl.constexpr = pipelines.k.buffers.dtype
    OWN: gl.constexpr = DIMS.values if handover is None else LEADER_BOXES * BOX
    WIDTH: gl.constexpr = padded(DIMS.values)
    q_count, kv_count = 0, 0
    while has_splits_left(cursor, into.balance, call):
        found, split, cursor = next_work(cursor, into.balance, call, BLOCK_N)
        if found.tile.number >= 0:
            rows = packed_rows(found.tile, call, _row_layout(BLOCK_N))
            tile = Tile(found.tile.seq, rows.heads, found.tile.number)
            work = WorkTile(tile, found.row, found.iterator, found.scale_log2)
            note_partials(split, tile.seq, into.balance)
            softmax, acc = _empty_softmax(work, split, call, BLOCK_N, DTYPE), zero_splits(OWN, BOX)
            _wait_tile(pipelines.q, q_count, DIMS.keys)
            for step in range(work.iterator.block_range.first, work.iterator.block_range.stop):
                # The compiler cannot tell that this stage is 0, or it would hoist Q's matrix descriptors and spill.
                q = splits_at(pipelines.q.buffers, kv_count >> 31, DIMS.keys)
                entry, k = block_at(step, work.iterator, None, None), _wait_tile(pipelines.k, kv_count, DIMS.keys)
                scores = warpgroup_mma_wait(0, deps=[issue_qk(q, k)])
                if pipelines.v is not None:
                    consumer_release(pipelines.k.barriers, kv_count)
                scores, before = forward_scores(scores, work, entry, None, kv_count, call, DTYPE), softmax
                if SPECULATIVE:
                    softmax, acc = speculative_softmax_block(scores, before, acc, work, call, DTYPE)
                else:
                    p, row_max, rescale, row_sum = softmax_block(scores, before.row_max, work, entry, call, DTYPE)
                    softmax = make_softmax_state(p, row_max, row_sum + before.row_sum * by_row(rescale, row_sum), DTYPE)
                    acc = [multiply_unless_one(each, by_row(rescale, each)) for each in acc]
                operand = unpack(softmax.p, DTYPE, operand_layout(acc[0].shape[1]))
                v = k if pipelines.v is None else _wait_tile(pipelines.v, kv_count, DIMS.values)
                pending = issue_accumulate(operand, v, acc)
                if handover is not None:  # the follower's product then fills the gap before the next Q @ K.T
                    factors = rescale_factor(softmax.row_max, before.row_max, call.scaling)
                    _hand_over(handover, kv_count + q_count, operand, factors)
                acc = warpgroup_mma_wait(0, deps=pending + [operand])[:-1]
                consumer_release((pipelines.k if pipelines.v is None else pipelines.v).barriers, kv_count)
                kv_count += 1
            consumer_release(pipelines.q.barriers, q_count)
            factors = _store_statistics(softmax, work, rows, split, into, call, DTYPE, SPECULATIVE, WIDTH)
            if handover is not None:
                _hand_over(handover, kv_count + q_count, None, factors)
            _store_rows(acc, factors, work, rows, split, into, call, gl.constexpr(0), WIDTH)
            q_count += 1


@gluon.jit
def _issue_follower_pv(p: gl.tensor, v: gl.tuple, acc: gl.tuple) -> gl.tuple:
    """Issues P @ V. The follower has the registers for only two copies of P, beyond which ptxas would serialise all."""
    if COPIES_OPERANDS and len(acc) > 2:
        first = warpgroup_mma_wait(0, deps=issue_accumulate(p, v[:2], acc[:2]))
        pending = first + issue_accumulate(p, v[2:], acc[2:])
    else:
        pending = issue_accumulate(p, v, acc)
    return pending


@gluon.jit
def _follower(
    pipelines: Pipelines, handover: Handover, cursor: Cursor, into: Destination, call: Call, DIMS: gl.constexpr
) -> None:
    BLOCK_N: gl.constexpr = pipelines.k.buffers.shape[-2]
    FIRST: gl.constexpr = LEADER_BOXES * BOX
    WIDTH: gl.constexpr = padded(DIMS.values)
    STORED: gl.constexpr = DIMS.keys if pipelines.v is None else DIMS.values
    values = pipelines.k if pipelines.v is None else pipelines.v
    q_count, kv_count = 0, 0
    while has_splits_left(cursor, into.balance, call):
        work, split, cursor = next_work(cursor, into.balance, call, BLOCK_N)
        if work.tile.number >= 0:
            acc = zero_splits(DIMS.values - FIRST, BOX)
            for _ in range(work.iterator.block_range.first, work.iterator.block_range.stop):
                v = _wait_tile(values, kv_count, STORED)[LEADER_BOXES:]
                await_phase(handover.barriers.full, kv_count + q_count)
                operand = handover.p.load(operand_layout(acc[0].shape[1]))
                rescale = handover.factors.load(_row_layout(BLOCK_N))
                acc = [multiply_unless_one(each, by_row(rescale, each)) for each in acc]
                pending = _issue_follower_pv(operand, v, acc)
                consumer_release(handover.barriers, kv_count + q_count)
                acc = warpgroup_mma_wait(0, deps=pending + [operand])[:-1]
                consumer_release(values.barriers, kv_count)
                kv_count += 1
            await_phase(handover.barriers.full, kv_count + q_count)
            factors = handover.factors.load(_row_layout(BLOCK_N))
            consumer_release(handover.barriers, kv_count + q_count)
            rows = packed_rows(work.tile, call, _row_layout(BLOCK_N))
            _store_rows(acc, factors, work, rows, split, into, call, FIRST, WIDTH)
            q_count += 1


@gluon.jit
def hopper_decoding(
    q_rows: Rows,
    k_desc: Descriptor,
    v_desc: Descriptor,
    k_pool: gl.tensor,
    v_pool: gl.tensor,
    output: Output,
    columns: gl.tensor,
    split_kv: SplitKv,
    balance: Balance,
    call: Call,
    DIMS: gl.constexpr,
    STAGES: gl.constexpr,
    SPECULATIVE: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = k_desc.block_shape[-2]
    READERS: gl.constexpr = 2 if DIMS.values > LEADER_BOXES * BOX else 1  # of the values
    launch_dependents()
    BOXES: gl.constexpr = (DIMS.keys + BOX - 1) // BOX
    q_buffers = gl.allocate_shared_memory(k_desc.dtype, [BOXES, 1, 1, ROWS, BOX], k_desc.layout)
    k_barriers = make_pipeline_barriers(STAGES, READERS if v_desc is None else 1, COPIERS + 1)
    v_barriers = None if v_desc is None else make_pipeline_barriers(STAGES, READERS, COPIERS + 1)
    pipelines = Pipelines(
        Pipeline(make_pipeline_barriers(1, 1, COPIERS), q_buffers),
        make_box_pipeline(k_barriers, k_desc, DIMS.keys),
        None if v_desc is None else make_box_pipeline(v_barriers, v_desc, DIMS.values),
    )
    keys, values = Source(k_desc, k_pool), None if v_desc is None else Source(v_desc, v_pool)
    into = Destination(output, split_kv, balance, columns)
    cursor = open_share(balance, call, gl.arange(0, LENGTHS_AT_ONCE, gl.BlockedLayout([1], [32], [4], [0])), BLOCK_N)
    # Triton passes the partitions' arguments through the shared memory of the last reduction, without a barrier. A slow
    # warp would read them as its result, take another branch than the rest, and never meet them again.
    partition_barrier()
    if READERS == 1:
        fence_async_shared()
        gl.warp_specialize(
            [
                (_leader, (pipelines, None, cursor, into, call, DIMS, SPECULATIVE)),
                (producer, (q_rows, keys, values, pipelines, cursor, balance, call)),
            ],
            [4],
            [72 if is_small_tile(DIMS.values, BLOCK_N) else 104],
        )
    else:
        handover = Handover(
            make_pipeline_barriers(1, 1),
            gl.allocate_shared_memory(k_desc.dtype, [ROWS, BLOCK_N], gl.NVMMASharedLayout(min(2 * BLOCK_N, 128), 16)),
            gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        )
        fence_async_shared()
        gl.warp_specialize(
            [
                (_leader, (pipelines, handover, cursor, into, call, DIMS, SPECULATIVE)),
                (_follower, (pipelines, handover, cursor, into, call, DIMS)),
                (producer, (q_rows, keys, values, pipelines, cursor, balance, call)),
            ],
            [4, 4],
            [192, 72],
        )
