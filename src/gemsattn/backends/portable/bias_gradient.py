"""The gradient of a bias, which no other backend has a kernel for."""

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
from ..common.seqlen_info import TileOffset, mask_size, sequence_at
from ..common.tile_scheduler import locate
from ..helpers.kv_loads import load_keys
from ..helpers.scores import DenseMask, block_scores, score_index
from ..helpers.statistics import Statistics, load_statistic
from ..helpers.tiles import (
    Rows,
    address_columns,
    dot,
    load_tile,
    narrow,
    select_head,
    select_queries,
    steps,
)
from .score_gradient import softmax_backward


class Terms(NamedTuple):
    """How many batch entries, heads and query blocks add up to one block of a bias gradient, in how many parts."""

    batches: int
    heads: int
    row_blocks: int
    parts: int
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
    k = load_keys(k_rows, seq, head // call.sizes.group, col, call, BLOCK_N, DIM)
    v = load_keys(v_rows, seq, head // call.sizes.group, col, call, BLOCK_N, DIM_V)
    entry, block_range = BlockEntry(col // BLOCK_N, True), key_block_range(row, call.band, seq, BLOCK_M, BLOCK_N)
    qk = dot(q, k.T, None, PRECISION)
    scores = block_scores(qk, offset, DenseMask(bias_rows, stats), entry, block_range, call, False)
    lse_log2 = load_statistic(stats.lse_log2, stats, offset, call, BLOCK_M)
    delta = load_statistic(stats.delta, stats, offset, call, BLOCK_M)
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
    height, width = mask_size(call.sizes, call.seqlens)
    key_blocks = tl.cdiv(width, BLOCK_N)
    own = locate(tl.program_id(0) // key_blocks, call.scheduler)
    col = tl.program_id(0) % key_blocks * BLOCK_N
    count = terms.batches * terms.heads * terms.row_blocks
    share = tl.cdiv(count, terms.parts)
    first = own.batch % terms.parts * share

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for term in steps(first, tl.minimum(first + share, count)):
        batch = own.batch // terms.parts + term // terms.row_blocks // terms.heads
        head = own.head + term // terms.row_blocks % terms.heads
        row = (own.rank + term % terms.row_blocks) * BLOCK_M
        seq = sequence_at(batch, call.sizes, call.seqlens)
        if call.seqlens.sequences is None or (row < seq.len_q) & (col < seq.len_k):
            offset = TileOffset(seq, head, row, col)
            total += _score_gradient(sources, stats, offset, call, DIM, DIM_V, BLOCK_M, BLOCK_N, PRECISION)

    dbias_rows = select_head(dbias_rows, own.batch, own.head)
    DTYPE: tl.constexpr = dbias_rows.base.dtype.element_ty
    if terms.sums_rows:
        keys = col + tl.arange(0, BLOCK_N)
        tl.store(dbias_rows.base + keys, narrow(tl.sum(total, 0), DTYPE), keys < width)
    else:
        queries = own.rank * BLOCK_M + tl.arange(0, BLOCK_M)
        pointers, inside = address_columns(dbias_rows, queries, col, height, width, BLOCK_N, 16)
        tl.store(pointers, narrow(total, DTYPE), inside)


def bias_split_count(params: FwdRefs, bias_shape: Sequence[int], config: KernelConfig, device: Device) -> int:
    """A program sums over all that share a block of the bias."""

    def blocks(shape: Sequence[int]) -> int:
        return shape[0] * shape[1] * -(-shape[2] // config.block_m)

    len_q, len_k = params.longest
    programs = blocks(bias_shape) * -(-len_k // config.block_n)
    wanted = config.split_below * device.multiprocessors
    return max(1, min(wanted // programs, blocks((params.batch, params.q.shape[1], len_q)) // blocks(bias_shape)))
