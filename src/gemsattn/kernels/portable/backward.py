"""The backward in two passes, one for dq and one for dk and dv. No atomics, so it is deterministic.

p = softmax(scale * q @ k.T)        ds = p * (dout @ v.T - delta)
dv = p.T @ dout                     dq = scale * ds @ k                 dk = scale * ds.T @ q
"""

import triton
import triton.language as tl

from ..common.masking import Band, key_span, mask_by_key, mask_by_query, needs_mask, query_span
from ..common.sequences import Schedule, Sizes, locate
from ..common.softmax import Scaling, prescaled, recompute_weights, score_gradient
from .statistics import Statistics, load_statistics
from .tiles import Rows, dot, load_tile, narrow, select_head, steps, store_tile


@triton.jit
def portable_backward_queries(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    dq_rows: Rows,
    stats: Statistics,
    sizes: Sizes,
    schedule: Schedule,
    band: Band,
    scaling: Scaling,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, head, rank = locate(tl.program_id(0), schedule)
    row = (schedule.ranks - 1 - rank) * BLOCK_M
    q = load_tile(select_head(q_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM)
    dout = load_tile(select_head(dout_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM_V)
    shift, delta = load_statistics(stats, batch * sizes.heads + head, row, BLOCK_M)
    k_rows = select_head(k_rows, batch, head // sizes.group)
    v_rows = select_head(v_rows, batch, head // sizes.group)

    dq = tl.zeros(q.shape, tl.float32)
    span = key_span(row, band, sizes, BLOCK_M, BLOCK_N)
    for block in steps(span.first, span.stop):
        col = block * BLOCK_N
        k = load_tile(k_rows, col, sizes.len_k, BLOCK_N, DIM)
        v = load_tile(v_rows, col, sizes.len_k, BLOCK_N, DIM_V)
        scores = prescaled(dot(q, k.T, None, PRECISION), scaling)
        if needs_mask(block, span):
            scores = mask_by_query(scores, row + tl.arange(0, BLOCK_M), col, tl.arange(0, BLOCK_N), band, sizes)
        weights = recompute_weights(scores, shift[:, None], scaling)
        ds = score_gradient(weights, dot(dout, v.T, None, PRECISION), delta[:, None])
        dq = dot(narrow(ds, k.dtype), k, dq, PRECISION)
    store_tile(select_head(dq_rows, batch, head), row, sizes.len_q, dq * scaling.scale, DIM)


@triton.jit
def portable_backward_keys(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    dk_rows: Rows,
    dv_rows: Rows,
    stats: Statistics,
    sizes: Sizes,
    schedule: Schedule,
    band: Band,
    scaling: Scaling,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program sums over all the query heads that share one head of dk and dv."""
    batch, gradient_head, rank = locate(tl.program_id(0), schedule)
    col = rank * BLOCK_N
    shared_by = sizes.heads // schedule.heads
    first_head = gradient_head * shared_by
    k = load_tile(select_head(k_rows, batch, first_head // sizes.group), col, sizes.len_k, BLOCK_N, DIM)
    v = load_tile(select_head(v_rows, batch, first_head // sizes.group), col, sizes.len_k, BLOCK_N, DIM_V)

    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    span = query_span(col, band, sizes, BLOCK_M, BLOCK_N)
    for member in steps(0, shared_by):
        head = first_head + member
        head_q, head_dout = select_head(q_rows, batch, head), select_head(dout_rows, batch, head)
        for block in steps(span.first, span.stop):
            row = block * BLOCK_M
            q = load_tile(head_q, row, sizes.len_q, BLOCK_M, DIM)
            dout = load_tile(head_dout, row, sizes.len_q, BLOCK_M, DIM_V)
            shift, delta = load_statistics(stats, batch * sizes.heads + head, row, BLOCK_M)
            scores = prescaled(dot(k, q.T, None, PRECISION), scaling)
            if needs_mask(block, span):
                scores = mask_by_key(scores, col + tl.arange(0, BLOCK_N), row, tl.arange(0, BLOCK_M), band, sizes)
            weights = recompute_weights(scores, shift[None, :], scaling)
            ds = score_gradient(weights, dot(v, dout.T, None, PRECISION), delta[None, :])
            dv = dot(narrow(weights, dout.dtype), dout, dv, PRECISION)
            dk = dot(narrow(ds, q.dtype), q, dk, PRECISION)
    store_tile(select_head(dk_rows, batch, gradient_head), col, sizes.len_k, dk * scaling.scale, DIM)
    store_tile(select_head(dv_rows, batch, gradient_head), col, sizes.len_k, dv, DIM_V)
