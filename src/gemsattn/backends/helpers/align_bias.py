"""Copying a bias into rows that start on 16 bytes, at a fraction of the host time of PyTorch's copy.

The launch is added for every bias, if need be without programs, so that no later length stalls to compile it.
"""

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from .arguments import rows
from .tiles import Rows, RowsShape, address_columns, load_columns, row_block_at, select_head

_ROWS, _KEYS = 8, 512


@triton.jit
def align_rows(source: Rows, aligned: Rows, shape: RowsShape, ROWS: tl.constexpr, KEYS: tl.constexpr) -> None:
    chunks = tl.cdiv(shape.columns, KEYS)
    batch, head, row = row_block_at(tl.program_id(0) // chunks, shape, ROWS)
    ELEMENT: tl.constexpr = source.base.dtype.element_ty.primitive_bitwidth // 8
    col = tl.program_id(0) % chunks * KEYS
    block = load_columns(select_head(source, batch, head), row, col, shape.rows, shape.columns, ROWS, KEYS, ELEMENT)
    down = row + tl.arange(0, ROWS)
    aligned = select_head(aligned, batch, head)
    pointers, inside = address_columns(aligned, down, col, shape.rows, shape.columns, KEYS, 16)
    tl.store(pointers, block, inside)


def copy_aligned(builder: PassBuilder, bias: TensorRef, aligned: TensorRef) -> None:
    """Copies a bias whose keys are adjacent into padded rows. It does nothing if the two are one."""
    batch, heads, height, len_k = bias.shape
    programs = 0 if aligned is bias else batch * heads * -(-height // _ROWS) * -(-len_k // _KEYS)
    args = rows(bias), rows(aligned), RowsShape(heads, height, len_k)
    builder.add(Launch(align_rows, programs, args, (_ROWS, _KEYS)))
