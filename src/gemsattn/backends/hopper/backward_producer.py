"""How a backward's tile of keys walks over its query blocks, and the producer that loads them."""

from dataclasses import dataclass
from typing import NamedTuple

from ..common.block_mask import Route, Visit
from ..common.block_range import needs_mask
from ..common.call import Call
from ..common.gqa_split import share_of
from ..common.masking import mask_by_key
from ..common.seqlen_info import Corner, Sequence
from ..common.tile_scheduler import Tile, padded_row
from .gluon_compat import Descriptor, Shared, gl, gluon, mbarrier, tma_load
from .head_dim_splits import load_panels, push_panels
from .pipeline import ROWS, Channel, Ring, acquire, slot
from .scores import hide_other_segments, plan_uniform_route, push_mask, take_mask, uniform_visit, unmasked_scores
from .tile_queue import announce_tile, claim_tile, find_tile
from .tma_coordinates import key_block, query_block

QUERIES = gl.constexpr(64)


@dataclass(frozen=True)
class Order:
    """Whom a tile waits for before it adds to dQ: see `adding`. A constant of the kernel."""

    chained: bool = False
    first_stores: bool = False

    @property
    def waits(self) -> bool:
        return self.chained or self.first_stores


class Sources(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    dout: Descriptor
    shift: Descriptor
    delta: Descriptor
    origin: Descriptor | None
    mask: Descriptor | None


class QueryBlocks(NamedTuple):
    """All that a step loads, behind one barrier."""

    ring: Ring
    q: Channel
    dout: Channel
    shift: Shared
    delta: Shared
    origin: Shared | None


class Channels(NamedTuple):
    tiles: Channel
    k: Channel
    v: Channel
    queries: QueryBlocks
    mask: Channel | None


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
def plan_walk(tile: Tile, call: Call, KEYS: gl.constexpr, ORDER: gl.constexpr) -> Walk:
    first_head, heads, span = share_of(tile, call, QUERIES, KEYS)
    route = plan_uniform_route(span, call, tile.seq.batch, first_head // call.sizes.group, tile.number)
    # Tiles should meet the same queries at the same time, for L2's sake. Those that start together go down from the
    # last query. In a section of several waves, the short causal ones start as the long ones end, one by one, and go
    # up from the diagonal.
    downwards = True
    if not ORDER.chained and (call.band.highest is not None or call.lists is not None):
        is_one_wave = call.schedule.section_heads * call.schedule.ranks <= gl.num_programs(0)
        downwards = is_one_wave | (2 * tile.number < gl.cdiv(tile.seq.len_k, KEYS))
    start = gl.where(downwards, route.span.stop - 1, route.span.first)
    return Walk(tile.number * KEYS, route, first_head, heads, start, gl.where(downwards, -1, 1))


@gluon.jit
def padded_block_row(tile: Tile, head: gl.tensor, block: gl.tensor, padded_len: gl.tensor, call: Call) -> gl.tensor:
    return padded_row(tile.seq, head, block * QUERIES, padded_len, call.sizes, call.extents).to(gl.int32)


@gluon.jit
def _push_queries(
    blocks: QueryBlocks, count: gl.tensor, sources: Sources, coords: gl.tuple, flat_row: gl.tensor
) -> None:
    full = acquire(blocks.ring, count)
    STATISTICS: gl.constexpr = 2 if sources.origin is None else 3
    PANELS: gl.constexpr = (blocks.q.buffers.shape[0] + blocks.dout.buffers.shape[0]) // blocks.ring.full.shape[0]
    mbarrier.expect(full, PANELS * sources.q.block_type.nbytes + STATISTICS * sources.shift.block_type.nbytes)
    load_panels(blocks.q, count, sources.q, coords, full)
    load_panels(blocks.dout, count, sources.dout, coords, full)
    tma_load(sources.shift, [flat_row], full, slot(blocks.shift, count))
    tma_load(sources.delta, [flat_row], full, slot(blocks.delta, count))
    if sources.origin is not None:
        tma_load(sources.origin, [flat_row], full, slot(blocks.origin, count))


@gluon.jit
def producer(
    sources: Sources, channels: Channels, counter: gl.tensor, padded_len: gl.tensor, call: Call, ORDER: gl.constexpr
) -> None:
    """Where tiles wait for earlier ones, none of them is reserved for a program that may not have started."""
    KEYS: gl.constexpr = sources.k.block_shape[-2]
    tiles, count, masks = 0, 0, 0
    unreserved = gl.num_programs(0) if ORDER.waits else 0
    tile = find_tile(claim_tile(counter) - unreserved if ORDER.waits else gl.program_id(0), counter, call, KEYS, True)
    announce_tile(channels.tiles, tiles, tile)
    while tile.number >= 0:
        walk = plan_walk(tile, call, KEYS, ORDER)
        first_count = count
        for index in range(walk.route.span.stop - walk.route.span.first):
            block, partial = uniform_visit(walk.start + index * walk.direction, walk.route, call)
            for head in range(walk.first_head, walk.first_head + walk.heads):
                flat_row = padded_block_row(tile, head, block, padded_len, call)
                coords = query_block(sources.q, tile.seq, head, block * QUERIES)
                _push_queries(channels.queries, count, sources, coords, flat_row)
                if count == first_count:  # in the order in which the last tile frees the buffers
                    key_coords = key_block(sources.k, tile.seq, head // call.sizes.group, walk.col)
                    push_panels(channels.v, tiles, sources.v, key_coords)
                    push_panels(channels.k, tiles, sources.k, key_coords)
                if sources.mask is not None:  # noqa: SIM102
                    if partial:
                        corner = Corner(tile.seq, head, block * QUERIES, walk.col)
                        push_mask(channels.mask, masks, sources.mask, corner)
                        masks += 1
                count += 1
        tiles += 1
        tile = find_tile(claim_tile(counter) - unreserved, counter, call, KEYS, True)
        announce_tile(channels.tiles, tiles, tile)


@gluon.jit
def finish_scores(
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
