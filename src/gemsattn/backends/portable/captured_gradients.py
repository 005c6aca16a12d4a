"""The gradients of the tensors that a `score_mod` captures. No other backend has a kernel for them.

Many scores of a row often share one element, as under a table of clamped distances, and their gradients then nearly
cancel. With the backward's delta, which comes from the rounded output, what is left would be mostly error. So a first
loop over the keys computes delta again, from the very P and dP that the second one uses.
"""

import triton
import triton.language as tl

from ..common.block_mask import BlockEntry, block_at, make_block_iterator
from ..common.block_range import BlockRange, key_block_range
from ..common.call import Call
from ..common.score_mod import precise_tanh
from ..common.scores import add_captured_gradients, mask_padded_queries
from ..common.seqlen_info import TileOffset
from ..common.softmax import recompute_p
from ..common.tile_scheduler import query_tile
from ..helpers.kv_loads import load_kv
from ..helpers.score_gradient import softmax_backward
from ..helpers.scores import DenseMask, block_scores, score_index
from ..helpers.statistics import Statistics, load_row_stat
from ..helpers.tiles import Rows, dot, load_tile, loop_range, select_queries


@triton.jit
def _products(
    q: tl.tensor,
    dout: tl.tensor,
    sources: tl.tuple,
    offset: TileOffset,
    entry: BlockEntry,
    block_range: BlockRange,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a block's `q @ k.T`, its scores, and `dout @ v.T`."""
    key_head = offset.head // call.sizes.group
    k = load_kv(sources[0], offset.seq, key_head, offset.col, call, BLOCK_N, DIM)
    v = load_kv(sources[1], offset.seq, key_head, offset.col, call, BLOCK_N, DIM_V)
    qk = dot(q, k.T, None, PRECISION)
    scores = block_scores(qk, offset, DenseMask(sources[2], sources[3]), entry, block_range, call, False)
    return qk, mask_padded_queries(scores, offset, call, False, score_index), dot(dout, v.T, None, PRECISION)


@triton.jit
def portable_captured_gradients(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    mask_rows: Rows,
    out_rows: Rows,
    stats: Statistics,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Adds the share of one tile of queries."""
    seq, head, tile = query_tile(tl.program_id(0), call.scheduler, call.sizes, call.seqlens, None, BLOCK_M)
    if call.seqlens.sequences is not None:  # noqa: SIM102
        if tile < 0:
            return
    row, sources = tile * BLOCK_M, (k_rows, v_rows, mask_rows, stats)
    start = TileOffset(seq, head, row, row * 0)
    q = load_tile(select_queries(q_rows, seq, head), row, seq.len_q, BLOCK_M, DIM)
    dout = load_tile(select_queries(dout_rows, seq, head), row, seq.len_q, BLOCK_M, DIM_V)
    out = load_tile(select_queries(out_rows, seq, head), row, seq.len_q, BLOCK_M, DIM_V)
    lse_log2 = load_row_stat(stats.lse_log2, stats, start, call, BLOCK_M)
    dlse = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1) - load_row_stat(stats.delta, stats, start, call, BLOCK_M)
    iterator = make_block_iterator(
        key_block_range(row, call.band, seq, BLOCK_M, BLOCK_N), call.block_mask, seq.batch, head, tile
    )
    blocks, zeros = iterator.block_range, tl.zeros([BLOCK_M], tl.float32)

    delta, row_sum = zeros, zeros
    for step in loop_range(blocks.first, blocks.stop):
        entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
        offset = TileOffset(seq, head, row, entry.block * BLOCK_N)
        qk, scores, dp = _products(q, dout, sources, offset, entry, blocks, call, DIM, DIM_V, BLOCK_N, PRECISION)
        index = score_index(qk, offset, call)
        delta += tl.sum(softmax_backward(scores, dp, lse_log2, zeros, index, entry.partial, call, False)[1], 1)
        row_sum += tl.sum(recompute_p(scores, lse_log2[:, None], call.scaling, entry.partial), 1)
    if call.sinks is None:  # the forward may have had a coarser tanh, so that P does not quite add up to 1
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        delta, lse_log2 = delta / row_sum, lse_log2 + tl.log2(row_sum)
    delta -= dlse

    for step in loop_range(blocks.first, blocks.stop):
        entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
        offset = TileOffset(seq, head, row, entry.block * BLOCK_N)
        qk, scores, dp = _products(q, dout, sources, offset, entry, blocks, call, DIM, DIM_V, BLOCK_N, PRECISION)
        index = score_index(qk, offset, call)
        ds = softmax_backward(scores, dp, lse_log2, delta, index, entry.partial, call, False)[1]
        add_captured_gradients(ds, qk, index, call, precise_tanh)
