"""The kernel after a one-pass backward: it scales the float32 dQ accumulator and rounds it into dq."""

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


@triton.jit
def interleaved(rows: tl.tensor) -> tl.tensor:
    """Moves rows 0 to 3 of each 8 to the even places. Half a warp stores those, and neighbours share their banks."""
    return rows & ~7 | (rows & 3) << 1 | rows >> 2 & 1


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
    INTERLEAVED: tl.constexpr,
) -> None:
    """Scales the float32 accumulator and rounds it into dq."""
    seq, head, row, flat_rows = padded_block(padded_len, sizes, seqlens, BLOCK)
    if INTERLEAVED:
        flat_rows = interleaved(flat_rows)
    dq = tl.load(dq_accum_pointers(dq_accum, flat_rows, ACCUM_WIDTH, padded(DIM)))
    store_tile(select_queries(dq_rows, seq, head), row, seq.len_q, dq * scale, DIM)


def add_postprocess(
    builder: PassBuilder, params: FwdRefs, dq_accum: TensorRef, dq: TensorRef, stats: Statistics, is_interleaved: bool
) -> None:
    padded_rows, width = dq_accum.shape
    block = rows_per_program(width)
    args = (dq_accum, rows(dq), stats.padded_len, sizes(params), seqlens(params), float(params.scoring.scale))
    builder.add(Launch(backward_postprocess, padded_rows // block, args, (dq.shape[3], width, block, is_interleaved)))
