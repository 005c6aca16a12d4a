"""The kernel before a backward: it computes the row statistics, and zeroes the dQ accumulator and the counters."""

import math

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import BwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from ..common.seqlen_info import Extents, Sizes
from ..common.softmax import backward_shift
from .arguments import extents, rows, sizes
from .large_bias import correct_large_bias_rows
from .statistics import (
    Statistics,
    dq_accum_pointers,
    padded_block,
    row_pointers,
)
from .tiles import Rows, load_tile, rows_a_program, select_queries, steps


@triton.jit
def prepare_backward(
    out_rows: Rows,
    dout_rows: Rows,
    lse_rows: Rows,
    dlse_rows: Rows,
    has_dlse: tl.tensor,
    stats: Statistics,
    dq_sum: tl.tensor,
    counters: tl.tensor,
    counter_count: tl.tensor,
    sizes: Sizes,
    extents: Extents,
    DIM_V: tl.constexpr,
    SUM_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill in the statistics, and zero what the Hopper kernel accumulates into."""
    seq, head, row, flat_rows = padded_block(stats.padded_len, sizes, extents, BLOCK)
    out = load_tile(select_queries(out_rows, seq, head), row, seq.len_q, BLOCK, DIM_V)
    dout = load_tile(select_queries(dout_rows, seq, head), row, seq.len_q, BLOCK, DIM_V)
    queries = row + tl.arange(0, BLOCK)
    lse = tl.load(row_pointers(lse_rows, seq, head, queries), queries < seq.len_q, float("inf"))
    # A score's derivative of the log-sum-exp is its weight. What arrives for an empty row is often NaN.
    dlse = tl.load(row_pointers(dlse_rows, seq, head, queries), (queries < seq.len_q) & (has_dlse != 0), 0.0)
    dlse = tl.where(tl.abs(lse) == float("inf"), 0.0, dlse)
    tl.store(stats.shift + flat_rows, backward_shift(lse))
    tl.store(stats.delta + flat_rows, tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1) - dlse)
    if stats.origin is not None:
        tl.store(stats.origin + flat_rows, 0.0)
    if dq_sum is not None:
        tl.store(dq_accum_pointers(dq_sum, flat_rows, SUM_WIDTH, SUM_WIDTH), 0.0)
    if counters is not None:
        for turn in steps(0, tl.cdiv(counter_count - tl.program_id(0), tl.num_programs(0))):
            tl.store(counters + turn * tl.num_programs(0) + tl.program_id(0), 0)


def prepare(
    builder: PassBuilder,
    params: BwdRefs,
    stats: Statistics,
    tiles: KernelConfig,
    dq_sum: TensorRef | None = None,
    counters: TensorRef | None = None,
) -> None:
    """States the launches that fill in `stats`, and zero the other two."""
    call, (out, lse) = params.forward, params.outputs
    dim = out.shape[3]
    block = rows_a_program(dim)
    dlse = (rows(lse), 0) if params.dlse is None else (rows(params.dlse), 1)
    zeroed = (dq_sum, counters, None if counters is None else counters.shape[0])
    args = (rows(out), rows(params.dout), rows(lse), *dlse, stats, *zeroed, sizes(call), extents(call))
    constants = (dim, None if dq_sum is None else dq_sum.shape[1], block)
    builder.add(Launch(prepare_backward, math.prod(stats.delta.shape) // block, args, constants))
    if (bias := call.scoring.bias) is not None:
        correct_large_bias_rows(builder, params, bias, stats, tiles)
