"""How a backward's tile of keys loops over its query blocks, and the producer that loads them."""

from dataclasses import dataclass
from typing import NamedTuple

from ..common.block_mask import BlockEntry, BlockIterator
from ..common.call import Call
from ..common.gqa_split import gqa_split_of
from ..common.seqlen_info import Sequence, TileOffset
from ..common.tile_scheduler import Tile, padded_row
from .block_mask import produce_mask, uniform_block_at, uniform_block_iterator
from .gluon_compat import Descriptor, Shared, gl, gluon, mbarrier, tma_load
from .head_dim_splits import load_boxes, produce_boxes
from .pipeline import Barriers, Pipeline, at_stage, producer_acquire
from .scores import MaskStage, block_scores
from .tile_queue import find_tile, next_dynamic_tile, send_tile
from .tma_coordinates import key_coords, query_coords

QUERIES = gl.constexpr(64)


@dataclass(frozen=True)
class DqOrder:
    """Says whom a tile waits for before it adds to dQ: see `dq_reduction`. It is a constant of the kernel."""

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
    lse_log2: Descriptor
    delta: Descriptor
    score_base: Descriptor | None
    mask: Descriptor | None


class QueryPipeline(NamedTuple):
    """Holds all that a step loads, behind one barrier."""

    barriers: Barriers
    q: Pipeline
    dout: Pipeline
    lse_log2: Shared
    delta: Shared
    score_base: Shared | None


class Pipelines(NamedTuple):
    queue: Pipeline
    k: Pipeline
    v: Pipeline
    queries: QueryPipeline
    mask: Pipeline | None


class QueryLoop(NamedTuple):
    """Describes a tile's steps: each query block of `iterator`, and in it each of `heads` query heads."""

    col: gl.tensor
    iterator: BlockIterator
    first_head: gl.tensor
    heads: gl.tensor
    start: gl.tensor
    direction: gl.tensor


class Step(NamedTuple):
    seq: Sequence
    head: gl.tensor
    entry: BlockEntry
    q_count: gl.tensor  # of all steps before it
    mask_count: gl.tensor  # of the partial ones among them


@gluon.jit
def plan_query_loop(tile: Tile, call: Call, KEYS: gl.constexpr, DQ_ORDER: gl.constexpr) -> QueryLoop:
    first_head, heads, block_range = gqa_split_of(tile, call, QUERIES, KEYS)
    iterator = uniform_block_iterator(block_range, call, tile.seq.batch, first_head // call.sizes.group, tile.number)
    # Tiles should meet the same queries at the same time, for L2's sake. Those that start together go down from the
    # last query. In a section of several waves, the short causal ones start as the long ones end, one by one, and go
    # up from the diagonal.
    downwards = True
    if not DQ_ORDER.chained and (call.band.highest is not None or call.block_mask is not None):
        is_one_wave = call.scheduler.swizzle_heads * call.scheduler.tiles_per_head <= gl.num_programs(0)
        downwards = is_one_wave | (2 * tile.number < gl.cdiv(tile.seq.len_k, KEYS))
    start = gl.where(downwards, iterator.block_range.stop - 1, iterator.block_range.first)
    return QueryLoop(tile.number * KEYS, iterator, first_head, heads, start, gl.where(downwards, -1, 1))


@gluon.jit
def padded_block_row(tile: Tile, head: gl.tensor, block: gl.tensor, padded_len: gl.tensor, call: Call) -> gl.tensor:
    return padded_row(tile.seq, head, block * QUERIES, padded_len, call.sizes, call.seqlens).to(gl.int32)


@gluon.jit
def _produce_query_block(
    queries: QueryPipeline, q_count: gl.tensor, sources: Sources, coords: gl.tuple, flat_row: gl.tensor
) -> None:
    full = producer_acquire(queries.barriers, q_count)
    ROW_STATS: gl.constexpr = 2 if sources.score_base is None else 3
    BOXES: gl.constexpr = (queries.q.buffers.shape[0] + queries.dout.buffers.shape[0]) // queries.barriers.full.shape[0]
    mbarrier.expect(full, BOXES * sources.q.block_type.nbytes + ROW_STATS * sources.lse_log2.block_type.nbytes)
    load_boxes(queries.q, q_count, sources.q, coords, full)
    load_boxes(queries.dout, q_count, sources.dout, coords, full)
    tma_load(sources.lse_log2, [flat_row], full, at_stage(queries.lse_log2, q_count))
    tma_load(sources.delta, [flat_row], full, at_stage(queries.delta, q_count))
    if sources.score_base is not None:
        tma_load(sources.score_base, [flat_row], full, at_stage(queries.score_base, q_count))


@gluon.jit
def producer(
    sources: Sources,
    pipelines: Pipelines,
    counter: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    DQ_ORDER: gl.constexpr,
) -> None:
    """Schedules tiles and loads their operands.

    Where tiles wait for earlier ones, none of them is reserved for a program that may not have started.
    """
    KEYS: gl.constexpr = sources.k.block_shape[-2]
    tile_count, q_count, mask_count = 0, 0, 0
    unreserved = gl.num_programs(0) if DQ_ORDER.waits else 0
    tile = find_tile(
        next_dynamic_tile(counter) - unreserved if DQ_ORDER.waits else gl.program_id(0), counter, call, KEYS, True
    )
    send_tile(pipelines.queue, tile_count, tile)
    while tile.number >= 0:
        loop = plan_query_loop(tile, call, KEYS, DQ_ORDER)
        first_q_count = q_count
        for index in range(loop.iterator.block_range.stop - loop.iterator.block_range.first):
            block, partial = uniform_block_at(loop.start + index * loop.direction, loop.iterator, call)
            for head in range(loop.first_head, loop.first_head + loop.heads):
                flat_row = padded_block_row(tile, head, block, padded_len, call)
                coords = query_coords(sources.q, tile.seq, head, block * QUERIES)
                _produce_query_block(pipelines.queries, q_count, sources, coords, flat_row)
                if q_count == first_q_count:  # in the order in which the last tile frees the buffers
                    kv_coords = key_coords(sources.k, tile.seq, head // call.sizes.group, loop.col)
                    produce_boxes(pipelines.v, tile_count, sources.v, kv_coords)
                    produce_boxes(pipelines.k, tile_count, sources.k, kv_coords)
                if sources.mask is not None:  # noqa: SIM102
                    if partial:
                        offset = TileOffset(tile.seq, head, block * QUERIES, loop.col)
                        produce_mask(pipelines.mask, mask_count, sources.mask, offset)
                        mask_count += 1
                q_count += 1
        tile_count += 1
        tile = find_tile(next_dynamic_tile(counter) - unreserved, counter, call, KEYS, True)
        send_tile(pipelines.queue, tile_count, tile)


@gluon.jit
def backward_scores(
    qk: gl.tensor,
    offset: TileOffset,
    step: Step,
    loop: QueryLoop,
    pipelines: Pipelines,
    call: Call,
    WG: gl.constexpr,
) -> gl.tensor:
    """Returns the transformed and masked scores of a block whose rows are keys."""
    # In a local variable, the stage's constant would become a tensor.
    return block_scores(
        qk,
        offset,
        MaskStage(pipelines.mask, step.mask_count, WG, pipelines.queries.score_base, step.q_count),
        step.entry,
        loop.iterator.block_range,
        call,
        True,
    )
