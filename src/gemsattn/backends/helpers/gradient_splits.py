"""Splitting the sums of dk and dv where they would leave too few programs: into how many, and adding them up."""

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
    RowsShape,
    load_tile,
    loop_range,
    padded,
    row_block_at,
    rows_per_program,
    select_head,
    store_tile,
)

_SPLITS_IN_FLIGHT = tl.constexpr(4)

# What it costs to start a program and write its split, and to add the splits up, in queries that take as long
_PROGRAM_COST, _SUM_COST = 512, 1536
_MAX_QUERY_SPLITS = 32  # times the number of blocks, it stays within 32 bits


@functools.lru_cache(maxsize=64)
def _query_splits(programs: int, len_q: int, multiprocessors: int) -> int:
    """Returns into how many splits a head's queries are best cut.

    The programs are equally long, and so run in waves. The costs are fitted to the Hopper kernel's.
    """

    def cost(splits: int) -> float:
        waves = -(-programs * splits // multiprocessors)
        return waves * (len_q / splits + _PROGRAM_COST) + (_SUM_COST if splits > 1 else 0)

    return min(range(1, min(len_q // _PROGRAM_COST, _MAX_QUERY_SPLITS) + 1), key=cost, default=1)


def gradient_split_count(params: FwdRefs, config: KernelConfig, device: Device) -> int:
    """Returns the splits for each head of dk and dv. `common.gqa_split` says which queries each takes."""
    (batch, key_heads, len_k, _), (_, heads, len_q, _) = params.k.shape, params.q.shape
    group, programs = heads // key_heads, batch * key_heads * -(-len_k // config.block_n)
    wanted = config.split_below * device.multiprocessors
    has_band = params.masking.left is not None or params.masking.right is not None
    if programs * group < wanted and not (has_band or params.has_tensor_mask or params.has_sequences):
        return group * _query_splits(programs * group, len_q, device.multiprocessors)
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= wanted), group)


@triton.jit
def _sum_block(
    splits: Rows,
    total: Rows,
    shape: RowsShape,
    num_splits: tl.tensor,
    index: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    batch, head, row = row_block_at(index, shape, ROWS)
    sums = tl.zeros([ROWS, padded(DIM)], tl.float32)
    for chunk in loop_range(0, tl.cdiv(num_splits, _SPLITS_IN_FLIGHT)):
        for i in tl.static_range(_SPLITS_IN_FLIGHT):
            split = chunk * _SPLITS_IN_FLIGHT + i
            length = tl.where(split < num_splits, shape.rows, 0)
            source = select_head(splits, batch, head * num_splits + split)
            sums += load_tile(source, row, length, ROWS, DIM).to(tl.float32)
    store_tile(select_head(total, batch, head), row, shape.rows, sums, DIM)


@triton.jit
def sum_gradient_splits(
    dk_splits: Rows,
    dv_splits: Rows,
    dk: Rows,
    dv: Rows,
    shape: RowsShape,
    num_splits: tl.tensor,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds up the splits of each head, which lie side by side. Programs take dk and dv alternately."""
    if tl.program_id(0) % 2 == 0:
        _sum_block(dk_splits, dk, shape, num_splits, tl.program_id(0) // 2, DIM, ROWS)
    else:
        _sum_block(dv_splits, dv, shape, num_splits, tl.program_id(0) // 2, DIM_V, ROWS)


def sum_splits(builder: PassBuilder, splits: Sequence[TensorRef], totals: Sequence[TensorRef]) -> None:
    """Adds the launch that sums the splits of dk and of dv. It does nothing if there is but one."""
    (batch, heads, len_k, dim), dim_v = totals[0].shape, totals[1].shape[3]
    num_splits, block = splits[0].shape[1] // heads, max(1, rows_per_program(max(dim, dim_v)) // 2)
    args = (*map(rows, (*splits, *totals)), RowsShape(heads, len_k, dim), num_splits)
    programs = 2 * batch * heads * -(-len_k // block) if num_splits > 1 else 0
    builder.add(Launch(sum_gradient_splits, programs, args, (dim, dim_v, block)))
