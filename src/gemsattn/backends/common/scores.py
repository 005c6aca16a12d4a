"""The one pipeline from `q @ k.T` to the scores that the softmax sees, for every backend and both passes.

    qk → score_mod: scale, softcap, ALiBi, the user's function
       → apply_masks: mask or bias, segment ids, the user's function, band → softmax

A block's rows are queries, or keys if it is BY_KEY. A backend brings what depends on its layouts and its hardware:
a TANH; INDEX, which makes a `ScoreIndex`; and APPLY_DENSE, which loads and applies a block of the mask or the bias.
"""

import triton
import triton.language as tl

from .block_mask import BlockEntry
from .block_range import BlockRange, needs_mask
from .call import Call
from .dropout import keep_mask
from .masking import mask_by_key, mask_by_query
from .mods import mask_by_mod, mod_position
from .score_mod import ScoreIndex, alibi, softcap
from .segments import mask_by_segment
from .seqlen_info import TileOffset


@triton.jit
def _built_in_mods(
    qk: tl.tensor, index: ScoreIndex, call: Call, BY_KEY: tl.constexpr, TANH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Applies the scale, the softcap and ALiBi, and returns their derivative too.

    A call with any transform has a `prescale`. In all others the scale waits for the softmax, where it is free. With
    a softcap the prescale also divides by the cap, so that step must come first.
    """
    scores, derivative = qk, 1.0
    if call.scaling.prescale is not None:
        scores *= call.scaling.prescale
    if call.scaling.cap is not None:
        scores, factor = softcap(scores, call.scaling.cap, TANH)
        derivative = derivative * factor
    if call.alibi is not None:
        scores, factor = alibi(scores, index, call.alibi, BY_KEY)
        derivative = derivative * factor
    return scores, derivative


@triton.jit
def score_mod(
    qk: tl.tensor, index: ScoreIndex, call: Call, BY_KEY: tl.constexpr, TANH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Applies the score transforms in order. Returns the result, and its derivative by `scale * qk`."""
    scores, derivative = _built_in_mods(qk, index, call, BY_KEY, TANH)
    if call.score_mod is not None:
        scores, factor = call.score_mod.function(scores, mod_position(index, BY_KEY), call.score_mod.args, TANH)
        derivative = derivative * factor
    return scores, derivative


@triton.jit
def score_mod_backward(
    gradient: tl.tensor, qk: tl.tensor, index: ScoreIndex, call: Call, BY_KEY: tl.constexpr, TANH: tl.constexpr
) -> tl.tensor:
    """Multiplies by the derivative of `score_mod`. The compiler shares its work with the call that made the scores."""
    if call.score_mod is not None and not call.score_mod.only_adds:
        # A hidden score has a gradient of 0, but a user's function may have any derivative there.
        gradient = tl.where(gradient == 0, 0.0, gradient * score_mod(qk, index, call, BY_KEY, TANH)[1])
    elif call.scaling.prescale is not None:
        gradient *= score_mod(qk, index, call, BY_KEY, TANH)[1]
    return gradient


@triton.jit
def add_captured_gradients(
    gradient: tl.tensor, qk: tl.tensor, index: ScoreIndex, call: Call, TANH: tl.constexpr
) -> None:
    """Takes the gradient of a (query, key) block's scores back to the tensors that the user's function captures."""
    scores = _built_in_mods(qk, index, call, False, TANH)[0]
    if call.captured_gradients is not None:
        position = mod_position(index, False)
        call.captured_gradients.function(gradient, scores, position, call.captured_gradients.args, TANH)


@triton.jit
def mask_padded_queries(
    scores: tl.tensor, offset: TileOffset, call: Call, BY_KEY: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """Hides the rows beyond the last query, where a user's function may give NaN, from a kernel that sums over rows."""
    if call.score_mod is not None or call.mask_mod is not None:  # noqa: SIM102
        if offset.row + scores.shape[1 if BY_KEY else 0] > offset.seq.len_q:
            queries = mod_position(INDEX(scores, offset, call), BY_KEY)[2]
            scores = tl.where(queries < offset.seq.len_q, scores, -float("inf"))
    return scores


@triton.jit
def apply_masks(
    scores: tl.tensor,
    offset: TileOffset,
    dense_mask: tl.tuple,
    entry: BlockEntry,
    block_range: BlockRange,
    call: Call,
    BY_KEY: tl.constexpr,
    INDEX: tl.constexpr,
    APPLY_DENSE: tl.constexpr,
    UNHOISTED: tl.constexpr = None,
) -> tl.tensor:
    """Applies the mask or bias, the segment ids and a `mask_mod` to a partial block, and the band at an edge.

    APPLY_DENSE reads `dense_mask`, whose `source` is `None` if there is none. Each branch makes its own INDEX, which
    would otherwise hold registers all through the loop. UNHOISTED returns a scalar in a way that hides its value.
    """
    if dense_mask.source is not None:  # noqa: SIM102
        if entry.partial:
            scores = APPLY_DENSE(scores, dense_mask, offset, call, BY_KEY)
    if call.segments is not None:  # noqa: SIM102
        if entry.partial:
            _, down, across = INDEX(scores, offset, call)
            queries, keys = offset.row + (across if BY_KEY else down), offset.col + (down if BY_KEY else across)
            scores = mask_by_segment(scores, call.segments, offset.seq, queries, keys, BY_KEY)
    if call.mask_mod is not None:  # noqa: SIM102
        if entry.partial:
            index = INDEX(scores, offset, call)
            NEVER_FULL: tl.constexpr = call.block_mask is not None and call.block_mask.nests_in_lists
            scores = mask_by_mod(scores, index, call.mask_mod, call.listed_blocks, call.pack_gqa, NEVER_FULL, BY_KEY)
    if BY_KEY:
        scores = mask_padded_queries(scores, offset, call, BY_KEY, INDEX)
    if needs_mask(entry.block, block_range):
        _, down, across = INDEX(scores, offset, call)
        if BY_KEY:
            scores = mask_by_key(scores, offset.col + down, offset.row, across, call.band, offset.seq)
        else:
            queries, col = offset.row + down, offset.col
            # Without a band all tiles mask their first block alike, and LLVM would keep each comparison in a register.
            if UNHOISTED is not None and call.band.highest is None:
                col = UNHOISTED(col)
            scores = mask_by_query(scores, queries, col, across, call.band, offset.seq)
    return scores


@triton.jit
def dropout_mask(index: ScoreIndex, call: Call, BY_KEY: tl.constexpr) -> tl.tensor:
    """Returns which probabilities of a block dropout keeps."""
    down, across = index.down[:, None], index.across[None, :]
    queries, keys = across if BY_KEY else down, down if BY_KEY else across
    return keep_mask(call.dropout, index.offset, queries, keys, call.sizes, call.seqlens)
