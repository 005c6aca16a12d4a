"""The first pre-pass over a `mask_mod`, which classifies its blocks. `build_block_mask` goes on from there.

With a `BlockMask` the classes are read from its lists. Without one, the function is evaluated for every score. In a
forward with short lists `build_block_mask` reads them itself, which saves a launch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....core.layout import TensorRef, leading_strides
from ....core.mods.graph import BATCH, HEAD, nodes_of
from ....core.params import DECODING, BlockClasses, BlockLists, FwdRefs
from ....runtime.launch import Launch
from ....runtime.passes import PassBuilder
from ...common.mods import BAD_BLOCK, EMPTY_BLOCK, FULL_BLOCK, PARTIAL_BLOCK, ClassGrid, MaskMod
from ..tiles import loop_range
from .arguments import class_grid, mask_mod_of

_SIDE = 64  # of what a program evaluates at once, and the fewest queries or keys that most kernels' blocks have
_BLOCKS_PER_PROGRAM = tl.constexpr(8)
_CHUNK = tl.constexpr(256)
_SHORT = tl.constexpr(64)  # columns and entries, up to which comparing each with each takes less time than a launch


class Lists(NamedTuple):
    """Points to one kind of a `BlockMask`'s lists."""

    counts: tl.tensor
    count_batch_stride: int
    count_head_stride: int
    count_row_stride: int
    columns: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    entry_stride: int
    capacity: int


@triton.jit
def _row_at(index: tl.tensor, grid: ClassGrid, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the batch entry, head and number of a row of blocks, and a pointer to its classes."""
    batch, head, row = index // grid.rows // heads, index // grid.rows % heads, index % grid.rows
    return batch, head, row, grid.base + (batch * grid.batch_stride + head * grid.head_stride + row * grid.row_stride)


@triton.jit
def classify_mask_mod(
    mod: MaskMod,
    grid: ClassGrid,
    heads: tl.tensor,
    len_q: tl.tensor,
    len_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Classifies a few blocks of one row. As in PyTorch, a block that reaches beyond an end is never full."""
    groups = tl.cdiv(grid.columns, _BLOCKS_PER_PROGRAM)
    batch, head, row, classes = _row_at(tl.program_id(0) // groups, grid, heads)
    first = tl.program_id(0) % groups * _BLOCKS_PER_PROGRAM
    top, bottom = row * grid.height, tl.minimum((row + 1) * grid.height, len_q)
    for column in loop_range(first, tl.minimum(first + _BLOCKS_PER_PROGRAM, grid.columns)):
        left = tl.cast(column * grid.width, tl.int32)
        right, flags = tl.minimum(left + grid.width, len_k), tl.zeros([ROWS, COLUMNS], tl.int32)
        for down in loop_range(0, tl.cdiv(bottom - top, ROWS)):
            queries = tl.minimum(top + down * ROWS + tl.arange(0, ROWS), bottom - 1)
            for across in loop_range(0, tl.cdiv(right - left, COLUMNS)):
                keys = tl.minimum(left + across * COLUMNS + tl.arange(0, COLUMNS), right - 1)
                position = batch, head, queries[:, None], keys[None, :]
                by_position, by_memory, is_bad = mod.function(position, mod.args)
                # Two counts in one word, for one reduction across threads. A bad index must reach the attention kernel.
                flags |= tl.where(is_bad, 2**16 + 1, tl.where(by_position & by_memory, 1, 2**16))
        counts = tl.sum(flags)
        is_full = (counts < 2**16) & (bottom - top == grid.height) & (right - left == grid.width)
        tl.store(
            classes + column, tl.where(counts % 2**16 == 0, EMPTY_BLOCK, tl.where(is_full, FULL_BLOCK, PARTIAL_BLOCK))
        )


@triton.jit
def _fill_row(classes: tl.tensor, columns: tl.tensor, KIND: tl.constexpr) -> None:
    for chunk in loop_range(0, tl.cdiv(columns, _CHUNK)):
        across = tl.arange(0, _CHUNK) + chunk * _CHUNK
        tl.store(classes + across, KIND, across < columns)


@triton.jit
def _list_at(lists: Lists, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a pointer to a row's list, its length, and whether that had to be clamped."""
    count = tl.load(
        lists.counts
        + (batch * lists.count_batch_stride + head * lists.count_head_stride + row * lists.count_row_stride)
    )
    start = lists.columns + (batch * lists.batch_stride + head * lists.head_stride + row * lists.row_stride)
    return start, tl.minimum(count, lists.capacity).to(tl.int32), (count < 0) | (count > lists.capacity)


@triton.jit
def _mark_listed(
    classes: tl.tensor,
    columns: tl.tensor,
    lists: Lists,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Gives a row's listed blocks this class, and says whether the list is malformed. No key lies beyond `columns`."""
    tl.debug_barrier()  # other threads have written these classes before
    start, count, is_bad = _list_at(lists, batch, head, row)
    for chunk in loop_range(0, tl.cdiv(count, _CHUNK)):
        entries = tl.arange(0, _CHUNK) + chunk * _CHUNK
        listed = tl.load(start + entries * lists.entry_stride, entries < count, 0)
        tl.store(classes + listed, KIND, (entries < count) & (listed >= 0) & (listed < columns))
        is_bad |= tl.min(listed) < 0
    return is_bad


@triton.jit
def classify_listed_blocks(partial: Lists, full: Lists, grid: ClassGrid, heads: tl.tensor) -> None:
    """Classifies one row of blocks."""
    batch, head, row, classes = _row_at(tl.program_id(0), grid, heads)
    _fill_row(classes, grid.columns, EMPTY_BLOCK)
    is_bad = _mark_listed(classes, grid.columns, partial, batch, head, row, PARTIAL_BLOCK)
    if full is not None:
        is_bad |= _mark_listed(classes, grid.columns, full, batch, head, row, FULL_BLOCK)
    tl.debug_barrier()
    _fill_row(classes, tl.where(is_bad, grid.columns, 0), BAD_BLOCK)


@triton.jit
def _short_list_classes(
    lists: Lists, batch: tl.tensor, head: tl.tensor, row: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """Returns KIND for each column that a row's list holds, and `BAD_BLOCK` for all if the list is malformed."""
    start, count, is_bad = _list_at(lists, batch, head, row)
    entries = tl.arange(0, _SHORT)[None, :]
    listed = tl.load(start + entries * lists.entry_stride, entries < lists.capacity, 0)  # without waiting for the count
    found = tl.where(listed < 0, BAD_BLOCK, tl.where(listed == tl.arange(0, _SHORT)[:, None], KIND, EMPTY_BLOCK))
    return tl.where(is_bad, BAD_BLOCK, tl.max(tl.where(entries < count, found, EMPTY_BLOCK), 1))


@triton.jit
def classify_short_lists(
    partial: Lists,
    full: Lists,
    are_short: tl.tensor,
    grid: ClassGrid,
    batch: tl.tensor,
    first_head: tl.tensor,
    heads: tl.tensor,
    first_query: tl.tensor,
    queries: tl.tensor,
) -> None:
    """Classifies the rows of blocks that a tile meets. Other programs may do so too, so each class is written once."""
    first, columns = first_query // grid.height, tl.arange(0, _SHORT)
    rows = tl.minimum((first_query + queries - 1) // grid.height + 1, grid.rows) - first
    for step in loop_range(0, heads * rows * are_short):
        head, row = first_head + step // rows, first + step % rows
        classes = _short_list_classes(partial, batch, head, row, PARTIAL_BLOCK)
        if full is not None:
            classes = tl.maximum(classes, _short_list_classes(full, batch, head, row, FULL_BLOCK))
        start = grid.base + (batch * grid.batch_stride + head * grid.head_stride + row * grid.row_stride)
        tl.store(start + columns, classes, columns < grid.columns)
    tl.debug_barrier()


def _new_classes(builder: PassBuilder, sizes: Sequence[int], block_size: tuple[int, int]) -> BlockClasses[TensorRef]:
    batch, heads, len_q, len_k = sizes
    shape = batch, heads, -(-len_q // block_size[0]), -(-len_k // block_size[1])
    return BlockClasses(block_size, builder.scratch(shape, torch.int8))


def classes_by_function(
    builder: PassBuilder, mod: MaskMod, sizes: Sequence[int], block_size: tuple[int, int]
) -> BlockClasses[TensorRef]:
    """Adds the launch that evaluates a `mask_mod` for all positions below `sizes`, and returns what it finds."""
    blocks = _new_classes(builder, sizes, block_size)
    batch, heads, rows, columns = blocks.classes.shape
    programs = batch * heads * rows * -(-columns // _BLOCKS_PER_PROGRAM.value)
    sides = tuple(min(1 << (side - 1).bit_length(), _SIDE) for side in block_size)
    builder.add(
        Launch(classify_mask_mod, programs, (mod, class_grid(blocks), heads, *sizes[2:]), sides, (("num_stages", 1),))
    )
    return blocks


def _lists(counts: TensorRef, columns: TensorRef) -> Lists:
    return Lists(
        counts, *leading_strides(counts), columns, *leading_strides(columns), columns.strides[3], columns.shape[3]
    )


def describe_lists(lists: BlockLists[TensorRef], blocks: BlockClasses[TensorRef]) -> tuple[Lists, Lists | None, int]:
    """Returns the partial lists, any full ones, and 1 if all are short."""
    partial, *full = map(_lists, lists.tensors[::2], lists.tensors[1::2])
    longest = max(blocks.classes.shape[3], *[each.capacity for each in (partial, *full)])
    return partial, full[0] if full else None, int(longest <= _SHORT.value)


def listed_classes(
    builder: PassBuilder, params: FwdRefs, lists: BlockLists[TensorRef], is_forward: bool
) -> BlockClasses[TensorRef]:
    """Adds the launch that classifies the blocks of a `BlockMask`, and returns the classes."""
    batch, heads = (max(tensor.shape[axis] for tensor in lists.tensors) for axis in range(2))
    blocks = _new_classes(builder, (batch, heads, *params.longest), lists.block_size)
    partial, full, are_short = describe_lists(lists, blocks)
    programs = 0 if is_forward and are_short else math.prod(blocks.classes.shape[:3])
    args = (partial, full, class_grid(blocks), heads)
    builder.add(Launch(classify_listed_blocks, programs, args, (), (("num_warps", 2),)))
    return blocks


def mod_classes(builder: PassBuilder, params: FwdRefs) -> BlockClasses[TensorRef] | None:
    """Returns the classes of a call's `mask_mod`. Without a `BlockMask` it adds the launch that finds them."""
    masking = params.masking
    if masking.mask_mod is None or masking.listed_blocks is not None:
        return masking.listed_blocks
    nodes, mod = nodes_of(masking.mask_mod), mask_mod_of(params)
    assert mod is not None
    varies = [any(axis in node.operands for node in nodes) for axis in (BATCH, HEAD)]
    sizes = params.batch if varies[0] else 1, params.q.shape[1] if varies[1] else 1, *params.longest
    return classes_by_function(builder, mod, sizes, (DECODING if params.longest[0] <= DECODING else _SIDE, _SIDE))
