"""What only the backward of a call with a bias needs, for both families."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.call import Call
from ..common.dense_masks import as_bias
from ..common.masking import key_span, mask_by_query, needs_mask
from ..common.schedule import locate, query_tile
from ..common.scoring import per_head
from ..common.sequences import Corner, mask_size, sequence_at
from ..common.softmax import LOG2_E, NO_SHIFT
from .keys import load_keys
from .prepass import FAR
from .scores import apply_extra_masks, differentiate, finish_scores, load_bias, unmasked_scores
from .statistics import Statistics, load_statistic, row_pointers, statistic_pointers
from .tiles import Rows, address_columns, dot, load_tile, narrow, select_head, select_queries, steps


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
    lse_rows: Rows,
    has_all_keys: tl.tensor,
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
    seq, head, tile = query_tile(tl.program_id(0), call.schedule, sizes, call.extents, None, BLOCK_M)
    if call.extents.sequences is not None:  # noqa: SIM102
        if tile < 0:
            return
    row = tile * BLOCK_M
    start = Corner(seq, head, row, row * 0)
    shift = load_statistic(stats.shift, stats, start, call, BLOCK_M)
    # Where sinks or keys elsewhere keep the log-sum-exp near 0, it holds the sum well enough.
    far = (shift < float("inf")) & (tl.abs(shift) > FAR)
    if tl.max(far.to(tl.int32)) != 0:
        queries = row + tl.arange(0, BLOCK_M)
        q = load_tile(select_queries(q_rows, seq, head), row, seq.len_q, BLOCK_M, DIM)
        origin, total = tl.full([BLOCK_M], NO_SHIFT, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        if call.sinks is not None:
            sink = per_head(call.sinks, seq.batch, head)
            origin = tl.maximum(origin, sink)
            total = tl.exp(sink - origin)
        top_bias = tl.full([BLOCK_M], -float("inf"), tl.float32)
        span = key_span(row, call.band, seq, BLOCK_M, BLOCK_N)
        for block in steps(span.first, span.stop):
            col = block * BLOCK_N
            corner = Corner(seq, head, row, col)
            bias = as_bias(load_bias(bias_rows, corner, queries, BLOCK_N), call.false_value)
            bias = apply_extra_masks(bias, corner, queries, call, False)
            bias = mask_by_query(bias, queries, col, tl.arange(0, BLOCK_N), call.band, seq)
            k = load_keys(k_rows, seq, head // sizes.group, col, call, BLOCK_N, DIM)
            product = dot(q, k.T, None, PRECISION)
            scores = unmasked_scores(product, corner, call, False) * call.scaling.unit + bias
            top = tl.maximum(origin, tl.max(scores, 1))
            total = total * tl.exp(origin - top) + tl.sum(tl.exp(scores - top[:, None]), 1)
            origin = top
            top_bias = tl.maximum(top_bias, tl.max(bias, 1))
        far &= (tl.abs(top_bias) > FAR) & (total > 0)
        # What the log-sum-exp holds beyond this sum and its own rounding is the share of keys elsewhere.
        lse = tl.load(row_pointers(lse_rows, seq, head, queries), far, 0.0)
        is_shared = (has_all_keys == 0) & (lse - origin - tl.log(total) > tl.abs(lse) * 2.0**-21)
        shift = tl.where(is_shared, (lse - origin) * LOG2_E, tl.log2(total))
        tl.store(statistic_pointers(stats.origin, stats, start, call, BLOCK_M), origin, far)
        tl.store(statistic_pointers(stats.shift, stats, start, call, BLOCK_M), shift, far)


@triton.jit
def _score_gradient(
    sources: tl.tuple,
    stats: Statistics,
    corner: Corner,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    q_rows, k_rows, v_rows, dout_rows, bias_rows = sources
    seq, head, row, col = corner
    q = load_tile(select_queries(q_rows, seq, head), row, seq.len_q, BLOCK_M, DIM)
    dout = load_tile(select_queries(dout_rows, seq, head), row, seq.len_q, BLOCK_M, DIM_V)
    k = load_keys(k_rows, seq, head // call.sizes.group, col, call, BLOCK_N, DIM)
    v = load_keys(v_rows, seq, head // call.sizes.group, col, call, BLOCK_N, DIM_V)
    at_edge = needs_mask(col // BLOCK_N, key_span(row, call.band, seq, BLOCK_M, BLOCK_N))
    scores = finish_scores(dot(q, k.T, None, PRECISION), bias_rows, stats, corner, True, at_edge, call, False)
    shift = load_statistic(stats.shift, stats, corner, call, BLOCK_M)
    delta = load_statistic(stats.delta, stats, corner, call, BLOCK_M)
    return differentiate(scores, dot(dout, v.T, None, PRECISION), shift, delta, corner, True, call, False)[1]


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
    sources = q_rows, k_rows, v_rows, dout_rows, bias_rows
    height, width = mask_size(call.sizes, call.extents)
    key_blocks = tl.cdiv(width, BLOCK_N)
    own = locate(tl.program_id(0) // key_blocks, call.schedule)
    col = tl.program_id(0) % key_blocks * BLOCK_N
    count = terms.batches * terms.heads * terms.row_blocks
    share = tl.cdiv(count, terms.parts)
    first = own.batch % terms.parts * share

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for term in steps(first, tl.minimum(first + share, count)):
        batch = own.batch // terms.parts + term // terms.row_blocks // terms.heads
        head = own.head + term // terms.row_blocks % terms.heads
        row = (own.rank + term % terms.row_blocks) * BLOCK_M
        seq = sequence_at(batch, call.sizes, call.extents)
        if call.extents.sequences is None or (row < seq.len_q) & (col < seq.len_k):
            corner = Corner(seq, head, row, col)
            total += _score_gradient(sources, stats, corner, call, DIM, DIM_V, BLOCK_M, BLOCK_N, PRECISION)

    dbias_rows = select_head(dbias_rows, own.batch, own.head)
    DTYPE: tl.constexpr = dbias_rows.base.dtype.element_ty
    if terms.sums_rows:
        keys = col + tl.arange(0, BLOCK_N)
        tl.store(dbias_rows.base + keys, narrow(tl.sum(total, 0), DTYPE), keys < width)
    else:
        queries = own.rank * BLOCK_M + tl.arange(0, BLOCK_M)
        pointers, inside = address_columns(dbias_rows, queries, col, height, width, BLOCK_N, 16)
        tl.store(pointers, narrow(total, DTYPE), inside)
