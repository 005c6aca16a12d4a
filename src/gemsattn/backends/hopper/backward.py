"""A persistent, warp-specialised backward in one pass: five matrix products a step.

A tile is 128 keys, 64 a warpgroup, and walks over the query blocks of every head that shares it. dK and dV stay
in registers. dS goes through shared memory, so that each warpgroup can form half of dQ over all 128 keys, for
`adding`. dQ trails by one step, so the warpgroups may drift apart and hide each other's softmax.

At head dim 128 shared memory's bandwidth is the limit, and the warpgroups take turns at their scores and weights, or
they would fall into step and idle together. At 64 there are registers to spare, so K, V and K.T are HELD in them for a
whole tile, and dQ is formed transposed, because only a product's left operand can come from registers. There the limit
is the chain of a warpgroup's own waits, which turns would lengthen.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.dropout import drop, rescaled
from ..common.score_mod import through_cap
from ..common.seqlen_info import Corner
from ..common.softmax import recompute_weights, score_gradient
from .backward_producer import QUERIES, Channels, QueryBlocks, Sources, Step, Walk, finish_scores, plan_walk, producer
from .dq_reduction import Outbox, adder, await_outbox, hand_over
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
from .head_dim_splits import empty_pieces, make_panels, pieces_at, pieces_of, start_scores, start_sums, write_pieces
from .pipeline import (
    ROWS,
    accumulator_layout,
    await_phase,
    make_barriers,
    make_buffers,
    make_channel,
    make_ring,
    matrix,
    operand_layout,
    release,
    slot,
    start_product,
)
from .ptx import fast_tanh, pair_barrier
from .scores import keeps, uniform_visit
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
    outbox: Outbox
    gradients: Gradients


class Keys(NamedTuple):
    """A warpgroup's operands for a whole tile."""

    k: gl.tuple
    v: gl.tuple
    k_for_dq: Shared


@gluon.jit
def _take_keys(channels: Channels, tiles: gl.tensor, DIMS: gl.constexpr, GROUP: gl.constexpr) -> Keys:
    """Wait for a tile's keys. Only those held in registers are returned."""
    await_phase(channels.v.ring.full, tiles)
    await_phase(channels.k.ring.full, tiles)
    all_k = matrix(channels.k.buffers.index(0))
    keys = Keys(pieces_of(channels.k, tiles, DIMS.keys), pieces_of(channels.v, tiles, DIMS.values), all_k)
    if all_k.shape[1] == HELD_DIM:
        keys = Keys(
            [piece.slice(GROUP * ROWS, ROWS).load(operand_layout(QUERIES)) for piece in keys.k],
            [piece.slice(GROUP * ROWS, ROWS).load(operand_layout(QUERIES)) for piece in keys.v],
            all_k.permute([1, 0]).load(operand_layout(QUERIES // 2)),
        )
        fence_async_shared()  # or TMA may overwrite what those loads have yet to read
        release(channels.v.ring, tiles)
        release(channels.k.ring, tiles)
    return keys


@gluon.jit
def _operands(held: Keys, channels: Channels, count: gl.tensor, DIMS: gl.constexpr, GROUP: gl.constexpr) -> Keys:
    keys = held
    if channels.k.buffers.shape[-1] != HELD_DIM:
        # The sign of `count` is 0. Indexing by it keeps the compiler from hoisting 24 matrix descriptors out of
        # the loop, where they would spill.
        all_k = pieces_at(channels.k.buffers, count >> 31, DIMS.keys)
        all_v = pieces_at(channels.v.buffers, count >> 31, DIMS.values)
        HALF: gl.constexpr = channels.k.buffers.shape[-1] // 2
        keys = Keys(
            [piece.slice(GROUP * ROWS, ROWS) for piece in all_k],
            [piece.slice(GROUP * ROWS, ROWS) for piece in all_v],
            all_k[0].slice(GROUP * HALF, HALF, 1) if len(all_k) == 1 else all_k[GROUP],
        )
    return keys


@gluon.jit
def _start_dq(ds: Shared, keys: Keys, GROUP: gl.constexpr, HELD: gl.constexpr) -> gl.tensor:
    """A warpgroup's part of dQ: half of the queries, transposed, if the keys are held; else some of the columns."""
    if HELD:
        dq = start_product(keys.k_for_dq, ds.slice(GROUP * (QUERIES // 2), QUERIES // 2, 1))
    else:
        dq = start_product(ds.permute([1, 0]), keys.k_for_dq)
    return dq


@gluon.jit
def _announce_ds(space: Workspace, count: gl.tensor) -> None:
    fence_async_shared()
    partition_barrier()
    mbarrier.arrive(slot(space.ds_full, count))


@gluon.constexpr_function
def _releases_late(panel: int, stages: int) -> bool:
    """With a stage to spare, a query block is released in the next step, behind a barrier that is needed anyway."""
    return panel == HELD_DIM.value and stages > 2


@gluon.jit
def _step(
    accumulators: gl.tuple,
    held: Keys,
    step: Step,
    walk: Walk,
    channels: Channels,
    space: Workspace,
    call: Call,
    DIMS: gl.constexpr,
    GROUP: gl.constexpr,
    FIRST: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """dK and dV of one query block, and dQ of the one before, unless this is a tile's FIRST."""
    dk, dv = accumulators
    count = step.count
    HELD: gl.constexpr = channels.k.buffers.shape[-1] == HELD_DIM
    LATE: gl.constexpr = _releases_late(channels.k.buffers.shape[-1], channels.queries.shift.shape[0])
    LAYOUT: gl.constexpr = accumulator_layout(QUERIES)
    OPERAND: gl.constexpr = operand_layout(dk[0].shape[1])
    DTYPE: gl.constexpr = channels.k.buffers.dtype
    blocks, keys = channels.queries, _operands(held, channels, count, DIMS, GROUP)
    await_phase(blocks.ring.full, count)
    q, dout = pieces_of(blocks.q, count, DIMS.keys), pieces_of(blocks.dout, count, DIMS.values)
    if not HELD:
        pair_barrier("sync", GROUP)
    scores = start_scores(keys.k, q)
    dp = start_scores(keys.v, dout)
    if not FIRST:  # these waits hide under the products
        await_outbox(space.outbox, count - 1)
        await_phase(space.ds_full, count - 1)

    if HELD:  # one wait for both, so that the arithmetic of dS hides between the exponentials
        shift = slot(blocks.shift, count).load(gl.SliceLayout(0, LAYOUT))
        product, dp = warpgroup_mma_wait(0, deps=[scores, dp])
    else:
        product = warpgroup_mma_wait(len(dout), deps=[scores])
    corner = Corner(step.seq, step.head, step.visit.block * QUERIES, walk.col + GROUP * ROWS)
    scores = finish_scores(product, corner, step, walk, channels, call, GROUP)
    if not HELD:
        shift = slot(blocks.shift, count).load(gl.SliceLayout(0, LAYOUT))
    weights = recompute_weights(scores, shift[None, :], call.scaling, step.visit.partial)
    if not HELD:
        pair_barrier("arrive", 1 - GROUP)
    used, delta = weights, slot(blocks.delta, count).load(gl.SliceLayout(0, LAYOUT))
    if not HELD:
        dp = warpgroup_mma_wait(0, deps=[dp])
    if call.dropout is not None:
        keep = keeps(weights, corner, call, True)
        used, dp = drop(weights, keep), drop(dp, keep) * call.dropout.rescale
    ds = score_gradient(through_cap(weights, product, call.scaling, fast_tanh), dp, delta[None, :]).to(DTYPE)
    weights, ds_operand = gl.convert_layout(used.to(DTYPE), OPERAND), gl.convert_layout(ds, OPERAND)
    slot(space.ds, count).slice(GROUP * ROWS, ROWS).store(ds)
    if FIRST:
        tma_store_wait(0)  # the last tile's dK may still be in the outbox

    if HELD:
        partition_barrier()
    else:  # the other warpgroup awaits it in its turn
        _announce_ds(space, count)
    if not FIRST:
        dq = _start_dq(slot(space.ds, count - 1), keys, GROUP, HELD)
    dv = start_sums(weights, dout, dv)
    dk = start_sums(ds_operand, q, dk)
    if LATE and not FIRST:
        mbarrier.arrive(slot(blocks.ring.empty, count - 1))
    if HELD:
        _announce_ds(space, count)

    if not FIRST:
        hand_over(warpgroup_mma_wait(len(dv) + len(dk), deps=[dq]), space.outbox, GROUP)
    sums = warpgroup_mma_wait(0, deps=dk + dv + [weights, ds_operand])
    if not LATE:
        release(blocks.ring, count)
    return sums[: len(dk)], sums[len(dk) : -2]


@gluon.jit
def _consumer(
    channels: Channels, space: Workspace, call: Call, DIMS: gl.constexpr, GROUP: gl.constexpr, ORDER: gl.constexpr
) -> None:
    PANEL: gl.constexpr = channels.k.buffers.shape[-1]
    HELD: gl.constexpr = PANEL == HELD_DIM
    if not HELD and GROUP == 1:
        pair_barrier("arrive", 0)
    tiles, count, masks = 0, 0, 0
    tile = receive_tile(channels.tiles, tiles, call)
    while tile.number >= 0:
        walk = plan_walk(tile, call, KEYS, ORDER)
        held = _take_keys(channels, tiles, DIMS, GROUP)
        index, head = walk.start, walk.first_head
        visit = uniform_visit(index, walk.route, call)
        zeros = empty_pieces(DIMS.keys, PANEL), empty_pieces(DIMS.values, PANEL)
        step = Step(tile.seq, head, visit, count, masks)
        dk, dv = _step(zeros, held, step, walk, channels, space, call, DIMS, GROUP, True)
        masks += visit.partial.to(gl.int32)
        for _ in range((walk.route.span.stop - walk.route.span.first) * walk.heads - 1):
            wraps = head == walk.first_head + walk.heads - 1
            index, head = gl.where(wraps, index + walk.direction, index), gl.where(wraps, walk.first_head, head + 1)
            count += 1
            visit = uniform_visit(index, walk.route, call)
            step = Step(tile.seq, head, visit, count, masks)
            dk, dv = _step((dk, dv), held, step, walk, channels, space, call, DIMS, GROUP, False)
            masks += visit.partial.to(gl.int32)

        if _releases_late(PANEL, channels.queries.shift.shape[0]):
            release(channels.queries.ring, count)
        if not HELD:
            release(channels.v.ring, tiles)
        await_phase(space.ds_full, count)
        dq = _start_dq(slot(space.ds, count), _operands(held, channels, count, DIMS, GROUP), GROUP, HELD)
        dq = warpgroup_mma_wait(0, deps=[dq])
        if not HELD:
            release(channels.k.ring, tiles)
        await_outbox(space.outbox, count)
        hand_over(dq, space.outbox, GROUP)
        await_outbox(space.outbox, count + 1)
        coords = key_block(space.gradients.dk, tile.seq, tile.head, walk.col + GROUP * ROWS)
        buffer = reinterpret(space.outbox.buffer, space.gradients.dk)
        write_pieces([rescaled(part, call.dropout) for part in dv], DIMS.values, buffer, space.gradients.dv, coords)
        write_pieces([part * call.scaling.scale for part in dk], DIMS.keys, buffer, space.gradients.dk, coords)
        count += 1
        tiles += 1
        tile = receive_tile(channels.tiles, tiles, call)
    tma_store_wait(0)


@gluon.jit
def hopper_backward(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    dout_desc: Descriptor,
    shift_desc: Descriptor,
    delta_desc: Descriptor,
    origin_desc: Descriptor,
    mask_desc: Descriptor,
    dq_sum_desc: Descriptor,
    dk_desc: Descriptor,
    dv_desc: Descriptor,
    counters: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    STAGES: gl.constexpr,
    MASK_STAGES: gl.constexpr,
    ORDER: gl.constexpr,
) -> None:
    sources = Sources(q_desc, k_desc, v_desc, dout_desc, shift_desc, delta_desc, origin_desc, mask_desc)
    gradients = Gradients(dk_desc, dv_desc)
    ring = make_ring(STAGES, 2)
    blocks = QueryBlocks(
        ring,
        make_panels(ring, q_desc, DIMS.keys),
        make_panels(ring, dout_desc, DIMS.values),
        make_buffers(shift_desc, STAGES),
        make_buffers(delta_desc, STAGES),
        None if origin_desc is None else make_buffers(origin_desc, STAGES),
    )
    mask = None if mask_desc is None else make_channel(mask_desc, MASK_STAGES, 2)
    queue = make_tile_queue(call, 4)
    channels = Channels(queue, make_channel(k_desc, 1, 2), make_channel(v_desc, 1, 2), blocks, mask)
    ds = gl.allocate_shared_memory(q_desc.dtype, [3, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    ds_full, outgoing = make_barriers(3, 2), make_buffers(dq_sum_desc, 2)
    first = Workspace(ds, ds_full, Outbox(outgoing.index(0), make_barriers(1, 1)), gradients)
    second = Workspace(ds, ds_full, Outbox(outgoing.index(1), make_barriers(1, 1)), gradients)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (channels, first, call, DIMS, gl.constexpr(0), ORDER)),
            (_consumer, (channels, second, call, DIMS, gl.constexpr(1), ORDER)),
            (producer, (sources, channels, counters, padded_len, call, ORDER)),
            (adder, (queue, first.outbox, dq_sum_desc, counters, padded_len, call, KEYS, gl.constexpr(0), ORDER)),
            (adder, (queue, second.outbox, dq_sum_desc, counters, padded_len, call, KEYS, gl.constexpr(1), ORDER)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )
