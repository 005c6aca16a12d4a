"""From `q @ k.T` to the scores that the softmax sees, and on to their gradient. Rows are keys if BY_KEY."""

import triton
import triton.language as tl

from ..common.call import Call
from ..common.dense_masks import WORD, apply_mask
from ..common.dropout import drop, kept
from ..common.masking import mask_by_key, mask_by_query
from ..common.sequences import Corner, Sizes
from ..common.softmax import prescaled, recompute_weights, score_gradient
from .statistics import Statistics, load_statistic
from .tiles import Rows, load_columns, select_head


@triton.jit
def _along_queries(x: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(x, 0 if BY_KEY else 1)


@triton.jit
def _offsets(tile: tl.tensor, BY_KEY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the queries and of the keys, each along its own axis."""
    down, across = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    return across if BY_KEY else down, down if BY_KEY else across


@triton.jit
def load_bias(rows: Rows, corner: Corner, sizes: Sizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    rows = select_head(rows, corner.batch, corner.head)
    return load_columns(rows, corner.row, corner.col, sizes.len_q, sizes.len_k, BLOCK_M, BLOCK_N, 16)


@triton.jit
def _load_words(
    rows: Rows, corner: Corner, keys: tl.tensor, sizes: Sizes, BLOCK_M: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """Each score's word. Vectors need no change of layout, as a whole tile would."""
    queries = corner.row + tl.arange(0, BLOCK_M)
    pointers = select_head(rows, corner.batch, corner.head).base + queries * rows.row_stride + corner.col // WORD
    words = _along_queries(tl.load(pointers, queries < sizes.len_q, 0), BY_KEY)
    if keys.numel < WORD:
        words >>= corner.col % WORD
    for index in tl.static_range(1, keys.numel // WORD):
        inside = (queries < sizes.len_q) & (corner.col + index * WORD < sizes.len_k)
        words = tl.where(keys >= index * WORD, _along_queries(tl.load(pointers + index, inside, 0), BY_KEY), words)
    return words


@triton.jit
def finish_scores(
    product: tl.tensor,
    mask_rows: Rows,
    stats: Statistics,
    corner: Corner,
    partial: tl.tensor,
    at_edge: tl.tensor,
    call: Call,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """The dense mask if the block is `partial`, then the band and the last key if it is `at_edge`."""
    BLOCK_M: tl.constexpr = product.shape[1 if BY_KEY else 0]
    BLOCK_N: tl.constexpr = product.shape[0 if BY_KEY else 1]
    scores = prescaled(product, call.scaling)
    if mask_rows is not None:  # noqa: SIM102
        if partial:
            _, keys = _offsets(scores, BY_KEY)
            if mask_rows.base.dtype.element_ty == tl.int32:
                words = _load_words(mask_rows, corner, keys, call.sizes, BLOCK_M, BY_KEY)
                scores = apply_mask(scores, words, keys, call.scaling, None)
            else:
                bias = load_bias(mask_rows, corner, call.sizes, BLOCK_M, BLOCK_N)
                scores = apply_mask(scores, bias.T if BY_KEY else bias, keys, call.scaling, call.false_value)
                if stats is not None:
                    scores -= _along_queries(load_statistic(stats.origin, stats, corner, call.sizes, BLOCK_M), BY_KEY)
    if at_edge:
        queries, cols = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
        if BY_KEY:
            scores = mask_by_key(scores, corner.col + cols, corner.row, queries, call.band, call.sizes)
        else:
            scores = mask_by_query(scores, corner.row + queries, corner.col, cols, call.band, call.sizes)
    return scores


@triton.jit
def keeps(tile: tl.tensor, corner: Corner, call: Call, BY_KEY: tl.constexpr) -> tl.tensor:
    queries, keys = _offsets(tile, BY_KEY)
    return kept(call.dropout, corner, queries, keys, call.sizes)


@triton.jit
def differentiate(
    scores: tl.tensor,
    dp: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    corner: Corner,
    partial: tl.tensor,
    call: Call,
    BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that met the values, and the gradient of the scores, given `dp = dout @ v.T`."""
    weights = recompute_weights(scores, _along_queries(shift, BY_KEY), call.scaling, partial)
    used = weights
    if call.dropout is not None:
        # As a factor: Triton 3.6 crashes when it changes the layout of booleans for a float32 product.
        factor = drop(1.0, keeps(weights, corner, call, BY_KEY))
        used, dp = weights * factor, dp * factor * call.dropout.rescale
    return used, score_gradient(weights, dp, _along_queries(delta, BY_KEY))
