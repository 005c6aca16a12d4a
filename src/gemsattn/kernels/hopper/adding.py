"""Adding dQ in the same order in every run: that of the key tiles.

All tiles walk down through the same positions, a query block and a head each, and pass over those that they do not
see. A tile adds at a position once the tile before has published that it is past it, and so are all before that one.
Tiles are claimed in this order too, so the one waited for is running or done. After a first wave they follow each other
at a distance, and hardly wait. A warp of its own does the waiting for each warpgroup's part.
"""

from ..common.call import Call
from ..common.schedule import Tile
from .gluon_compat import Descriptor, Shared, gl, gluon, tma_reduce_add, tma_store_wait
from .masks import uniform_visit
from .pipeline import Channel, await_phase, release
from .ptx import await_count, publish_count
from .tiles import receive_tile
from .walking import QUERIES, Walk, padded_block_row, plan_walk

PARTS = gl.constexpr(2)  # counters for each tile. Those of tile 0 follow as many others, which it does not wait for


@gluon.jit
def add_part(dq_sum: Descriptor, part: Shared, flat_row: gl.tensor, GROUP: gl.constexpr) -> None:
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
    parts: Channel,
    dq_sum: Descriptor,
    counters: gl.tensor,
    padded_len: gl.tensor,
    call: Call,
    KEYS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    tiles, count = 0, 0
    tile = receive_tile(queue, tiles, call)
    while tile.number >= 0:
        walk = plan_walk(tile, call, KEYS, True)
        chain = tile.seq.batch * call.schedule.heads + tile.head
        before = counters + (chain * call.schedule.ranks + tile.number) * PARTS + GROUP
        seen = gl.where(tile.number == 0, 2**31 - 1, 0)
        for index in range(walk.route.span.stop - walk.route.span.first):
            block = uniform_visit(walk.start - index, walk.route, call).block
            for member in range(walk.heads):
                position = _position(block, member, tile, walk)
                seen = await_count(before, position, seen)
                await_phase(parts.ring.full, count)
                flat_row = padded_block_row(tile, walk.first_head + member, block, padded_len, call)
                add_part(dq_sum, parts.buffers, flat_row, GROUP)
                tma_store_wait(0)
                release(parts.ring, count)
                publish_count(before + PARTS, position)
                count += 1
        # No later tile goes lower than a band lets this one. With lists, where all spans start at 0, any may.
        last = _position(walk.route.span.first, walk.heads - 1, tile, walk)
        await_count(before, last, seen)
        publish_count(before + PARTS, last)
        tiles += 1
        tile = receive_tile(queue, tiles, call)
