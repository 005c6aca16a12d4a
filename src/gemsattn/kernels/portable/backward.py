"""The backward in two passes, one for dq and one for dk and dv. No atomics, so it is deterministic.

p = softmax(scale * q @ k.T + bias)     ds = p * (dout @ v.T - delta)
dv = p.T @ dout                         dq = scale * ds @ k                 dk = scale * ds.T @ q
"""

import triton
import triton.language as tl

from ..common.call import Call
from ..common.dense_masks import plan_route, visit_at
from ..common.dropout import rescaled
from ..common.masking import key_span, needs_mask, query_span
from ..common.sequences import Corner, locate
from .scores import differentiate, finish_scores
from .statistics import Statistics, load_statistic
from .tiles import Rows, dot, load_tile, narrow, select_head, steps, store_tile


@triton.jit
def portable_backward_queries(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    mask_rows: Rows,
    dq_rows: Rows,
    stats: Statistics,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sizes = call.sizes
    batch, head, rank = locate(tl.program_id(0), call.schedule)
    tile = call.schedule.ranks - 1 - rank
    row = tile * BLOCK_M
    q = load_tile(select_head(q_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM)
    dout = load_tile(select_head(dout_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM_V)
    shift = load_statistic(stats.shift, stats, Corner(batch, head, row, row * 0), sizes, BLOCK_M)
    delta = load_statistic(stats.delta, stats, Corner(batch, head, row, row * 0), sizes, BLOCK_M)
    k_rows = select_head(k_rows, batch, head // sizes.group)
    v_rows = select_head(v_rows, batch, head // sizes.group)

    dq = tl.zeros(q.shape, tl.float32)
    route = plan_route(key_span(row, call.band, sizes, BLOCK_M, BLOCK_N), call.lists, batch, head, tile)
    for step in steps(route.span.first, route.span.stop):
        block, partial = visit_at(step, route, call.lists)
        corner = Corner(batch, head, row, block * BLOCK_N)
        k = load_tile(k_rows, corner.col, sizes.len_k, BLOCK_N, DIM)
        v = load_tile(v_rows, corner.col, sizes.len_k, BLOCK_N, DIM_V)
        product = dot(q, k.T, None, PRECISION)
        scores = finish_scores(product, mask_rows, stats, corner, partial, needs_mask(block, route.span), call, False)
        _, ds = differentiate(scores, dot(dout, v.T, None, PRECISION), shift, delta, corner, partial, call, False)
        dq = dot(narrow(ds, k.dtype), k, dq, PRECISION)
    store_tile(select_head(dq_rows, batch, head), row, sizes.len_q, dq * call.scaling.scale, DIM)


@triton.jit
def portable_backward_keys(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    mask_rows: Rows,
    dk_rows: Rows,
    dv_rows: Rows,
    stats: Statistics,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program sums over all the query heads that share one head of dk and dv."""
    sizes = call.sizes
    batch, gradient_head, tile = locate(tl.program_id(0), call.schedule)
    col = tile * BLOCK_N
    shared_by = sizes.heads // call.schedule.heads
    first_head = gradient_head * shared_by
    key_head = first_head // sizes.group
    k = load_tile(select_head(k_rows, batch, key_head), col, sizes.len_k, BLOCK_N, DIM)
    v = load_tile(select_head(v_rows, batch, key_head), col, sizes.len_k, BLOCK_N, DIM_V)

    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    route = plan_route(query_span(col, call.band, sizes, BLOCK_M, BLOCK_N), call.lists, batch, key_head, tile)
    for member in steps(0, shared_by):
        head = first_head + member
        head_q, head_dout = select_head(q_rows, batch, head), select_head(dout_rows, batch, head)
        for step in steps(route.span.first, route.span.stop):
            block, partial = visit_at(step, route, call.lists)
            corner = Corner(batch, head, block * BLOCK_M, col)
            q = load_tile(head_q, corner.row, sizes.len_q, BLOCK_M, DIM)
            dout = load_tile(head_dout, corner.row, sizes.len_q, BLOCK_M, DIM_V)
            shift = load_statistic(stats.shift, stats, corner, sizes, BLOCK_M)
            delta = load_statistic(stats.delta, stats, corner, sizes, BLOCK_M)
            at_edge = needs_mask(block, route.span)
            scores = finish_scores(dot(k, q.T, None, PRECISION), mask_rows, stats, corner, partial, at_edge, call, True)
            dp = dot(v, dout.T, None, PRECISION)
            weights, ds = differentiate(scores, dp, shift, delta, corner, partial, call, True)
            dv = dot(narrow(weights, dout.dtype), dout, dv, PRECISION)
            dk = dot(narrow(ds, q.dtype), q, dk, PRECISION)
    store_tile(select_head(dk_rows, batch, gradient_head), col, sizes.len_k, dk * call.scaling.scale, DIM)
    store_tile(select_head(dv_rows, batch, gradient_head), col, sizes.len_k, rescaled(dv, call.dropout), DIM_V)
