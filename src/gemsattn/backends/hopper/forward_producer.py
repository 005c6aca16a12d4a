"""The forward's producer: it schedules tiles, and loads their queries, keys, values and masks.

One warp does that by TMA. A cache's sequences end anywhere and its pages have any size, so a whole warpgroup copies
those row by row.
"""

from typing import NamedTuple

from ..common.band import may_load, trim_to_window
from ..common.block_mask import BlockIterator
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.seqlen_info import TileOffset, find_pages
from ..common.tile_scheduler import Tile
from .block_mask import produce_mask, uniform_block_at, uniform_block_iterator
from .gluon_compat import Descriptor, async_copy, async_load, gl, gluon
from .head_dim_splits import produce_boxes
from .pipeline import ROWS, Pipeline, at_stage, matrix, producer_acquire
from .tile_queue import find_tile, next_dynamic_tile, next_static_tile, send_tile
from .tma_coordinates import key_coords, query_coords


class Pipelines(NamedTuple):
    queue: Pipeline
    q: Pipeline
    k: Pipeline
    v: Pipeline
    mask: Pipeline | None


class Source(NamedTuple):
    desc: Descriptor
    pool: gl.tensor | None  # of a cache, whose strides are the descriptor's


@gluon.jit
def plan_tile(tile: Tile, call: Call, BLOCK_N: gl.constexpr, NUM_WG: gl.constexpr) -> tuple[gl.tensor, BlockIterator]:
    """Returns the tile's first row, and the iterator over its blocks."""
    number = gl.maximum(tile.number, 0)
    row = number * (NUM_WG * ROWS)
    block_range = key_block_range(row, call.band, tile.seq, NUM_WG * ROWS, BLOCK_N)
    return row, uniform_block_iterator(block_range, call, tile.seq.batch, tile.head, number)


@gluon.jit
def _copy_rows(pipeline: Pipeline, count: gl.tensor, source: Source, offset: TileOffset, call: Call) -> None:
    """Loads a block of a cache by cp.async.

    A thread looks up one row, and eight copy it. Each arrives on the barrier when its copies have landed.
    """
    buffer, strides = matrix(at_stage(pipeline.buffers, count)), source.desc.strides
    KEYS: gl.constexpr = buffer.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([KEYS // 16, 8], [4, 8], [4, 1], [1, 0])
    own = offset.col + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    if call.seqlens.pages is None:
        page, row = offset.seq.k_batch, offset.seq.k_start + own
    else:
        page, row = find_pages(own, offset.seq, call.seqlens.pages)
    starts = source.pool + offset.head * strides[1] + (page * strides[0] + row * strides[2])
    starts = gl.multiple_of(gl.convert_layout(starts.to(gl.int64), gl.SliceLayout(1, LAYOUT)).to(starts.dtype), 16)
    keys, cols = gl.arange(0, KEYS, starts.type.layout), gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    inside = (
        may_load(offset.col + keys, offset.seq, call.band)[:, None] & (cols < source.desc.shape[3] // 8 * 8)[None, :]
    )
    full = producer_acquire(pipeline.barriers, count)
    async_load(buffer, starts[:, None] + cols[None, :], inside)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _produce_keys(pipeline: Pipeline, count: gl.tensor, source: Source, offset: TileOffset, call: Call) -> None:
    if source.pool is not None:
        _copy_rows(pipeline, count, source, offset, call)
    else:
        produce_boxes(pipeline, count, source.desc, key_coords(source.desc, offset.seq, offset.head, offset.col))


@gluon.jit
def _produce_values(pipeline: Pipeline, count: gl.tensor, source: Source, offset: TileOffset, call: Call) -> None:
    if source.desc.dtype.is_fp8():  # transposed
        produce_boxes(pipeline, count, source.desc, [offset.seq.k_batch, offset.head, 0, offset.col])
    else:
        _produce_keys(pipeline, count, source, offset, call)


@gluon.jit
def produce_queries(
    pipeline: Pipeline, tile_count: gl.tensor, desc: Descriptor, tile: Tile, row: gl.tensor, NUM_WG: gl.constexpr
) -> None:
    """Loads each warpgroup's rows of a tile into a stage of its own."""
    for wg in gl.static_range(NUM_WG):
        coords = query_coords(desc, tile.seq, tile.head, row + wg * ROWS)
        produce_boxes(pipeline, tile_count * NUM_WG + wg, desc, coords)


@gluon.jit
def _next_tile(
    queue: Pipeline, count: gl.tensor, index: gl.tensor, counter: gl.tensor, call: Call, NUM_WG: gl.constexpr
) -> Tile:
    found = find_tile(index, counter, call, NUM_WG * ROWS, False)
    seq = trim_to_window(found.seq, call.band, call.trims_window)
    tile = Tile(seq, found.head, found.number)
    send_tile(queue, count, tile)
    return tile


@gluon.jit
def producer(
    sources: gl.tuple, pipelines: Pipelines, counter: gl.tensor, is_static: gl.tensor, call: Call, NUM_WG: gl.constexpr
) -> None:
    q_desc, k_source, v_source, mask_desc = sources
    BLOCK_N: gl.constexpr = k_source.desc.block_shape[-2]
    # Without spare buffers Q must wait for the last tile's end, and then it should not hold up K and V.
    SPARE_Q: gl.constexpr = pipelines.q.barriers.full.shape[0] > NUM_WG
    tile_count, kv_count, mask_count = 0, 0, 0
    tile = _next_tile(pipelines.queue, tile_count, gl.program_id(0), counter, call, NUM_WG)
    # V trails K by a block, as the consumers need them, also from one tile into the next.
    trailing = TileOffset(tile.seq, tile.head, tile.number, tile.number)
    while tile.number >= 0:
        row, iterator = plan_tile(tile, call, BLOCK_N, NUM_WG)
        key_head = tile.head // call.sizes.group
        if SPARE_Q:
            produce_queries(pipelines.q, tile_count, q_desc, tile, row, NUM_WG)
        for step in range(iterator.block_range.first, iterator.block_range.stop):
            block, partial = uniform_block_at(step, iterator, call)
            leading = TileOffset(tile.seq, key_head, row, block * BLOCK_N)
            _produce_keys(pipelines.k, kv_count, k_source, leading, call)
            if kv_count > 0:
                _produce_values(pipelines.v, kv_count - 1, v_source, trailing, call)
            trailing = leading
            if not SPARE_Q:  # noqa: SIM102
                if step == iterator.block_range.first:
                    produce_queries(pipelines.q, tile_count, q_desc, tile, row, NUM_WG)
            if mask_desc is not None:  # noqa: SIM102
                if partial:
                    for wg in gl.static_range(NUM_WG):
                        offset = TileOffset(tile.seq, tile.head, row + wg * ROWS, leading.col)
                        produce_mask(pipelines.mask, mask_count * NUM_WG + wg, mask_desc, offset)
                    mask_count += 1
            kv_count += 1
        tile_count += 1
        index = next_static_tile(tile_count)
        if is_static == 0:
            index = next_dynamic_tile(counter)
        tile = _next_tile(pipelines.queue, tile_count, index, counter, call, NUM_WG)
    if kv_count > 0:
        _produce_values(pipelines.v, kv_count - 1, v_source, trailing, call)
    if k_source.pool is not None:
        async_copy.commit_group()
        async_copy.wait_group(0)
