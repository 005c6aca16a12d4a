"""Masks that arrive as tensors: which blocks a tile visits, and what a block of the mask does to the scores.

A pre-pass lists, for each tile, the blocks in which anything is visible. Only a partial block reads the mask: bits
if it was bool, 32 keys to an int32, or else the bias itself. Rows and columns count from the start of a sequence.
Segment ids use the same lists. A short call does without them, and reads every block of its mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_range import Span
from .softmax import Scaling

WORD = tl.constexpr(32)


class Lists(NamedTuple):
    """For each tile: a count, never 0, and that many entries `2 * block + partial` in rising order."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    tile_stride: int


class Bits(NamedTuple):
    """Of a mask that comes on top of a bias."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int


class Route(NamedTuple):
    """A tile's steps run from `span.first` to `span.stop`. Without lists, step and block are the same."""

    span: Span
    entries: tl.tensor


class Visit(NamedTuple):
    block: tl.tensor
    partial: tl.tensor


@triton.jit
def plan_route(span: Span, lists: Lists, batch: tl.tensor, head: tl.tensor, tile: tl.tensor) -> Route:
    if lists is None:
        route = Route(span, tile)
    else:
        start = lists.base + (batch * lists.batch_stride + head * lists.head_stride + tile * lists.tile_stride)
        route = Route(Span(tile * 0, tl.load(start), span.clear_first, span.clear_stop), start + 1)
    return route


@triton.jit
def visit_at(step: tl.tensor, route: Route, lists: Lists, reads_whole_mask: tl.tensor) -> Visit:
    if lists is None:
        visit = Visit(step, step < 0 if reads_whole_mask is None else step >= 0)
    else:
        entry = tl.load(route.entries + step)
        visit = Visit(entry >> 1, entry & 1 != 0)
    return visit


@triton.jit
def as_bias(values: tl.tensor, false_value: tl.tensor) -> tl.tensor:
    bias = values.to(tl.float32)
    if false_value is not None:
        bias = tl.where(bias == false_value, -float("inf"), bias)
    return bias


@triton.jit
def apply_mask(
    scores: tl.tensor, mask: tl.tensor, keys: tl.tensor, scaling: Scaling, false_value: tl.tensor
) -> tl.tensor:
    """`mask` holds each score's bias, or the word with its bit. `keys` count from the start of a word."""
    if mask.dtype == tl.int32:
        # Bits 1 and 2 of a tensor core's column come from the thread: shift by those once, and test constants.
        scores = tl.where((mask >> (keys & 6)) & ((keys * 0 + 1) << (keys & 25)) != 0, scores, -float("inf"))
    else:
        scores = scores * scaling.unit + as_bias(mask, false_value)
    return scores
