"""The decoding kernel's producer, a warpgroup that loads the queries, keys and values of each split.

A block that lies whole in one page goes by TMA. Any other is copied row by row with cp.async, and so are the queries.
"""

# mypy: disable-error-code="union-attr"

from typing import NamedTuple

from ..common.band import may_load, trim_to_window, window_start
from ..common.block_mask import BlockIterator
from ..common.block_range import BlockRange, key_block_range
from ..common.call import Call
from ..common.seqlen_info import Sequence, find_pages
from ..common.split_kv import Balance, Cursor, Split, has_splits_left, next_split, split_steps
from ..common.tile_scheduler import Tile
from ..helpers.tiles import Rows, select_queries
from .forward_producer import Source
from .gluon_compat import async_copy, async_load, gl, gluon, mbarrier
from .head_dim_splits import load_boxes
from .pipeline import ROWS, Pipeline, matrix, producer_acquire, stage_of
from .ptx import warp_uniform
from .softmax import WorkTile

BOX = gl.constexpr(64)  # columns, of which 576 is a multiple
COPIERS = gl.constexpr(128)  # threads


class Pipelines(NamedTuple):
    q: Pipeline
    k: Pipeline
    v: Pipeline | None  # the values of latent attention lie in the keys' buffers


class PackedRows(NamedTuple):
    """Says for each row of a tile under PackGQA which query and head it holds, if any."""

    queries: gl.tensor
    heads: gl.tensor
    valid: gl.tensor


@gluon.jit
def packed_rows(tile: Tile, call: Call, LAYOUT: gl.constexpr) -> PackedRows:
    rows, pack_gqa = gl.arange(0, ROWS, LAYOUT), call.pack_gqa
    down = rows // pack_gqa.heads
    queries = tile.number * pack_gqa.queries + down
    valid = (down < pack_gqa.queries) & (queries < tile.seq.len_q)
    return PackedRows(queries, tile.head * pack_gqa.heads + rows % pack_gqa.heads, valid)


@gluon.jit
def next_work(cursor: Cursor, balance: Balance, call: Call, BLOCK_N: gl.constexpr) -> tuple[WorkTile, Split, Cursor]:
    """Returns the next split with its steps, and the cursor after it. Each partition finds them for itself."""
    tile, split, cursor = next_split(cursor, balance, call, BLOCK_N)
    seq, row = trim_to_window(tile.seq, call.band, call.trims_window), tile.number * call.pack_gqa.queries
    whole = key_block_range(row, call.band, seq, call.pack_gqa.queries, BLOCK_N)
    first, stop = split_steps(split, whole)
    steps = BlockRange(warp_uniform(first), warp_uniform(stop), whole.full_first, whole.full_stop)
    tile = Tile(seq, tile.head, warp_uniform(tile.number))
    return WorkTile(tile, row, BlockIterator(steps, row), call.scaling.scale_log2), split, cursor


@gluon.constexpr_function
def _copy_layout() -> gl.BlockedLayout:
    """Returns the layout in which eight threads copy a box's row."""
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _copy_boxes(pipeline: Pipeline, count: gl.tensor, starts: gl.tensor, valid: gl.tensor, dim: gl.tensor) -> None:
    BOXES: gl.constexpr = pipeline.buffers.shape[0] // pipeline.barriers.full.shape[0]
    first, starts = stage_of(pipeline.barriers.full, count) * BOXES, gl.multiple_of(starts[:, None], [16, 16])
    for i in gl.static_range(BOXES):
        cols, inside = gl.arange(0, BOX, gl.SliceLayout(0, _copy_layout())) + i * BOX, valid[:, None]
        if i == BOXES - 1:
            inside = inside & (cols < dim // 8 * 8)[None, :]
        async_load(matrix(pipeline.buffers.index(first + i)), starts + cols[None, :], inside)


@gluon.jit
def _produce_queries(
    pipeline: Pipeline, count: gl.tensor, q_rows: Rows, dim: gl.tensor, tile: Tile, call: Call
) -> None:
    rows = packed_rows(tile, call, gl.SliceLayout(1, _copy_layout()))
    starts = select_queries(q_rows, tile.seq, rows.heads).base + rows.queries.to(gl.int64) * q_rows.row_stride
    full = producer_acquire(pipeline.barriers, count)
    _copy_boxes(pipeline, count, starts, rows.valid, dim)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _locate(keys: gl.tensor, seq: Sequence, source: Source, call: Call) -> tuple[gl.tensor, gl.tensor]:
    """Returns the page or the batch entry of keys, and their rows there. Packed keys have one entry."""
    if call.seqlens.pages is None:
        page, row = gl.minimum(seq.k_batch, source.desc.shape[0] - 1), seq.k_start + keys
    else:
        page, row = find_pages(keys, seq, call.seqlens.pages)
    return page, row


@gluon.jit
def _produce_block(
    pipeline: Pipeline, count: gl.tensor, source: Source, seq: Sequence, head: gl.tensor, col: gl.tensor, call: Call
) -> None:
    """Loads a block of keys or values. Its barrier counts one arrival for TMA, and one for each copying thread."""
    BLOCK_N: gl.constexpr = source.desc.block_shape[-2]
    BOXES: gl.constexpr = pipeline.buffers.shape[0] // pipeline.barriers.full.shape[0]
    keys, strides = col + gl.arange(0, BLOCK_N, gl.SliceLayout(1, _copy_layout())), source.desc.strides
    page, row = _locate(col, seq, source, call)
    pages, rows = _locate(keys, seq, source, call)
    is_whole = (col >= window_start(seq, call.band)) & (col + BLOCK_N <= seq.len_k)
    full = producer_acquire(pipeline.barriers, count)
    if is_whole & (row + BLOCK_N <= source.desc.shape[2]):
        mbarrier.expect(full, BOXES * source.desc.block_type.nbytes)
        load_boxes(pipeline, count, source.desc, [page, head, row, row * 0], full)
    else:
        starts = source.pool + head * strides[1] + (pages * strides[0] + rows * strides[2])
        _copy_boxes(pipeline, count, starts, may_load(keys, seq, call.band), source.desc.shape[3])
        mbarrier.arrive(full)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def producer(
    q_rows: Rows, keys: Source, values: Source, pipelines: Pipelines, cursor: Cursor, balance: Balance, call: Call
) -> None:
    BLOCK_N: gl.constexpr = keys.desc.block_shape[-2]
    q_count, kv_count = 0, 0
    while has_splits_left(cursor, balance, call):
        work, _, cursor = next_work(cursor, balance, call, BLOCK_N)
        if work.tile.number >= 0:
            seq, head = work.tile.seq, work.tile.head * call.pack_gqa.heads // call.sizes.group
            _produce_queries(pipelines.q, q_count, q_rows, keys.desc.shape[3], work.tile, call)
            for block in range(work.iterator.block_range.first, work.iterator.block_range.stop):
                _produce_block(pipelines.k, kv_count, keys, seq, head, block * BLOCK_N, call)
                if pipelines.v is not None:
                    _produce_block(pipelines.v, kv_count, values, seq, head, block * BLOCK_N, call)
                kv_count += 1
            q_count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
