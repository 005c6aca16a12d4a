"""Makes the lists of a `BlockMask` from the classes of its blocks."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ....core.layout import TensorRef
from ....core.params import Mod
from ....runtime.launch import Launch
from ....runtime.passes import PassBuilder
from ...common.mods import FULL_BLOCK, PARTIAL_BLOCK
from ..tiles import loop_range
from .arguments import bound_mask_mod
from .classify import classes_by_function

_CHUNK = tl.constexpr(512)


@triton.jit
def _is_of_kind(line: tl.tensor, places: tl.tensor, step: tl.tensor, length: tl.tensor, kinds: tl.tuple) -> tl.tensor:
    kind = tl.load(line + places.to(tl.int64) * step, places < length, 0)
    return ((kind >= kinds[0]) & (kind <= kinds[1])).to(tl.int32)


@triton.jit
def list_blocks(
    classes: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    line_step: tl.tensor,
    step: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
) -> None:
    """Lists the blocks of a row, or a column, whose class lies between two. As in PyTorch, the others follow them."""
    number = tl.program_id(0).to(tl.int64)
    line = classes + number // lines * lines * length + number % lines * line_step
    count = 0
    for chunk in loop_range(0, tl.cdiv(length, _CHUNK)):
        count += tl.sum(_is_of_kind(line, tl.arange(0, _CHUNK) + chunk * _CHUNK, step, length, (least, most)))
    tl.store(counts + number, count)
    listed = 0
    for chunk in loop_range(0, tl.cdiv(length, _CHUNK)):
        places = tl.arange(0, _CHUNK) + chunk * _CHUNK
        flags = _is_of_kind(line, places, step, length, (least, most))
        before = listed + tl.cumsum(flags) - flags
        tl.store(
            lists + number * length + tl.where(flags != 0, before, count + places - before), places, places < length
        )
        listed += tl.sum(flags)


def block_lists(
    builder: PassBuilder, mod: Mod[TensorRef], sizes: Sequence[int], block_size: tuple[int, int], separates_full: bool
) -> list[TensorRef]:
    """Adds the launches that make a `BlockMask`'s counts and lists: partial and any full ones, by query and by key."""
    classes = classes_by_function(builder, bound_mask_mod(mod, sizes), sizes, block_size).classes
    batch, heads, rows, columns = classes.shape
    partial, full, results = PARTIAL_BLOCK.value, FULL_BLOCK.value, list[TensorRef]()
    for lines, length, line_step, step in ((rows, columns, columns, 1), (columns, rows, 1, columns)):
        for kinds in ((partial, partial), (full, full)) if separates_full else ((partial, full),):
            counts = builder.result((batch, heads, lines), torch.int32)
            lists = builder.result((*counts.shape, length), torch.int32)
            args = (classes, counts, lists, lines, length, line_step, step, *kinds)
            builder.add(Launch(list_blocks, math.prod(counts.shape), args))
            results += counts, lists
    return results
