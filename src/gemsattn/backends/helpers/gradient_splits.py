"""Into how many parts a gradient's sum is split, where it would leave too few programs. They are added afterwards."""

import functools
from collections.abc import Sequence

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import FwdRefs
from ...runtime.device import Device
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from .arguments import rows
from .tiles import (
    Rows,
    Shape,
    load_tile,
    own_rows,
    padded,
    rows_a_program,
    select_head,
    steps,
    store_tile,
)

_PARTS_IN_FLIGHT = tl.constexpr(4)

# What it costs to start a program and write its part, and to add the parts up, in the queries that would take as long
_PROGRAM_COST, _SUM_COST = 512, 1536
_MOST_QUERY_PARTS = 32  # times the number of blocks, it stays within 32 bits


@functools.lru_cache(maxsize=64)
def _query_parts(programs: int, len_q: int, multiprocessors: int) -> int:
    """The programs are equally long, and so run in waves. The costs are fitted to the Hopper kernel's."""

    def cost(parts: int) -> float:
        waves = -(-programs * parts // multiprocessors)
        return waves * (len_q / parts + _PROGRAM_COST) + (_SUM_COST if parts > 1 else 0)

    return min(range(1, min(len_q // _PROGRAM_COST, _MOST_QUERY_PARTS) + 1), key=cost, default=1)


def gradient_split_count(params: FwdRefs, config: KernelConfig, device: Device) -> int:
    """For each head of dk and dv. `backends.common.sharing` says which queries a part takes."""
    (batch, key_heads, len_k, _), (_, heads, len_q, _) = params.k.shape, params.q.shape
    group, programs = heads // key_heads, batch * key_heads * -(-len_k // config.block_n)
    wanted = config.split_below * device.multiprocessors
    has_band = params.masking.left is not None or params.masking.right is not None
    if programs * group < wanted and not (has_band or params.has_tensor_mask or params.has_sequences):
        return group * _query_parts(programs * group, len_q, device.multiprocessors)
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= wanted), group)


@triton.jit
def _add(
    parts: Rows, total: Rows, shape: Shape, count: tl.tensor, index: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr
) -> None:
    batch, head, row = own_rows(index, shape, ROWS)
    sums = tl.zeros([ROWS, padded(DIM)], tl.float32)
    for turn in steps(0, tl.cdiv(count, _PARTS_IN_FLIGHT)):
        for offset in tl.static_range(_PARTS_IN_FLIGHT):
            part = turn * _PARTS_IN_FLIGHT + offset
            length = tl.where(part < count, shape.rows, 0)
            sums += load_tile(select_head(parts, batch, head * count + part), row, length, ROWS, DIM).to(tl.float32)
    store_tile(select_head(total, batch, head), row, shape.rows, sums, DIM)


@triton.jit
def sum_gradient_splits(
    dk_parts: Rows,
    dv_parts: Rows,
    dk: Rows,
    dv: Rows,
    shape: Shape,
    count: tl.tensor,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The parts of each head lie side by side. Programs take dk and dv in turn."""
    if tl.program_id(0) % 2 == 0:
        _add(dk_parts, dk, shape, count, tl.program_id(0) // 2, DIM, ROWS)
    else:
        _add(dv_parts, dv, shape, count, tl.program_id(0) // 2, DIM_V, ROWS)


def sum_splits(builder: PassBuilder, parts: Sequence[TensorRef], row_sum: Sequence[TensorRef]) -> None:
    """Sums the parts of dk and of dv. It does nothing if there is but one."""
    (batch, heads, len_k, dim), dim_v = row_sum[0].shape, row_sum[1].shape[3]
    count, block = parts[0].shape[1] // heads, max(1, rows_a_program(max(dim, dim_v)) // 2)
    args = (*map(rows, (*parts, *row_sum)), Shape(heads, len_k, dim), count)
    programs = 2 * batch * heads * -(-len_k // block) if count > 1 else 0
    builder.add(Launch(sum_gradient_splits, programs, args, (dim, dim_v, block)))
