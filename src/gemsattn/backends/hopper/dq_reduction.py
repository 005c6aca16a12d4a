"""Adding dQ to its float32 accumulator. Each warpgroup stages its half for a store warp, which does all the waiting.

A tile may have to wait for an earlier one. That one goes down through the positions, a query block and a head each, and
publishes how far it has come. Tiles are scheduled in the order of their keys, so it is running or done. After a first
wave they follow each other at a distance, and hardly wait.

- With `first_stores`, tile 0 meets every query. It stores its dQ and the others wait for it, so that the accumulator
  needs no zeroing.
- `chained` adds come in the same order in every run. Each tile waits for the one before, which passes over the
  positions that it does not see only once all before it have.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.tile_scheduler import Tile
from .backward_producer import QUERIES, QueryLoop, padded_block_row, plan_query_loop
from .block_mask import uniform_block_at
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    tma_reduce_add,
    tma_store,
    tma_store_wait,
)
from .pipeline import Pipeline, await_phase
from .ptx import await_count, pair_barrier, publish_count
from .tile_queue import receive_tile

COUNTERS_PER_TILE = gl.constexpr(2)  # one a warpgroup. Tile 0's follow as many others, which it does not wait for
STAGING_BARRIER = gl.constexpr(2)  # the first of two hardware barriers, behind those of the ping-pong
STAGING_WARPS = gl.constexpr(5)  # a warpgroup and its store warp


class Staging(NamedTuple):
    """Holds the buffer through which a warpgroup writes all three gradients."""

    buffer: Shared
    emptied: Shared  # a barrier, with a phase for each step


@gluon.jit
def await_staging(staging: Staging, q_count: gl.tensor) -> None:
    """Waits until the dQ of all steps before `q_count` has left the staging buffer."""
    await_phase(staging.emptied, q_count + 1)


@gluon.jit
def stage_dq(dq: gl.tensor, staging: Staging, WG: gl.constexpr) -> None:
    """Hands the store warp half of the columns, with `interleaved` rows; or half of the rows, which come transposed."""
    buffer = staging.buffer
    if buffer.shape[0] == QUERIES:
        WIDTH: gl.constexpr = dq.shape[1]  # TMA drops what lies beyond a narrower half
        rows = dq.reshape([QUERIES // 8, 2, 4, WIDTH]).permute([0, 2, 1, 3]).reshape([QUERIES, WIDTH])
        (buffer if WIDTH == buffer.shape[1] else buffer.slice(0, WIDTH, 1)).store(rows)
    else:
        buffer.permute([1, 0]).store(dq)
    pair_barrier("arrive", STAGING_BARRIER + WG, STAGING_WARPS)


@gluon.jit
def _reduce_dq(
    dq_accum: Descriptor, buffer: Shared, flat_row: gl.tensor, is_first: gl.tensor, WG: gl.constexpr
) -> None:
    """Adds half of a block's rows, or half of its columns, to the accumulator. It stores them if `is_first`."""
    if buffer.shape[0] == QUERIES:
        coords = [flat_row, flat_row * 0 + WG * buffer.shape[1]]
    else:
        coords = [flat_row + WG * buffer.shape[0], flat_row * 0]
    if is_first:
        tma_store(dq_accum, coords, buffer)
    else:
        tma_reduce_add(dq_accum, coords, buffer)


@gluon.jit
def _position(block: gl.tensor, member: gl.tensor, tile: Tile, loop: QueryLoop) -> gl.tensor:
    """Returns a step's number, from 1, in a loop that goes down from the sequence's last query block."""
    return (gl.cdiv(tile.seq.len_q, QUERIES) - 1 - block) * loop.heads + member + 1


@gluon.jit
def store_warp(
    queue: Pipeline,
    staging: Staging,
    dq_accum: Descriptor,
    counters: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    KEYS: gl.constexpr,
    WG: gl.constexpr,
    DQ_ORDER: gl.constexpr,
) -> None:
    """Sends one warpgroup's staged dQ to the accumulator by TMA, in the order that DQ_ORDER asks for."""
    # Publishing takes about as long as a step at head dim 128, and as two at 64.
    PUBLISH_EVERY: gl.constexpr = QUERIES // staging.buffer.shape[0]
    tile_count = 0
    tile = receive_tile(queue, tile_count, call)
    while tile.number >= 0:
        loop = plan_query_loop(tile, call, KEYS, DQ_ORDER)
        chain = tile.seq.batch * call.scheduler.heads + tile.head
        of_first = counters + (chain * call.scheduler.tiles_per_head + 1) * COUNTERS_PER_TILE + WG
        own = of_first + tile.number * COUNTERS_PER_TILE if DQ_ORDER.chained else of_first
        awaited = own - COUNTERS_PER_TILE if DQ_ORDER.chained else of_first
        is_first = tile.number == 0
        is_awaited = (is_first | DQ_ORDER.chained) & (tile.number + 1 < call.scheduler.tiles_per_head)
        seen = gl.where(is_first, 2**31 - 1, 0)
        for index in range(loop.iterator.block_range.stop - loop.iterator.block_range.first):
            block = uniform_block_at(loop.start + index * loop.direction, loop.iterator, call).block
            for member in range(loop.heads):
                position = _position(block, member, tile, loop)
                flat_row = padded_block_row(tile, loop.first_head + member, block, padded_len, call)
                if DQ_ORDER.waits:
                    seen = await_count(awaited, position, seen)
                pair_barrier("sync", STAGING_BARRIER + WG, STAGING_WARPS)
                fence_async_shared()  # for the warpgroup's stores, which would wait long for one of their own
                _reduce_dq(dq_accum, staging.buffer, flat_row, is_first if DQ_ORDER.first_stores else False, WG)
                tma_store_wait(0)
                partition_barrier()
                mbarrier.arrive(staging.emptied.index(0))
                if DQ_ORDER.waits and is_awaited & (position % PUBLISH_EVERY == 0):
                    publish_count(own, position)
        if DQ_ORDER.waits and is_awaited:
            # No later tile goes lower than a band lets this one. With a block mask, whose ranges start at 0, any may.
            last = _position(loop.iterator.block_range.first, loop.heads - 1, tile, loop)
            await_count(awaited, last, seen)
            publish_count(own, last)
        tile_count += 1
        tile = receive_tile(queue, tile_count, call)
