"""dbias = dS, summed over all that the bias broadcasts to. No other backend has a kernel for it."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...core.params import FwdRefs
from ...runtime.device import Device
from ...runtime.tables.config import KernelConfig
from ..common.block_mask import BlockEntry
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.scores import mask_padded_queries
from ..common.seqlen_info import TileOffset, mask_size, sequence_at
from ..common.tile_scheduler import tile_coord
from ..helpers.kv_loads import load_kv
from ..helpers.score_gradient import softmax_backward
from ..helpers.scores import DenseMask, block_scores, score_index
from ..helpers.statistics import Statistics, load_row_stat
from ..helpers.tiles import (
    Rows,
    address_columns,
    dot,
    load_tile,
    loop_range,
    round_to,
    select_head,
    select_queries,
)


class BiasReduction(NamedTuple):
    """Says how many batch entries, heads and query blocks add up to one block of dbias, and in how many splits."""

    batches: int
    heads: int
    row_blocks: int
    splits: int
    sums_rows: int


@triton.jit
def _score_gradient(
    sources: tl.tuple,
    stats: Statistics,
    offset: TileOffset,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    q_rows, k_rows, v_rows, dout_rows, bias_rows = sources
    seq, head, row, col = offset
    q = load_tile(select_queries(q_rows, seq, head), row, seq.len_q, BLOCK_M, DIM)
    dout = load_tile(select_queries(dout_rows, seq, head), row, seq.len_q, BLOCK_M, DIM_V)
    k = load_kv(k_rows, seq, head // call.sizes.group, col, call, BLOCK_N, DIM)
    v = load_kv(v_rows, seq, head // call.sizes.group, col, call, BLOCK_N, DIM_V)
    entry, block_range = BlockEntry(col // BLOCK_N, True), key_block_range(row, call.band, seq, BLOCK_M, BLOCK_N)
    qk = dot(q, k.T, None, PRECISION)
    scores = block_scores(qk, offset, DenseMask(bias_rows, stats), entry, block_range, call, False)
    scores = mask_padded_queries(scores, offset, call, False, score_index)
    lse_log2 = load_row_stat(stats.lse_log2, stats, offset, call, BLOCK_M)
    delta = load_row_stat(stats.delta, stats, offset, call, BLOCK_M)
    dp, index = dot(dout, v.T, None, PRECISION), score_index(qk, offset, call)
    return softmax_backward(scores, dp, lse_log2, delta, index, True, call, False)[1]


@triton.jit
def bias_gradient(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    bias_rows: Rows,
    dbias_rows: Rows,
    stats: Statistics,
    reduction: BiasReduction,
    call: Call,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Sums dS over all that share one block of the bias, so that it needs no atomics.

    The scheduler runs over `dbias_rows`, whose batch dimension holds the splits too.
    """
    sources = q_rows, k_rows, v_rows, dout_rows, bias_rows
    height, width = mask_size(call.sizes, call.seqlens)
    key_blocks = tl.cdiv(width, BLOCK_N)
    coord = tile_coord(tl.program_id(0) // key_blocks, call.scheduler)
    col = tl.program_id(0) % key_blocks * BLOCK_N
    count = reduction.batches * reduction.heads * reduction.row_blocks
    per_split = tl.cdiv(count, reduction.splits)
    first = coord.batch % reduction.splits * per_split

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for term in loop_range(first, tl.minimum(first + per_split, count)):
        batch = coord.batch // reduction.splits + term // reduction.row_blocks // reduction.heads
        head = coord.head + term // reduction.row_blocks % reduction.heads
        row = (coord.tile_in_head + term % reduction.row_blocks) * BLOCK_M
        seq = sequence_at(batch, call.sizes, call.seqlens)
        if call.seqlens.sequences is None or (row < seq.len_q) & (col < seq.len_k):
            offset = TileOffset(seq, head, row, col)
            total += _score_gradient(sources, stats, offset, call, DIM, DIM_V, BLOCK_M, BLOCK_N, PRECISION)

    dbias_rows = select_head(dbias_rows, coord.batch, coord.head)
    DTYPE: tl.constexpr = dbias_rows.base.dtype.element_ty
    if reduction.sums_rows:
        keys = col + tl.arange(0, BLOCK_N)
        tl.store(dbias_rows.base + keys, round_to(tl.sum(total, 0), DTYPE), keys < width)
    else:
        queries = coord.tile_in_head * BLOCK_M + tl.arange(0, BLOCK_M)
        pointers, inside = address_columns(dbias_rows, queries, col, height, width, BLOCK_N, 16)
        tl.store(pointers, round_to(total, DTYPE), inside)


def bias_split_count(params: FwdRefs, bias_shape: Sequence[int], config: KernelConfig, device: Device) -> int:
    """Returns into how many splits the sum for a block of the bias is cut, to fill the GPU."""

    def blocks(shape: Sequence[int]) -> int:
        return shape[0] * shape[1] * -(-shape[2] // config.block_m)

    len_q, len_k = params.longest
    programs = blocks(bias_shape) * -(-len_k // config.block_n)
    wanted = config.split_below * device.multiprocessors
    return max(1, min(wanted // programs, blocks((params.batch, params.q.shape[1], len_q)) // blocks(bias_shape)))
