"""A user's `score_mod` and `mask_mod`, once `helpers.mods` has made device functions of them."""

from typing import NamedTuple

import triton
import triton.language as tl

from .score_mod import ScoreIndex
from .seqlen_info import TileOffset
from .tile_scheduler import PackGQA

# The classes of a block, of which a later one overrides an earlier. Malformed lists make a row's scores NaN.
EMPTY_BLOCK, PARTIAL_BLOCK, FULL_BLOCK, BAD_BLOCK = (tl.constexpr(number) for number in range(4))


class ScoreMod(NamedTuple):
    # Takes scores, `mod_position`, `args` and a TANH. Returns the new scores and their derivative.
    function: tl.constexpr
    args: tl.tuple  # what it has captured
    only_adds: tl.constexpr  # whether the derivative is 1


class CapturedGradients(NamedTuple):
    # Takes the new scores' gradient and then what a `ScoreMod` does. Adds to the buffers in `args`.
    function: tl.constexpr
    args: tl.tuple


class MaskMod(NamedTuple):
    # Takes `mod_position` and `args`. Returns two conditions that a visible score meets, of which only the second loads
    # anything, and then which scores met an index out of range.
    function: tl.constexpr
    args: tl.tuple


class ClassGrid(NamedTuple):
    """Points to the class of each block of `height` queries and `width` keys."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    rows: int
    columns: int
    height: tl.constexpr
    width: tl.constexpr


@triton.jit
def mod_position(index: ScoreIndex, BY_KEY: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns `b, h, q_idx, kv_idx`, which broadcast to a block. What depends on one of them is computed once."""
    offset, down, across = index.offset, index.down[:, None], index.across[None, :]
    head = offset.head
    if len(head.shape) == 1:
        head = head[:, None]
    return offset.seq.batch, head, offset.row + (across if BY_KEY else down), offset.col + (down if BY_KEY else across)


@triton.jit
def _class_of(grid: ClassGrid, position: tl.tuple, offset: TileOffset, pack_gqa: PackGQA) -> tl.tensor:
    """Loads the class of each score's block: once, if the kernel's block lies within one of the grid's."""
    batch, head, queries, keys = position
    if pack_gqa is None and grid.height % queries.numel == 0:
        queries = offset.row
    if grid.width % keys.numel == 0:
        keys = offset.col
    row, column = tl.minimum(queries // grid.height, grid.rows - 1), tl.minimum(keys // grid.width, grid.columns - 1)
    return tl.load(grid.base + (batch * grid.batch_stride + head * grid.head_stride + row * grid.row_stride) + column)


@triton.jit
def _apply_function(scores: tl.tensor, position: tl.tuple, mod: MaskMod) -> tl.tensor:
    by_position, by_memory, is_bad = mod.function(position, mod.args)
    # What needs no load comes first. Otherwise ptxas compares while it waits, and then spills the predicates.
    scores = tl.where(by_position, scores, -float("inf"))
    return tl.where(is_bad, float("nan"), tl.where(by_memory, scores, -float("inf")))


@triton.jit
def mask_by_mod(
    scores: tl.tensor,
    index: ScoreIndex,
    mod: MaskMod,
    listed: ClassGrid,
    pack_gqa: PackGQA,
    NEVER_FULL: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """Applies a `mask_mod`. With a `BlockMask` it decides only in the blocks that are `listed` as partial."""
    position = mod_position(index, BY_KEY)
    if listed is None:
        scores = _apply_function(scores, position, mod)
    else:
        kind = _class_of(listed, position, index.offset, pack_gqa)
        hidden = tl.where(kind == BAD_BLOCK, float("nan"), -float("inf"))
        masked = _apply_function(scores, position, mod)
        if not NEVER_FULL:
            masked = tl.where(kind == PARTIAL_BLOCK, masked, tl.where(kind == FULL_BLOCK, scores, hidden))
        elif kind != PARTIAL_BLOCK:  # a rare branch, so that nothing above waits for the class
            masked = tl.broadcast(hidden, masked)[0]
        scores = masked
    return scores
