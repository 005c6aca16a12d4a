"""Loading, storing and multiplying tiles of strided `(B, H, L, D)` tensors."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...core.layout import ROW_PADDING
from ..common.seqlen_info import Sequence

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_range(first: tl.tensor, stop: tl.tensor) -> range:
    """Stands in for `tl.range`: Triton 3.6's interpreter cannot loop over its own scalars on numpy 2.4 or later."""
    return range(*(bound if isinstance(bound, int) else bound.handle.data.item() for bound in (first, stop)))


loop_range = _interpreted_range if INTERPRETED else tl.range


class Rows(NamedTuple):
    """Points to a tensor whose last stride is 1, and whose rows start on `row_alignment` bytes."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int


@triton.constexpr_function
def row_alignment(dim: int, bits: int) -> int:
    """Returns the alignment that the rows of a dense tensor have, up to the 16 bytes of the widest load."""
    return math.gcd(dim * bits // 8, 16)


@triton.constexpr_function
def padded(dim: int) -> int:
    """Rounds a dim up to a tile side: a power of two, and at least the 16 that a matrix product needs."""
    return max(16, 1 << (dim - 1).bit_length())


def rows_per_program(dim: int) -> int:
    """Sizes the block of a memory-bound kernel: 4096 elements, which is 32 for each of its threads."""
    return min(ROW_PADDING, 4096 >> (dim - 1).bit_length())


@triton.jit
def select_head(rows: Rows, batch: tl.tensor, head: tl.tensor) -> Rows:
    base = rows.base + batch.to(tl.int64) * rows.batch_stride + head.to(tl.int64) * rows.head_stride
    return Rows(base, rows.batch_stride, rows.head_stride, rows.row_stride)


@triton.jit
def _from_row(rows: Rows, row: tl.tensor) -> Rows:
    base = rows.base + tl.cast(row, tl.int64) * rows.row_stride
    return Rows(base, rows.batch_stride, rows.head_stride, rows.row_stride)


@triton.jit
def select_queries(rows: Rows, seq: Sequence, head: tl.tensor) -> Rows:
    return _from_row(select_head(rows, seq.batch, head), seq.q_start)


@triton.jit
def select_keys(rows: Rows, seq: Sequence, head: tl.tensor) -> Rows:
    return _from_row(select_head(rows, seq.k_batch, head), seq.k_start)


@triton.jit
def _with_columns(starts: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    cols, inside = tl.arange(0, padded(DIM)), valid[:, None]
    if padded(DIM) != DIM:
        inside = inside & (cols < DIM)[None, :]
    return starts[:, None] + cols[None, :], inside


@triton.jit
def address_rows(rows: Rows, indices: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the pointers and the load mask of rows in any order, perhaps each with a base of its own."""
    ALIGNMENT: tl.constexpr = row_alignment(DIM, rows.base.dtype.element_ty.primitive_bitwidth)
    return _with_columns(tl.multiple_of(rows.base + indices.to(tl.int64) * rows.row_stride, ALIGNMENT), valid, DIM)


@triton.jit
def load_rows(rows: Rows, indices: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    pointers, inside = address_rows(rows, indices, valid, DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _address(
    rows: Rows, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    down = tl.arange(0, BLOCK)
    starts = rows.base + (tl.cast(start, tl.int64) * rows.row_stride + down.to(tl.int64) * rows.row_stride)
    starts = tl.multiple_of(starts, row_alignment(DIM, rows.base.dtype.element_ty.primitive_bitwidth))
    return _with_columns(starts, down < length - start, DIM)


@triton.jit
def load_tile(rows: Rows, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Loads rows `[start, start + BLOCK)`, with zeros past `length` and past `DIM`."""
    pointers, inside = _address(rows, start, length, BLOCK, DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(rows: Rows, start: tl.tensor, length: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, inside = _address(rows, start, length, tile.shape[0], DIM)
    tl.store(pointers, round_to(tile, rows.base.dtype.element_ty), inside)


@triton.jit
def address_columns(
    rows: Rows,
    down: tl.tensor,
    col: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the pointers and the load mask of a block. Rows start on ALIGNMENT bytes and are padded to end so."""
    VECTOR: tl.constexpr = ALIGNMENT * 8 // rows.base.dtype.element_ty.primitive_bitwidth
    across = tl.arange(0, COLUMNS)
    starts = tl.multiple_of(rows.base + (down.to(tl.int64) * rows.row_stride + col), ALIGNMENT)
    inside = (down < height)[:, None] & (across < (width - col + VECTOR - 1) // VECTOR * VECTOR)[None, :]
    return starts[:, None] + across[None, :], inside


@triton.jit
def load_columns(
    rows: Rows,
    row: tl.tensor,
    col: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    """Loads a block, with zeros outside the matrix. The rest of a row's last vector may hold anything."""
    pointers, inside = address_columns(rows, row + tl.arange(0, ROWS), col, height, width, COLUMNS, ALIGNMENT)
    return tl.load(pointers, inside, 0)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest `dtype`. The interpreter does not do that for bfloat16 or fp8 by itself."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        rounded = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif INTERPRETED and dtype.is_fp8():
        bits = tl.abs(x).to(tl.uint32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (tl.abs(x) * 2.0**9 + 2.0**23).to(tl.uint32, bitcast=True) & 0xF
        nearest = tl.where(x == x, tl.where(tl.abs(x) < 2.0**-6, subnormal, normal), 0x7F)
        rounded = (nearest | x.to(tl.uint32, bitcast=True) >> 31 << 7).to(tl.uint8).to(dtype, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns `a @ b + acc`. The interpreter would multiply the raw bits of bfloat16."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


class RowsShape(NamedTuple):
    """Holds the shape of a tensor as it is stored: a dimension that broadcasts has size 1."""

    heads: int
    rows: int
    columns: int


@triton.jit
def row_block_at(index: tl.tensor, shape: RowsShape, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the batch entry, head and first row of the block of ROWS rows at `index`."""
    blocks = tl.cdiv(shape.rows, ROWS)
    return index // blocks // shape.heads, index // blocks % shape.heads, index % blocks * ROWS
