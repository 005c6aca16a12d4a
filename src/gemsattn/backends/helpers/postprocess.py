"""The kernel after a one-pass backward: it scales the float32 dQ accumulator and rounds it into dq."""

from typing import Literal

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..common.seqlen_info import SeqlenInfo, Sizes
from .arguments import rows, seqlens, sizes
from .statistics import Statistics, dq_accum_pointers, padded_block
from .tiles import Rows, padded, rows_per_program, select_queries, store_tile

AccumulatorOrder = Literal["rows", "interleaved", "fragments"]


@triton.jit
def interleaved(rows: tl.tensor) -> tl.tensor:
    """Moves rows 0 to 3 of each 8 to the even places. Half a warp stores those, and neighbours share their banks."""
    return rows & ~7 | (rows & 3) << 1 | rows >> 2 & 1


@triton.jit
def fragment_offsets(rows: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Orders each 8 rows as `mma.sync` leaves them, so that one register of a warp's threads fills 128 bytes."""
    return (rows & -8) * WIDTH + (cols & -8) * 8 + (cols & 1) * 32 + (rows & 7) * 4 + (cols >> 1 & 3)


@triton.jit
def _load_fragments(
    dq_accum: tl.tensor, flat_row: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Loads rows that lie as `fragment_offsets` says."""
    starts = flat_row + 8 * tl.arange(0, ROWS // 8)
    fragments = tl.load(dq_accum_pointers(dq_accum, starts, WIDTH, 8 * COLUMNS))
    return fragments.reshape(ROWS // 8, COLUMNS // 8, 2, 8, 4).permute(0, 3, 1, 4, 2).reshape(ROWS, COLUMNS)


@triton.jit
def backward_postprocess(
    dq_accum: tl.tensor,
    dq_rows: Rows,
    padded_len: tl.tensor,
    sizes: Sizes,
    seqlens: SeqlenInfo,
    scale: tl.tensor,
    DIM: tl.constexpr,
    ACCUM_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ORDER: tl.constexpr,
) -> None:
    """Scales the float32 accumulator and rounds it into dq."""
    seq, head, row, flat_row = padded_block(padded_len, sizes, seqlens, BLOCK)
    flat_rows = flat_row + tl.arange(0, BLOCK)
    if ORDER == "interleaved":
        flat_rows = interleaved(flat_rows)
    if ORDER == "fragments":
        dq = _load_fragments(dq_accum, flat_row, ACCUM_WIDTH, BLOCK, padded(DIM))
    else:
        dq = tl.load(dq_accum_pointers(dq_accum, flat_rows, ACCUM_WIDTH, padded(DIM)))
    store_tile(select_queries(dq_rows, seq, head), row, seq.len_q, dq * scale, DIM)


def add_postprocess(
    builder: PassBuilder,
    params: FwdRefs,
    dq_accum: TensorRef,
    dq: TensorRef,
    stats: Statistics,
    order: AccumulatorOrder,
) -> None:
    padded_rows, width = dq_accum.shape
    block = rows_per_program(width)
    args = (dq_accum, rows(dq), stats.padded_len, sizes(params), seqlens(params), float(params.scoring.scale))
    builder.add(Launch(backward_postprocess, padded_rows // block, args, (dq.shape[3], width, block, order)))
