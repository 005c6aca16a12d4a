"""dK and dV alone, for a backward in two passes: at head dims beyond 128, or where dQ must be summed in order.

At dim 256 either gradient of 64 keys takes half of a warpgroup's registers. So both warpgroups work on the same keys:
one forms P and sums dV, and hands P to the other through `p_pipeline`, which forms dP and sums dK. Each has two
products a step, and does its arithmetic under one of the other's.
"""

from ..common.call import Call
from ..common.dropout import apply_keep_scale, drop
from ..common.scores import dropout_mask, score_mod_backward
from ..common.seqlen_info import TileOffset
from ..common.softmax import recompute_p, score_gradient
from ..helpers.ptx import fast_tanh
from .backward_producer import (
    QUERIES,
    DqOrder,
    Pipelines,
    QueryLoop,
    QueryPipeline,
    Sources,
    Step,
    backward_scores,
    plan_query_loop,
    producer,
)
from .block_mask import uniform_block_at
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    tma_store_wait,
    warpgroup_mma_wait,
)
from .head_dim_splits import (
    issue_accumulate,
    issue_qk,
    make_box_pipeline,
    splits_at,
    splits_of,
    store_splits,
    wait_splits,
    zero_splits,
)
from .pipeline import (
    ROWS,
    Pipeline,
    at_stage,
    await_phase,
    consumer_release,
    consumer_wait,
    make_buffers,
    make_pipeline_barriers,
    operand_layout,
    producer_acquire,
)
from .scores import score_index
from .tile_queue import make_tile_queue, receive_tile
from .tma_coordinates import key_coords

ANY_ORDER = gl.constexpr(DqOrder())


@gluon.jit
def _probabilities(
    qk: gl.tensor,
    offset: TileOffset,
    step: Step,
    loop: QueryLoop,
    pipelines: Pipelines,
    p_pipeline: Pipeline,
    call: Call,
) -> gl.tensor:
    """Returns P after dropout, and sends the other warpgroup P times the derivative of `score_mod`."""
    scores = backward_scores(qk, offset, step, loop, pipelines, call, 0)
    lse_log2 = at_stage(pipelines.queries.lse_log2, step.q_count).load(gl.SliceLayout(0, qk.type.layout))
    p = recompute_p(scores, lse_log2[None, :], call.scaling, step.entry.partial)
    full = producer_acquire(p_pipeline.barriers, step.q_count)
    p_for_ds = score_mod_backward(p, qk, score_index(p, offset, call), call, True, fast_tanh)
    at_stage(p_pipeline.buffers, step.q_count).store(p_for_ds)
    partition_barrier()
    mbarrier.arrive(full)
    if call.dropout is not None:
        p = drop(p, dropout_mask(score_index(p, offset, call), call, True))
    return p


@gluon.jit
def _score_gradient(
    dp: gl.tensor, offset: TileOffset, step: Step, pipelines: Pipelines, p_pipeline: Pipeline, call: Call
) -> gl.tensor:
    """Returns dS, from dP and the P that the other warpgroup sends."""
    if call.dropout is not None:
        dp = drop(dp, dropout_mask(score_index(dp, offset, call), call, True)) * call.dropout.keep_scale
    delta = at_stage(pipelines.queries.delta, step.q_count).load(gl.SliceLayout(0, dp.type.layout))
    p = consumer_wait(p_pipeline, step.q_count).load(dp.type.layout)
    consumer_release(p_pipeline.barriers, step.q_count)
    return score_gradient(p, dp, delta[None, :])


@gluon.jit
def _step(
    sums: gl.tuple,
    own: Pipeline,
    step: Step,
    loop: QueryLoop,
    pipelines: Pipelines,
    p_pipeline: Pipeline,
    call: Call,
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    SUMS_DV: gl.constexpr,
) -> gl.tuple:
    """Accumulates one query block: S and dV if SUMS_DV, or else dP and dK. The two products have DEPTH and WIDTH."""
    queries, q_count = pipelines.queries, step.q_count
    first, second = (queries.q, queries.dout) if SUMS_DV else (queries.dout, queries.q)
    # The sign of `q_count` is 0. Indexing by it keeps the matrix descriptors from being hoisted into registers.
    qk = issue_qk(splits_at(own.buffers, q_count >> 31, DEPTH), wait_splits(first, q_count, DEPTH))
    qk = warpgroup_mma_wait(0, deps=[qk])
    offset = TileOffset(step.seq, step.head, step.entry.block * QUERIES, loop.col)
    if SUMS_DV:
        left = _probabilities(qk, offset, step, loop, pipelines, p_pipeline, call)
    else:
        left = _score_gradient(qk, offset, step, pipelines, p_pipeline, call)
    left = gl.convert_layout(left.to(own.buffers.dtype), operand_layout(sums[0].shape[1]))
    results = warpgroup_mma_wait(0, deps=issue_accumulate(left, splits_of(second, q_count, WIDTH), sums) + [left])
    consumer_release(queries.barriers, q_count)
    return results[:-1]


@gluon.jit
def _consumer(
    pipelines: Pipelines,
    p_pipeline: Pipeline,
    desc: Descriptor,
    buffer: Shared,
    call: Call,
    DIMS: gl.constexpr,
    SUMS_DV: gl.constexpr,
) -> None:
    own = pipelines.k if SUMS_DV else pipelines.v
    DEPTH: gl.constexpr = DIMS.keys if SUMS_DV else DIMS.values
    WIDTH: gl.constexpr = DIMS.values if SUMS_DV else DIMS.keys
    tile_count, q_count = 0, 0
    tile = receive_tile(pipelines.queue, tile_count, call)
    while tile.number >= 0:
        loop = plan_query_loop(tile, call, ROWS, ANY_ORDER)
        sums = zero_splits(WIDTH, buffer.shape[-1])
        await_phase(own.barriers.full, tile_count)
        for index in range(loop.iterator.block_range.stop - loop.iterator.block_range.first):
            entry = uniform_block_at(loop.start + index * loop.direction, loop.iterator, call)
            for head in range(loop.first_head, loop.first_head + loop.heads):
                step = Step(tile.seq, head, entry, q_count, None)
                sums = _step(sums, own, step, loop, pipelines, p_pipeline, call, DEPTH, WIDTH, SUMS_DV)
                q_count += 1
        consumer_release(own.barriers, tile_count)
        gradient = [apply_keep_scale(split, call.dropout) if SUMS_DV else split * call.scaling.scale for split in sums]
        store_splits(gradient, WIDTH, buffer, desc, key_coords(desc, tile.seq, tile.head, loop.col))
        tile_count += 1
        tile = receive_tile(pipelines.queue, tile_count, call)
    tma_store_wait(0)


@gluon.jit
def hopper_backward_keys(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    dout_desc: Descriptor,
    lse_desc: Descriptor,
    delta_desc: Descriptor,
    dk_desc: Descriptor,
    dv_desc: Descriptor,
    tile_counter: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    sources = Sources(q_desc, k_desc, v_desc, dout_desc, lse_desc, delta_desc, None, None)
    barriers = make_pipeline_barriers(STAGES, 2)
    q, dout = make_box_pipeline(barriers, q_desc, DIMS.keys), make_box_pipeline(barriers, dout_desc, DIMS.values)
    queries = QueryPipeline(barriers, q, dout, make_buffers(lse_desc, STAGES), make_buffers(delta_desc, STAGES), None)
    k = make_box_pipeline(make_pipeline_barriers(1, 1), k_desc, DIMS.keys)
    v = make_box_pipeline(make_pipeline_barriers(1, 1), v_desc, DIMS.values)
    pipelines = Pipelines(make_tile_queue(call, 2), k, v, queries, None)
    p = gl.allocate_shared_memory(gl.float32, [1, ROWS, QUERIES], gl.NVMMASharedLayout(128, 32))
    p_pipeline, staging = Pipeline(make_pipeline_barriers(1, 1), p), make_buffers(dk_desc, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (pipelines, p_pipeline, dv_desc, staging.index(0), call, DIMS, gl.constexpr(True))),
            (_consumer, (pipelines, p_pipeline, dk_desc, staging.index(1), call, DIMS, gl.constexpr(False))),
            (producer, (sources, pipelines, tile_counter, padded_len, call, ANY_ORDER)),
        ],
        [4, 1],
        [232, 40],
    )
