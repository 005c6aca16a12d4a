"""dQ alone, for a backward in two passes. Each of two warpgroups owns 64 queries, and has three products a step."""

from typing import NamedTuple

from ..common.block_mask import BlockEntry
from ..common.block_range import BlockRange, key_block_range
from ..common.call import Call
from ..common.dropout import drop
from ..common.scores import dropout_mask, score_mod_backward
from ..common.seqlen_info import TileOffset
from ..common.softmax import recompute_p, score_gradient
from ..common.tile_scheduler import padded_row
from ..helpers.ptx import fast_tanh
from .forward_producer import plan_tile, produce_queries
from .gluon_compat import Descriptor, fence_async_shared, gl, gluon, tma_store_wait, warpgroup_mma_wait
from .head_dim_splits import (
    issue_accumulate,
    issue_qk,
    make_box_pipeline,
    produce_boxes,
    splits_at,
    store_splits,
    wait_splits,
    zero_splits,
)
from .pipeline import (
    ROWS,
    Pipeline,
    accumulator_layout,
    await_phase,
    consumer_release,
    make_pipeline_barriers,
    operand_layout,
)
from .scores import MaskStage, block_scores, score_index
from .tile_queue import find_tile, make_tile_queue, next_dynamic_tile, receive_tile, send_tile
from .tma_coordinates import key_coords, query_coords

NUM_WG = gl.constexpr(2)


class Pipelines(NamedTuple):
    queue: Pipeline
    q: Pipeline
    dout: Pipeline
    k: Pipeline
    v: Pipeline


class RowStats(NamedTuple):
    lse_log2: gl.tensor
    delta: gl.tensor


@gluon.jit
def _producer(sources: gl.tuple, pipelines: Pipelines, counter: gl.tensor, call: Call) -> None:
    q_desc, k_desc, v_desc, dout_desc = sources
    BLOCK_N: gl.constexpr = k_desc.block_shape[-2]
    tile_count, kv_count = 0, 0
    tile = find_tile(gl.program_id(0), counter, call, NUM_WG * ROWS, False)
    send_tile(pipelines.queue, tile_count, tile)
    while tile.number >= 0:
        row, iterator = plan_tile(tile, call, BLOCK_N, NUM_WG)
        for block in range(iterator.block_range.first, iterator.block_range.stop):
            coords = key_coords(k_desc, tile.seq, tile.head // call.sizes.group, block * BLOCK_N)
            produce_boxes(pipelines.k, kv_count, k_desc, coords)
            produce_boxes(pipelines.v, kv_count, v_desc, coords)
            if block == iterator.block_range.first:  # in the order in which the last tile frees the buffers
                produce_queries(pipelines.dout, tile_count, dout_desc, tile, row, NUM_WG)
                produce_queries(pipelines.q, tile_count, q_desc, tile, row, NUM_WG)
            kv_count += 1
        tile_count += 1
        tile = find_tile(next_dynamic_tile(counter), counter, call, NUM_WG * ROWS, False)
        send_tile(pipelines.queue, tile_count, tile)


@gluon.jit
def _step(
    dq: gl.tuple,
    stats: RowStats,
    offset: TileOffset,
    entry: BlockEntry,
    block_range: BlockRange,
    pipelines: Pipelines,
    kv_count: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    WG: gl.constexpr,
) -> gl.tuple:
    # The sign of `kv_count` is 0. Indexing by it keeps the matrix descriptors from being hoisted into registers.
    q = splits_at(pipelines.q.buffers, WG + (kv_count >> 31), DIMS.keys)
    dout = splits_at(pipelines.dout.buffers, WG + (kv_count >> 31), DIMS.values)
    k = wait_splits(pipelines.k, kv_count, DIMS.keys)
    qk = issue_qk(q, k)
    dp = issue_qk(dout, wait_splits(pipelines.v, kv_count, DIMS.values))
    qk = warpgroup_mma_wait(len(dout), deps=[qk])
    scores = block_scores(qk, offset, MaskStage(None), entry, block_range, call, False)
    p = recompute_p(scores, stats.lse_log2[:, None], call.scaling, False)
    dp = warpgroup_mma_wait(0, deps=[dp])
    consumer_release(pipelines.v.barriers, kv_count)
    index = score_index(p, offset, call)
    if call.dropout is not None:
        dp = drop(dp, dropout_mask(index, call, False)) * call.dropout.keep_scale
    ds = score_gradient(score_mod_backward(p, qk, index, call, False, fast_tanh), dp, stats.delta[:, None])
    ds = gl.convert_layout(ds.to(pipelines.k.buffers.dtype), operand_layout(dq[0].shape[1]))
    results = warpgroup_mma_wait(0, deps=issue_accumulate(ds, k, dq) + [ds])
    consumer_release(pipelines.k.barriers, kv_count)
    return results[:-1]


@gluon.jit
def _consumer(
    pipelines: Pipelines,
    arrays: RowStats,
    dq_desc: Descriptor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    WG: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = pipelines.k.buffers.shape[-2]
    BOX: gl.constexpr = pipelines.k.buffers.shape[-1]
    tile_count, kv_count = 0, 0
    tile = receive_tile(pipelines.queue, tile_count, call)
    while tile.number >= 0:
        first_row, iterator = plan_tile(tile, call, BLOCK_N, NUM_WG)
        row, q_count = first_row + WG * ROWS, tile_count * NUM_WG + WG
        block_range = key_block_range(row, call.band, tile.seq, ROWS, BLOCK_N)
        flat_rows = gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(BLOCK_N)))
        flat_rows += padded_row(tile.seq, tile.head, row, padded_len, call.sizes, call.seqlens)
        stats = RowStats(gl.load(arrays.lse_log2 + flat_rows), gl.load(arrays.delta + flat_rows))
        dq = zero_splits(DIMS.keys, BOX)
        await_phase(pipelines.dout.barriers.full, q_count)
        await_phase(pipelines.q.barriers.full, q_count)
        for block in range(iterator.block_range.first, iterator.block_range.stop):
            offset = TileOffset(tile.seq, tile.head, row, block * BLOCK_N)
            dq = _step(dq, stats, offset, BlockEntry(block, False), block_range, pipelines, kv_count, call, DIMS, WG)
            kv_count += 1
        consumer_release(pipelines.dout.barriers, q_count)
        # No shared memory is left for other buffers, so dQ leaves through a TMA box of Q's.
        buffer = pipelines.q.buffers.index(WG * (pipelines.q.buffers.shape[0] // NUM_WG))
        coords = query_coords(dq_desc, tile.seq, tile.head, row)
        store_splits([split * call.scaling.scale for split in dq], DIMS.keys, buffer, dq_desc, coords)
        tma_store_wait(0)
        consumer_release(pipelines.q.barriers, q_count)
        tile_count += 1
        tile = receive_tile(pipelines.queue, tile_count, call)


@gluon.jit
def hopper_backward_queries(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    dout_desc: Descriptor,
    dq_desc: Descriptor,
    lse_log2: gl.tensor,
    delta: gl.tensor,
    tile_counter: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    V_STAGES: gl.constexpr = STAGES - 1 if STAGES > 1 else 1  # V is free again before K is
    pipelines = Pipelines(
        make_tile_queue(call, NUM_WG),
        make_box_pipeline(make_pipeline_barriers(NUM_WG, 1), q_desc, DIMS.keys),
        make_box_pipeline(make_pipeline_barriers(NUM_WG, 1), dout_desc, DIMS.values),
        make_box_pipeline(make_pipeline_barriers(STAGES, NUM_WG), k_desc, DIMS.keys),
        make_box_pipeline(make_pipeline_barriers(V_STAGES, NUM_WG), v_desc, DIMS.values),
    )
    arrays = RowStats(lse_log2, delta)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (pipelines, arrays, dq_desc, padded_len, call, DIMS, gl.constexpr(0))),
            (_consumer, (pipelines, arrays, dq_desc, padded_len, call, DIMS, gl.constexpr(1))),
            (_producer, ((q_desc, k_desc, v_desc, dout_desc), pipelines, tile_counter, call)),
        ],
        [4, 1],
        [240, 24],
    )
