"""The persistent kernels' tile scheduler, and the queue by which the producer hands its tiles to the consumers."""

from ..common.call import Call
from ..common.seqlen_info import Sequence, sequence_at
from ..common.tile_scheduler import Tile, key_tile, query_tile
from .gluon_compat import gl, gluon, mbarrier, partition_barrier
from .pipeline import Pipeline, at_stage, await_phase, consumer_release, make_pipeline_barriers, producer_acquire
from .ptx import warp_uniform


@gluon.jit
def make_tile_queue(call: Call, READERS: gl.constexpr) -> Pipeline:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    FIELDS: gl.constexpr = 4 if call.seqlens.sequences is None else 8
    return Pipeline(make_pipeline_barriers(2, READERS), gl.allocate_shared_memory(gl.int32, [2, FIELDS], LAYOUT))


@gluon.jit
def next_dynamic_tile(counter: gl.tensor) -> gl.tensor:
    """Returns the next index of the dynamic scheduler.

    Each program starts on the tile with its own number; the rest go to whoever is free first.
    """
    return gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def next_static_tile(wave: gl.tensor) -> gl.tensor:
    """Returns the next index of the static scheduler, which needs no counter.

    Every other wave goes backwards, which pairs long tiles with short ones.
    """
    programs, own = gl.num_programs(0), gl.program_id(0)
    return wave * programs + gl.where(wave % 2 == 0, own, programs - 1 - own)


@gluon.jit
def _tile_at(index: gl.tensor, call: Call, ROWS: gl.constexpr, BY_KEY: gl.constexpr) -> Tile:
    last = gl.minimum(index, call.scheduler.tiles - 1)
    if BY_KEY:
        tile = key_tile(last, call.scheduler, call.sizes, call.seqlens, ROWS)
    else:
        tile = query_tile(last, call.scheduler, call.sizes, call.seqlens, None, ROWS)
    return Tile(tile.seq, tile.head, gl.where(index < call.scheduler.tiles, tile.number, -1))


@gluon.jit
def find_tile(index: gl.tensor, counter: gl.tensor, call: Call, ROWS: gl.constexpr, BY_KEY: gl.constexpr) -> Tile:
    """Returns the tile at `index`, or the next one if that slot is empty. A negative number means that none is left."""
    tile = _tile_at(index, call, ROWS, BY_KEY)
    if call.seqlens.sequences is not None:
        while (tile.number < 0) & (index < call.scheduler.tiles):
            index = next_dynamic_tile(counter)
            tile = _tile_at(index, call, ROWS, BY_KEY)
    return tile


@gluon.jit
def send_tile(queue: Pipeline, count: gl.tensor, tile: Tile) -> None:
    """Puts a tile into the queue, which spares the consumers the divisions and the loads."""
    FIELDS: gl.constexpr = queue.buffers.shape[1]
    field = gl.arange(0, FIELDS, gl.BlockedLayout([FIELDS], [32], [gl.num_warps()], [0]))
    record = gl.where(field == 0, tile.head, tile.number)
    # This serialises the `Sequence` in the order of its fields. A dense batch needs only the first.
    for i in gl.static_range(2, FIELDS):
        record = gl.where(field == i, tile.seq[i - 2], record)
    full = producer_acquire(queue.barriers, count)
    at_stage(queue.buffers, count).store(record)
    partition_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _field(record: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return warp_uniform(gl.sum(gl.where(gl.arange(0, record.shape[0], record.type.layout) == INDEX, record, 0), 0))


@gluon.jit
def receive_tile(queue: Pipeline, count: gl.tensor, call: Call) -> Tile:
    """Takes the next tile from the queue."""
    await_phase(queue.barriers.full, count)
    record = at_stage(queue.buffers, count).load(
        gl.BlockedLayout([queue.buffers.shape[1]], [32], [gl.num_warps()], [0])
    )
    if call.seqlens.sequences is None:
        seq = sequence_at(_field(record, 2), call.sizes, call.seqlens)
    else:
        seq = Sequence(
            _field(record, 2),
            _field(record, 3),
            _field(record, 4),
            _field(record, 5),
            _field(record, 6),
            _field(record, 7),
        )
    tile = Tile(seq, _field(record, 0), _field(record, 1))
    consumer_release(queue.barriers, count)
    return tile
