"""The backward in two passes, one for dq and one for dk and dv. No atomics, so it is deterministic.

p = softmax(scale * q @ k.T + bias)     ds = p * (dout @ v.T - delta)
dv = p.T @ dout                         dq = scale * ds @ k                 dk = scale * ds.T @ q
"""

import triton
import triton.language as tl

from ..common.block_mask import block_at, make_block_iterator
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.dropout import apply_keep_scale
from ..common.gqa_split import gqa_split_of
from ..common.score_mod import precise_tanh
from ..common.scores import score_mod_backward
from ..common.seqlen_info import TileOffset
from ..common.tile_scheduler import Tile, key_tile, query_tile
from ..helpers.kv_loads import load_kv
from ..helpers.score_gradient import softmax_backward
from ..helpers.scores import DenseMask, block_scores, score_index
from ..helpers.statistics import Statistics, load_row_stat
from ..helpers.tiles import Rows, dot, load_tile, loop_range, round_to, select_keys, select_queries, store_tile
from .head_dim_splits import first_split_width, from_column


@triton.constexpr_function
def _first_columns(dim: int) -> int:
    """Returns the first split of q and k. Padded to 1024 columns, they would not fit 99 KiB of shared memory."""
    return first_split_width(dim) if dim > 512 else dim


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
    """Computes dq for one tile of queries."""
    sizes = call.sizes
    seq, head, tile = query_tile(tl.program_id(0), call.scheduler, sizes, call.seqlens, None, BLOCK_M)
    if call.seqlens.sequences is not None:  # noqa: SIM102
        if tile < 0:
            return
    row = tile * BLOCK_M
    FIRST: tl.constexpr = _first_columns(DIM)
    q_rows = select_queries(q_rows, seq, head)
    q = load_tile(q_rows, row, seq.len_q, BLOCK_M, FIRST)
    if FIRST < DIM:
        other_q = load_tile(from_column(q_rows, FIRST), row, seq.len_q, BLOCK_M, DIM - FIRST)
        other_dq = tl.zeros(other_q.shape, tl.float32)
    dout = load_tile(select_queries(dout_rows, seq, head), row, seq.len_q, BLOCK_M, DIM_V)
    lse_log2 = load_row_stat(stats.lse_log2, stats, TileOffset(seq, head, row, row * 0), call, BLOCK_M)
    delta = load_row_stat(stats.delta, stats, TileOffset(seq, head, row, row * 0), call, BLOCK_M)
    key_head = head // sizes.group

    dq = tl.zeros(q.shape, tl.float32)
    iterator = make_block_iterator(
        key_block_range(row, call.band, seq, BLOCK_M, BLOCK_N), call.block_mask, seq.batch, head, tile
    )
    for step in loop_range(iterator.block_range.first, iterator.block_range.stop):
        entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
        offset = TileOffset(seq, head, row, entry.block * BLOCK_N)
        k = load_kv(k_rows, seq, key_head, offset.col, call, BLOCK_N, FIRST)
        v = load_kv(v_rows, seq, key_head, offset.col, call, BLOCK_N, DIM_V)
        qk = dot(q, k.T, None, PRECISION)
        if FIRST < DIM:
            other_k = load_kv(from_column(k_rows, FIRST), seq, key_head, offset.col, call, BLOCK_N, DIM - FIRST)
            qk = dot(other_q, other_k.T, qk, PRECISION)
        scores = block_scores(qk, offset, DenseMask(mask_rows, stats), entry, iterator.block_range, call, False)
        dp, index = dot(dout, v.T, None, PRECISION), score_index(qk, offset, call)
        _, ds = softmax_backward(scores, dp, lse_log2, delta, index, entry.partial, call, False)
        ds = score_mod_backward(ds, qk, index, call, False, precise_tanh)
        dq = dot(round_to(ds, k.dtype), k, dq, PRECISION)
        if FIRST < DIM:
            other_dq = dot(round_to(ds, k.dtype), other_k, other_dq, PRECISION)
    dq_rows = select_queries(dq_rows, seq, head)
    store_tile(dq_rows, row, seq.len_q, dq * call.scaling.scale, FIRST)
    if FIRST < DIM:
        store_tile(from_column(dq_rows, FIRST), row, seq.len_q, other_dq * call.scaling.scale, DIM - FIRST)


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
    """Computes dk and dv for one tile of keys, over the queries of its GQA split."""
    sizes = call.sizes
    seq, gradient_head, tile = key_tile(tl.program_id(0), call.scheduler, sizes, call.seqlens, BLOCK_N)
    if call.seqlens.sequences is not None:  # noqa: SIM102
        if tile < 0:
            return
    col = tile * BLOCK_N
    first_head, num_heads, block_range = gqa_split_of(Tile(seq, gradient_head, tile), call, BLOCK_M, BLOCK_N)
    key_head = first_head // sizes.group
    FIRST: tl.constexpr = _first_columns(DIM)
    k = load_kv(k_rows, seq, key_head, col, call, BLOCK_N, FIRST)
    if FIRST < DIM:
        other_k = load_kv(from_column(k_rows, FIRST), seq, key_head, col, call, BLOCK_N, DIM - FIRST)
        other_dk = tl.zeros(other_k.shape, tl.float32)
    v = load_kv(v_rows, seq, key_head, col, call, BLOCK_N, DIM_V)

    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    iterator = make_block_iterator(block_range, call.block_mask, seq.batch, key_head, tile)
    for member in loop_range(0, num_heads):
        head = first_head + member
        head_q, head_dout = select_queries(q_rows, seq, head), select_queries(dout_rows, seq, head)
        for step in loop_range(iterator.block_range.first, iterator.block_range.stop):
            entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
            offset = TileOffset(seq, head, entry.block * BLOCK_M, col)
            q = load_tile(head_q, offset.row, seq.len_q, BLOCK_M, FIRST)
            dout = load_tile(head_dout, offset.row, seq.len_q, BLOCK_M, DIM_V)
            lse_log2 = load_row_stat(stats.lse_log2, stats, offset, call, BLOCK_M)
            delta = load_row_stat(stats.delta, stats, offset, call, BLOCK_M)
            qk = dot(k, q.T, None, PRECISION)
            if FIRST < DIM:
                other_q = load_tile(from_column(head_q, FIRST), offset.row, seq.len_q, BLOCK_M, DIM - FIRST)
                qk = dot(other_k, other_q.T, qk, PRECISION)
            scores = block_scores(qk, offset, DenseMask(mask_rows, stats), entry, iterator.block_range, call, True)
            dp, index = dot(v, dout.T, None, PRECISION), score_index(qk, offset, call)
            p, ds = softmax_backward(scores, dp, lse_log2, delta, index, entry.partial, call, True)
            ds = score_mod_backward(ds, qk, index, call, True, precise_tanh)
            dv = dot(round_to(p, dout.dtype), dout, dv, PRECISION)
            dk = dot(round_to(ds, q.dtype), q, dk, PRECISION)
            if FIRST < DIM:
                other_dk = dot(round_to(ds, q.dtype), other_q, other_dk, PRECISION)
    dk_rows = select_keys(dk_rows, seq, gradient_head)
    store_tile(dk_rows, col, seq.len_k, dk * call.scaling.scale, FIRST)
    if FIRST < DIM:
        store_tile(from_column(dk_rows, FIRST), col, seq.len_k, other_dk * call.scaling.scale, DIM - FIRST)
    store_tile(select_keys(dv_rows, seq, gradient_head), col, seq.len_k, apply_keep_scale(dv, call.dropout), DIM_V)
