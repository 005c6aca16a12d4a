"""Adding dQ to its float32 accumulator. Each warpgroup hands its part to an adder, a warp that does all the waiting.

ORDERED adds come in the same order in every run: that of the key tiles. All tiles walk down through the same positions,
a query block and a head each, and pass over those that they do not see. A tile adds at a position once the tile before
has published that it is past it, and so are all before that one. Tiles are claimed in this order too, so the one waited
for is running or done. After a first wave they follow each other at a distance, and hardly wait.
"""

from typing import NamedTuple

from ..common.call import Call
from ..common.schedule import Tile
from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    tma_reduce_add,
    tma_store_wait,
)
from .masks import uniform_visit
from .pipeline import Channel, await_phase
from .ptx import await_count, pair_barrier, publish_count
from .tiles import receive_tile
from .walking import QUERIES, Walk, padded_block_row, plan_walk

PARTS = gl.constexpr(2)  # counters for each tile. Those of tile 0 follow as many others, which it does not wait for
HANDOVER = gl.constexpr(2)  # the first of two hardware barriers, behind those of the warpgroups' turns
HANDOVER_WARPS = gl.constexpr(5)  # a warpgroup and its adder


class Outbox(NamedTuple):
    """A warpgroup's way out, for all three gradients."""

    buffer: Shared
    emptied: Shared  # a barrier, with a phase for each part of dQ


@gluon.jit
def await_outbox(outbox: Outbox, count: gl.tensor) -> None:
    """Until the parts of all steps before `count` have left."""
    await_phase(outbox.emptied, count + 1)


@gluon.jit
def hand_over(dq: gl.tensor, outbox: Outbox, GROUP: gl.constexpr) -> None:
    """Half of the columns, whose rows go out `interleaved`; or half of the rows, which come transposed."""
    buffer = outbox.buffer
    if buffer.shape[0] == QUERIES:
        WIDTH: gl.constexpr = dq.shape[1]  # TMA drops what lies beyond a narrower part
        rows = dq.reshape([QUERIES // 8, 2, 4, WIDTH]).permute([0, 2, 1, 3]).reshape([QUERIES, WIDTH])
        (buffer if WIDTH == buffer.shape[1] else buffer.slice(0, WIDTH, 1)).store(rows)
    else:
        buffer.permute([1, 0]).store(dq)
    pair_barrier("arrive", HANDOVER + GROUP, HANDOVER_WARPS)


@gluon.jit
def _add_part(dq_sum: Descriptor, part: Shared, flat_row: gl.tensor, GROUP: gl.constexpr) -> None:
    """A part is half of a block's rows, or half of its columns."""
    if part.shape[0] == QUERIES:
        tma_reduce_add(dq_sum, [flat_row, GROUP * part.shape[1]], part)
    else:
        tma_reduce_add(dq_sum, [flat_row + GROUP * part.shape[0], 0], part)


@gluon.jit
def _position(block: gl.tensor, member: gl.tensor, tile: Tile, walk: Walk) -> gl.tensor:
    """From 1."""
    return (gl.cdiv(tile.seq.len_q, QUERIES) - 1 - block) * walk.heads + member + 1


@gluon.jit
def adder(
    queue: Channel,
    outbox: Outbox,
    dq_sum: Descriptor,
    counters: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    KEYS: gl.constexpr,
    GROUP: gl.constexpr,
    ORDERED: gl.constexpr,
) -> None:
    tiles = 0
    tile = receive_tile(queue, tiles, call)
    while tile.number >= 0:
        walk = plan_walk(tile, call, KEYS, ORDERED)
        chain = tile.seq.batch * call.schedule.heads + tile.head
        before = counters + (chain * call.schedule.ranks + tile.number) * PARTS + GROUP
        seen = gl.where(tile.number == 0, 2**31 - 1, 0)
        for index in range(walk.route.span.stop - walk.route.span.first):
            block = uniform_visit(walk.start + index * walk.direction, walk.route, call).block
            for member in range(walk.heads):
                position = _position(block, member, tile, walk)
                flat_row = padded_block_row(tile, walk.first_head + member, block, padded_len, call)
                if ORDERED:
                    seen = await_count(before, position, seen)
                pair_barrier("sync", HANDOVER + GROUP, HANDOVER_WARPS)
                fence_async_shared()  # for the warpgroup's stores, which would wait long for one of their own
                _add_part(dq_sum, outbox.buffer, flat_row, GROUP)
                tma_store_wait(0)
                partition_barrier()
                mbarrier.arrive(outbox.emptied.index(0))
                if ORDERED:
                    publish_count(before + PARTS, position)
        if ORDERED:
            # No later tile goes lower than a band lets this one. With lists, where all spans start at 0, any may.
            last = _position(walk.route.span.first, walk.heads - 1, tile, walk)
            await_count(before, last, seen)
            publish_count(before + PARTS, last)
        tiles += 1
        tile = receive_tile(queue, tiles, call)
