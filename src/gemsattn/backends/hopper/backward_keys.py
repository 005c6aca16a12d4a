"""dK and dV alone, for a backward in two passes: at head dims beyond 128, or where dQ must be summed in order.

At dim 256 either gradient of 64 keys takes half of a warpgroup's registers. So both warpgroups work on the same keys:
one forms the weights and sums dV, and hands the weights to the other, which forms dP and sums dK. Each has two
products a step, and does its arithmetic under one of the other's.
"""

from ..common.call import Call
from ..common.dropout import drop, rescaled
from ..common.score_mod import through_cap
from ..common.seqlen_info import Corner
from ..common.softmax import recompute_weights, score_gradient
from .backward_producer import (
    QUERIES,
    Channels,
    Order,
    QueryBlocks,
    Sources,
    Step,
    Walk,
    finish_scores,
    plan_walk,
    producer,
)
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
    empty_pieces,
    make_panels,
    peek_pieces,
    pieces_at,
    pieces_of,
    start_scores,
    start_sums,
    write_pieces,
)
from .pipeline import ROWS, Channel, acquire, await_phase, make_buffers, make_ring, operand_layout, peek, release, slot
from .ptx import fast_tanh
from .scores import keeps, uniform_visit
from .tile_queue import make_tile_queue, receive_tile
from .tma_coordinates import key_block

ANY_ORDER = gl.constexpr(Order())


@gluon.jit
def _weights(
    product: gl.tensor, corner: Corner, step: Step, walk: Walk, channels: Channels, handover: Channel, call: Call
) -> gl.tensor:
    scores = finish_scores(product, corner, step, walk, channels, call, 0)
    shift = slot(channels.queries.shift, step.count).load(gl.SliceLayout(0, product.type.layout))
    weights = recompute_weights(scores, shift[None, :], call.scaling, step.visit.partial)
    full = acquire(handover.ring, step.count)
    slot(handover.buffers, step.count).store(through_cap(weights, product, call.scaling, fast_tanh))
    partition_barrier()
    mbarrier.arrive(full)
    if call.dropout is not None:
        weights = drop(weights, keeps(weights, corner, call, True))
    return weights


@gluon.jit
def _score_gradient(
    dp: gl.tensor, corner: Corner, step: Step, channels: Channels, handover: Channel, call: Call
) -> gl.tensor:
    if call.dropout is not None:
        dp = drop(dp, keeps(dp, corner, call, True)) * call.dropout.rescale
    delta = slot(channels.queries.delta, step.count).load(gl.SliceLayout(0, dp.type.layout))
    weights = peek(handover, step.count).load(dp.type.layout)
    release(handover.ring, step.count)
    return score_gradient(weights, dp, delta[None, :])


@gluon.jit
def _step(
    sums: gl.tuple,
    own: Channel,
    step: Step,
    walk: Walk,
    channels: Channels,
    handover: Channel,
    call: Call,
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    SUMS_DV: gl.constexpr,
) -> gl.tuple:
    blocks, count = channels.queries, step.count
    first, second = (blocks.q, blocks.dout) if SUMS_DV else (blocks.dout, blocks.q)
    # The sign of `count` is 0. Indexing by it keeps the matrix descriptors from being hoisted into registers.
    product = start_scores(pieces_at(own.buffers, count >> 31, DEPTH), peek_pieces(first, count, DEPTH))
    product = warpgroup_mma_wait(0, deps=[product])
    corner = Corner(step.seq, step.head, step.visit.block * QUERIES, walk.col)
    if SUMS_DV:
        left = _weights(product, corner, step, walk, channels, handover, call)
    else:
        left = _score_gradient(product, corner, step, channels, handover, call)
    left = gl.convert_layout(left.to(own.buffers.dtype), operand_layout(sums[0].shape[1]))
    results = warpgroup_mma_wait(0, deps=start_sums(left, pieces_of(second, count, WIDTH), sums) + [left])
    release(blocks.ring, count)
    return results[:-1]


@gluon.jit
def _consumer(
    channels: Channels,
    handover: Channel,
    desc: Descriptor,
    buffer: Shared,
    call: Call,
    DIMS: gl.constexpr,
    SUMS_DV: gl.constexpr,
) -> None:
    own = channels.k if SUMS_DV else channels.v
    DEPTH: gl.constexpr = DIMS.keys if SUMS_DV else DIMS.values
    WIDTH: gl.constexpr = DIMS.values if SUMS_DV else DIMS.keys
    tiles, count = 0, 0
    tile = receive_tile(channels.tiles, tiles, call)
    while tile.number >= 0:
        walk = plan_walk(tile, call, ROWS, ANY_ORDER)
        sums = empty_pieces(WIDTH, buffer.shape[-1])
        await_phase(own.ring.full, tiles)
        for index in range(walk.route.span.stop - walk.route.span.first):
            visit = uniform_visit(walk.start + index * walk.direction, walk.route, call)
            for head in range(walk.first_head, walk.first_head + walk.heads):
                step = Step(tile.seq, head, visit, count, None)
                sums = _step(sums, own, step, walk, channels, handover, call, DEPTH, WIDTH, SUMS_DV)
                count += 1
        release(own.ring, tiles)
        gradient = [rescaled(part, call.dropout) if SUMS_DV else part * call.scaling.scale for part in sums]
        write_pieces(gradient, WIDTH, buffer, desc, key_block(desc, tile.seq, tile.head, walk.col))
        tiles += 1
        tile = receive_tile(channels.tiles, tiles, call)
    tma_store_wait(0)


@gluon.jit
def hopper_backward_keys(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    dout_desc: Descriptor,
    shift_desc: Descriptor,
    delta_desc: Descriptor,
    dk_desc: Descriptor,
    dv_desc: Descriptor,
    tile_counter: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    sources = Sources(q_desc, k_desc, v_desc, dout_desc, shift_desc, delta_desc, None, None)
    ring = make_ring(STAGES, 2)
    q, dout = make_panels(ring, q_desc, DIMS.keys), make_panels(ring, dout_desc, DIMS.values)
    blocks = QueryBlocks(ring, q, dout, make_buffers(shift_desc, STAGES), make_buffers(delta_desc, STAGES), None)
    k, v = make_panels(make_ring(1, 1), k_desc, DIMS.keys), make_panels(make_ring(1, 1), v_desc, DIMS.values)
    channels = Channels(make_tile_queue(call, 2), k, v, blocks, None)
    weights = gl.allocate_shared_memory(gl.float32, [1, ROWS, QUERIES], gl.NVMMASharedLayout(128, 32))
    handover, staging = Channel(make_ring(1, 1), weights), make_buffers(dk_desc, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (channels, handover, dv_desc, staging.index(0), call, DIMS, gl.constexpr(True))),
            (_consumer, (channels, handover, dk_desc, staging.index(1), call, DIMS, gl.constexpr(False))),
            (producer, (sources, channels, tile_counter, padded_len, call, ANY_ORDER)),
        ],
        [4, 1],
        [232, 40],
    )
