"""The join of split keys, and the epilogue that it shares with the portable forward."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.call import Call
from ..common.dropout import apply_keep_scale
from ..common.per_head import per_head
from ..common.seqlen_info import Sequence, flat_head, sequence_at
from ..common.softmax import NO_MAX, finalize_softmax, rescale_factor
from ..common.split_kv import Balance, SplitKv, partial_rows
from ..common.tile_scheduler import is_in_launch
from .tiles import Rows, address_rows, loop_range, padded, round_to, select_queries

try:
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:  # another vendor's build of Triton
    gdc_launch_dependents = gdc_wait = None

PDL_CAPABILITY = tl.constexpr(90)  # from here on `combine_splits` starts early (programmatic dependent launch)


class Output(NamedTuple):
    rows: Rows
    lse: tl.tensor  # may be null
    empty_lse: float


@triton.jit
def let_join_start(CAPABILITY: tl.constexpr) -> None:
    if CAPABILITY >= PDL_CAPABILITY:
        gdc_launch_dependents()


@triton.jit
def write_output(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    seq: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    valid: tl.tensor,
    output: Output,
    call: Call,
    DIM_V: tl.constexpr,
) -> None:
    """Normalises the accumulator, and writes the output and the log-sum-exp."""
    sink = None if call.sinks is None else per_head(call.sinks, seq.batch, head)
    norm, lse = finalize_softmax(row_max, row_sum, call.scaling, sink, output.empty_lse)
    norm *= per_head(call.descales.v, seq.batch, head // call.sizes.group)
    pointers, inside = address_rows(select_queries(output.rows, seq, head), queries, valid, DIM_V)
    tl.store(pointers, round_to(acc * apply_keep_scale(norm, call.dropout)[:, None], pointers.dtype.element_ty), inside)
    first = flat_head(seq, head, call.sizes, call.seqlens).to(tl.int64) * call.sizes.len_q + seq.q_start
    tl.store(output.lse + first + queries, lse, valid & (output.lse.to(tl.int64) != 0))


@triton.jit
def combine_splits(
    split_kv: SplitKv,
    balance: Balance,
    output: Output,
    heads_per_program: tl.tensor,
    call: Call,
    DIM_V: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    """Joins the splits of one query in a few heads, as the softmax joins blocks.

    A log-sum-exp might have lost their `row_sum`.
    """
    WIDTH: tl.constexpr = padded(DIM_V)
    query, flat = tl.program_id(0) % split_kv.height, tl.program_id(0) // split_kv.height * heads_per_program
    seq = sequence_at(flat // call.sizes.heads, call.sizes, call.seqlens)
    if CAPABILITY >= PDL_CAPABILITY:
        gdc_wait()
    if call.seqlens.cu_seqlens_q is not None:  # noqa: SIM102
        if (query >= seq.len_q) | (is_in_launch(seq, call.seqlens) == 0):
            return
    first_partial, count = seq.batch * split_kv.num_splits, seq.batch * 0 + split_kv.num_splits
    if balance is not None:
        first_partial += seq.batch
        if balance.shares > 0:
            noted = balance.partials + 2 * seq.batch
            first_partial, count = tl.load(noted), tl.load(noted + 1)

    for member in loop_range(0, tl.where(count > 1, heads_per_program, 0)):
        head = flat % call.sizes.heads + member
        acc = tl.zeros([1, WIDTH], tl.float32)
        row_max, row_sum = tl.full([1], NO_MAX, tl.float32), tl.zeros([1], tl.float32)
        for chunk in loop_range(0, tl.cdiv(count, BLOCK)):
            split = chunk * BLOCK + tl.arange(0, BLOCK)
            starts, valid = partial_rows(split_kv, first_partial + split, head, query, call, WIDTH), split < count
            split_accs = tl.load(starts[:, None] + tl.arange(0, WIDTH)[None, :], valid[:, None], 0.0)
            split_maxes, split_sums = tl.load(starts + WIDTH, valid, NO_MAX), tl.load(starts + WIDTH + 1, valid, 0.0)
            new_max = tl.maximum(row_max, tl.max(split_maxes, 0))
            rescale = rescale_factor(new_max, row_max, call.scaling)
            rescales = rescale_factor(new_max, split_maxes, call.scaling)
            acc = acc * rescale[:, None] + tl.sum(split_accs * rescales[:, None], 0, keep_dims=True)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(split_sums * rescales, 0)
        queries = query + tl.arange(0, 1)
        write_output(acc, row_max, row_sum, seq, head, queries, queries >= 0, output, call, DIM_V)
