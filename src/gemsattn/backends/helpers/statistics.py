"""The backward's row statistics, `lse_log2` and `delta`: their memory, and how the kernels address it.

They and the dQ accumulator pad every head to `padded_len` rows, and packed sequences within it, so that a block is
always aligned and never runs into the next one. Padding rows have an infinite `lse_log2`, which makes their P 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.layout import padded_length
from ...core.params import FwdRefs
from ...runtime.passes import PassBuilder
from ..common.call import Call
from ..common.seqlen_info import SeqlenInfo, Sequence, Sizes, TileOffset, sequence_at
from ..common.tile_scheduler import ROW_PADDING, find_slot, padded_row
from .tiles import Rows, select_queries


class Statistics(NamedTuple):
    """Holds float32 arrays of shape `(B, H, padded_len)`."""

    lse_log2: tl.tensor
    delta: tl.tensor
    score_base: tl.tensor | None  # with a bias: what is subtracted from a row's scores, nearly always 0
    padded_len: int


@triton.jit
def row_stat_pointers(
    array: tl.tensor, stats: Statistics, offset: TileOffset, call: Call, BLOCK: tl.constexpr
) -> tl.tensor:
    first = padded_row(offset.seq, offset.head, offset.row, stats.padded_len, call.sizes, call.seqlens)
    return tl.multiple_of(array + first + tl.arange(0, BLOCK), 16)


@triton.jit
def load_row_stat(
    array: tl.tensor, stats: Statistics, offset: TileOffset, call: Call, BLOCK: tl.constexpr
) -> tl.tensor:
    return tl.load(row_stat_pointers(array, stats, offset, call, BLOCK))


@triton.jit
def padded_block(
    padded_len: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo, BLOCK: tl.constexpr
) -> tuple[Sequence, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's sequence, head and first row, and that row counted through all heads.

    Programs run from the end to the start, against the main kernel, to meet what is still in L2.
    """
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = padded_len // BLOCK
    batch, head, row = index // blocks // sizes.heads, index // blocks % sizes.heads, index % blocks * BLOCK
    if seqlens.cu_seqlens_q is not None:
        batch, number = find_slot(row // ROW_PADDING, seqlens.cu_seqlens_q, seqlens.sequences, sizes.len_q, ROW_PADDING)
        row = tl.where(number < 0, sizes.len_q, number * ROW_PADDING + row % ROW_PADDING)
    return sequence_at(batch, sizes, seqlens), head, row, index.to(tl.int64) * BLOCK


@triton.jit
def dq_accum_pointers(
    dq_accum: tl.tensor, flat_rows: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return tl.multiple_of(dq_accum + flat_rows * WIDTH, 16)[:, None] + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def row_pointers(rows: Rows, seq: Sequence, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    return select_queries(rows, seq, head).base + queries.to(tl.int64) * rows.row_stride


def reserve_statistics(builder: PassBuilder, params: FwdRefs, keeps_delta: bool) -> Statistics:
    """Reserves the statistics. A delta that is kept becomes a result of the pass."""
    batch, heads, len_q, _ = params.q.shape
    length = padded_length(len_q, None if params.query_offsets is None else params.batch)
    shape = batch, heads, length
    lse_log2 = builder.scratch(shape, torch.float32)
    delta = (builder.result if keeps_delta else builder.scratch)(shape, torch.float32)
    score_base = None if params.scoring.bias is None else builder.scratch(shape, torch.float32)
    return Statistics(lse_log2, delta, score_base, length)
