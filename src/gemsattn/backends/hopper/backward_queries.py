"""dQ alone, for a backward in two passes. Each of two warpgroups owns 64 queries, and has three products a step."""

from typing import NamedTuple

from ..common.block_range import key_span, needs_mask
from ..common.call import Call
from ..common.dropout import drop
from ..common.masking import mask_by_query
from ..common.score_mod import through_cap
from ..common.seqlen_info import Corner
from ..common.softmax import recompute_weights, score_gradient
from ..common.tile_scheduler import padded_row
from .forward_producer import plan_tile, push_queries
from .gluon_compat import Descriptor, fence_async_shared, gl, gluon, tma_store_wait, warpgroup_mma_wait
from .head_dim_splits import (
    empty_pieces,
    make_panels,
    peek_pieces,
    pieces_at,
    push_panels,
    start_scores,
    start_sums,
    write_pieces,
)
from .pipeline import ROWS, Channel, accumulator_layout, await_phase, make_ring, operand_layout, release
from .ptx import fast_tanh
from .scores import keeps, unmasked_scores
from .tile_queue import announce_tile, claim_tile, find_tile, make_tile_queue, receive_tile
from .tma_coordinates import key_block, query_block

GROUPS = gl.constexpr(2)


class Channels(NamedTuple):
    tiles: Channel
    q: Channel
    dout: Channel
    k: Channel
    v: Channel


class Statistics(NamedTuple):
    shift: gl.tensor
    delta: gl.tensor


@gluon.jit
def _producer(sources: gl.tuple, channels: Channels, counter: gl.tensor, call: Call) -> None:
    q_desc, k_desc, v_desc, dout_desc = sources
    BLOCK_N: gl.constexpr = k_desc.block_shape[-2]
    tiles, count = 0, 0
    tile = find_tile(gl.program_id(0), counter, call, GROUPS * ROWS, False)
    announce_tile(channels.tiles, tiles, tile)
    while tile.number >= 0:
        row, route = plan_tile(tile, call, BLOCK_N, GROUPS)
        for block in range(route.span.first, route.span.stop):
            coords = key_block(k_desc, tile.seq, tile.head // call.sizes.group, block * BLOCK_N)
            push_panels(channels.k, count, k_desc, coords)
            push_panels(channels.v, count, v_desc, coords)
            if block == route.span.first:  # in the order in which the last tile frees the buffers
                push_queries(channels.dout, tiles, dout_desc, tile, row, GROUPS)
                push_queries(channels.q, tiles, q_desc, tile, row, GROUPS)
            count += 1
        tiles += 1
        tile = find_tile(claim_tile(counter), counter, call, GROUPS * ROWS, False)
        announce_tile(channels.tiles, tiles, tile)


@gluon.jit
def _step(
    dq: gl.tuple,
    stats: Statistics,
    corner: Corner,
    at_edge: gl.tensor,
    channels: Channels,
    count: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    # The sign of `count` is 0. Indexing by it keeps the matrix descriptors from being hoisted into registers.
    q = pieces_at(channels.q.buffers, GROUP + (count >> 31), DIMS.keys)
    dout = pieces_at(channels.dout.buffers, GROUP + (count >> 31), DIMS.values)
    k = peek_pieces(channels.k, count, DIMS.keys)
    product = start_scores(q, k)
    dp = start_scores(dout, peek_pieces(channels.v, count, DIMS.values))
    product = warpgroup_mma_wait(len(dout), deps=[product])
    scores = unmasked_scores(product, corner, call, False)
    if at_edge:
        LAYOUT: gl.constexpr = product.type.layout
        queries = corner.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        offsets = gl.arange(0, product.shape[1], gl.SliceLayout(0, LAYOUT))
        scores = mask_by_query(scores, queries, corner.col, offsets, call.band, corner.seq)
    weights = recompute_weights(scores, stats.shift[:, None], call.scaling, False)
    dp = warpgroup_mma_wait(0, deps=[dp])
    release(channels.v.ring, count)
    if call.dropout is not None:
        dp = drop(dp, keeps(dp, corner, call, False)) * call.dropout.rescale
    ds = score_gradient(through_cap(weights, product, call.scaling, fast_tanh), dp, stats.delta[:, None])
    ds = gl.convert_layout(ds.to(channels.k.buffers.dtype), operand_layout(dq[0].shape[1]))
    results = warpgroup_mma_wait(0, deps=start_sums(ds, k, dq) + [ds])
    release(channels.k.ring, count)
    return results[:-1]


@gluon.jit
def _consumer(
    channels: Channels,
    arrays: Statistics,
    dq_desc: Descriptor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = channels.k.buffers.shape[-2]
    PANEL: gl.constexpr = channels.k.buffers.shape[-1]
    tiles, count = 0, 0
    tile = receive_tile(channels.tiles, tiles, call)
    while tile.number >= 0:
        first_row, route = plan_tile(tile, call, BLOCK_N, GROUPS)
        row, own = first_row + GROUP * ROWS, tiles * GROUPS + GROUP
        span = key_span(row, call.band, tile.seq, ROWS, BLOCK_N)
        flat_rows = gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(BLOCK_N)))
        flat_rows += padded_row(tile.seq, tile.head, row, padded_len, call.sizes, call.extents)
        stats = Statistics(gl.load(arrays.shift + flat_rows), gl.load(arrays.delta + flat_rows))
        dq = empty_pieces(DIMS.keys, PANEL)
        await_phase(channels.dout.ring.full, own)
        await_phase(channels.q.ring.full, own)
        for block in range(route.span.first, route.span.stop):
            corner = Corner(tile.seq, tile.head, row, block * BLOCK_N)
            dq = _step(dq, stats, corner, needs_mask(block, span), channels, count, call, DIMS, GROUP)
            count += 1
        release(channels.dout.ring, own)
        # There is no room for other buffers, so dQ leaves through a panel of Q's.
        buffer = channels.q.buffers.index(GROUP * (channels.q.buffers.shape[0] // GROUPS))
        coords = query_block(dq_desc, tile.seq, tile.head, row)
        write_pieces([piece * call.scaling.scale for piece in dq], DIMS.keys, buffer, dq_desc, coords)
        tma_store_wait(0)
        release(channels.q.ring, own)
        tiles += 1
        tile = receive_tile(channels.tiles, tiles, call)


@gluon.jit
def hopper_backward_queries(
    q_desc: Descriptor,
    k_desc: Descriptor,
    v_desc: Descriptor,
    dout_desc: Descriptor,
    dq_desc: Descriptor,
    shift: gl.tensor,
    delta: gl.tensor,
    tile_counter: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    V_STAGES: gl.constexpr = STAGES - 1 if STAGES > 1 else 1  # V is free again before K is
    channels = Channels(
        make_tile_queue(call, GROUPS),
        make_panels(make_ring(GROUPS, 1), q_desc, DIMS.keys),
        make_panels(make_ring(GROUPS, 1), dout_desc, DIMS.values),
        make_panels(make_ring(STAGES, GROUPS), k_desc, DIMS.keys),
        make_panels(make_ring(V_STAGES, GROUPS), v_desc, DIMS.values),
    )
    arrays = Statistics(shift, delta)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (channels, arrays, dq_desc, padded_len, call, DIMS, gl.constexpr(0))),
            (_consumer, (channels, arrays, dq_desc, padded_len, call, DIMS, gl.constexpr(1))),
            (_producer, ((q_desc, k_desc, v_desc, dout_desc), channels, tile_counter, call)),
        ],
        [4, 1],
        [240, 24],
    )
