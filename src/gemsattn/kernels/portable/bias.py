"""What only the backward of a call with a bias needs, for both families."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.call import Call
from ..common.dense_masks import as_bias
from ..common.masking import key_span, mask_by_query, needs_mask
from ..common.schedule import locate
from ..common.sequences import Corner, sequence_at
from ..common.softmax import NO_SHIFT
from .prepass import FAR
from .scores import differentiate, finish_scores, load_bias, unmasked_scores
from .statistics import Statistics, load_statistic, statistic_pointers
from .tiles import Rows, address_columns, dot, load_tile, narrow, select_head, steps


class Terms(NamedTuple):
    """How many batch entries, heads and query blocks add up to one block of a bias gradient, in how many parts."""

    batches: int
    heads: int
    row_blocks: int
    parts: int
    sums_rows: int


@triton.jit
def remeasure_far_rows(
    q_rows: Rows,
    k_rows: Rows,
    bias_rows: Rows,
    stats: Statistics,
    call: Call,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A row whose best bias is `FAR` from 0, as a finite fill is, gets its top score as its origin, and a new shift.

    Such a row lies in partial blocks only, so the others need not know of origins. Most programs end at once.
    """
    sizes = call.sizes
    batch, head, rank = locate(tl.program_id(0), call.schedule)
    seq, row = sequence_at(batch, sizes, call.extents), rank * BLOCK_M
    start = Corner(seq, head, row, row * 0)
    shift = load_statistic(stats.shift, stats, start, call, BLOCK_M)
    if tl.max(tl.where(shift < float("inf"), tl.abs(shift), 0.0)) > FAR:
        queries = row + tl.arange(0, BLOCK_M)
        q = load_tile(select_head(q_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM)
        keys = select_head(k_rows, batch, head // sizes.group)
        origin, total = tl.full([BLOCK_M], NO_SHIFT, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        top_bias = tl.full([BLOCK_M], -float("inf"), tl.float32)
        span = key_span(row, call.band, seq, BLOCK_M, BLOCK_N)
        for block in steps(span.first, span.stop):
            col = block * BLOCK_N
            corner = Corner(seq, head, row, col)
            bias = as_bias(load_bias(bias_rows, corner, queries, BLOCK_N), call.false_value)
            bias = mask_by_query(bias, queries, col, tl.arange(0, BLOCK_N), call.band, seq)
            product = dot(q, load_tile(keys, col, sizes.len_k, BLOCK_N, DIM).T, None, PRECISION)
            scores = unmasked_scores(product, corner, call, False) * call.scaling.unit + bias
            top = tl.maximum(origin, tl.max(scores, 1))
            total = total * tl.exp(origin - top) + tl.sum(tl.exp(scores - top[:, None]), 1)
            origin = top
            top_bias = tl.maximum(top_bias, tl.max(bias, 1))
        far = (tl.abs(top_bias) > FAR) & (total > 0)
        tl.store(statistic_pointers(stats.origin, stats, start, call, BLOCK_M), origin, far)
        tl.store(statistic_pointers(stats.shift, stats, start, call, BLOCK_M), tl.log2(total), far)


@triton.jit
def bias_gradient(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    bias_rows: Rows,
    dbias_rows: Rows,
    stats: Statistics,
    terms: Terms,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns a block of the bias and sums the score gradients of all that share it: no atomics.

    The schedule runs over `dbias_rows`, whose batch dimension holds the parts too.
    """
    sizes = call.sizes
    key_blocks = tl.cdiv(sizes.len_k, BLOCK_N)
    own = locate(tl.program_id(0) // key_blocks, call.schedule)
    block = tl.program_id(0) % key_blocks
    col = block * BLOCK_N
    count = terms.batches * terms.heads * terms.row_blocks
    share = tl.cdiv(count, terms.parts)
    first = own.batch % terms.parts * share

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for term in steps(first, tl.minimum(first + share, count)):
        batch = own.batch // terms.parts + term // terms.row_blocks // terms.heads
        head = own.head + term // terms.row_blocks % terms.heads
        row = (own.rank + term % terms.row_blocks) * BLOCK_M
        seq = sequence_at(batch, sizes, call.extents)
        corner = Corner(seq, head, row, col)
        q = load_tile(select_head(q_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM)
        dout = load_tile(select_head(dout_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM_V)
        k = load_tile(select_head(k_rows, batch, head // sizes.group), col, sizes.len_k, BLOCK_N, DIM)
        v = load_tile(select_head(v_rows, batch, head // sizes.group), col, sizes.len_k, BLOCK_N, DIM_V)
        at_edge = needs_mask(block, key_span(row, call.band, seq, BLOCK_M, BLOCK_N))
        scores = finish_scores(dot(q, k.T, None, PRECISION), bias_rows, stats, corner, True, at_edge, call, False)
        shift = load_statistic(stats.shift, stats, corner, call, BLOCK_M)
        delta = load_statistic(stats.delta, stats, corner, call, BLOCK_M)
        total += differentiate(scores, dot(dout, v.T, None, PRECISION), shift, delta, corner, True, call, False)[1]

    dbias_rows = select_head(dbias_rows, own.batch, own.head)
    DTYPE: tl.constexpr = dbias_rows.base.dtype.element_ty
    if terms.sums_rows:
        keys = col + tl.arange(0, BLOCK_N)
        tl.store(dbias_rows.base + keys, narrow(tl.sum(total, 0), DTYPE), keys < sizes.len_k)
    else:
        queries = own.rank * BLOCK_M + tl.arange(0, BLOCK_M)
        pointers, inside = address_columns(dbias_rows, queries, col, sizes.len_q, sizes.len_k, BLOCK_N, 16)
        tl.store(pointers, narrow(total, DTYPE), inside)
