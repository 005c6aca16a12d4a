"""The kernel before a backward: it computes the row statistics, and zeroes the dQ accumulator and the counters."""

import math

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import BwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from ..common.seqlen_info import SeqlenInfo, Sizes
from ..common.softmax import to_lse_log2
from .arguments import rows, seqlens, sizes
from .large_bias import correct_large_bias_rows
from .statistics import Statistics, dq_accum_pointers, padded_block, row_pointers
from .tiles import Rows, load_tile, loop_range, rows_per_program, select_queries


@triton.jit
def backward_preprocess(
    out_rows: Rows,
    dout_rows: Rows,
    lse_rows: Rows,
    dlse_rows: Rows,
    has_dlse: tl.tensor,
    stats: Statistics,
    dq_accum: tl.tensor,
    counters: tl.tensor,
    counter_count: tl.tensor,
    sizes: Sizes,
    seqlens: SeqlenInfo,
    DIM_V: tl.constexpr,
    ACCUM_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills in the row statistics, and zeroes what a one-pass backward accumulates into."""
    seq, head, row, flat_row = padded_block(stats.padded_len, sizes, seqlens, BLOCK)
    out = load_tile(select_queries(out_rows, seq, head), row, seq.len_q, BLOCK, DIM_V)
    dout = load_tile(select_queries(dout_rows, seq, head), row, seq.len_q, BLOCK, DIM_V)
    queries, flat_rows = row + tl.arange(0, BLOCK), flat_row + tl.arange(0, BLOCK)
    lse = tl.load(row_pointers(lse_rows, seq, head, queries), queries < seq.len_q, float("inf"))
    # The log-sum-exp's derivative by a score is P, so dlse joins delta. What arrives for an empty row is often NaN.
    dlse = tl.load(row_pointers(dlse_rows, seq, head, queries), (queries < seq.len_q) & (has_dlse != 0), 0.0)
    dlse = tl.where(tl.abs(lse) == float("inf"), 0.0, dlse)
    tl.store(stats.lse_log2 + flat_rows, to_lse_log2(lse))
    tl.store(stats.delta + flat_rows, tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1) - dlse)
    if stats.score_base is not None:
        tl.store(stats.score_base + flat_rows, 0.0)
    if dq_accum is not None:
        tl.store(dq_accum_pointers(dq_accum, flat_rows, ACCUM_WIDTH, ACCUM_WIDTH), 0.0)
    if counters is not None:
        for i in loop_range(0, tl.cdiv(counter_count - tl.program_id(0), tl.num_programs(0))):
            tl.store(counters + i * tl.num_programs(0) + tl.program_id(0), 0)


def add_preprocess(
    builder: PassBuilder,
    params: BwdRefs,
    stats: Statistics,
    config: KernelConfig,
    dq_accum: TensorRef | None = None,
    counters: TensorRef | None = None,
) -> None:
    """Adds the launches that fill in `stats`, and zero `dq_accum` and `counters`."""
    fwd, (out, lse) = params.forward, params.outputs
    dim = out.shape[3]
    block = rows_per_program(dim)
    dlse = (rows(lse), 0) if params.dlse is None else (rows(params.dlse), 1)
    zeroed = (dq_accum, counters, None if counters is None else counters.shape[0])
    args = (rows(out), rows(params.dout), rows(lse), *dlse, stats, *zeroed, sizes(fwd), seqlens(fwd))
    constants = (dim, None if dq_accum is None else dq_accum.shape[1], block)
    builder.add(Launch(backward_preprocess, math.prod(stats.delta.shape) // block, args, constants))
    if (bias := fwd.scoring.bias) is not None:
        correct_large_bias_rows(builder, params, bias, stats, config)
