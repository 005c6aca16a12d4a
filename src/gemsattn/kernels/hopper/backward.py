"""A persistent, warp-specialised backward in one pass: five matrix products a step.

A tile is 128 keys, 64 a warpgroup, and walks over the query blocks of every head that shares it. dK and dV stay
in registers. dS goes through shared memory, so that each warpgroup can form half of dQ over all 128 keys; TMA
adds that to a float32 accumulator, in an order that varies from run to run. dQ trails by one step, so the
warpgroups may drift apart and hide each other's softmax.
"""

from typing import NamedTuple

from ..common.masking import Span, mask_by_key, needs_mask, query_span
from ..common.sequences import Place
from ..common.softmax import prescaled, recompute_weights, score_gradient
from .forward import Call
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    reinterpret,
    tma_load,
    tma_reduce_add,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from .pipeline import (
    ROWS,
    Channel,
    Ring,
    accumulator_layout,
    acquire,
    announce_tile,
    await_phase,
    claim_tile,
    empty_accumulator,
    make_barriers,
    make_buffers,
    make_channel,
    make_ring,
    make_tile_queue,
    matrix,
    operand_layout,
    peek,
    push,
    receive_tile,
    release,
    slot,
    start_product,
)

KEYS = gl.constexpr(128)


class Sources(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    dout: Descriptor
    shift: Descriptor
    delta: Descriptor


class Gradients(NamedTuple):
    dq_sum: Descriptor
    dk: Descriptor
    dv: Descriptor


class QueryBlocks(NamedTuple):
    """All that a step loads, behind one barrier."""

    ring: Ring
    q: Shared
    dout: Shared
    shift: Shared
    delta: Shared


class Exchange(NamedTuple):
    """dS of three steps. A warpgroup awaits the last step's before it writes its own, so three are enough."""

    full: Shared
    buffers: Shared


class Channels(NamedTuple):
    tiles: Channel
    k: Channel
    v: Channel
    queries: QueryBlocks


class Keys(NamedTuple):
    """A warpgroup's operands for a whole tile, in registers where they fit, else in shared memory."""

    k: Shared
    v: Shared
    k_for_dq: Shared


class Walk(NamedTuple):
    """Where a tile's steps go: every query block of `span`, for each of `heads` query heads in turn."""

    col: gl.tensor
    span: Span
    first_head: gl.tensor
    heads: gl.tensor


@gluon.jit
def _plan_walk(place: Place, call: Call, BLOCK_M: gl.constexpr) -> Walk:
    heads = call.sizes.heads // call.schedule.heads
    col = place.rank * KEYS
    return Walk(col, query_span(col, call.band, call.sizes, BLOCK_M, KEYS), place.head * heads, heads)


@gluon.jit
def _push_queries(
    blocks: QueryBlocks, count: gl.tensor, sources: Sources, coords: gl.tuple, flat_row: gl.tensor
) -> None:
    full = acquire(blocks.ring, count)
    mbarrier.expect(full, 2 * (sources.q.block_type.nbytes + sources.shift.block_type.nbytes))
    tma_load(sources.q, coords, full, slot(blocks.q, count))
    tma_load(sources.dout, coords, full, slot(blocks.dout, count))
    tma_load(sources.shift, [flat_row], full, slot(blocks.shift, count))
    tma_load(sources.delta, [flat_row], full, slot(blocks.delta, count))


@gluon.jit
def _producer(sources: Sources, channels: Channels, counter: gl.tensor, padded_len: gl.tensor, call: Call) -> None:
    BLOCK_M: gl.constexpr = sources.q.block_shape[2]
    tiles, count = 0, 0
    place = announce_tile(channels.tiles, tiles, gl.program_id(0), call.schedule)
    while place.rank >= 0:
        walk = _plan_walk(place, call, BLOCK_M)
        first_count = count
        for block in range(walk.span.first, walk.span.stop):
            for head in range(walk.first_head, walk.first_head + walk.heads):
                flat_row = (place.batch * call.sizes.heads + head) * padded_len + block * BLOCK_M
                _push_queries(channels.queries, count, sources, [place.batch, head, block * BLOCK_M, 0], flat_row)
                if count == first_count:  # in the order in which the last tile frees the buffers
                    push(channels.v, tiles, sources.v, [place.batch, head // call.sizes.group, walk.col, 0])
                    push(channels.k, tiles, sources.k, [place.batch, head // call.sizes.group, walk.col, 0])
                count += 1
        tiles += 1
        place = announce_tile(channels.tiles, tiles, claim_tile(counter), call.schedule)


@gluon.jit
def _keys_in_shared(channels: Channels, tiles: gl.tensor, count: gl.tensor, GROUP: gl.constexpr) -> Keys:
    # The sign of `count` is 0. Adding it keeps the compiler from hoisting 24 matrix descriptors out of the loop,
    # where they would spill.
    index = tiles % channels.k.buffers.shape[0] + (count >> 31)
    all_k, all_v = matrix(channels.k.buffers.index(index)), matrix(channels.v.buffers.index(index))
    HALF: gl.constexpr = all_k.shape[1] // 2
    if channels.queries.q.shape[3] == ROWS:
        k_for_dq = all_k.slice(GROUP * HALF, HALF, 1)
    else:
        k_for_dq = all_k
    return Keys(all_k.slice(GROUP * ROWS, ROWS), all_v.slice(GROUP * ROWS, ROWS), k_for_dq)


@gluon.jit
def _take_keys(channels: Channels, tiles: gl.tensor, GROUP: gl.constexpr, X: gl.constexpr) -> Keys:
    BLOCK_M: gl.constexpr = channels.queries.q.shape[3]
    v = peek(channels.v, tiles).slice(GROUP * ROWS, ROWS)
    all_k = peek(channels.k, tiles)
    k = all_k.slice(GROUP * ROWS, ROWS)
    if X & 1:
        k, v = k.load(operand_layout(BLOCK_M)), v.load(operand_layout(BLOCK_M))
    if X & 2:
        all_k = all_k.permute([1, 0]).load(operand_layout(BLOCK_M // 2))
    return Keys(k, v, all_k)


@gluon.jit
def _mix(
    held: Keys, channels: Channels, tiles: gl.tensor, count: gl.tensor, GROUP: gl.constexpr, X: gl.constexpr
) -> Keys:
    s = _keys_in_shared(channels, tiles, count, GROUP)
    return Keys(held.k if X & 1 else s.k, held.v if X & 1 else s.v, held.k_for_dq if X & 2 else s.k_for_dq)


@gluon.jit
def _start_dq(ds: Shared, keys: Keys, GROUP: gl.constexpr, X: gl.constexpr) -> gl.tensor:
    """This warpgroup's half of dQ."""
    HALF: gl.constexpr = ds.shape[1] // 2
    if X & 2:
        dq = start_product(keys.k_for_dq, ds.slice(GROUP * HALF, HALF, 1))
    elif ds.shape[1] == ROWS:
        dq = start_product(ds.permute([1, 0]), keys.k_for_dq)
    else:
        dq = start_product(ds.slice(GROUP * HALF, HALF, 1).permute([1, 0]), keys.k_for_dq)
    return dq


@gluon.jit
def _stage(buffer: Shared, tile: gl.tensor) -> None:
    """Hand a tile to TMA through a buffer that the last copy may still be reading."""
    tma_store_wait(0)
    partition_barrier()
    buffer.store(tile)
    fence_async_shared()
    partition_barrier()


@gluon.jit
def _add_dq(
    dq: gl.tensor,
    desc: Descriptor,
    staging: Shared,
    flat_row: gl.tensor,
    BLOCK_M: gl.constexpr,
    GROUP: gl.constexpr,
    X: gl.constexpr,
) -> None:
    if X & 2:
        _stage(staging.permute([1, 0]), dq)
    else:
        _stage(staging, dq)
    if staging.shape[0] == BLOCK_M:
        tma_reduce_add(desc, [flat_row, GROUP * staging.shape[1]], staging)
    else:
        tma_reduce_add(desc, [flat_row + GROUP * staging.shape[0], 0], staging)


@gluon.jit
def _step(
    dk: gl.tensor,
    dv: gl.tensor,
    keys: Keys,
    block: gl.tensor,
    walk: Walk,
    count: gl.tensor,
    last_flat_row: gl.tensor,
    blocks: QueryBlocks,
    exchange: Exchange,
    dq_desc: Descriptor,
    staging: Shared,
    call: Call,
    GROUP: gl.constexpr,
    X: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """dK and dV of one query block, and dQ of the one at `last_flat_row`, which is `None` in a tile's first step."""
    BLOCK_M: gl.constexpr = blocks.q.shape[3]
    LAYOUT: gl.constexpr = accumulator_layout(BLOCK_M)
    OPERAND: gl.constexpr = operand_layout(dk.shape[1])
    await_phase(blocks.ring.full, count)
    q, dout = matrix(slot(blocks.q, count)), matrix(slot(blocks.dout, count))
    scores = start_product(keys.k, q.permute([1, 0]))
    dp = start_product(keys.v, dout.permute([1, 0]))
    if not X & 4:
        shift = slot(blocks.shift, count).load(gl.SliceLayout(0, LAYOUT))
    scores = prescaled(warpgroup_mma_wait(1, deps=[scores]), call.scaling)
    if needs_mask(block, walk.span):
        own_keys = walk.col + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        offsets = gl.arange(0, BLOCK_M, gl.SliceLayout(0, LAYOUT))
        scores = mask_by_key(scores, own_keys, block * BLOCK_M, offsets, call.band, call.sizes)
    if X & 4:
        shift = slot(blocks.shift, count).load(gl.SliceLayout(0, LAYOUT))
    weights = recompute_weights(scores, shift[None, :], call.scaling)
    if last_flat_row is not None:
        await_phase(exchange.full, count - 1)
    delta = slot(blocks.delta, count).load(gl.SliceLayout(0, LAYOUT))
    dp = warpgroup_mma_wait(0, deps=[dp])
    if X & 8 and last_flat_row is not None:
        dq = _start_dq(slot(exchange.buffers, count - 1), keys, GROUP, X)
    ds = score_gradient(weights, dp, delta[None, :]).to(q.dtype)
    weights = gl.convert_layout(weights.to(q.dtype), OPERAND)
    ds_operand = gl.convert_layout(ds, OPERAND)
    if X & 16:
        slot(exchange.buffers, count).slice(GROUP * ROWS, ROWS).store(ds)
    if not X & 8 and last_flat_row is not None:
        dq = _start_dq(slot(exchange.buffers, count - 1), keys, GROUP, X)
    if not X & 16:
        slot(exchange.buffers, count).slice(GROUP * ROWS, ROWS).store(ds)
    dv = warpgroup_mma(weights, dout, dv, is_async=True)
    dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
    fence_async_shared()
    partition_barrier()
    mbarrier.arrive(slot(exchange.full, count))
    if last_flat_row is not None:
        _add_dq(warpgroup_mma_wait(2, deps=[dq]), dq_desc, staging, last_flat_row, BLOCK_M, GROUP, X)
    dk, dv, weights, ds_operand = warpgroup_mma_wait(0, deps=[dk, dv, weights, ds_operand])
    release(blocks.ring, count)
    return dk, dv


@gluon.jit
def _write(tile: gl.tensor, desc: Descriptor, staging: Shared, coords: gl.tuple) -> None:
    buffer = reinterpret(staging, desc)
    _stage(matrix(buffer), tile.to(desc.dtype))
    tma_store(desc, coords, buffer)


@gluon.jit
def _consumer(
    channels: Channels,
    exchange: Exchange,
    gradients: Gradients,
    staging: Shared,
    padded_len: gl.tensor,
    call: Call,
    GROUP: gl.constexpr,
    X: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = channels.queries.q.shape[3]
    DIM: gl.constexpr = channels.queries.q.shape[4]
    tiles, count = 0, 0
    place = receive_tile(channels.tiles, tiles)
    while place.rank >= 0:
        walk = _plan_walk(place, call, BLOCK_M)
        keys = _take_keys(channels, tiles, GROUP, X)
        if X & 1:
            release(channels.v.ring, tiles)
        if X & 3 == 3:
            release(channels.k.ring, tiles)
        zeros = empty_accumulator(DIM)
        block, member = walk.span.first, 0
        first_flat_row = (place.batch * call.sizes.heads + walk.first_head) * padded_len
        dk, dv = _step(
            zeros,
            zeros,
            _mix(keys, channels, tiles, count, GROUP, X),
            block,
            walk,
            count,
            None,
            channels.queries,
            exchange,
            gradients.dq_sum,
            staging,
            call,
            GROUP,
            X,
        )
        for _ in range((walk.span.stop - walk.span.first) * walk.heads - 1):
            flat_row = first_flat_row + member * padded_len + block * BLOCK_M
            wraps = member == walk.heads - 1
            block, member = block + wraps.to(gl.int32), gl.where(wraps, 0, member + 1)
            count += 1
            dk, dv = _step(
                dk,
                dv,
                _mix(keys, channels, tiles, count, GROUP, X),
                block,
                walk,
                count,
                flat_row,
                channels.queries,
                exchange,
                gradients.dq_sum,
                staging,
                call,
                GROUP,
                X,
            )
        if not X & 1:
            release(channels.v.ring, tiles)

        coords = [place.batch, place.head, walk.col + GROUP * ROWS, 0]
        if X & 32:
            _write(dv, gradients.dv, staging, coords)
        await_phase(exchange.full, count)
        dq = warpgroup_mma_wait(
            0, deps=[_start_dq(slot(exchange.buffers, count), _mix(keys, channels, tiles, count, GROUP, X), GROUP, X)]
        )
        if X & 3 != 3:
            release(channels.k.ring, tiles)
        _add_dq(
            dq, gradients.dq_sum, staging, first_flat_row + member * padded_len + block * BLOCK_M, BLOCK_M, GROUP, X
        )
        if not X & 32:
            _write(dv, gradients.dv, staging, coords)
        _write(dk * call.scaling.scale, gradients.dk, staging, coords)
        count += 1
        tiles += 1
        place = receive_tile(channels.tiles, tiles)
    tma_store_wait(0)


@gluon.jit
def hopper_backward(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    dout_desc: Descriptor,
    shift_desc: Descriptor,
    delta_desc: Descriptor,
    dq_sum_desc: Descriptor,
    dk_desc: Descriptor,
    dv_desc: Descriptor,
    tile_counter: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    STAGES: gl.constexpr,
    X: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = q_desc.block_shape[2]
    KEY_STAGES: gl.constexpr = 2 if q_desc.block_shape[3] == 64 and BLOCK_M == 64 and X & 3 != 3 else 1
    sources = Sources(q_desc, k_desc, v_desc, dout_desc, shift_desc, delta_desc)
    gradients = Gradients(dq_sum_desc, dk_desc, dv_desc)
    blocks = QueryBlocks(
        make_ring(STAGES, 2),
        make_buffers(q_desc, STAGES),
        make_buffers(dout_desc, STAGES),
        make_buffers(shift_desc, STAGES),
        make_buffers(delta_desc, STAGES),
    )
    channels = Channels(
        make_tile_queue(2), make_channel(k_desc, KEY_STAGES, 2), make_channel(v_desc, KEY_STAGES, 2), blocks
    )
    ds_buffers = gl.allocate_shared_memory(q_desc.dtype, [3, KEYS, BLOCK_M], gl.NVMMASharedLayout(128, 16))
    exchange = Exchange(make_barriers(3, 2), ds_buffers)
    staging = make_buffers(dq_sum_desc, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (channels, exchange, gradients, staging.index(0), padded_len, call, gl.constexpr(0), X)),
            (_consumer, (channels, exchange, gradients, staging.index(1), padded_len, call, gl.constexpr(1), X)),
            (_producer, (sources, channels, tile_counter, padded_len, call)),
        ],
        [4, 1],
        [240, 24],
    )
