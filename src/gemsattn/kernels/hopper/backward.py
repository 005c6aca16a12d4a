"""A persistent, warp-specialised backward in one pass: five matrix products a step.

A tile is 128 keys, 64 a warpgroup, and walks over the query blocks of every head that shares it. dK and dV stay
in registers. dS goes through shared memory, so that each warpgroup can form half of dQ over all 128 keys; TMA
adds that to a float32 accumulator, in an order that varies from run to run. dQ trails by one step, so the
warpgroups may drift apart and hide each other's softmax.

Shared memory's bandwidth is the limit. At head dim 64 there are registers to spare, so K, V and K.T stay in them
for a whole tile, and dQ is formed transposed, because only a product's left operand can come from registers.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.dense_masks import Route, Visit
from ..common.dropout import drop, rescaled
from ..common.masking import mask_by_key, needs_mask, query_span
from ..common.schedule import Tile, padded_row
from ..common.scoring import through_cap
from ..common.sequences import Corner, Sequence
from ..common.softmax import recompute_weights, score_gradient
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
from .masks import hide_other_segments, keeps, plan_uniform_route, push_mask, take_mask, uniform_visit, unmasked_scores
from .pipeline import (
    ROWS,
    Channel,
    Ring,
    accumulator_layout,
    acquire,
    await_phase,
    empty_accumulator,
    make_barriers,
    make_buffers,
    make_channel,
    make_ring,
    matrix,
    operand_layout,
    push,
    release,
    slot,
    stage,
    start_product,
)
from .ptx import fast_tanh
from .tiles import announce_tile, claim_tile, find_tile, key_block, make_tile_queue, query_block, receive_tile

KEYS = gl.constexpr(128)
QUERIES = gl.constexpr(64)
HELD_DIM = gl.constexpr(64)  # the head dim at which the keys are held in registers


class Sources(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    dout: Descriptor
    shift: Descriptor
    delta: Descriptor
    origin: Descriptor | None
    mask: Descriptor | None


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
    origin: Shared | None


class Channels(NamedTuple):
    tiles: Channel
    k: Channel
    v: Channel
    queries: QueryBlocks
    mask: Channel | None


class Workspace(NamedTuple):
    """`ds` holds three steps. A warpgroup awaits the last step's before it writes its own, so three are enough."""

    ds: Shared
    ds_full: Shared
    staging: Shared  # this warpgroup's way out, for all three gradients
    gradients: Gradients


class Keys(NamedTuple):
    """A warpgroup's operands for a whole tile."""

    k: Shared
    v: Shared
    k_for_dq: Shared


class Walk(NamedTuple):
    """A tile's steps: each query block of `route`, and in it each of `heads` query heads."""

    col: gl.tensor
    route: Route
    first_head: gl.tensor
    heads: gl.tensor
    start: gl.tensor
    direction: gl.tensor


class Step(NamedTuple):
    seq: Sequence
    head: gl.tensor
    visit: Visit
    count: gl.tensor  # of all steps before it
    masks: gl.tensor  # of the partial ones among them


@gluon.jit
def _plan_walk(tile: Tile, call: Call) -> Walk:
    heads = call.sizes.heads // call.schedule.heads
    col = tile.number * KEYS
    span = query_span(col, call.band, tile.seq, QUERIES, KEYS)
    route = plan_uniform_route(span, call, tile.seq.batch, tile.head * heads // call.sizes.group, tile.number)
    # Tiles should meet the same queries at the same time, for L2's sake. The long causal ones start together, so
    # they go down from the last query. The short ones start as those end, one by one, and go up from the diagonal.
    downwards = 2 * tile.number < gl.cdiv(tile.seq.len_k, KEYS)
    start = gl.where(downwards, route.span.stop - 1, route.span.first)
    return Walk(col, route, tile.head * heads, heads, start, gl.where(downwards, -1, 1))


@gluon.jit
def _flat_row(tile: Tile, head: gl.tensor, block: gl.tensor, padded_len: gl.tensor, call: Call) -> gl.tensor:
    return padded_row(tile.seq, head, block * QUERIES, padded_len, call.sizes, call.extents).to(gl.int32)


@gluon.jit
def _push_queries(
    blocks: QueryBlocks, count: gl.tensor, sources: Sources, coords: gl.tuple, flat_row: gl.tensor
) -> None:
    full = acquire(blocks.ring, count)
    STATISTICS: gl.constexpr = 2 if sources.origin is None else 3
    mbarrier.expect(full, 2 * sources.q.block_type.nbytes + STATISTICS * sources.shift.block_type.nbytes)
    tma_load(sources.q, coords, full, slot(blocks.q, count))
    tma_load(sources.dout, coords, full, slot(blocks.dout, count))
    tma_load(sources.shift, [flat_row], full, slot(blocks.shift, count))
    tma_load(sources.delta, [flat_row], full, slot(blocks.delta, count))
    if sources.origin is not None:
        tma_load(sources.origin, [flat_row], full, slot(blocks.origin, count))


@gluon.jit
def _producer(sources: Sources, channels: Channels, counter: gl.tensor, padded_len: gl.tensor, call: Call) -> None:
    tiles, count, masks = 0, 0, 0
    tile = find_tile(gl.program_id(0), counter, call, KEYS, True)
    announce_tile(channels.tiles, tiles, tile)
    while tile.number >= 0:
        walk = _plan_walk(tile, call)
        first_count = count
        for index in range(walk.route.span.stop - walk.route.span.first):
            block, partial = uniform_visit(walk.start + index * walk.direction, walk.route, call)
            for head in range(walk.first_head, walk.first_head + walk.heads):
                flat_row = _flat_row(tile, head, block, padded_len, call)
                coords = query_block(sources.q, tile.seq, head, block * QUERIES)
                _push_queries(channels.queries, count, sources, coords, flat_row)
                if count == first_count:  # in the order in which the last tile frees the buffers
                    key_coords = key_block(sources.k, tile.seq, head // call.sizes.group, walk.col)
                    push(channels.v, tiles, sources.v, key_coords)
                    push(channels.k, tiles, sources.k, key_coords)
                if sources.mask is not None:  # noqa: SIM102
                    if partial:
                        corner = Corner(tile.seq, head, block * QUERIES, walk.col)
                        push_mask(channels.mask, masks, sources.mask, corner)
                        masks += 1
                count += 1
        tiles += 1
        tile = find_tile(claim_tile(counter), counter, call, KEYS, True)
        announce_tile(channels.tiles, tiles, tile)


@gluon.jit
def _take_keys(channels: Channels, tiles: gl.tensor, GROUP: gl.constexpr) -> Keys:
    """Wait for a tile's keys. Only those held in registers are returned."""
    await_phase(channels.v.ring.full, tiles)
    await_phase(channels.k.ring.full, tiles)
    all_k, all_v = matrix(channels.k.buffers.index(0)), matrix(channels.v.buffers.index(0))
    keys = Keys(all_k, all_v, all_k)
    if all_k.shape[1] == HELD_DIM:
        keys = Keys(
            all_k.slice(GROUP * ROWS, ROWS).load(operand_layout(QUERIES)),
            all_v.slice(GROUP * ROWS, ROWS).load(operand_layout(QUERIES)),
            all_k.permute([1, 0]).load(operand_layout(QUERIES // 2)),
        )
        fence_async_shared()  # or TMA may overwrite what those loads have yet to read
        release(channels.v.ring, tiles)
        release(channels.k.ring, tiles)
    return keys


@gluon.jit
def _operands(held: Keys, channels: Channels, count: gl.tensor, GROUP: gl.constexpr) -> Keys:
    keys = held
    if channels.k.buffers.shape[-1] != HELD_DIM:
        # The sign of `count` is 0. Indexing by it keeps the compiler from hoisting 24 matrix descriptors out of
        # the loop, where they would spill.
        all_k, all_v = matrix(channels.k.buffers.index(count >> 31)), matrix(channels.v.buffers.index(count >> 31))
        HALF: gl.constexpr = all_k.shape[1] // 2
        keys = Keys(
            all_k.slice(GROUP * ROWS, ROWS), all_v.slice(GROUP * ROWS, ROWS), all_k.slice(GROUP * HALF, HALF, 1)
        )
    return keys


@gluon.jit
def _start_dq(ds: Shared, keys: Keys, GROUP: gl.constexpr, HELD: gl.constexpr) -> gl.tensor:
    """This warpgroup's half of dQ: half of the queries, transposed, if the keys are held; else half of the columns."""
    if HELD:
        dq = start_product(keys.k_for_dq, ds.slice(GROUP * (QUERIES // 2), QUERIES // 2, 1))
    else:
        dq = start_product(ds.permute([1, 0]), keys.k_for_dq)
    return dq


@gluon.jit
def _add_dq(dq: gl.tensor, space: Workspace, flat_row: gl.tensor, GROUP: gl.constexpr, HELD: gl.constexpr) -> None:
    if HELD:
        stage(space.staging.permute([1, 0]), dq)
        tma_reduce_add(space.gradients.dq_sum, [flat_row + GROUP * dq.shape[1], 0], space.staging)
    else:
        stage(space.staging, dq)
        tma_reduce_add(space.gradients.dq_sum, [flat_row, GROUP * dq.shape[1]], space.staging)


@gluon.jit
def _finish_scores(
    product: gl.tensor, corner: Corner, step: Step, walk: Walk, channels: Channels, call: Call, GROUP: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = product.type.layout
    scores = unmasked_scores(product, corner, call, True)
    if channels.mask is not None:  # noqa: SIM102
        if step.visit.partial:
            scores = take_mask(scores, channels.mask, step.masks, call, GROUP, True)
            if channels.queries.origin is not None:
                scores -= slot(channels.queries.origin, step.count).load(gl.SliceLayout(0, LAYOUT))[None, :]
    if call.segments is not None:  # noqa: SIM102
        if step.visit.partial:
            scores = hide_other_segments(scores, corner, call, True)
    if needs_mask(step.visit.block, walk.route.span):
        own_keys = corner.col + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        offsets = gl.arange(0, QUERIES, gl.SliceLayout(0, LAYOUT))
        scores = mask_by_key(scores, own_keys, corner.row, offsets, call.band, step.seq)
    return scores


@gluon.jit
def _step(
    accumulators: gl.tuple,
    held: Keys,
    step: Step,
    walk: Walk,
    last_flat_row: gl.tensor,
    channels: Channels,
    space: Workspace,
    call: Call,
    GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """dK and dV of one query block, and dQ of the one at `last_flat_row`, which is `None` in a tile's first step."""
    dk, dv = accumulators
    count = step.count
    HELD: gl.constexpr = dk.shape[1] == HELD_DIM
    LAYOUT: gl.constexpr = accumulator_layout(QUERIES)
    OPERAND: gl.constexpr = operand_layout(dk.shape[1])
    blocks, keys = channels.queries, _operands(held, channels, count, GROUP)
    await_phase(blocks.ring.full, count)
    q, dout = matrix(slot(blocks.q, count)), matrix(slot(blocks.dout, count))
    scores = start_product(keys.k, q.permute([1, 0]))
    dp = start_product(keys.v, dout.permute([1, 0]))

    if HELD:  # under the products; the wider head has no registers for that
        shift = slot(blocks.shift, count).load(gl.SliceLayout(0, LAYOUT))
    product = warpgroup_mma_wait(1, deps=[scores])
    corner = Corner(step.seq, step.head, step.visit.block * QUERIES, walk.col + GROUP * ROWS)
    scores = _finish_scores(product, corner, step, walk, channels, call, GROUP)
    if not HELD:
        shift = slot(blocks.shift, count).load(gl.SliceLayout(0, LAYOUT))
    weights = recompute_weights(scores, shift[None, :], call.scaling, step.visit.partial)

    if last_flat_row is not None:
        await_phase(space.ds_full, count - 1)
    delta = slot(blocks.delta, count).load(gl.SliceLayout(0, LAYOUT))
    used, dp = weights, warpgroup_mma_wait(0, deps=[dp])
    if call.dropout is not None:
        keep = keeps(weights, corner, call, True)
        used, dp = drop(weights, keep), drop(dp, keep) * call.dropout.rescale
    ds = score_gradient(through_cap(weights, product, call.scaling, fast_tanh), dp, delta[None, :]).to(q.dtype)
    weights, ds_operand = gl.convert_layout(used.to(q.dtype), OPERAND), gl.convert_layout(ds, OPERAND)
    slot(space.ds, count).slice(GROUP * ROWS, ROWS).store(ds)
    if last_flat_row is not None:
        dq = _start_dq(slot(space.ds, count - 1), keys, GROUP, HELD)
    dv = warpgroup_mma(weights, dout, dv, is_async=True)
    dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
    fence_async_shared()
    partition_barrier()
    mbarrier.arrive(slot(space.ds_full, count))

    if last_flat_row is not None:
        _add_dq(warpgroup_mma_wait(2, deps=[dq]), space, last_flat_row, GROUP, HELD)
    dk, dv, weights, ds_operand = warpgroup_mma_wait(0, deps=[dk, dv, weights, ds_operand])
    release(blocks.ring, count)
    return dk, dv


@gluon.jit
def _write(tile: gl.tensor, desc: Descriptor, staging: Shared, coords: gl.tuple) -> None:
    buffer = reinterpret(staging, desc)
    stage(matrix(buffer), tile.to(desc.dtype))
    tma_store(desc, coords, buffer)


@gluon.jit
def _consumer(channels: Channels, space: Workspace, padded_len: gl.tensor, call: Call, GROUP: gl.constexpr) -> None:
    DIM: gl.constexpr = channels.k.buffers.shape[-1]
    HELD: gl.constexpr = DIM == HELD_DIM
    tiles, count, masks = 0, 0, 0
    tile = receive_tile(channels.tiles, tiles, call)
    while tile.number >= 0:
        walk = _plan_walk(tile, call)
        held = _take_keys(channels, tiles, GROUP)
        index, head = walk.start, walk.first_head
        visit = uniform_visit(index, walk.route, call)
        zeros = empty_accumulator(DIM)
        step = Step(tile.seq, head, visit, count, masks)
        dk, dv = _step((zeros, zeros), held, step, walk, None, channels, space, call, GROUP)
        masks += visit.partial.to(gl.int32)
        for _ in range((walk.route.span.stop - walk.route.span.first) * walk.heads - 1):
            flat_row = _flat_row(tile, head, visit.block, padded_len, call)
            wraps = head == walk.first_head + walk.heads - 1
            index, head = gl.where(wraps, index + walk.direction, index), gl.where(wraps, walk.first_head, head + 1)
            count += 1
            visit = uniform_visit(index, walk.route, call)
            step = Step(tile.seq, head, visit, count, masks)
            dk, dv = _step((dk, dv), held, step, walk, flat_row, channels, space, call, GROUP)
            masks += visit.partial.to(gl.int32)

        if not HELD:
            release(channels.v.ring, tiles)
        await_phase(space.ds_full, count)
        dq = _start_dq(slot(space.ds, count), _operands(held, channels, count, GROUP), GROUP, HELD)
        dq = warpgroup_mma_wait(0, deps=[dq])
        if not HELD:
            release(channels.k.ring, tiles)
        _add_dq(dq, space, _flat_row(tile, head, visit.block, padded_len, call), GROUP, HELD)
        coords = key_block(space.gradients.dk, tile.seq, tile.head, walk.col + GROUP * ROWS)
        _write(rescaled(dv, call.dropout), space.gradients.dv, space.staging, coords)
        _write(dk * call.scaling.scale, space.gradients.dk, space.staging, coords)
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
    tile_counter: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    STAGES: gl.constexpr,
    MASK_STAGES: gl.constexpr,
) -> None:
    sources = Sources(q_desc, k_desc, v_desc, dout_desc, shift_desc, delta_desc, origin_desc, mask_desc)
    gradients = Gradients(dq_sum_desc, dk_desc, dv_desc)
    blocks = QueryBlocks(
        make_ring(STAGES, 2),
        make_buffers(q_desc, STAGES),
        make_buffers(dout_desc, STAGES),
        make_buffers(shift_desc, STAGES),
        make_buffers(delta_desc, STAGES),
        None if origin_desc is None else make_buffers(origin_desc, STAGES),
    )
    mask = None if mask_desc is None else make_channel(mask_desc, MASK_STAGES, 2)
    channels = Channels(make_tile_queue(call, 2), make_channel(k_desc, 1, 2), make_channel(v_desc, 1, 2), blocks, mask)
    ds = gl.allocate_shared_memory(q_desc.dtype, [3, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    ds_full, staging = make_barriers(3, 2), make_buffers(dq_sum_desc, 2)
    first, second = (
        Workspace(ds, ds_full, staging.index(0), gradients),
        Workspace(ds, ds_full, staging.index(1), gradients),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (channels, first, padded_len, call, gl.constexpr(0))),
            (_consumer, (channels, second, padded_len, call, gl.constexpr(1))),
            (_producer, (sources, channels, tile_counter, padded_len, call)),
        ],
        [4, 1],
        [240, 24],
    )
