"""Two memory-bound kernels, each in place of PyTorch ops that would cost several times its host time.

Both are stated for every call that may need them, if need be without programs, so that no length stalls for them.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from .arguments import rows
from .prepass import Extent, own_rows
from .tiles import (
    Rows,
    address_columns,
    load_columns,
    load_tile,
    padded,
    rows_a_program,
    select_head,
    steps,
    store_tile,
)

_ROWS, _KEYS = 8, 512
_PARTS_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def align_rows(source: Rows, aligned: Rows, extent: Extent, ROWS: tl.constexpr, KEYS: tl.constexpr) -> None:
    chunks = tl.cdiv(extent.keys, KEYS)
    batch, head, row = own_rows(tl.program_id(0) // chunks, extent, ROWS)
    ELEMENT: tl.constexpr = source.base.dtype.element_ty.primitive_bitwidth // 8
    col = tl.program_id(0) % chunks * KEYS
    block = load_columns(select_head(source, batch, head), row, col, extent.rows, extent.keys, ROWS, KEYS, ELEMENT)
    down = row + tl.arange(0, ROWS)
    pointers, inside = address_columns(select_head(aligned, batch, head), down, col, extent.rows, extent.keys, KEYS, 16)
    tl.store(pointers, block, inside)


def align_bias(builder: PassBuilder, bias: TensorRef, aligned: TensorRef) -> None:
    """Copies a bias whose keys are adjacent into padded rows. It does nothing if the two are one."""
    batch, heads, height, len_k = bias.shape
    programs = 0 if aligned is bias else batch * heads * -(-height // _ROWS) * -(-len_k // _KEYS)
    builder.add(Launch(align_rows, programs, (rows(bias), rows(aligned), Extent(heads, height, len_k)), (_ROWS, _KEYS)))


@triton.jit
def _add(
    parts: Rows, total: Rows, extent: Extent, count: tl.tensor, index: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr
) -> None:
    batch, head, row = own_rows(index, extent, ROWS)
    sums = tl.zeros([ROWS, padded(DIM)], tl.float32)
    for turn in steps(0, tl.cdiv(count, _PARTS_IN_FLIGHT)):
        for offset in tl.static_range(_PARTS_IN_FLIGHT):
            part = turn * _PARTS_IN_FLIGHT + offset
            length = tl.where(part < count, extent.rows, 0)
            sums += load_tile(select_head(parts, batch, head * count + part), row, length, ROWS, DIM).to(tl.float32)
    store_tile(select_head(total, batch, head), row, extent.rows, sums, DIM)


@triton.jit
def add_gradient_parts(
    dk_parts: Rows,
    dv_parts: Rows,
    dk: Rows,
    dv: Rows,
    extent: Extent,
    count: tl.tensor,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The parts of each head lie side by side. Programs take dk and dv in turn."""
    if tl.program_id(0) % 2 == 0:
        _add(dk_parts, dk, extent, count, tl.program_id(0) // 2, DIM, ROWS)
    else:
        _add(dv_parts, dv, extent, count, tl.program_id(0) // 2, DIM_V, ROWS)


def add_parts(builder: PassBuilder, parts: Sequence[TensorRef], totals: Sequence[TensorRef]) -> None:
    """Sums the parts of dk and of dv. It does nothing if there is but one."""
    (batch, heads, len_k, dim), dim_v = totals[0].shape, totals[1].shape[3]
    count, block = parts[0].shape[1] // heads, max(1, rows_a_program(max(dim, dim_v)) // 2)
    args = (*map(rows, (*parts, *totals)), Extent(heads, len_k, dim), count)
    programs = 2 * batch * heads * -(-len_k // block) if count > 1 else 0
    builder.add(Launch(add_gradient_parts, programs, args, (dim, dim_v, block)))
