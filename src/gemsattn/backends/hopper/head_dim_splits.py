"""Head dims that are no power of two, as the sides of all tiles and buffers must be.

A channel's slot holds a block of rows in equal panels, side by side, each one TMA block. Products take it in pieces:
slices of a panel that are powers of two and add up to DIM, as 96 = 64 + 32. A result is a tuple of such pieces.
DIM is a multiple of 16, the depth of one product.
"""

from dataclasses import dataclass

from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
)
from .pipeline import (
    Channel,
    Ring,
    acquire,
    await_phase,
    empty_accumulator,
    make_buffers,
    matrix,
    operand_layout,
    stage_of,
    start_product,
)


@dataclass(frozen=True)
class Dims:
    """The columns that products take. A constant of the kernel: in a tuple Triton would make tensors of them."""

    keys: int
    values: int


@gluon.constexpr_function
def _panel_count(dim: int, panel: int) -> int:
    return -(-dim // panel)


@gluon.constexpr_function
def _piece_count(dim: int, panel: int) -> int:
    return dim // panel + (dim % panel).bit_count()


@gluon.constexpr_function
def _start(index: int, dim: int, panel: int) -> int:
    """The widest come first, so each piece starts on a multiple of its width."""
    start = 0
    for _ in range(index):
        start += min(panel, 1 << (dim - start).bit_length() - 1)
    return start


@gluon.constexpr_function
def _width(index: int, dim: int, panel: int) -> int:
    return _start(index + 1, dim, panel) - _start(index, dim, panel)


@gluon.jit
def make_panels(ring: Ring, desc: Descriptor, DIM: gl.constexpr) -> Channel:
    return Channel(ring, make_buffers(desc, ring.full.shape[0] * _panel_count(DIM, desc.block_shape[-1])))


@gluon.jit
def _at_column(coords: gl.tuple, COLUMN: gl.constexpr) -> gl.tuple:
    return coords[:-1] + [coords[-1] + COLUMN]


@gluon.jit
def load_panels(channel: Channel, count: gl.tensor, desc: Descriptor, coords: gl.tuple, full: Shared) -> None:
    PANELS: gl.constexpr = channel.buffers.shape[0] // channel.ring.full.shape[0]
    first = stage_of(channel.ring.full, count) * PANELS
    for i in gl.static_range(PANELS):
        tma_load(desc, _at_column(coords, i * desc.block_shape[-1]), full, channel.buffers.index(first + i))


@gluon.jit
def push_panels(channel: Channel, count: gl.tensor, desc: Descriptor, coords: gl.tuple) -> None:
    full = acquire(channel.ring, count)
    mbarrier.expect(full, channel.buffers.shape[0] // channel.ring.full.shape[0] * desc.block_type.nbytes)
    load_panels(channel, count, desc, coords, full)


@gluon.jit
def _piece(panel: Shared, INDEX: gl.constexpr, DIM: gl.constexpr) -> Shared:
    PANEL: gl.constexpr = panel.shape[1]
    WIDTH: gl.constexpr = _width(INDEX, DIM, PANEL)
    return panel if WIDTH == PANEL else panel.slice(_start(INDEX, DIM, PANEL) % PANEL, WIDTH, 1)


@gluon.jit
def pieces_at(buffers: Shared, stage: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    PANEL: gl.constexpr = buffers.shape[-1]
    pieces = []
    for i in gl.static_range(_piece_count(DIM, PANEL)):
        panel = buffers.index(stage * _panel_count(DIM, PANEL) + _start(i, DIM, PANEL) // PANEL)
        pieces += [_piece(matrix(panel), i, DIM)]
    return pieces


@gluon.jit
def pieces_of(channel: Channel, count: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    return pieces_at(channel.buffers, stage_of(channel.ring.full, count), DIM)


@gluon.jit
def peek_pieces(channel: Channel, count: gl.tensor, DIM: gl.constexpr, wanted: gl.tensor = True) -> gl.tuple:
    await_phase(channel.ring.full, count, wanted)
    return pieces_of(channel, count, DIM)


@gluon.jit
def empty_pieces(DIM: gl.constexpr, PANEL: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tuple:
    pieces = []
    for i in gl.static_range(_piece_count(DIM, PANEL)):
        pieces += [empty_accumulator(_width(i, DIM, PANEL), BITS)]
    return pieces


@gluon.jit
def start_scores(a: gl.tuple, b: gl.tuple) -> gl.tensor:
    """`a @ b.T`. A wait counts it as one product for each piece."""
    scores = start_product(a[0], b[0].permute([1, 0]))
    for i in gl.static_range(1, len(a)):
        scores = warpgroup_mma(a[i], b[i].permute([1, 0]), scores, is_async=True)
    return scores


@gluon.jit
def start_sums(left: gl.tensor, right: gl.tuple, sums: gl.tuple) -> gl.tuple:
    """`sums + left @ right`, with `left` laid out for the first piece. A wait counts one product for each piece."""
    started = [warpgroup_mma(left, right[0], sums[0], is_async=True)]
    for i in gl.static_range(1, len(sums)):
        operand = gl.convert_layout(left, operand_layout(sums[i].shape[1]), assert_trivial=True)
        started += [warpgroup_mma(operand, right[i], sums[i], is_async=True)]
    return started


@gluon.jit
def write_pieces(pieces: gl.tuple, DIM: gl.constexpr, buffer: Shared, desc: Descriptor, coords: gl.tuple) -> None:
    """Panel by panel, through a buffer that the last copy may still be reading. TMA drops the columns beyond DIM."""
    PANEL: gl.constexpr = buffer.shape[-1]
    rows = matrix(buffer)
    rounded = [piece.to(desc.dtype) for piece in pieces]
    for panel in gl.static_range(_panel_count(DIM, PANEL)):
        tma_store_wait(0)
        partition_barrier()
        for i in gl.static_range(len(pieces)):
            if _start(i, DIM, PANEL) // PANEL == panel:
                _piece(rows, i, DIM).store(rounded[i])
        fence_async_shared()
        partition_barrier()
        tma_store(desc, _at_column(coords, panel * PANEL), buffer)
