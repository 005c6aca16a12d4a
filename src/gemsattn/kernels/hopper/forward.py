"""A persistent, warp-specialised forward.

A producer claims tiles and loads Q, K and V. Each of GROUPS warpgroups owns 64 query rows. A step issues
Q @ K.T for one key block together with P @ V for the block before, and runs the softmax under them. The steps of
successive tiles form one stream: a tile's last P @ V goes out with the next tile's first Q @ K.T.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.dense_masks import Route, Visit
from ..common.dropout import drop, rescaled
from ..common.masking import Span, key_span, mask_by_query, needs_mask
from ..common.schedule import Tile
from ..common.scoring import per_head, score_descale
from ..common.sequences import Corner, flat_head
from ..common.softmax import HUGE, NO_SHIFT, Scaling, softmax_finish, softmax_step
from .columns import empty_pieces, make_panels, peek_pieces, pieces_of, start_scores, start_sums, write_pieces
from .feeding import Channels, Source, plan_tile, producer
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    tma_store_wait,
    warpgroup_mma_wait,
)
from .masks import hide_other_segments, keeps, take_mask, uniform_visit, unmasked_scores
from .pipeline import (
    ROWS,
    Channel,
    accumulator_layout,
    make_buffers,
    make_channel,
    make_ring,
    operand_layout,
    peek,
    release,
    slot,
)
from .ptx import compute_here, multiply_unless_one, pack, pair_barrier, unpack
from .tiles import make_tile_queue, query_block, receive_tile

FLOAT8_LIFT = gl.constexpr(6.0)  # e4m3 ends at 2 ** -9 below, and at 448 above
FLOAT8_PRODUCT = gl.constexpr(128 * 448.0**2)  # the largest q @ k.T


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

    tile: Tile
    row: gl.tensor
    route: Route
    rate: gl.tensor  # with the descales of fp8


@gluon.jit
def _plan_part(tile: Tile, call: Call, BLOCK_N: gl.constexpr, GROUP: gl.constexpr, GROUPS: gl.constexpr) -> Work:
    """A warpgroup visits the blocks of the whole tile, and masks by its own rows."""
    first_row, route = plan_tile(tile, call, BLOCK_N, GROUPS)
    row = first_row + GROUP * ROWS
    own = key_span(row, call.band, tile.seq, ROWS, BLOCK_N)
    span = Span(route.span.first, route.span.stop, own.clear_first, own.clear_stop)
    descale = score_descale(call.descales, tile.seq.batch, tile.head // call.sizes.group)
    return Work(tile, row, Route(span, route.entries), call.scaling.rate * descale)


@gluon.jit
def _float8_rate(work: Work) -> gl.tensor:
    """1 for a rate that cannot wait for the exponent, being negative or making huge shifts. That is rare."""
    return gl.where((work.rate > 2.0**-60) & (work.rate * FLOAT8_PRODUCT < HUGE), work.rate, 1.0)


@gluon.jit
def _peek_keys(channel: Channel, count: gl.tensor, wanted: gl.tensor, call: Call, DIM: gl.constexpr) -> gl.tuple:
    pieces = peek_pieces(channel, count, DIM, wanted)
    if call.extents.pages is not None or (call.extents.sequences is not None and call.extents.key_offsets is None):
        fence_async_shared()  # threads wrote it, not TMA
    return pieces


@gluon.jit
def _issue(
    q: gl.tuple,
    weights: gl.tensor,
    acc: gl.tuple,
    channels: Channels,
    count: gl.tensor,
    more: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> tuple[gl.tensor, gl.tuple]:
    """The scores of block `count + 1`, and P @ V of block `count`, still in flight.

    One warpgroup's softmax should run under another's products. Two fall into that rhythm; three must take turns.
    """
    k = _peek_keys(channels.k, count + 1, more, call, DIMS.keys)
    if GROUPS > 2:
        pair_barrier("sync", GROUP)
    scores = start_scores(q, k)
    DTYPE: gl.constexpr = channels.v.buffers.dtype
    if DTYPE.is_fp8():
        v = [peek(channels.v, count).permute([1, 0])]
    else:
        v = _peek_keys(channels.v, count, True, call, DIMS.values)
    acc = start_sums(unpack(weights, DTYPE, operand_layout(acc[0].shape[1], DTYPE.primitive_bitwidth)), v, acc)
    if GROUPS > 2:
        pair_barrier("arrive", (GROUP + 1) % GROUPS)
    scores = warpgroup_mma_wait(len(v), deps=[scores])
    release(channels.k.ring, count + 1)
    return scores, acc


@gluon.jit
def _collect(
    pending: gl.tuple, weights: gl.tensor, totals: gl.tensor, channels: Channels, count: gl.tensor, DIM: gl.constexpr
) -> gl.tuple:
    """Wait for P @ V of block `count`. Beyond dim 64 that takes long enough to finish the next `totals` first."""
    if DIM > 64:
        compute_here(totals)
    results = warpgroup_mma_wait(0, deps=pending + [weights])
    release(channels.v.ring, count)
    return results[:-1]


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
    corner = Corner(work.tile.seq, work.tile.head, work.row, visit.block * BLOCK_N)
    scaling = call.scaling
    if channels.k.buffers.dtype.is_fp8():
        scaling = Scaling(scaling.scale, None, None, _float8_rate(work), None, None)
        if scaling.rate != work.rate:
            scores *= work.rate
    scores = unmasked_scores(scores, corner, call, False)
    if channels.mask is not None:  # noqa: SIM102
        if visit.partial:
            scores = take_mask(scores, channels.mask, masks * GROUPS + GROUP, call, GROUP, False)
    if call.segments is not None:  # noqa: SIM102
        if visit.partial:
            scores = hide_other_segments(scores, corner, call, False)
    if needs_mask(visit.block, work.route.span):
        queries = work.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT))
        scores = mask_by_query(scores, queries, corner.col, offsets, call.band, corner.seq)
    weights, shift, decay = softmax_step(scores, shift, scaling, visit.partial, FLOAT8_LIFT)
    totals = gl.sum(gl.sum(weights.reshape([ROWS, BLOCK_N // 8, 4, 2]), 3), 1)
    if call.dropout is not None:
        weights = drop(weights, keeps(weights, corner, call, False))
    return weights, shift, decay, totals


@gluon.jit
def _by_row(factors: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _write(
    acc: gl.tuple,
    softmax: Softmax,
    work: Work,
    buffer: Shared,
    output: Output,
    call: Call,
    DIM: gl.constexpr,
    FLOAT8: gl.constexpr,
) -> None:
    seq, head, row = work.tile.seq, work.tile.head, work.row
    total = gl.convert_layout(gl.sum(softmax.totals, 1), softmax.shift.type.layout)
    scaling = Scaling(call.scaling.scale, None, None, work.rate, None, None) if FLOAT8 else call.scaling
    sink = None if call.sinks is None else per_head(call.sinks, seq.batch, head)
    norm, lse = softmax_finish(softmax.shift, total, scaling, sink, output.empty_lse)
    norm *= per_head(call.descales.v, seq.batch, head // call.sizes.group)
    norm = rescaled(norm, call.dropout)
    out = [piece * _by_row(norm, piece) for piece in acc]
    write_pieces(out, DIM, buffer, output.desc, query_block(output.desc, seq, head, row))
    queries = row + gl.arange(0, ROWS, lse.type.layout)
    first = flat_head(seq, head, call.sizes, call.extents).to(gl.int64) * call.sizes.len_q + seq.q_start
    gl.store(output.lse + first + queries, lse, queries < seq.len_q)


@gluon.jit
def _consumer(
    channels: Channels, output: Output, call: Call, DIMS: gl.constexpr, GROUP: gl.constexpr, GROUPS: gl.constexpr
) -> None:
    BLOCK_N: gl.constexpr = channels.k.buffers.shape[-2]
    DTYPE: gl.constexpr = channels.k.buffers.dtype
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    no_shift = gl.full([ROWS], NO_SHIFT, gl.float32, gl.SliceLayout(1, accumulator_layout(BLOCK_N, BITS)))
    if GROUPS > 2 and GROUP == GROUPS - 1:
        pair_barrier("arrive", 0)

    tiles, count, masks = 0, 0, 0
    work = _plan_part(receive_tile(channels.tiles, tiles, call), call, BLOCK_N, GROUP, GROUPS)
    visit = uniform_visit(work.route.span.first, work.route, call)
    any_work = True if call.extents.sequences is None else work.tile.number >= 0  # a program may find only empty slots
    visit = Visit(visit.block, visit.partial & any_work)
    first_q = peek_pieces(channels.q, tiles + GROUP, DIMS.keys, any_work)
    scores = start_scores(first_q, _peek_keys(channels.k, count, any_work, call, DIMS.keys))
    scores = warpgroup_mma_wait(0, deps=[scores])
    release(channels.k.ring, count)
    weights, shift, _, totals = _weigh(scores, no_shift, work, visit, channels, masks, call, GROUP, GROUPS)
    softmax = Softmax(pack(weights, DTYPE), shift, totals)
    masks += visit.partial.to(gl.int32)

    while work.tile.number >= 0:
        acc = empty_pieces(DIMS.values, output.desc.block_shape[-1], BITS)
        own_q = tiles * GROUPS + GROUP
        q = pieces_of(channels.q, own_q, DIMS.keys)
        for step in range(work.route.span.first + 1, work.route.span.stop):
            visit = uniform_visit(step, work.route, call)
            scores, pending = _issue(q, softmax.weights, acc, channels, count, True, call, DIMS, GROUP, GROUPS)
            weights, shift, decay, totals = _weigh(
                scores, softmax.shift, work, visit, channels, masks, call, GROUP, GROUPS
            )
            totals += softmax.totals * _by_row(decay, totals)
            acc = _collect(pending, softmax.weights, totals, channels, count, DIMS.values)
            softmax = Softmax(pack(weights, DTYPE), shift, totals)
            if DIMS.values <= 64 and GROUPS == 2:  # here the multiplications hide between the exponentials
                acc = [piece * _by_row(decay, piece) for piece in acc]
            else:
                acc = [multiply_unless_one(piece, _by_row(decay, piece)) for piece in acc]
            count += 1
            masks += visit.partial.to(gl.int32)
        if output.buffers is not None:
            release(channels.q.ring, own_q)

        # Cross into the next tile. After the last one, its half of the step runs on stale data and is dropped.
        tiles += 1
        next_work = _plan_part(receive_tile(channels.tiles, tiles, call), call, BLOCK_N, GROUP, GROUPS)
        more = next_work.tile.number >= 0
        visit = uniform_visit(next_work.route.span.first, next_work.route, call)
        visit = Visit(visit.block, visit.partial & more)
        q = peek_pieces(channels.q, own_q + GROUPS, DIMS.keys, more)
        scores, pending = _issue(q, softmax.weights, acc, channels, count, more, call, DIMS, GROUP, GROUPS)
        weights, shift, _, totals = _weigh(scores, no_shift, next_work, visit, channels, masks, call, GROUP, GROUPS)
        acc = _collect(pending, softmax.weights, totals, channels, count, DIMS.values)
        finished, softmax = softmax, Softmax(pack(weights, DTYPE), shift, totals)
        if output.buffers is not None:
            _write(acc, finished, work, output.buffers.index(GROUP), output, call, DIMS.values, BITS == 8)
        else:
            _write(acc, finished, work, slot(channels.q.buffers, own_q), output, call, DIMS.values, False)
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
    k_pool: gl.tensor,
    v_pool: gl.tensor,
    lse: gl.tensor,
    empty_lse: gl.tensor,
    tile_counter: gl.tensor,
    call: Call,
    DIMS: gl.constexpr,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    MASK_STAGES: gl.constexpr,
    OUT_BUFFERS: gl.constexpr,
) -> None:
    PRODUCERS: gl.constexpr = 1 if k_pool is None else 4  # warps
    WRITERS: gl.constexpr = 1 if k_pool is None else 32 * PRODUCERS
    Q_TILES: gl.constexpr = 2 if DIMS.keys <= 128 and DIMS.values <= 128 else 1  # for lack of room
    V_COLUMNS: gl.constexpr = v_desc.block_shape[-1] if v_desc.dtype.is_fp8() else DIMS.values  # transposed: the keys
    channels = Channels(
        make_tile_queue(call, GROUPS),
        make_panels(make_ring(Q_TILES * GROUPS, 1), q_desc, DIMS.keys),
        make_panels(make_ring(STAGES, GROUPS, WRITERS), k_desc, DIMS.keys),
        make_panels(make_ring(STAGES, GROUPS, WRITERS), v_desc, V_COLUMNS),
        None if mask_desc is None else make_channel(mask_desc, MASK_STAGES * GROUPS, 1),
    )
    output = Output(out_desc, make_buffers(out_desc, GROUPS) if OUT_BUFFERS else None, lse, empty_lse)
    sources = (q_desc, Source(k_desc, k_pool), Source(v_desc, v_pool), mask_desc)
    fence_async_shared()
    # The producer hands its registers to the consumers: 65,536 in all, in steps of 8 a thread.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consumer, (channels, output, call, DIMS, gl.constexpr(0), GROUPS)),
                (_consumer, (channels, output, call, DIMS, gl.constexpr(1), GROUPS)),
                (producer, (sources, channels, tile_counter, call, GROUPS)),
            ],
            [4, PRODUCERS],
            [232, 40] if k_pool is None else [224, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (channels, output, call, DIMS, gl.constexpr(0), GROUPS)),
                (_consumer, (channels, output, call, DIMS, gl.constexpr(1), GROUPS)),
                (_consumer, (channels, output, call, DIMS, gl.constexpr(2), GROUPS)),
                (producer, (sources, channels, tile_counter, call, GROUPS)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
