"""A persistent, warp-specialised backward in one pass: five matrix products a step.

A tile is 128 keys, 64 a warpgroup, and walks over the query blocks of every head that shares it. dK and dV stay
in registers. dS goes through shared memory, so that each warpgroup can form half of dQ over all 128 keys, for
`dq_order`. dQ trails by one step, so the warpgroups may drift apart and hide each other's softmax.

At head dim 128 shared memory's bandwidth is the limit, and the warpgroups take turns at their scores and weights, or
they would fall into step and idle together. At 64 there are registers to spare, so K, V and K.T are HELD in them for a
whole tile, and dQ is formed transposed, because only a product's left operand can come from registers. There the limit
is the chain of a warpgroup's own waits, which turns would lengthen.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.dropout import apply_keep_scale, drop
from ..common.scores import dropout_mask, score_mod_backward
from ..common.seqlen_info import TileOffset
from ..common.softmax import recompute_p, score_gradient
from .backward_producer import (
    QUERIES,
    Pipelines,
    QueryBlocks,
    QueryLoop,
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
    await_phase,
    consumer_release,
    issue_gemm,
    make_barriers,
    make_buffers,
    make_pipeline,
    make_pipeline_barriers,
    matrix,
    operand_layout,
    slot,
)
from .ptx import fast_tanh, pair_barrier
from .scores import score_index
from .tile_queue import make_tile_queue, receive_tile
from .tma_coordinates import key_block

KEYS = gl.constexpr(128)
# The head dim at which the keys are held in registers. ptxas 12.8 has overwritten such operands in another loop, which
# the compile tests look for.
HELD_DIM = gl.constexpr(64)


class Gradients(NamedTuple):
    dk: Descriptor
    dv: Descriptor


class Workspace(NamedTuple):
    """`ds` holds three steps. A warpgroup awaits the last step's before it writes its own, so three are enough."""

    ds: Shared
    ds_full: Shared
    staging: Staging
    gradients: Gradients


class Keys(NamedTuple):
    """A warpgroup's operands for a whole tile."""

    k: gl.tuple
    v: gl.tuple
    k_for_dq: Shared


@gluon.jit
def _take_keys(pipelines: Pipelines, tiles: gl.tensor, DIMS: gl.constexpr, GROUP: gl.constexpr) -> Keys:
    """Wait for a tile's keys. Only those held in registers are returned."""
    await_phase(pipelines.v.barriers.full, tiles)
    await_phase(pipelines.k.barriers.full, tiles)
    all_k = matrix(pipelines.k.buffers.index(0))
    keys = Keys(splits_of(pipelines.k, tiles, DIMS.keys), splits_of(pipelines.v, tiles, DIMS.values), all_k)
    if all_k.shape[1] == HELD_DIM:
        keys = Keys(
            [split.slice(GROUP * ROWS, ROWS).load(operand_layout(QUERIES)) for split in keys.k],
            [split.slice(GROUP * ROWS, ROWS).load(operand_layout(QUERIES)) for split in keys.v],
            all_k.permute([1, 0]).load(operand_layout(QUERIES // 2)),
        )
        fence_async_shared()  # or TMA may overwrite what those loads have yet to read
        consumer_release(pipelines.v.barriers, tiles)
        consumer_release(pipelines.k.barriers, tiles)
    return keys


@gluon.jit
def _operands(held: Keys, pipelines: Pipelines, count: gl.tensor, DIMS: gl.constexpr, GROUP: gl.constexpr) -> Keys:
    keys = held
    if pipelines.k.buffers.shape[-1] != HELD_DIM:
        # The sign of `count` is 0. Indexing by it keeps the compiler from hoisting 24 matrix descriptors out of
        # the loop, where they would spill.
        all_k = splits_at(pipelines.k.buffers, count >> 31, DIMS.keys)
        all_v = splits_at(pipelines.v.buffers, count >> 31, DIMS.values)
        HALF: gl.constexpr = pipelines.k.buffers.shape[-1] // 2
        keys = Keys(
            [split.slice(GROUP * ROWS, ROWS) for split in all_k],
            [split.slice(GROUP * ROWS, ROWS) for split in all_v],
            all_k[0].slice(GROUP * HALF, HALF, 1) if len(all_k) == 1 else all_k[GROUP],
        )
    return keys


@gluon.jit
def _start_dq(ds: Shared, keys: Keys, GROUP: gl.constexpr, HELD: gl.constexpr) -> gl.tensor:
    """A warpgroup's part of dQ: half of the queries, transposed, if the keys are held; else some of the columns."""
    if HELD:
        dq = issue_gemm(keys.k_for_dq, ds.slice(GROUP * (QUERIES // 2), QUERIES // 2, 1))
    else:
        dq = issue_gemm(ds.permute([1, 0]), keys.k_for_dq)
    return dq


@gluon.jit
def _announce_ds(space: Workspace, count: gl.tensor) -> None:
    fence_async_shared()
    partition_barrier()
    mbarrier.arrive(slot(space.ds_full, count))


@gluon.constexpr_function
def _releases_late(box: int, stages: int) -> bool:
    """With a stage to spare, a query block is released in the next step, behind a barrier that is needed anyway."""
    return box == HELD_DIM.value and stages > 2


@gluon.jit
def _step(
    accumulators: gl.tuple,
    held: Keys,
    step: Step,
    loop: QueryLoop,
    pipelines: Pipelines,
    space: Workspace,
    call: Call,
    DIMS: gl.constexpr,
    GROUP: gl.constexpr,
    FIRST: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """dK and dV of one query block, and dQ of the one before, unless this is a tile's FIRST."""
    dk, dv = accumulators
    count = step.count
    HELD: gl.constexpr = pipelines.k.buffers.shape[-1] == HELD_DIM
    LATE: gl.constexpr = _releases_late(pipelines.k.buffers.shape[-1], pipelines.queries.lse_log2.shape[0])
    LAYOUT: gl.constexpr = accumulator_layout(QUERIES)
    OPERAND: gl.constexpr = operand_layout(dk[0].shape[1])
    DTYPE: gl.constexpr = pipelines.k.buffers.dtype
    blocks, keys = pipelines.queries, _operands(held, pipelines, count, DIMS, GROUP)
    await_phase(blocks.barriers.full, count)
    q, dout = splits_of(blocks.q, count, DIMS.keys), splits_of(blocks.dout, count, DIMS.values)
    if not HELD:
        pair_barrier("sync", GROUP)
    scores = issue_qk(keys.k, q)
    dp = issue_qk(keys.v, dout)
    if not FIRST:  # these waits hide under the products
        await_staging(space.staging, count - 1)
        await_phase(space.ds_full, count - 1)

    if HELD:  # one wait for both, so that the arithmetic of dS hides between the exponentials
        lse_log2 = slot(blocks.lse_log2, count).load(gl.SliceLayout(0, LAYOUT))
        qk, dp = warpgroup_mma_wait(0, deps=[scores, dp])
    else:
        qk = warpgroup_mma_wait(len(dout), deps=[scores])
    offset = TileOffset(step.seq, step.head, step.entry.block * QUERIES, loop.col + GROUP * ROWS)
    scores = backward_scores(qk, offset, step, loop, pipelines, call, GROUP)
    if not HELD:
        lse_log2 = slot(blocks.lse_log2, count).load(gl.SliceLayout(0, LAYOUT))
    p = recompute_p(scores, lse_log2[None, :], call.scaling, step.entry.partial)
    if not HELD:
        pair_barrier("arrive", 1 - GROUP)
    used, delta = p, slot(blocks.delta, count).load(gl.SliceLayout(0, LAYOUT))
    if not HELD:
        dp = warpgroup_mma_wait(0, deps=[dp])
    index = score_index(p, offset, call)
    if call.dropout is not None:
        keep = dropout_mask(index, call, True)
        used, dp = drop(p, keep), drop(dp, keep) * call.dropout.keep_scale
    ds = score_gradient(score_mod_backward(p, qk, index, call, True, fast_tanh), dp, delta[None, :]).to(DTYPE)
    p, ds_operand = gl.convert_layout(used.to(DTYPE), OPERAND), gl.convert_layout(ds, OPERAND)
    slot(space.ds, count).slice(GROUP * ROWS, ROWS).store(ds)
    if FIRST:
        tma_store_wait(0)  # the last tile's dK may still be in the outbox

    if HELD:
        partition_barrier()
    else:  # the other warpgroup awaits it in its turn
        _announce_ds(space, count)
    if not FIRST:
        dq = _start_dq(slot(space.ds, count - 1), keys, GROUP, HELD)
    dv = issue_accumulate(p, dout, dv)
    dk = issue_accumulate(ds_operand, q, dk)
    if LATE and not FIRST:
        mbarrier.arrive(slot(blocks.barriers.empty, count - 1))
    if HELD:
        _announce_ds(space, count)

    if not FIRST:
        stage_dq(warpgroup_mma_wait(len(dv) + len(dk), deps=[dq]), space.staging, GROUP)
    sums = warpgroup_mma_wait(0, deps=dk + dv + [p, ds_operand])
    if not LATE:
        consumer_release(blocks.barriers, count)
    return sums[: len(dk)], sums[len(dk) : -2]


@gluon.jit
def _consumer(
    pipelines: Pipelines, space: Workspace, call: Call, DIMS: gl.constexpr, GROUP: gl.constexpr, DQ_ORDER: gl.constexpr
) -> None:
    BOX: gl.constexpr = pipelines.k.buffers.shape[-1]
    HELD: gl.constexpr = BOX == HELD_DIM
    if not HELD and GROUP == 1:
        pair_barrier("arrive", 0)
    tiles, count, masks = 0, 0, 0
    tile = receive_tile(pipelines.tiles, tiles, call)
    while tile.number >= 0:
        loop = plan_query_loop(tile, call, KEYS, DQ_ORDER)
        held = _take_keys(pipelines, tiles, DIMS, GROUP)
        index, head = loop.start, loop.first_head
        entry = uniform_block_at(index, loop.iterator, call)
        zeros = zero_splits(DIMS.keys, BOX), zero_splits(DIMS.values, BOX)
        step = Step(tile.seq, head, entry, count, masks)
        dk, dv = _step(zeros, held, step, loop, pipelines, space, call, DIMS, GROUP, True)
        masks += entry.partial.to(gl.int32)
        for _ in range((loop.iterator.block_range.stop - loop.iterator.block_range.first) * loop.heads - 1):
            wraps = head == loop.first_head + loop.heads - 1
            index, head = gl.where(wraps, index + loop.direction, index), gl.where(wraps, loop.first_head, head + 1)
            count += 1
            entry = uniform_block_at(index, loop.iterator, call)
            step = Step(tile.seq, head, entry, count, masks)
            dk, dv = _step((dk, dv), held, step, loop, pipelines, space, call, DIMS, GROUP, False)
            masks += entry.partial.to(gl.int32)

        if _releases_late(BOX, pipelines.queries.lse_log2.shape[0]):
            consumer_release(pipelines.queries.barriers, count)
        if not HELD:
            consumer_release(pipelines.v.barriers, tiles)
        await_phase(space.ds_full, count)
        dq = _start_dq(slot(space.ds, count), _operands(held, pipelines, count, DIMS, GROUP), GROUP, HELD)
        dq = warpgroup_mma_wait(0, deps=[dq])
        if not HELD:
            consumer_release(pipelines.k.barriers, tiles)
        await_staging(space.staging, count)
        stage_dq(dq, space.staging, GROUP)
        await_staging(space.staging, count + 1)
        coords = key_block(space.gradients.dk, tile.seq, tile.head, loop.col + GROUP * ROWS)
        buffer = reinterpret(space.staging.buffer, space.gradients.dk)
        store_splits(
            [apply_keep_scale(part, call.dropout) for part in dv], DIMS.values, buffer, space.gradients.dv, coords
        )
        store_splits([part * call.scaling.scale for part in dk], DIMS.keys, buffer, space.gradients.dk, coords)
        count += 1
        tiles += 1
        tile = receive_tile(pipelines.tiles, tiles, call)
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
    blocks = QueryBlocks(
        barriers,
        make_box_pipeline(barriers, q_desc, DIMS.keys),
        make_box_pipeline(barriers, dout_desc, DIMS.values),
        make_buffers(lse_desc, STAGES),
        make_buffers(delta_desc, STAGES),
        None if score_base_desc is None else make_buffers(score_base_desc, STAGES),
    )
    mask = None if mask_desc is None else make_pipeline(mask_desc, MASK_STAGES, 2)
    queue = make_tile_queue(call, 4)
    pipelines = Pipelines(queue, make_pipeline(k_desc, 1, 2), make_pipeline(v_desc, 1, 2), blocks, mask)
    ds = gl.allocate_shared_memory(q_desc.dtype, [3, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    ds_full, outgoing = make_barriers(3, 2), make_buffers(dq_accum_desc, 2)
    first = Workspace(ds, ds_full, Staging(outgoing.index(0), make_barriers(1, 1)), gradients)
    second = Workspace(ds, ds_full, Staging(outgoing.index(1), make_barriers(1, 1)), gradients)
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
