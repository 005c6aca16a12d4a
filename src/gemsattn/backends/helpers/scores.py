"""The score pipeline of `common.scores` for kernels in plain Triton, which load masks straight from global memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.block_mask import BlockEntry
from ..common.block_range import BlockRange
from ..common.call import Call
from ..common.masking import WORD, apply_bits_or_bias
from ..common.score_mod import ScoreIndex, precise_tanh
from ..common.scores import apply_masks, score_mod
from ..common.seqlen_info import TileOffset
from ..common.tile_scheduler import PackGQA
from .statistics import Statistics, load_row_stat
from .tiles import Rows, address_columns, select_head


class DenseMask(NamedTuple):
    source: Rows | None  # of a bias, or of a mask's bits
    stats: Statistics | None  # in a backward, for the `score_base` of a bias


@triton.jit
def along_queries(x: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    """Broadcasts a value for each query over a block."""
    return tl.expand_dims(x, 0 if BY_KEY else 1)


@triton.jit
def row_queries(pack_gqa: PackGQA, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Returns the query of each row of a tile, counted from the tile's first."""
    return tl.arange(0, BLOCK_M) if pack_gqa is None else tl.arange(0, BLOCK_M) // pack_gqa.heads


@triton.jit
def score_index(block: tl.tensor, offset: TileOffset, call: Call) -> ScoreIndex:
    return ScoreIndex(offset, row_queries(call.pack_gqa, block.shape[0]), tl.arange(0, block.shape[1]))


@triton.jit
def load_mask_block(
    rows: Rows, offset: TileOffset, queries: tl.tensor, BLOCK_N: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Loads a (query, key) block of a bias or of a bool mask, whose rows start on ALIGNMENT bytes."""
    seq = offset.seq
    rows = select_head(rows, seq.batch, offset.head)
    pointers, inside = address_columns(rows, queries, offset.col, seq.len_q, seq.len_k, BLOCK_N, ALIGNMENT)
    return tl.load(pointers, inside, 0)


@triton.jit
def apply_bits(scores: tl.tensor, rows: Rows, index: ScoreIndex, BY_KEY: tl.constexpr) -> tl.tensor:
    """Applies a mask's bits. They are loaded as vectors of words, which need no change of layout as a block would."""
    offset, seq = index.offset, index.offset.seq
    queries = offset.row + (index.across if BY_KEY else index.down)
    keys = index.down[:, None] if BY_KEY else index.across[None, :]
    pointers = select_head(rows, seq.batch, offset.head).base + queries * rows.row_stride + offset.col // WORD
    words = along_queries(tl.load(pointers, queries < seq.len_q, 0), BY_KEY)
    if keys.numel < WORD:
        words >>= offset.col % WORD
    for word in tl.static_range(1, keys.numel // WORD):
        inside = (queries < seq.len_q) & (offset.col + word * WORD < seq.len_k)
        words = tl.where(keys >= word * WORD, along_queries(tl.load(pointers + word, inside, 0), BY_KEY), words)
    return apply_bits_or_bias(scores, words, keys, None, None)


@triton.jit
def apply_dense(scores: tl.tensor, mask: DenseMask, offset: TileOffset, call: Call, BY_KEY: tl.constexpr) -> tl.tensor:
    """Loads and applies a block of a mask's bits, or of a bias and then of any mask that comes with it."""
    index = score_index(scores, offset, call)
    if mask.source.base.dtype.element_ty == tl.int32:  # type: ignore[union-attr]
        scores = apply_bits(scores, mask.source, index, BY_KEY)
    else:
        BLOCK_M: tl.constexpr = scores.shape[1 if BY_KEY else 0]
        BLOCK_N: tl.constexpr = scores.shape[0 if BY_KEY else 1]
        queries = offset.row + (index.across if BY_KEY else index.down)
        bias = load_mask_block(mask.source, offset, queries, BLOCK_N, 16)
        scores = apply_bits_or_bias(scores, bias.T if BY_KEY else bias, None, call.scaling, call.false_value)
        if mask.stats is not None:
            score_base = load_row_stat(mask.stats.score_base, mask.stats, offset, call, BLOCK_M)
            scores -= along_queries(score_base, BY_KEY)
        if call.bits is not None:
            scores = apply_bits(scores, call.bits, index, BY_KEY)
    return scores


@triton.jit
def block_scores(
    qk: tl.tensor,
    offset: TileOffset,
    mask: DenseMask,
    entry: BlockEntry,
    block_range: BlockRange,
    call: Call,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """Returns a block's transformed and masked scores."""
    scores = score_mod(qk, score_index(qk, offset, call), call, BY_KEY, precise_tanh)[0]
    return apply_masks(scores, offset, mask, entry, block_range, call, BY_KEY, score_index, apply_dense)
