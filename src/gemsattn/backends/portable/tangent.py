"""Forward mode: the tangents of the output and of the log-sum-exp. No other backend has a kernel for it.

With a leading t for a tangent, and P recomputed from the log-sum-exp as in a backward:

ts = scale * (tq @ k.T + q @ tk.T) + tbias      tlse = sum(p * ts)      tout = p @ tv + (p * ts) @ v - tlse * out
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.block_mask import block_at, make_block_iterator
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.dropout import apply_keep_scale, drop
from ..common.per_head import PerHead, per_head
from ..common.score_mod import precise_tanh
from ..common.scores import dropout_mask, score_mod_backward
from ..common.seqlen_info import TileOffset
from ..common.softmax import LOG2_E, recompute_p
from ..common.tile_scheduler import query_tile
from ..helpers.kv_loads import load_kv
from ..helpers.scores import DenseMask, block_scores, load_mask_block, score_index
from ..helpers.statistics import Statistics, load_row_stat, row_pointers
from ..helpers.tiles import Rows, dot, load_tile, loop_range, padded, round_to, select_queries, store_tile


class InputTangents(NamedTuple):
    """Points to the tangents of the inputs. One that is zero is `None`, which compiles its products out."""

    q: Rows | None
    k: Rows | None
    v: Rows | None
    bias: Rows | None
    sinks: PerHead | None


@triton.jit
def _sink_probability(lse_log2: tl.tensor, stats: Statistics, offset: TileOffset, call: Call) -> tl.tensor:
    logit = per_head(call.sinks, offset.seq.batch, offset.head)
    if stats.score_base is not None:
        logit -= load_row_stat(stats.score_base, stats, offset, call, lse_log2.shape[0])
    return tl.exp2(tl.minimum(logit * LOG2_E - lse_log2, 0.0))


@triton.jit
def portable_tangent(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    out_rows: Rows,
    mask_rows: Rows,
    tangents: InputTangents,
    tout_rows: Rows,
    tlse_rows: Rows,
    stats: Statistics,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Computes both tangents for one tile of queries."""
    sizes = call.sizes
    seq, head, tile = query_tile(tl.program_id(0), call.scheduler, sizes, call.seqlens, None, BLOCK_M)
    if call.seqlens.sequences is not None:  # noqa: SIM102
        if tile < 0:
            return
    row, key_head = tile * BLOCK_M, head // sizes.group
    start, queries = TileOffset(seq, head, row, row * 0), row + tl.arange(0, BLOCK_M)
    q = load_tile(select_queries(q_rows, seq, head), row, seq.len_q, BLOCK_M, DIM)
    if tangents.q is not None:
        tq = load_tile(select_queries(tangents.q, seq, head), row, seq.len_q, BLOCK_M, DIM)
    lse_log2 = load_row_stat(stats.lse_log2, stats, start, call, BLOCK_M)

    acc = tl.zeros([BLOCK_M, padded(DIM_V)], tl.float32)
    # What the scores' tangents have in common must cancel in tout, so the output's factor is summed as it was rounded.
    tlse, rounded_tlse = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    iterator = make_block_iterator(
        key_block_range(row, call.band, seq, BLOCK_M, BLOCK_N), call.block_mask, seq.batch, head, tile
    )
    for step in loop_range(iterator.block_range.first, iterator.block_range.stop):
        entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
        offset = TileOffset(seq, head, row, entry.block * BLOCK_N)
        k = load_kv(k_rows, seq, key_head, offset.col, call, BLOCK_N, DIM)
        qk = dot(q, k.T, None, PRECISION)
        ts = tl.zeros(qk.shape, tl.float32)
        if tangents.q is not None:
            ts = dot(tq, k.T, ts, PRECISION)
        if tangents.k is not None:
            ts = dot(q, load_kv(tangents.k, seq, key_head, offset.col, call, BLOCK_N, DIM).T, ts, PRECISION)
        scores = block_scores(qk, offset, DenseMask(mask_rows, stats), entry, iterator.block_range, call, False)
        p, index = recompute_p(scores, lse_log2[:, None], call.scaling, entry.partial), score_index(qk, offset, call)
        kept = 1.0 if call.dropout is None else drop(1.0, dropout_mask(index, call, False))
        if tangents.q is not None or tangents.k is not None or tangents.bias is not None:
            weights = score_mod_backward(p * ts * call.scaling.scale, qk, index, call, False, precise_tanh)
            if tangents.bias is not None:
                # Also in a full block, where only the bias itself is 0. A row's padding may hold anything.
                tbias = load_mask_block(tangents.bias, offset, queries, BLOCK_N, 16)
                weights += tl.where(p == 0, 0.0, p * tbias.to(tl.float32))
            v = load_kv(v_rows, seq, key_head, offset.col, call, BLOCK_N, DIM_V)
            tlse += tl.sum(weights, 1)
            rounded_tlse += tl.sum(round_to(weights, v.dtype).to(tl.float32), 1)
            acc = dot(round_to(weights * kept, v.dtype), v, acc, PRECISION)
        if tangents.v is not None:
            tv = load_kv(tangents.v, seq, key_head, offset.col, call, BLOCK_N, DIM_V)
            acc = dot(round_to(p * kept, tv.dtype), tv, acc, PRECISION)

    if tangents.sinks is not None:
        of_sink = _sink_probability(lse_log2, stats, start, call) * per_head(tangents.sinks, seq.batch, head)
        tlse, rounded_tlse = tlse + of_sink, rounded_tlse + of_sink
    out = load_tile(select_queries(out_rows, seq, head), row, seq.len_q, BLOCK_M, DIM_V)
    tout = apply_keep_scale(acc, call.dropout) - rounded_tlse[:, None] * out.to(tl.float32)
    store_tile(select_queries(tout_rows, seq, head), row, seq.len_q, tout, DIM_V)
    tl.store(row_pointers(tlse_rows, seq, head, queries), tlse, queries < seq.len_q)
