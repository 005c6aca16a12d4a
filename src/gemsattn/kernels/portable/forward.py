"""out = softmax(scale * q @ k.T) @ v. A program owns a block of queries and walks over the keys."""

import triton
import triton.language as tl

from ..common.masking import Band, key_span, mask_by_query, needs_mask
from ..common.sequences import Schedule, Sizes, locate
from ..common.softmax import NO_SHIFT, Scaling, prescaled, softmax_finish, softmax_step
from .tiles import Rows, dot, load_tile, narrow, padded, select_head, steps, store_tile


@triton.jit
def portable_forward(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    out_rows: Rows,
    lse_base: tl.tensor,
    empty_lse: tl.tensor,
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
    queries = row + tl.arange(0, BLOCK_M)
    q = load_tile(select_head(q_rows, batch, head), row, sizes.len_q, BLOCK_M, DIM)
    k_rows = select_head(k_rows, batch, head // sizes.group)
    v_rows = select_head(v_rows, batch, head // sizes.group)

    acc = tl.zeros([BLOCK_M, padded(DIM_V)], tl.float32)
    shift = tl.full([BLOCK_M], NO_SHIFT, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    span = key_span(row, band, sizes, BLOCK_M, BLOCK_N)
    for block in steps(span.first, span.stop):
        col = block * BLOCK_N
        k = load_tile(k_rows, col, sizes.len_k, BLOCK_N, DIM)
        scores = prescaled(dot(q, k.T, None, PRECISION), scaling)
        if needs_mask(block, span):
            scores = mask_by_query(scores, queries, col, tl.arange(0, BLOCK_N), band, sizes)
        weights, shift, decay = softmax_step(scores, shift, scaling)
        total = total * decay + tl.sum(weights, 1)
        v = load_tile(v_rows, col, sizes.len_k, BLOCK_N, DIM_V)
        acc = dot(narrow(weights, v.dtype), v, acc * decay[:, None], PRECISION)

    norm, lse = softmax_finish(shift, total, scaling, empty_lse)
    store_tile(select_head(out_rows, batch, head), row, sizes.len_q, acc * norm[:, None], DIM_V)
    lse_base += (batch.to(tl.int64) * sizes.heads + head) * sizes.len_q
    tl.store(lse_base + queries, lse, queries < sizes.len_q)
