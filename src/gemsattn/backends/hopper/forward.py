"""out = softmax(scale * q @ k.T + bias) @ v, in a persistent, warp-specialised kernel.

A producer schedules tiles and loads Q, K and V. Each of NUM_WG consumer warpgroups, numbered WG, owns 64 query rows. A
step issues Q @ K.T for one key block together with P @ V for the block before, and one warpgroup's softmax runs under
another's products. The steps of successive tiles form one stream: a tile's last P @ V goes out with the next tile's
first Q @ K.T.
"""

from typing import NamedTuple

from ..common.block_mask import BlockEntry, BlockIterator
from ..common.block_range import BlockRange, key_block_range
from ..common.call import Call
from ..common.dropout import apply_keep_scale
from ..common.per_head import score_descale
from ..common.seqlen_info import flat_head
from ..common.softmax import NO_MAX
from ..common.tile_scheduler import Tile
from .block_mask import uniform_block_at
from .forward_producer import Pipelines, Source, plan_tile, producer
from .gluon_compat import Descriptor, Shared, fence_async_shared, gl, gluon, tma_store_wait, warpgroup_mma_wait
from .head_dim_splits import (
    issue_accumulate,
    issue_qk,
    make_box_pipeline,
    splits_of,
    store_splits,
    wait_splits,
    zero_splits,
)
from .pipeline import (
    ROWS,
    Pipeline,
    accumulator_layout,
    at_stage,
    consumer_release,
    consumer_wait,
    make_buffers,
    make_pipeline,
    make_pipeline_barriers,
    operand_layout,
)
from .ptx import compute_here, multiply_unless_one, pair_barrier, unpack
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
from .tile_queue import make_tile_queue, receive_tile
from .tma_coordinates import query_coords


class Output(NamedTuple):
    desc: Descriptor
    buffers: Shared | None  # without them a tile leaves through its Q buffer, which leaves memory for the mask
    lse: gl.tensor  # may be null
    empty_lse: gl.tensor


@gluon.jit
def _work_tile(tile: Tile, call: Call, BLOCK_N: gl.constexpr, WG: gl.constexpr, NUM_WG: gl.constexpr) -> WorkTile:
    """Returns a warpgroup's rows of a tile. It visits the blocks of the whole tile, and masks by its own rows."""
    first_row, iterator = plan_tile(tile, call, BLOCK_N, NUM_WG)
    row = first_row + WG * ROWS
    own = key_block_range(row, call.band, tile.seq, ROWS, BLOCK_N)
    block_range = BlockRange(iterator.block_range.first, iterator.block_range.stop, own.full_first, own.full_stop)
    descale = score_descale(call.descales, tile.seq.batch, tile.head // call.sizes.group)
    return WorkTile(tile, row, BlockIterator(block_range, iterator.entries), call.scaling.scale_log2 * descale)


@gluon.jit
def _wait_kv(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor, call: Call, DIM: gl.constexpr) -> gl.tuple:
    splits = wait_splits(pipeline, count, DIM, pred)
    if call.seqlens.pages is not None or (call.seqlens.sequences is not None and call.seqlens.cu_seqlens_k is None):
        fence_async_shared()  # threads wrote it, not TMA
    return splits


@gluon.jit
def _issue_qk_pv(
    q: gl.tuple,
    p: gl.tensor,
    acc: gl.tuple,
    pipelines: Pipelines,
    kv_count: gl.tensor,
    has_next: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    WG: gl.constexpr,
    NUM_WG: gl.constexpr,
    PING_PONG: gl.constexpr,
) -> tuple[gl.tensor, gl.tuple]:
    """Returns the scores of block `kv_count + 1`, and P @ V of block `kv_count`, which is still in flight.

    Left alone, warpgroups that wait for both products may fall into step and idle together. PING_PONG keeps them apart.
    """
    k = _wait_kv(pipelines.k, kv_count + 1, has_next, call, DIMS.keys)
    if PING_PONG:
        pair_barrier("sync", WG)
    scores = issue_qk(q, k)
    DTYPE: gl.constexpr = pipelines.v.buffers.dtype
    if DTYPE.is_fp8():
        v = [consumer_wait(pipelines.v, kv_count).permute([1, 0])]
    else:
        v = _wait_kv(pipelines.v, kv_count, True, call, DIMS.values)
    acc = issue_accumulate(unpack(p, DTYPE, operand_layout(acc[0].shape[1], DTYPE.primitive_bitwidth)), v, acc)
    if PING_PONG:
        pair_barrier("arrive", (WG + 1) % NUM_WG)
    scores = warpgroup_mma_wait(len(v), deps=[scores])
    consumer_release(pipelines.k.barriers, kv_count + 1)
    return scores, acc


@gluon.jit
def _wait_pv(pending: gl.tuple, p: gl.tensor, pipelines: Pipelines, kv_count: gl.tensor) -> gl.tuple:
    """Waits for P @ V of block `kv_count`, and releases its V."""
    results = warpgroup_mma_wait(0, deps=pending + [p])
    consumer_release(pipelines.v.barriers, kv_count)
    return results[:-1]


@gluon.jit
def _softmax_under_gemm(
    scores: gl.tensor,
    before: SoftmaxState,
    pending: gl.tuple,
    work: WorkTile,
    entry: BlockEntry,
    pipelines: Pipelines,
    kv_count: gl.tensor,
    call: Call,
    DIM: gl.constexpr,
    NUM_WG: gl.constexpr,
) -> tuple[SoftmaxState, gl.tuple]:
    """Runs the online softmax while P @ V is still in flight, and then rescales the accumulator."""
    DTYPE: gl.constexpr = pipelines.k.buffers.dtype
    p, row_max, rescale, row_sum = softmax_block(scores, before.row_max, work, entry, call, DTYPE)
    row_sum += before.row_sum * by_row(rescale, row_sum)
    if DIM > 64:  # the product takes long enough to finish the sums first
        compute_here(row_sum)
    acc = _wait_pv(pending, before.p, pipelines, kv_count)
    softmax = make_softmax_state(p, row_max, row_sum, DTYPE)
    if DIM <= 64 and NUM_WG == 2:  # here the multiplications hide between the exponentials
        acc = [split * by_row(rescale, split) for split in acc]
    else:
        acc = [multiply_unless_one(split, by_row(rescale, split)) for split in acc]
    return softmax, acc


@gluon.jit
def _store_lse(
    softmax: SoftmaxState, work: WorkTile, output: Output, call: Call, DTYPE: gl.constexpr, SPECULATIVE: gl.constexpr
) -> gl.tensor:
    """Writes a tile's log-sum-exp, and returns the factor that turns each row's sum of values into its output."""
    seq, head, row = work.tile.seq, work.tile.head, work.row
    norm, lse = finalize_rows(softmax, work, output.empty_lse, call, DTYPE, SPECULATIVE)
    queries = row + gl.arange(0, ROWS, lse.type.layout)
    first = flat_head(seq, head, call.sizes, call.seqlens).to(gl.int64) * call.sizes.len_q + seq.q_start
    gl.store(output.lse + first + queries, lse, (queries < seq.len_q) & (output.lse.to(gl.int64) != 0))
    return apply_keep_scale(norm, call.dropout)


@gluon.jit
def _store_output(
    acc: gl.tuple, norm: gl.tensor, work: WorkTile, buffer: Shared, desc: Descriptor, DIM: gl.constexpr
) -> None:
    out = [split * by_row(norm, split) for split in acc]
    store_splits(out, DIM, buffer, desc, query_coords(desc, work.tile.seq, work.tile.head, work.row))


@gluon.jit
def _consumer(
    pipelines: Pipelines,
    output: Output,
    call: Call,
    DIMS: gl.constexpr,
    WG: gl.constexpr,
    NUM_WG: gl.constexpr,
    SPECULATIVE: gl.constexpr,
) -> None:
    """Runs one warpgroup's mainloop and epilogue over all tiles of the program."""
    BLOCK_N: gl.constexpr = pipelines.k.buffers.shape[-2]
    DTYPE: gl.constexpr = pipelines.k.buffers.dtype
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    PING_PONG: gl.constexpr = NUM_WG > 2 or (SPECULATIVE and BITS == 16)
    no_max = gl.full([ROWS], NO_MAX, gl.float32, gl.SliceLayout(1, accumulator_layout(BLOCK_N, BITS)))
    if PING_PONG and WG == NUM_WG - 1:
        pair_barrier("arrive", 0)

    tile_count, kv_count, mask_count = 0, 0, 0
    work = _work_tile(receive_tile(pipelines.queue, tile_count, call), call, BLOCK_N, WG, NUM_WG)
    entry = uniform_block_at(work.iterator.block_range.first, work.iterator, call)
    any_work = True if call.seqlens.sequences is None else work.tile.number >= 0  # a program may find only empty slots
    entry = BlockEntry(entry.block, entry.partial & any_work)
    first_q = wait_splits(pipelines.q, tile_count + WG, DIMS.keys, any_work)
    scores = issue_qk(first_q, _wait_kv(pipelines.k, kv_count, any_work, call, DIMS.keys))
    scores = warpgroup_mma_wait(0, deps=[scores])
    consumer_release(pipelines.k.barriers, kv_count)
    scores = forward_scores(scores, work, entry, pipelines.mask, mask_count + WG, call, DTYPE)
    p, row_max, _, row_sum = softmax_block(scores, no_max, work, entry, call, DTYPE)
    softmax = make_softmax_state(p, row_max, row_sum, DTYPE)
    mask_count += entry.partial.to(gl.int32)

    while work.tile.number >= 0:
        acc = zero_splits(DIMS.values, output.desc.block_shape[-1], BITS)
        q_count = tile_count * NUM_WG + WG
        q = splits_of(pipelines.q, q_count, DIMS.keys)
        for step in range(work.iterator.block_range.first + 1, work.iterator.block_range.stop):
            entry = uniform_block_at(step, work.iterator, call)
            scores, pending = _issue_qk_pv(
                q, softmax.p, acc, pipelines, kv_count, True, call, DIMS, WG, NUM_WG, PING_PONG
            )
            scores = forward_scores(scores, work, entry, pipelines.mask, mask_count * NUM_WG + WG, call, DTYPE)
            if SPECULATIVE:
                # The scores stay alive beside the new P, so the last P @ V must finish first, to free its registers.
                acc = _wait_pv(pending, softmax.p, pipelines, kv_count)
                softmax, acc = speculative_softmax_block(scores, softmax, acc, work, call, DTYPE)
            else:
                softmax, acc = _softmax_under_gemm(
                    scores, softmax, pending, work, entry, pipelines, kv_count, call, DIMS.values, NUM_WG
                )
            kv_count += 1
            mask_count += entry.partial.to(gl.int32)
        if output.buffers is not None:
            consumer_release(pipelines.q.barriers, q_count)

        # Cross into the next tile. After the last one, its product runs on stale data and is dropped.
        tile_count += 1
        next_work = _work_tile(receive_tile(pipelines.queue, tile_count, call), call, BLOCK_N, WG, NUM_WG)
        has_next = next_work.tile.number >= 0
        entry = uniform_block_at(next_work.iterator.block_range.first, next_work.iterator, call)
        entry = BlockEntry(entry.block, entry.partial & has_next)
        q = wait_splits(pipelines.q, q_count + NUM_WG, DIMS.keys, has_next)
        scores, pending = _issue_qk_pv(
            q, softmax.p, acc, pipelines, kv_count, has_next, call, DIMS, WG, NUM_WG, PING_PONG
        )
        # This comes first, to free registers for the next softmax.
        norm = _store_lse(softmax, work, output, call, DTYPE, SPECULATIVE)
        p, row_max, row_sum = scores, no_max, softmax.row_sum
        if has_next:
            scores = forward_scores(scores, next_work, entry, pipelines.mask, mask_count * NUM_WG + WG, call, DTYPE)
            p, row_max, _, row_sum = softmax_block(scores, no_max, next_work, entry, call, DTYPE)
        acc = _wait_pv(pending, softmax.p, pipelines, kv_count)
        softmax = make_softmax_state(p, row_max, row_sum, DTYPE)
        if output.buffers is not None:
            _store_output(acc, norm, work, output.buffers.index(WG), output.desc, DIMS.values)
        else:
            _store_output(acc, norm, work, at_stage(pipelines.q.buffers, q_count), output.desc, DIMS.values)
            tma_store_wait(0)
            consumer_release(pipelines.q.barriers, q_count)
        work = next_work
        kv_count += 1
        mask_count += entry.partial.to(gl.int32)
    tma_store_wait(0)


@gluon.jit
def hopper_forward(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    mask_desc: Descriptor,
    out_desc: Descriptor,
    k_pool: gl.tensor,
    v_pool: gl.tensor,
    lse: gl.tensor,
    empty_lse: gl.tensor,
    tile_counter: gl.tensor,
    is_static: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    NUM_WG: gl.constexpr,
    STAGES: gl.constexpr,
    MASK_STAGES: gl.constexpr,
    OUT_BUFFERS: gl.constexpr,
    SPECULATIVE: gl.constexpr,
) -> None:
    PRODUCERS: gl.constexpr = 1 if k_pool is None else 4  # warps
    WRITERS: gl.constexpr = 1 if k_pool is None else 32 * PRODUCERS
    Q_TILES: gl.constexpr = 2 if DIMS.keys <= 128 and DIMS.values <= 128 else 1  # for lack of shared memory
    V_STAGES: gl.constexpr = STAGES if DIMS.keys <= 256 else STAGES - 1  # likewise
    V_COLUMNS: gl.constexpr = v_desc.block_shape[-1] if v_desc.dtype.is_fp8() else DIMS.values  # transposed: the keys
    pipelines = Pipelines(
        make_tile_queue(call, NUM_WG),
        make_box_pipeline(make_pipeline_barriers(Q_TILES * NUM_WG, 1), q_desc, DIMS.keys),
        make_box_pipeline(make_pipeline_barriers(STAGES, NUM_WG, WRITERS), k_desc, DIMS.keys),
        make_box_pipeline(make_pipeline_barriers(V_STAGES, NUM_WG, WRITERS), v_desc, V_COLUMNS),
        None if mask_desc is None else make_pipeline(mask_desc, MASK_STAGES * NUM_WG, 1),
    )
    output = Output(out_desc, make_buffers(out_desc, NUM_WG) if OUT_BUFFERS else None, lse, empty_lse)
    sources = (q_desc, Source(k_desc, k_pool), Source(v_desc, v_pool), mask_desc)
    fence_async_shared()
    # The producer hands its registers to the consumers: 65,536 in all, in steps of 8 a thread.
    if NUM_WG == 2:
        gl.warp_specialize(
            [
                (_consumer, (pipelines, output, call, DIMS, gl.constexpr(0), NUM_WG, SPECULATIVE)),
                (_consumer, (pipelines, output, call, DIMS, gl.constexpr(1), NUM_WG, SPECULATIVE)),
                (producer, (sources, pipelines, tile_counter, is_static, call, NUM_WG)),
            ],
            [4, PRODUCERS],
            [224, 56] if k_pool is not None else [232, 40] if Q_TILES == 2 else [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (pipelines, output, call, DIMS, gl.constexpr(0), NUM_WG, SPECULATIVE)),
                (_consumer, (pipelines, output, call, DIMS, gl.constexpr(1), NUM_WG, SPECULATIVE)),
                (_consumer, (pipelines, output, call, DIMS, gl.constexpr(2), NUM_WG, SPECULATIVE)),
                (producer, (sources, pipelines, tile_counter, is_static, call, NUM_WG)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
