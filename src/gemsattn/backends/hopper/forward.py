"""A persistent, warp-specialised forward.

A producer claims tiles and loads Q, K and V. Each of GROUPS warpgroups owns 64 query rows. A step issues Q @ K.T for
one key block together with P @ V for the block before, and one warpgroup's softmax runs under another's products. The
steps of successive tiles form one stream: a tile's last P @ V goes out with the next tile's first Q @ K.T.
"""

from typing import NamedTuple

from ..common.block_mask import Route, Visit
from ..common.block_range import Span, key_span
from ..common.call import Call
from ..common.dropout import rescaled
from ..common.score_mod import per_head, score_descale
from ..common.seqlen_info import flat_head
from ..common.softmax import NO_SHIFT, Scaling, softmax_finish
from ..common.tile_scheduler import Tile
from .forward_producer import Channels, Source, plan_tile, producer
from .gluon_compat import Descriptor, Shared, fence_async_shared, gl, gluon, tma_store_wait, warpgroup_mma_wait
from .head_dim_splits import empty_pieces, make_panels, peek_pieces, pieces_of, start_scores, start_sums, write_pieces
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
from .ptx import compute_here, multiply_unless_one, pair_barrier, unpack
from .scores import uniform_visit
from .softmax import Softmax, Work, after_search, by_row, finish_scores, rounding_correction, weigh, weigh_hopefully
from .tile_queue import make_tile_queue, receive_tile
from .tma_coordinates import query_block


class Output(NamedTuple):
    desc: Descriptor
    buffers: Shared | None  # without them a tile leaves through its Q buffer, which makes room for the mask
    lse: gl.tensor  # may be null
    empty_lse: gl.tensor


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
    TURNS: gl.constexpr,
) -> tuple[gl.tensor, gl.tuple]:
    """The scores of block `count + 1`, and P @ V of block `count`, still in flight.

    Left alone, warpgroups that wait for both products may fall into step and idle together. TURNS keep them apart.
    """
    k = _peek_keys(channels.k, count + 1, more, call, DIMS.keys)
    if TURNS:
        pair_barrier("sync", GROUP)
    scores = start_scores(q, k)
    DTYPE: gl.constexpr = channels.v.buffers.dtype
    if DTYPE.is_fp8():
        v = [peek(channels.v, count).permute([1, 0])]
    else:
        v = _peek_keys(channels.v, count, True, call, DIMS.values)
    acc = start_sums(unpack(weights, DTYPE, operand_layout(acc[0].shape[1], DTYPE.primitive_bitwidth)), v, acc)
    if TURNS:
        pair_barrier("arrive", (GROUP + 1) % GROUPS)
    scores = warpgroup_mma_wait(len(v), deps=[scores])
    release(channels.k.ring, count + 1)
    return scores, acc


@gluon.jit
def _collect(pending: gl.tuple, weights: gl.tensor, channels: Channels, count: gl.tensor) -> gl.tuple:
    """Wait for P @ V of block `count`."""
    results = warpgroup_mma_wait(0, deps=pending + [weights])
    release(channels.v.ring, count)
    return results[:-1]


@gluon.jit
def _weigh_under_product(
    scores: gl.tensor,
    before: Softmax,
    pending: gl.tuple,
    work: Work,
    visit: Visit,
    channels: Channels,
    count: gl.tensor,
    call: Call,
    DIM: gl.constexpr,
    GROUPS: gl.constexpr,
) -> tuple[Softmax, gl.tuple]:
    """The full softmax, while P @ V is still in flight."""
    DTYPE: gl.constexpr = channels.k.buffers.dtype
    weights, shift, decay, totals = weigh(scores, before.shift, work, visit, call, DTYPE)
    totals += before.totals * by_row(decay, totals)
    if DIM > 64:  # the product takes long enough to finish the sums first
        compute_here(totals)
    acc = _collect(pending, before.weights, channels, count)
    softmax = after_search(weights, shift, totals, DTYPE)
    if DIM <= 64 and GROUPS == 2:  # here the multiplications hide between the exponentials
        acc = [piece * by_row(decay, piece) for piece in acc]
    else:
        acc = [multiply_unless_one(piece, by_row(decay, piece)) for piece in acc]
    return softmax, acc


@gluon.jit
def _finish_rows(
    softmax: Softmax, work: Work, output: Output, call: Call, DTYPE: gl.constexpr, HOPEFUL: gl.constexpr
) -> gl.tensor:
    """Writes a tile's log-sum-exp, and returns the factor that turns each row's sum of values into its output."""
    FLOAT8: gl.constexpr = DTYPE.is_fp8()
    seq, head, row = work.tile.seq, work.tile.head, work.row
    total = gl.convert_layout(gl.sum(softmax.totals, 1), softmax.shift.type.layout)
    scaling = Scaling(call.scaling.scale, None, None, work.rate, None, None) if FLOAT8 else call.scaling
    sink = None if call.sinks is None else per_head(call.sinks, seq.batch, head)
    norm, lse = softmax_finish(softmax.shift, total, scaling, sink, output.empty_lse)
    norm *= per_head(call.descales.v, seq.batch, head // call.sizes.group)
    if HOPEFUL and not FLOAT8:
        norm *= rounding_correction(softmax, DTYPE)
    queries = row + gl.arange(0, ROWS, lse.type.layout)
    first = flat_head(seq, head, call.sizes, call.extents).to(gl.int64) * call.sizes.len_q + seq.q_start
    gl.store(output.lse + first + queries, lse, (queries < seq.len_q) & (output.lse.to(gl.int64) != 0))
    return rescaled(norm, call.dropout)


@gluon.jit
def _write(acc: gl.tuple, norm: gl.tensor, work: Work, buffer: Shared, desc: Descriptor, DIM: gl.constexpr) -> None:
    out = [piece * by_row(norm, piece) for piece in acc]
    write_pieces(out, DIM, buffer, desc, query_block(desc, work.tile.seq, work.tile.head, work.row))


@gluon.jit
def _consumer(
    channels: Channels, output: Output, call: Call, DIMS: gl.constexpr, GROUP: gl.constexpr, GROUPS: gl.constexpr
) -> None:
    BLOCK_N: gl.constexpr = channels.k.buffers.shape[-2]
    DTYPE: gl.constexpr = channels.k.buffers.dtype
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    # ALiBi raises the shift in every block. A bias scales its blocks differently, and dropout has no registers left.
    HOPEFUL: gl.constexpr = call.alibi is None and call.scaling.unit is None and call.dropout is None
    TURNS: gl.constexpr = GROUPS > 2 or (HOPEFUL and BITS == 16)
    no_shift = gl.full([ROWS], NO_SHIFT, gl.float32, gl.SliceLayout(1, accumulator_layout(BLOCK_N, BITS)))
    if TURNS and GROUP == GROUPS - 1:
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
    scores = finish_scores(scores, work, visit, channels.mask, masks + GROUP, call, DTYPE)
    weights, shift, _, totals = weigh(scores, no_shift, work, visit, call, DTYPE)
    softmax = after_search(weights, shift, totals, DTYPE)
    masks += visit.partial.to(gl.int32)

    while work.tile.number >= 0:
        acc = empty_pieces(DIMS.values, output.desc.block_shape[-1], BITS)
        own_q = tiles * GROUPS + GROUP
        q = pieces_of(channels.q, own_q, DIMS.keys)
        for step in range(work.route.span.first + 1, work.route.span.stop):
            visit = uniform_visit(step, work.route, call)
            scores, pending = _issue(q, softmax.weights, acc, channels, count, True, call, DIMS, GROUP, GROUPS, TURNS)
            scores = finish_scores(scores, work, visit, channels.mask, masks * GROUPS + GROUP, call, DTYPE)
            if HOPEFUL:  # the scores stay alive beside the new weights, which so need the registers of the last ones
                acc = _collect(pending, softmax.weights, channels, count)
                softmax, acc = weigh_hopefully(scores, softmax, acc, work, call, DTYPE)
            else:
                softmax, acc = _weigh_under_product(
                    scores, softmax, pending, work, visit, channels, count, call, DIMS.values, GROUPS
                )
            count += 1
            masks += visit.partial.to(gl.int32)
        if output.buffers is not None:
            release(channels.q.ring, own_q)

        # Cross into the next tile. After the last one, its product runs on stale data and is dropped.
        tiles += 1
        next_work = _plan_part(receive_tile(channels.tiles, tiles, call), call, BLOCK_N, GROUP, GROUPS)
        more = next_work.tile.number >= 0
        visit = uniform_visit(next_work.route.span.first, next_work.route, call)
        visit = Visit(visit.block, visit.partial & more)
        q = peek_pieces(channels.q, own_q + GROUPS, DIMS.keys, more)
        scores, pending = _issue(q, softmax.weights, acc, channels, count, more, call, DIMS, GROUP, GROUPS, TURNS)
        norm = _finish_rows(softmax, work, output, call, DTYPE, HOPEFUL)  # which frees registers for the next softmax
        weights, shift, totals = scores, no_shift, softmax.totals
        if more:
            scores = finish_scores(scores, next_work, visit, channels.mask, masks * GROUPS + GROUP, call, DTYPE)
            weights, shift, _, totals = weigh(scores, no_shift, next_work, visit, call, DTYPE)
        acc = _collect(pending, softmax.weights, channels, count)
        softmax = after_search(weights, shift, totals, DTYPE)
        if output.buffers is not None:
            _write(acc, norm, work, output.buffers.index(GROUP), output.desc, DIMS.values)
        else:
            _write(acc, norm, work, slot(channels.q.buffers, own_q), output.desc, DIMS.values)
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
    is_dealt: gl.tensor,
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
    V_STAGES: gl.constexpr = STAGES if DIMS.keys <= 256 else STAGES - 1  # likewise
    V_COLUMNS: gl.constexpr = v_desc.block_shape[-1] if v_desc.dtype.is_fp8() else DIMS.values  # transposed: the keys
    channels = Channels(
        make_tile_queue(call, GROUPS),
        make_panels(make_ring(Q_TILES * GROUPS, 1), q_desc, DIMS.keys),
        make_panels(make_ring(STAGES, GROUPS, WRITERS), k_desc, DIMS.keys),
        make_panels(make_ring(V_STAGES, GROUPS, WRITERS), v_desc, V_COLUMNS),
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
                (producer, (sources, channels, tile_counter, is_dealt, call, GROUPS)),
            ],
            [4, PRODUCERS],
            [224, 56] if k_pool is not None else [232, 40] if Q_TILES == 2 else [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (channels, output, call, DIMS, gl.constexpr(0), GROUPS)),
                (_consumer, (channels, output, call, DIMS, gl.constexpr(1), GROUPS)),
                (_consumer, (channels, output, call, DIMS, gl.constexpr(2), GROUPS)),
                (producer, (sources, channels, tile_counter, is_dealt, call, GROUPS)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
