"""A persistent, warp-specialised backward in one pass, with five matrix products a step.

    S.T = K @ Q.T    dP.T = V @ dO.T    dV += P.T @ dO    dK += dS.T @ Q    dQ += dS @ K

A tile is 128 keys, 64 for each warpgroup WG, and loops over the query blocks of every head that shares it. dK and dV
stay in registers. dS goes through shared memory, so that each warpgroup can form half of dQ over all 128 keys, for
`dq_reduction`. dQ trails by one step, so the warpgroups may drift apart and hide each other's softmax.

At head dim 128 shared memory's bandwidth is the limit, and the warpgroups ping-pong at S and P, or they would fall into
step and idle together. At 64 there are registers to spare, so K, V and K.T stay in them for a whole tile (KV_IN_REGS),
and dQ is formed transposed, because only a product's left operand can come from registers. There the limit is the chain
of a warpgroup's own waits, which ping-pong would lengthen.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.dropout import apply_keep_scale, drop
from ..common.scores import dropout_mask, score_mod_backward
from ..common.seqlen_info import TileOffset
from ..common.softmax import recompute_p, score_gradient
from ..helpers.ptx import fast_tanh
from .backward_producer import (
    QUERIES,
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
from .dq_reduction import Staging, await_staging, stage_dq, store_warp
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    reinterpret,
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
    zero_splits,
)
from .pipeline import (
    ROWS,
    accumulator_layout,
    at_stage,
    await_phase,
    consumer_release,
    issue_gemm,
    make_barriers,
    make_buffers,
    make_pipeline,
    make_pipeline_barriers,
    matrix,
    operand_layout,
)
from .ptx import pair_barrier
from .scores import score_index
from .tile_queue import make_tile_queue, receive_tile
from .tma_coordinates import key_coords

KEYS = gl.constexpr(128)
# The head dim at which the keys are held in registers. ptxas 12.8 has overwritten such operands in another loop, which
# the compile tests look for.
KV_IN_REGS_DIM = gl.constexpr(64)


class Gradients(NamedTuple):
    dk: Descriptor
    dv: Descriptor


class SharedStorage(NamedTuple):
    """Holds what a consumer writes through: the dS buffers of both, and its own staging buffer.

    `ds` holds three steps. A warpgroup awaits the last step's before it writes its own, so three are enough.
    """

    ds: Shared
    ds_full: Shared
    staging: Staging
    gradients: Gradients


class KvOperands(NamedTuple):
    """Holds a warpgroup's operands for a whole tile."""

    k: gl.tuple
    v: gl.tuple
    k_for_dq: Shared


@gluon.jit
def _wait_kv(pipelines: Pipelines, tile_count: gl.tensor, DIMS: gl.constexpr, WG: gl.constexpr) -> KvOperands:
    """Waits for a tile's K and V, and loads them into registers if they stay there. `_operands` uses only those."""
    await_phase(pipelines.v.barriers.full, tile_count)
    await_phase(pipelines.k.barriers.full, tile_count)
    all_k = matrix(pipelines.k.buffers.index(0))
    k, v = splits_of(pipelines.k, tile_count, DIMS.keys), splits_of(pipelines.v, tile_count, DIMS.values)
    kv = KvOperands(k, v, all_k)
    if all_k.shape[1] == KV_IN_REGS_DIM:
        kv = KvOperands(
            [split.slice(WG * ROWS, ROWS).load(operand_layout(QUERIES)) for split in kv.k],
            [split.slice(WG * ROWS, ROWS).load(operand_layout(QUERIES)) for split in kv.v],
            all_k.permute([1, 0]).load(operand_layout(QUERIES // 2)),
        )
        fence_async_shared()  # or TMA may overwrite what those loads have yet to read
        consumer_release(pipelines.v.barriers, tile_count)
        consumer_release(pipelines.k.barriers, tile_count)
    return kv


@gluon.jit
def _operands(
    kv_regs: KvOperands, pipelines: Pipelines, q_count: gl.tensor, DIMS: gl.constexpr, WG: gl.constexpr
) -> KvOperands:
    """Returns a step's K and V: those in registers, or else the warpgroup's slices of shared memory."""
    kv = kv_regs
    if pipelines.k.buffers.shape[-1] != KV_IN_REGS_DIM:
        # The sign of `q_count` is 0. Indexing by it keeps the compiler from hoisting 24 matrix descriptors out of
        # the loop, where they would spill.
        all_k = splits_at(pipelines.k.buffers, q_count >> 31, DIMS.keys)
        all_v = splits_at(pipelines.v.buffers, q_count >> 31, DIMS.values)
        HALF: gl.constexpr = pipelines.k.buffers.shape[-1] // 2
        kv = KvOperands(
            [split.slice(WG * ROWS, ROWS) for split in all_k],
            [split.slice(WG * ROWS, ROWS) for split in all_v],
            all_k[0].slice(WG * HALF, HALF, 1) if len(all_k) == 1 else all_k[WG],
        )
    return kv


@gluon.jit
def _issue_dq(ds: Shared, kv: KvOperands, WG: gl.constexpr, KV_IN_REGS: gl.constexpr) -> gl.tensor:
    """Issues a warpgroup's share of dQ: half of the queries, transposed, with KV_IN_REGS; else some of the columns."""
    if KV_IN_REGS:
        dq = issue_gemm(kv.k_for_dq, ds.slice(WG * (QUERIES // 2), QUERIES // 2, 1))
    else:
        dq = issue_gemm(ds.permute([1, 0]), kv.k_for_dq)
    return dq


@gluon.jit
def _commit_ds(smem: SharedStorage, q_count: gl.tensor) -> None:
    """Signals that this warpgroup's half of dS is in shared memory."""
    fence_async_shared()
    partition_barrier()
    mbarrier.arrive(at_stage(smem.ds_full, q_count))


@gluon.constexpr_function
def _releases_late(box: int, stages: int) -> bool:
    """Says whether a query block is released in the next step, behind a barrier that is needed anyway.

    That takes a stage to spare.
    """
    return box == KV_IN_REGS_DIM.value and stages > 2


@gluon.jit
def _step(
    accumulators: gl.tuple,
    kv_regs: KvOperands,
    step: Step,
    loop: QueryLoop,
    pipelines: Pipelines,
    smem: SharedStorage,
    call: Call,
    DIMS: gl.constexpr,
    WG: gl.constexpr,
    FIRST: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Accumulates dK and dV of one query block, and stages dQ of the one before, unless this is a tile's FIRST."""
    dk, dv = accumulators
    q_count = step.q_count
    KV_IN_REGS: gl.constexpr = pipelines.k.buffers.shape[-1] == KV_IN_REGS_DIM
    LATE: gl.constexpr = _releases_late(pipelines.k.buffers.shape[-1], pipelines.queries.lse_log2.shape[0])
    LAYOUT: gl.constexpr = accumulator_layout(QUERIES)
    OPERAND: gl.constexpr = operand_layout(dk[0].shape[1])
    DTYPE: gl.constexpr = pipelines.k.buffers.dtype
    queries, kv = pipelines.queries, _operands(kv_regs, pipelines, q_count, DIMS, WG)
    await_phase(queries.barriers.full, q_count)
    q, dout = splits_of(queries.q, q_count, DIMS.keys), splits_of(queries.dout, q_count, DIMS.values)
    if not KV_IN_REGS:
        pair_barrier("sync", WG)
    scores = issue_qk(kv.k, q)
    dp = issue_qk(kv.v, dout)
    if not FIRST:  # these waits hide under the products
        await_staging(smem.staging, q_count - 1)
        await_phase(smem.ds_full, q_count - 1)

    if KV_IN_REGS:  # one wait for both, so that the arithmetic of dS hides between the exponentials
        lse_log2 = at_stage(queries.lse_log2, q_count).load(gl.SliceLayout(0, LAYOUT))
        qk, dp = warpgroup_mma_wait(0, deps=[scores, dp])
    else:
        qk = warpgroup_mma_wait(len(dout), deps=[scores])
    offset = TileOffset(step.seq, step.head, step.entry.block * QUERIES, loop.col + WG * ROWS)
    scores = backward_scores(qk, offset, step, loop, pipelines, call, WG)
    if not KV_IN_REGS:
        lse_log2 = at_stage(queries.lse_log2, q_count).load(gl.SliceLayout(0, LAYOUT))
    p = recompute_p(scores, lse_log2[None, :], call.scaling, step.entry.partial)
    if not KV_IN_REGS:
        pair_barrier("arrive", 1 - WG)
    p_dropped, delta = p, at_stage(queries.delta, q_count).load(gl.SliceLayout(0, LAYOUT))
    if not KV_IN_REGS:
        dp = warpgroup_mma_wait(0, deps=[dp])
    index = score_index(p, offset, call)
    if call.dropout is not None:
        keep = dropout_mask(index, call, True)
        p_dropped, dp = drop(p, keep), drop(dp, keep) * call.dropout.keep_scale
    # dS is linear in P, so P can take the transforms' derivative.
    ds = score_gradient(score_mod_backward(p, qk, index, call, True, fast_tanh), dp, delta[None, :]).to(DTYPE)
    p, ds_operand = gl.convert_layout(p_dropped.to(DTYPE), OPERAND), gl.convert_layout(ds, OPERAND)
    at_stage(smem.ds, q_count).slice(WG * ROWS, ROWS).store(ds)
    if FIRST:
        tma_store_wait(0)  # the last tile's dK may still be in the staging buffer

    if KV_IN_REGS:
        partition_barrier()
    else:  # the other warpgroup awaits it in its half of the ping-pong
        _commit_ds(smem, q_count)
    if not FIRST:
        dq = _issue_dq(at_stage(smem.ds, q_count - 1), kv, WG, KV_IN_REGS)
    dv = issue_accumulate(p, dout, dv)
    dk = issue_accumulate(ds_operand, q, dk)
    if LATE and not FIRST:
        mbarrier.arrive(at_stage(queries.barriers.empty, q_count - 1))
    if KV_IN_REGS:
        _commit_ds(smem, q_count)

    if not FIRST:
        stage_dq(warpgroup_mma_wait(len(dv) + len(dk), deps=[dq]), smem.staging, WG)
    sums = warpgroup_mma_wait(0, deps=dk + dv + [p, ds_operand])
    if not LATE:
        consumer_release(queries.barriers, q_count)
    return sums[: len(dk)], sums[len(dk) : -2]


@gluon.jit
def _consumer(
    pipelines: Pipelines, smem: SharedStorage, call: Call, DIMS: gl.constexpr, WG: gl.constexpr, DQ_ORDER: gl.constexpr
) -> None:
    BOX: gl.constexpr = pipelines.k.buffers.shape[-1]
    KV_IN_REGS: gl.constexpr = BOX == KV_IN_REGS_DIM
    if not KV_IN_REGS and WG == 1:
        pair_barrier("arrive", 0)
    tile_count, q_count, mask_count = 0, 0, 0
    tile = receive_tile(pipelines.queue, tile_count, call)
    while tile.number >= 0:
        loop = plan_query_loop(tile, call, KEYS, DQ_ORDER)
        kv_regs = _wait_kv(pipelines, tile_count, DIMS, WG)
        index, head = loop.start, loop.first_head
        entry = uniform_block_at(index, loop.iterator, call)
        zeros = zero_splits(DIMS.keys, BOX), zero_splits(DIMS.values, BOX)
        step = Step(tile.seq, head, entry, q_count, mask_count)
        dk, dv = _step(zeros, kv_regs, step, loop, pipelines, smem, call, DIMS, WG, True)
        mask_count += entry.partial.to(gl.int32)
        for _ in range((loop.iterator.block_range.stop - loop.iterator.block_range.first) * loop.heads - 1):
            wraps = head == loop.first_head + loop.heads - 1
            index, head = gl.where(wraps, index + loop.direction, index), gl.where(wraps, loop.first_head, head + 1)
            q_count += 1
            entry = uniform_block_at(index, loop.iterator, call)
            step = Step(tile.seq, head, entry, q_count, mask_count)
            dk, dv = _step((dk, dv), kv_regs, step, loop, pipelines, smem, call, DIMS, WG, False)
            mask_count += entry.partial.to(gl.int32)

        if _releases_late(BOX, pipelines.queries.lse_log2.shape[0]):
            consumer_release(pipelines.queries.barriers, q_count)
        if not KV_IN_REGS:
            consumer_release(pipelines.v.barriers, tile_count)
        await_phase(smem.ds_full, q_count)
        dq = _issue_dq(at_stage(smem.ds, q_count), _operands(kv_regs, pipelines, q_count, DIMS, WG), WG, KV_IN_REGS)
        dq = warpgroup_mma_wait(0, deps=[dq])
        if not KV_IN_REGS:
            consumer_release(pipelines.k.barriers, tile_count)
        await_staging(smem.staging, q_count)
        stage_dq(dq, smem.staging, WG)
        await_staging(smem.staging, q_count + 1)
        coords = key_coords(smem.gradients.dk, tile.seq, tile.head, loop.col + WG * ROWS)
        buffer = reinterpret(smem.staging.buffer, smem.gradients.dk)
        store_splits(
            [apply_keep_scale(split, call.dropout) for split in dv], DIMS.values, buffer, smem.gradients.dv, coords
        )
        store_splits([split * call.scaling.scale for split in dk], DIMS.keys, buffer, smem.gradients.dk, coords)
        q_count += 1
        tile_count += 1
        tile = receive_tile(pipelines.queue, tile_count, call)
    tma_store_wait(0)


@gluon.jit
def hopper_backward(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    dout_desc: Descriptor,
    lse_desc: Descriptor,
    delta_desc: Descriptor,
    score_base_desc: Descriptor,
    mask_desc: Descriptor,
    dq_accum_desc: Descriptor,
    dk_desc: Descriptor,
    dv_desc: Descriptor,
    counters: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    STAGES: gl.constexpr,
    MASK_STAGES: gl.constexpr,
    DQ_ORDER: gl.constexpr,
) -> None:
    sources = Sources(q_desc, k_desc, v_desc, dout_desc, lse_desc, delta_desc, score_base_desc, mask_desc)
    gradients = Gradients(dk_desc, dv_desc)
    barriers = make_pipeline_barriers(STAGES, 2)
    queries = QueryPipeline(
        barriers,
        make_box_pipeline(barriers, q_desc, DIMS.keys),
        make_box_pipeline(barriers, dout_desc, DIMS.values),
        make_buffers(lse_desc, STAGES),
        make_buffers(delta_desc, STAGES),
        None if score_base_desc is None else make_buffers(score_base_desc, STAGES),
    )
    mask = None if mask_desc is None else make_pipeline(mask_desc, MASK_STAGES, 2)
    queue = make_tile_queue(call, 4)
    pipelines = Pipelines(queue, make_pipeline(k_desc, 1, 2), make_pipeline(v_desc, 1, 2), queries, mask)
    ds = gl.allocate_shared_memory(q_desc.dtype, [3, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    ds_full, dq_buffers = make_barriers(3, 2), make_buffers(dq_accum_desc, 2)
    first = SharedStorage(ds, ds_full, Staging(dq_buffers.index(0), make_barriers(1, 1)), gradients)
    second = SharedStorage(ds, ds_full, Staging(dq_buffers.index(1), make_barriers(1, 1)), gradients)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (pipelines, first, call, DIMS, gl.constexpr(0), DQ_ORDER)),
            (_consumer, (pipelines, second, call, DIMS, gl.constexpr(1), DQ_ORDER)),
            (producer, (sources, pipelines, counters, padded_len, call, DQ_ORDER)),
            (
                store_warp,
                (queue, first.staging, dq_accum_desc, counters, padded_len, call, KEYS, gl.constexpr(0), DQ_ORDER),
            ),
            (
                store_warp,
                (queue, second.staging, dq_accum_desc, counters, padded_len, call, KEYS, gl.constexpr(1), DQ_ORDER),
            ),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )
