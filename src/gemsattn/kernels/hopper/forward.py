"""A persistent, warp-specialised forward.

One warp claims tiles and loads Q, K and V by TMA. Each of GROUPS warpgroups owns 64 query rows. A step issues
Q @ K.T for one key block together with P @ V for the block before, and runs the softmax under them. The steps of
successive tiles form one stream: a tile's last P @ V goes out with the next tile's first Q @ K.T.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.dense_masks import Route, Visit
from ..common.dropout import drop, rescaled
from ..common.masking import Span, key_span, mask_by_query, needs_mask
from ..common.sequences import Corner, Place
from ..common.softmax import NO_SHIFT, prescaled, softmax_finish, softmax_step
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from .masks import keeps, plan_uniform_route, push_mask, take_mask, uniform_visit
from .pipeline import (
    ROWS,
    Channel,
    accumulator_layout,
    announce_tile,
    claim_tile,
    empty_accumulator,
    make_buffers,
    make_channel,
    make_tile_queue,
    matrix,
    operand_layout,
    peek,
    push,
    receive_tile,
    release,
    slot,
    stage,
    start_product,
)
from .ptx import compute_here, multiply_unless_one, pack, pair_barrier, unpack


class Channels(NamedTuple):
    tiles: Channel
    q: Channel
    k: Channel
    v: Channel
    mask: Channel | None


class Output(NamedTuple):
    desc: Descriptor
    buffers: Shared | None  # without them a tile leaves through its Q buffer, which makes room for the mask
    lse: gl.tensor
    empty_lse: gl.tensor


class Softmax(NamedTuple):
    weights: gl.tensor  # of the latest block, which still await their P @ V
    shift: gl.tensor
    totals: gl.tensor  # row sums, left spread over the four threads of a row: no shuffle in the loop


class Work(NamedTuple):
    """A warpgroup's part of a tile."""

    place: Place
    row: gl.tensor
    route: Route


@gluon.jit
def _plan_tile(place: Place, call: Call, BLOCK_N: gl.constexpr, GROUPS: gl.constexpr) -> Work:
    tile = call.schedule.ranks - 1 - gl.maximum(place.rank, 0)
    row = tile * (GROUPS * ROWS)
    span = key_span(row, call.band, call.sizes, GROUPS * ROWS, BLOCK_N)
    return Work(place, row, plan_uniform_route(span, call, place.batch, place.head, tile))


@gluon.jit
def _plan_part(place: Place, call: Call, BLOCK_N: gl.constexpr, GROUP: gl.constexpr, GROUPS: gl.constexpr) -> Work:
    """A warpgroup visits the blocks of the whole tile, and masks by its own rows."""
    _, first_row, route = _plan_tile(place, call, BLOCK_N, GROUPS)
    row = first_row + GROUP * ROWS
    own = key_span(row, call.band, call.sizes, ROWS, BLOCK_N)
    span = Span(route.span.first, route.span.stop, own.clear_first, own.clear_stop)
    return Work(place, row, Route(span, route.entries))


@gluon.jit
def _producer(descs: gl.tuple, channels: Channels, counter: gl.tensor, call: Call, GROUPS: gl.constexpr) -> None:
    q_desc, k_desc, v_desc, mask_desc = descs
    BLOCK_N: gl.constexpr = k_desc.block_shape[2]
    tiles, count, masks = 0, 0, 0
    place = announce_tile(channels.tiles, tiles, gl.program_id(0), call.schedule)
    # V trails K by a block, as the consumers need them, also from one tile into the next.
    v_batch, v_head, v_col = 0, 0, 0
    while place.rank >= 0:
        _, row, route = _plan_tile(place, call, BLOCK_N, GROUPS)
        kv_head = place.head // call.sizes.group
        for group in gl.static_range(GROUPS):
            push(channels.q, tiles * GROUPS + group, q_desc, [place.batch, place.head, row + group * ROWS, 0])
        for step in range(route.span.first, route.span.stop):
            block, partial = uniform_visit(step, route, call)
            push(channels.k, count, k_desc, [place.batch, kv_head, block * BLOCK_N, 0])
            if count > 0:
                push(channels.v, count - 1, v_desc, [v_batch, v_head, v_col, 0])
            v_batch, v_head, v_col = place.batch, kv_head, block * BLOCK_N
            if mask_desc is not None:  # noqa: SIM102
                if partial:
                    for group in gl.static_range(GROUPS):
                        corner = Corner(place.batch, place.head, row + group * ROWS, v_col)
                        push_mask(channels.mask, masks * GROUPS + group, mask_desc, corner)
                    masks += 1
            count += 1
        tiles += 1
        place = announce_tile(channels.tiles, tiles, claim_tile(counter), call.schedule)
    push(channels.v, count - 1, v_desc, [v_batch, v_head, v_col, 0])


@gluon.jit
def _issue(
    q: Shared,
    weights: gl.tensor,
    acc: gl.tensor,
    channels: Channels,
    count: gl.tensor,
    more: gl.tensor,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The scores of block `count + 1`, and P @ V of block `count`, still in flight.

    One warpgroup's softmax should run under another's products. Two fall into that rhythm; three must take turns.
    """
    k = peek(channels.k, count + 1, more)
    if GROUPS > 2:
        pair_barrier("sync", GROUP)
    scores = start_product(q, k.permute([1, 0]))
    v = peek(channels.v, count)
    acc = warpgroup_mma(unpack(weights, v.dtype, operand_layout(acc.shape[1])), v, acc, is_async=True)
    if GROUPS > 2:
        pair_barrier("arrive", (GROUP + 1) % GROUPS)
    scores = warpgroup_mma_wait(1, deps=[scores])
    release(channels.k.ring, count + 1)
    return scores, acc


@gluon.jit
def _collect(
    pending: gl.tensor, weights: gl.tensor, totals: gl.tensor, channels: Channels, count: gl.tensor
) -> gl.tensor:
    """Wait for P @ V of block `count`. At dim 128 that takes long enough to finish the next `totals` first."""
    if channels.v.buffers.shape[4] > 64:
        compute_here(totals)
    acc, _ = warpgroup_mma_wait(0, deps=[pending, weights])
    release(channels.v.ring, count)
    return acc


@gluon.jit
def _weigh(
    scores: gl.tensor,
    shift: gl.tensor,
    work: Work,
    visit: Visit,
    channels: Channels,
    masks: gl.tensor,
    call: Call,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """`masks` counts the partial blocks before this one."""
    LAYOUT: gl.constexpr = scores.type.layout
    BLOCK_N: gl.constexpr = scores.shape[1]
    corner = Corner(work.place.batch, work.place.head, work.row, visit.block * BLOCK_N)
    scores = prescaled(scores, call.scaling)
    if channels.mask is not None:  # noqa: SIM102
        if visit.partial:
            scores = take_mask(scores, channels.mask, masks * GROUPS + GROUP, call, GROUP, False)
    if needs_mask(visit.block, work.route.span):
        queries = work.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT))
        scores = mask_by_query(scores, queries, corner.col, offsets, call.band, call.sizes)
    weights, shift, decay = softmax_step(scores, shift, call.scaling, visit.partial)
    totals = gl.sum(gl.sum(weights.reshape([ROWS, BLOCK_N // 8, 4, 2]), 3), 1)
    if call.dropout is not None:
        weights = drop(weights, keeps(weights, corner, call, False))
    return weights, shift, decay, totals


@gluon.jit
def _by_row(factors: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _write(acc: gl.tensor, softmax: Softmax, work: Work, buffer: Shared, output: Output, call: Call) -> None:
    place, row, _ = work
    total = gl.convert_layout(gl.sum(softmax.totals, 1), softmax.shift.type.layout)
    norm, lse = softmax_finish(softmax.shift, total, call.scaling, output.empty_lse)
    stage(matrix(buffer), (acc * _by_row(rescaled(norm, call.dropout), acc)).to(buffer.dtype))
    tma_store(output.desc, [place.batch, place.head, row, 0], buffer)
    queries = row + gl.arange(0, ROWS, lse.type.layout)
    head_lse = output.lse + (place.batch.to(gl.int64) * call.sizes.heads + place.head) * call.sizes.len_q
    gl.store(head_lse + queries, lse, queries < call.sizes.len_q)


@gluon.jit
def _consumer(channels: Channels, output: Output, call: Call, GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    BLOCK_N: gl.constexpr = channels.k.buffers.shape[3]
    DIM: gl.constexpr = output.desc.block_shape[3]
    no_shift = gl.full([ROWS], NO_SHIFT, gl.float32, gl.SliceLayout(1, accumulator_layout(BLOCK_N)))
    if GROUPS > 2 and GROUP == GROUPS - 1:
        pair_barrier("arrive", 0)

    tiles, count, masks = 0, 0, 0
    work = _plan_part(receive_tile(channels.tiles, tiles), call, BLOCK_N, GROUP, GROUPS)
    visit = uniform_visit(work.route.span.first, work.route, call)
    scores = start_product(peek(channels.q, tiles + GROUP), peek(channels.k, count).permute([1, 0]))
    scores = warpgroup_mma_wait(0, deps=[scores])
    release(channels.k.ring, count)
    weights, shift, _, totals = _weigh(scores, no_shift, work, visit, channels, masks, call, GROUP, GROUPS)
    softmax = Softmax(pack(weights, output.desc.dtype), shift, totals)
    masks += visit.partial.to(gl.int32)

    while work.place.rank >= 0:
        acc = empty_accumulator(DIM)
        own_q = tiles * GROUPS + GROUP
        q = matrix(slot(channels.q.buffers, own_q))
        for step in range(work.route.span.first + 1, work.route.span.stop):
            visit = uniform_visit(step, work.route, call)
            scores, pending = _issue(q, softmax.weights, acc, channels, count, True, GROUP, GROUPS)
            weights, shift, decay, totals = _weigh(
                scores, softmax.shift, work, visit, channels, masks, call, GROUP, GROUPS
            )
            totals += softmax.totals * _by_row(decay, totals)
            acc = _collect(pending, softmax.weights, totals, channels, count)
            softmax = Softmax(pack(weights, output.desc.dtype), shift, totals)
            if DIM == 64 and GROUPS == 2:  # here the multiplications hide between the exponentials
                acc *= _by_row(decay, acc)
            else:
                acc = multiply_unless_one(acc, _by_row(decay, acc))
            count += 1
            masks += visit.partial.to(gl.int32)
        if output.buffers is not None:
            release(channels.q.ring, own_q)

        # Cross into the next tile. After the last one, its half of the step runs on stale data and is dropped.
        tiles += 1
        next_work = _plan_part(receive_tile(channels.tiles, tiles), call, BLOCK_N, GROUP, GROUPS)
        more = next_work.place.rank >= 0
        visit = uniform_visit(next_work.route.span.first, next_work.route, call)
        visit = Visit(visit.block, visit.partial & more)
        q = peek(channels.q, own_q + GROUPS, more)
        scores, pending = _issue(q, softmax.weights, acc, channels, count, more, GROUP, GROUPS)
        weights, shift, _, totals = _weigh(scores, no_shift, next_work, visit, channels, masks, call, GROUP, GROUPS)
        acc = _collect(pending, softmax.weights, totals, channels, count)
        finished, softmax = softmax, Softmax(pack(weights, output.desc.dtype), shift, totals)
        if output.buffers is not None:
            _write(acc, finished, work, output.buffers.index(GROUP), output, call)
        else:
            _write(acc, finished, work, slot(channels.q.buffers, own_q), output, call)
            tma_store_wait(0)
            release(channels.q.ring, own_q)
        work = next_work
        count += 1
        masks += visit.partial.to(gl.int32)
    tma_store_wait(0)


@gluon.jit
def hopper_forward(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    mask_desc: Descriptor,
    out_desc: Descriptor,
    lse: gl.tensor,
    empty_lse: gl.tensor,
    tile_counter: gl.tensor,
    call: Call,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    MASK_STAGES: gl.constexpr,
    OUT_BUFFERS: gl.constexpr,
) -> None:
    channels = Channels(
        make_tile_queue(GROUPS),
        make_channel(q_desc, 2 * GROUPS, 1),
        make_channel(k_desc, STAGES, GROUPS),
        make_channel(v_desc, STAGES, GROUPS),
        None if mask_desc is None else make_channel(mask_desc, MASK_STAGES * GROUPS, 1),
    )
    output = Output(out_desc, make_buffers(out_desc, GROUPS) if OUT_BUFFERS else None, lse, empty_lse)
    descs = (q_desc, k_desc, v_desc, mask_desc)
    fence_async_shared()
    # The producer hands its registers to the consumers: 65,536 in all, in steps of 8 a thread.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consumer, (channels, output, call, gl.constexpr(0), GROUPS)),
                (_consumer, (channels, output, call, gl.constexpr(1), GROUPS)),
                (_producer, (descs, channels, tile_counter, call, GROUPS)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (channels, output, call, gl.constexpr(0), GROUPS)),
                (_consumer, (channels, output, call, gl.constexpr(1), GROUPS)),
                (_consumer, (channels, output, call, gl.constexpr(2), GROUPS)),
                (_producer, (descs, channels, tile_counter, call, GROUPS)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
