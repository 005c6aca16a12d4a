"""Tiles in shared memory: copying them there with `cp.async`, and writing results back.

A tile is a tuple of slices of its head dim, each 64 or 32 columns wide. So a head dim of 96 is not padded to 128. Each
slice is an allocation of its own, since Triton puts a barrier between two copies into one.
"""

from ..common.band import may_load
from ..common.call import Call
from ..common.seqlen_info import Sequence, find_pages
from ..helpers.tiles import Rows, select_head, select_keys
from .gluon_compat import Shared, async_copy, async_load, barrier, gl, gluon

VECTOR = gl.constexpr(8)  # elements in the 16 bytes that a thread copies at once


@gluon.constexpr_function
def slice_width(dim: int) -> int:
    """Returns 64 if that divides the head dim once it is rounded up to 32, and otherwise 32."""
    return 32 if -(-dim // 32) % 2 else 64


@gluon.jit
def make_buffer(dtype: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Shared:
    """Allocates a matrix, swizzled so that the 8 rows that `ldmatrix` reads lie in different banks."""
    PHASES: gl.constexpr = min(COLUMNS, 64) // VECTOR
    return gl.allocate_shared_memory(
        dtype, [ROWS, COLUMNS], gl.SwizzledSharedLayout(VECTOR, 8 // PHASES, PHASES, [1, 0])
    )


@gluon.jit
def make_tile(rows: Rows, ROWS: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    WIDTH: gl.constexpr = slice_width(DIM)
    tile = []
    for _ in gl.static_range(0, DIM, WIDTH):
        tile += [make_buffer(rows.base.dtype.element_ty, ROWS, WIDTH)]
    return tile


@gluon.constexpr_function
def _copy_layout(width: int, warps: int) -> gl.constexpr:
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@gluon.jit
def _row_numbers(first_slice: Shared) -> gl.tensor:
    LAYOUT: gl.constexpr = _copy_layout(first_slice.shape[1], gl.num_warps())
    return gl.arange(0, first_slice.shape[0], gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _row_starts(rows: Rows, numbers: gl.tensor) -> gl.tensor:
    """Returns the pointers to some rows. With unsigned numbers and a stride in bytes, each takes two instructions."""
    offsets = numbers.to(gl.uint32).to(gl.int64) * (2 * gl.cast(rows.row_stride, gl.int64))
    return (rows.base.to(gl.pointer_type(gl.int8)) + offsets).to(rows.base.dtype)


@gluon.jit
def _address_slice(
    starts: gl.tensor, valid: gl.tensor, NUMBER: gl.constexpr, DIM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the pointers and the mask of one slice of some rows."""
    WIDTH: gl.constexpr = slice_width(DIM)
    cols = gl.arange(NUMBER * WIDTH, (NUMBER + 1) * WIDTH, gl.SliceLayout(0, _copy_layout(WIDTH, gl.num_warps())))
    inside = valid[:, None]
    if (NUMBER + 1) * WIDTH > DIM:
        inside = inside & (cols < DIM)[None, :]
    return gl.multiple_of(starts[:, None], [16, 16]) + cols[None, :], inside


@gluon.jit
def _copy(tile: gl.tuple, starts: gl.tensor, valid: gl.tensor, DIM: gl.constexpr) -> None:
    for number in gl.static_range(len(tile)):
        pointers, inside = _address_slice(starts, valid, number, DIM)
        async_load(tile[number], pointers, inside)


@gluon.jit
def copy_rows(tile: gl.tuple, rows: Rows, start: gl.tensor, length: gl.tensor, DIM: gl.constexpr) -> None:
    """Starts to copy the rows from `start` on, with zeros past `length` and past `DIM`."""
    down = _row_numbers(tile[0])
    _copy(tile, _row_starts(rows, start + down), start + down < length, DIM)


@gluon.jit
def copy_keys(
    tile: gl.tuple, rows: Rows, seq: Sequence, head: gl.tensor, col: gl.tensor, call: Call, DIM: gl.constexpr
) -> None:
    """Starts to copy a block of keys or values from wherever they lie, with zeros for what may not be loaded."""
    pages, down = call.seqlens.pages, _row_numbers(tile[0])
    if pages is None:
        starts = _row_starts(select_keys(rows, seq, head), col + down)
    else:
        page, row = find_pages(col + down, seq, pages)
        starts = _row_starts(select_head(rows, page, head), row)
    _copy(tile, starts, may_load(col + down, seq, call.band), DIM)


@gluon.jit
def await_copies() -> None:
    """Waits until all threads' copies have landed, and until all have finished with what they read before."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()


@gluon.jit
def store_rows(rows: Rows, start: gl.tensor, length: gl.tensor, slices: gl.tuple, DIM: gl.constexpr) -> None:
    """Rounds an accumulator and stores it. It passes through shared memory, for stores of 16 bytes."""
    down = _row_numbers(slices[0])
    starts = _row_starts(rows, start + down)
    for number in gl.static_range(len(slices)):
        pointers, inside = _address_slice(starts, start + down < length, number, DIM)
        rounded = slices[number].to(rows.base.dtype.element_ty)
        gl.store(pointers, gl.convert_layout(rounded, pointers.type.layout), inside)
