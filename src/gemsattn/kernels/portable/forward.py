"""out = softmax(scale * q @ k.T + bias) @ v. A program owns a block of queries and walks over the keys."""

import triton
import triton.language as tl

from ..common.call import Call
from ..common.dense_masks import plan_route, visit_at
from ..common.dropout import drop, rescaled
from ..common.masking import key_span, needs_mask
from ..common.sequences import Corner, locate
from ..common.softmax import NO_SHIFT, softmax_finish, softmax_step
from .scores import finish_scores, keeps
from .tiles import Rows, dot, load_tile, narrow, padded, select_head, steps, store_tile


@triton.jit
def portable_forward(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    mask_rows: Rows,
    out_rows: Rows,
    lse_base: tl.tensor,
    empty_lse: tl.tensor,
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
    k_rows = select_head(k_rows, batch, head // sizes.group)
    v_rows = select_head(v_rows, batch, head // sizes.group)

    acc = tl.zeros([BLOCK_M, padded(DIM_V)], tl.float32)
    shift = tl.full([BLOCK_M], NO_SHIFT, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    route = plan_route(key_span(row, call.band, sizes, BLOCK_M, BLOCK_N), call.lists, batch, head, tile)
    for step in steps(route.span.first, route.span.stop):
        block, partial = visit_at(step, route, call.lists)
        corner = Corner(batch, head, row, block * BLOCK_N)
        product = dot(q, load_tile(k_rows, corner.col, sizes.len_k, BLOCK_N, DIM).T, None, PRECISION)
        scores = finish_scores(product, mask_rows, None, corner, partial, needs_mask(block, route.span), call, False)
        weights, shift, decay = softmax_step(scores, shift, call.scaling, partial)
        total = total * decay + tl.sum(weights, 1)
        if call.dropout is not None:
            weights = drop(weights, keeps(weights, corner, call, False))
        v = load_tile(v_rows, corner.col, sizes.len_k, BLOCK_N, DIM_V)
        acc = dot(narrow(weights, v.dtype), v, acc * decay[:, None], PRECISION)

    norm, lse = softmax_finish(shift, total, call.scaling, empty_lse)
    store_tile(select_head(out_rows, batch, head), row, sizes.len_q, acc * rescaled(norm, call.dropout)[:, None], DIM_V)
    queries = row + tl.arange(0, BLOCK_M)
    lse_base += (batch.to(tl.int64) * sizes.heads + head) * sizes.len_q
    tl.store(lse_base + queries, lse, queries < sizes.len_q)
