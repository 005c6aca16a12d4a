"""From `q @ k.T` to the scores that the softmax sees, and on to their gradient. Rows are keys if BY_KEY."""

import triton
import triton.language as tl

from ..common.block_mask import WORD, apply_mask
from ..common.call import Call
from ..common.dropout import drop, kept
from ..common.masking import mask_by_key, mask_by_query
from ..common.score_mod import per_head, precise_tanh, prescaled, with_alibi
from ..common.segments import mask_by_segment
from ..common.seqlen_info import TileOffset
from ..common.softmax import recompute_p, score_gradient
from ..common.tile_scheduler import PackGQA
from .statistics import Statistics, load_statistic
from .tiles import Rows, address_columns, select_head


@triton.jit
def _along_queries(x: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(x, 0 if BY_KEY else 1)


@triton.jit
def _offsets(tile: tl.tensor, BY_KEY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the queries and of the keys, each along its own axis."""
    down, across = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    return across if BY_KEY else down, down if BY_KEY else across


@triton.jit
def query_offsets(pack_gqa: PackGQA, BLOCK_M: tl.constexpr) -> tl.tensor:
    return tl.arange(0, BLOCK_M) if pack_gqa is None else tl.arange(0, BLOCK_M) // pack_gqa.heads


@triton.jit
def load_bias(rows: Rows, offset: TileOffset, queries: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    seq, head, _, col = offset
    rows = select_head(rows, seq.batch, head)
    pointers, inside = address_columns(rows, queries, col, seq.len_q, seq.len_k, BLOCK_N, 16)
    return tl.load(pointers, inside, 0)


@triton.jit
def _load_words(rows: Rows, offset: TileOffset, queries: tl.tensor, keys: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    """Each score's word. Vectors need no change of layout, as a whole tile would."""
    seq = offset.seq
    pointers = select_head(rows, seq.batch, offset.head).base + queries * rows.row_stride + offset.col // WORD
    words = _along_queries(tl.load(pointers, queries < seq.len_q, 0), BY_KEY)
    if keys.numel < WORD:
        words >>= offset.col % WORD
    for index in tl.static_range(1, keys.numel // WORD):
        inside = (queries < seq.len_q) & (offset.col + index * WORD < seq.len_k)
        words = tl.where(keys >= index * WORD, _along_queries(tl.load(pointers + index, inside, 0), BY_KEY), words)
    return words


@triton.jit
def _apply_bits(
    scores: tl.tensor, rows: Rows, offset: TileOffset, queries: tl.tensor, BY_KEY: tl.constexpr
) -> tl.tensor:
    _, keys = _offsets(scores, BY_KEY)
    return apply_mask(scores, _load_words(rows, offset, queries, keys, BY_KEY), keys, None, None)


@triton.jit
def load_flags(rows: Rows, offset: TileOffset, queries: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Loads a block of a bool mask as the caller gave it, at any alignment. That spares a short forward the packing."""
    seq, head, _, col = offset
    rows = select_head(rows, seq.batch, head)
    pointers, inside = address_columns(rows, queries, col, seq.len_q, seq.len_k, BLOCK_N, 1)
    return tl.load(pointers, inside, 0)


@triton.jit
def apply_extra_masks(
    scores: tl.tensor, offset: TileOffset, queries: tl.tensor, call: Call, BY_KEY: tl.constexpr
) -> tl.tensor:
    """What may come on top of a mask or a bias."""
    if call.bits is not None:
        scores = _apply_bits(scores, call.bits, offset, queries, BY_KEY)
    if call.segments is not None:
        keys = offset.col + tl.arange(0, scores.shape[0 if BY_KEY else 1])
        scores = mask_by_segment(scores, call.segments, offset.seq, queries, keys, BY_KEY)
    return scores


@triton.jit
def unmasked_scores(qk: tl.tensor, offset: TileOffset, call: Call, BY_KEY: tl.constexpr) -> tl.tensor:
    scores = prescaled(qk, call.scaling, precise_tanh)
    if call.alibi is not None:
        slope = per_head(call.alibi.slopes, offset.seq.batch, offset.head)
        if call.pack_gqa is not None:
            slope = slope[:, None]
        down, across = query_offsets(call.pack_gqa, scores.shape[0]), tl.arange(0, scores.shape[1])
        scores = with_alibi(scores, slope, call.alibi, offset, down[:, None], across[None, :], BY_KEY)
    return scores


@triton.jit
def finish_scores(
    qk: tl.tensor,
    mask_rows: Rows,
    stats: Statistics,
    offset: TileOffset,
    partial: tl.tensor,
    at_edge: tl.tensor,
    call: Call,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """Masks and segments if the block is `partial`, then the band and the last key if it is `at_edge`."""
    BLOCK_M: tl.constexpr = qk.shape[1 if BY_KEY else 0]
    BLOCK_N: tl.constexpr = qk.shape[0 if BY_KEY else 1]
    scores, offsets = unmasked_scores(qk, offset, call, BY_KEY), query_offsets(call.pack_gqa, BLOCK_M)
    if mask_rows is not None:  # noqa: SIM102
        if partial:
            if mask_rows.base.dtype.element_ty == tl.int32:
                scores = _apply_bits(scores, mask_rows, offset, offset.row + offsets, BY_KEY)
            elif mask_rows.base.dtype.element_ty != tl.uint8:  # the forward applies bytes by itself
                bias = load_bias(mask_rows, offset, offset.row + offsets, BLOCK_N)
                scores = apply_mask(scores, bias.T if BY_KEY else bias, None, call.scaling, call.false_value)
                if stats is not None:
                    scores -= _along_queries(load_statistic(stats.score_base, stats, offset, call, BLOCK_M), BY_KEY)
    if call.bits is not None or call.segments is not None:  # noqa: SIM102
        if partial:
            scores = apply_extra_masks(scores, offset, offset.row + offsets, call, BY_KEY)
    if at_edge:
        cols = tl.arange(0, BLOCK_N)
        if BY_KEY:
            scores = mask_by_key(scores, offset.col + cols, offset.row, offsets, call.band, offset.seq)
        else:
            scores = mask_by_query(scores, offset.row + offsets, offset.col, cols, call.band, offset.seq)
    return scores


@triton.jit
def keeps(tile: tl.tensor, offset: TileOffset, call: Call, BY_KEY: tl.constexpr) -> tl.tensor:
    queries, keys = _offsets(tile, BY_KEY)
    return kept(call.dropout, offset, queries, keys, call.sizes, call.seqlens)


@triton.jit
def differentiate(
    scores: tl.tensor,
    dp: tl.tensor,
    lse_log2: tl.tensor,
    delta: tl.tensor,
    offset: TileOffset,
    partial: tl.tensor,
    call: Call,
    BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that met the values, and the gradient of the scores, given `dp = dout @ v.T`."""
    p = recompute_p(scores, _along_queries(lse_log2, BY_KEY), call.scaling, partial)
    used = p
    if call.dropout is not None:
        # As a factor: Triton 3.6 crashes when it changes the layout of booleans for a float32 product.
        factor = drop(1.0, keeps(p, offset, call, BY_KEY))
        used, dp = p * factor, dp * factor * call.dropout.keep_scale
    return used, score_gradient(p, dp, _along_queries(delta, BY_KEY))
