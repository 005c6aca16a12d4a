"""Masking the scores of one block: by the band and the last key, by the bits of a mask, or by a bias."""

from typing import NamedTuple

import triton
import triton.language as tl

from .band import Band, diagonal_offset
from .seqlen_info import Sequence
from .softmax import Scaling

WORD = tl.constexpr(32)


@triton.jit
def _below(across: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """Returns `across[None, :] < bounds[:, None]`.

    In a tensor core's result, bits 1 and 2 of the column come from the thread. With them on the other side, each
    element is compared with a constant, and no register has to hold an offset.
    """
    return (across & -7)[None, :] < bounds[:, None] - (across & 6)[None, :]


@triton.jit
def mask_by_query(
    scores: tl.tensor, queries: tl.tensor, col: tl.tensor, across: tl.tensor, band: Band, seq: Sequence
) -> tl.tensor:
    """Applies the band and the last key to a (query, key) block whose keys are `col + across`."""
    queries += diagonal_offset(band, seq)
    stop = queries * 0 + seq.len_k
    if band.highest is not None:
        stop = tl.minimum(queries + (band.highest + 1), stop)
    visible = _below(across, stop - col)
    if band.lowest is not None:
        visible = visible & ~_below(across, queries + (band.lowest - col))
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def mask_by_key(
    scores: tl.tensor, keys: tl.tensor, row: tl.tensor, across: tl.tensor, band: Band, seq: Sequence
) -> tl.tensor:
    """Applies the band and the last key to a (key, query) block whose queries are `row + across`."""
    row += diagonal_offset(band, seq)
    valid = keys < seq.len_k
    visible = valid[:, None]
    if band.highest is not None:
        visible = ~_below(across, tl.where(valid, keys - (band.highest + row), scores.shape[1]))
    if band.lowest is not None:
        visible = visible & _below(across, keys - (band.lowest + row - 1))
    return tl.where(visible, scores, -float("inf"))


class MaskBits(NamedTuple):
    """Points to the bits of a mask that comes on top of a bias."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int


@triton.jit
def as_bias(values: tl.tensor, false_value: tl.tensor) -> tl.tensor:
    bias = values.to(tl.float32)
    if false_value is not None:
        bias = tl.where(bias == false_value, -float("inf"), bias)
    return bias


@triton.jit
def apply_bits_or_bias(
    scores: tl.tensor, mask: tl.tensor, keys: tl.tensor, scaling: Scaling, false_value: tl.tensor
) -> tl.tensor:
    """Applies `mask`: each score's bias, or the word with its bit. `keys` count from the start of a word."""
    if mask.dtype == tl.int32:
        # Bits 1 and 2 of a tensor core's column come from the thread: shift by those once, and test constants.
        scores = tl.where((mask >> (keys & 6)) & ((keys * 0 + 1) << (keys & 25)) != 0, scores, -float("inf"))
    else:
        scores = scores * scaling.pre_bias_scale + as_bias(mask, false_value)
    return scores
