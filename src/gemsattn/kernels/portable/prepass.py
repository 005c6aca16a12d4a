"""The pre-pass over a dense mask, for both families.

First the mask shrinks to cells of 32 keys of one query: 0 is hidden, -1 is clear, and anything else is partial. A
bool mask's bits are such cells already. Then each tile of the kernel that is to run gets a list of its blocks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.dense_masks import WORD, Lists
from ..common.masking import Band, key_span, query_span
from ..common.schedule import Packing
from ..common.sequences import Sizes
from .tiles import Rows, load_columns, padded, select_head, steps

# A key with a bias this low has no weight, unless its row has nothing much better.
FILL = tl.constexpr(-65504.0)
# A row whose best bias is further than this from 0 loses its sum in a float32 log-sum-exp.
FAR = tl.constexpr(4096.0)
HIDDEN, PARTIAL, CLEAR = tl.constexpr(0), tl.constexpr(1), tl.constexpr(-1)


class Extent(NamedTuple):
    """Of a mask as it is stored: a dimension that broadcasts has size 1."""

    heads: int
    rows: int
    keys: int


@triton.jit
def _own_rows(index: tl.tensor, extent: Extent, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    blocks = tl.cdiv(extent.rows, ROWS)
    return index // blocks // extent.heads, index // blocks % extent.heads, index % blocks * ROWS


@triton.jit
def _store_cells(
    cell_rows: Rows, row: tl.tensor, col: tl.tensor, cells: tl.tensor, wanted: tl.tensor, extent: Extent
) -> None:
    rows, words = row + tl.arange(0, cells.shape[0]), col // WORD + tl.arange(0, cells.shape[1])
    pointers = cell_rows.base + rows[:, None] * cell_rows.row_stride + words[None, :]
    tl.store(pointers, cells, ((rows < extent.rows) & wanted)[:, None] & (words < tl.cdiv(extent.keys, 4 * WORD) * 4))


@triton.jit
def _pack(fields: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Joins fields of WIDTH bits into words."""
    fields = fields.to(tl.int32).reshape(fields.shape[0], fields.shape[1] * WIDTH // WORD, WORD // WIDTH)
    return tl.sum(fields << (tl.arange(0, WORD // WIDTH) * WIDTH)[None, None, :], 2)


@triton.jit
def _nibbles(quads: tl.tensor) -> tl.tensor:
    """A bit for each of four bytes. Byte by byte, the arithmetic would take as long as the loads."""
    nonzero = (((quads & 0x7F7F7F7F) + 0x7F7F7F7F) | quads) & 0x80808080
    return (nonzero.to(tl.uint64) * 0x00204081).to(tl.uint32) >> 28


@triton.jit
def pack_mask(
    mask_rows: Rows, bit_rows: Rows, extent: Extent, vectorised: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> None:
    chunks = tl.cdiv(extent.keys, KEYS)
    batch, head, row = _own_rows(tl.program_id(0) // chunks, extent, ROWS)
    col = tl.program_id(0) % chunks * KEYS
    mask_rows, bit_rows = select_head(mask_rows, batch, head), select_head(bit_rows, batch, head)
    if vectorised:
        quad_rows = Rows(mask_rows.base.to(tl.pointer_type(tl.uint32)), 0, 0, mask_rows.row_stride // 4)
        quads = load_columns(quad_rows, row, col // 4, extent.rows, tl.cdiv(extent.keys, 4), ROWS, KEYS // 4, 16)
        _store_cells(bit_rows, row, col, _pack(_nibbles(quads), 4), True, extent)
    else:
        for start in range(KEYS // (4 * WORD)):
            first = col + start * (4 * WORD)
            flags = load_columns(mask_rows, row, first, extent.rows, extent.keys, ROWS, 4 * WORD, 1)
            _store_cells(bit_rows, row, first, _pack(flags != 0, 1), True, extent)


@triton.jit
def _survey(
    bias_rows: Rows,
    cell_rows: Rows,
    row: tl.tensor,
    extent: Extent,
    false_value: tl.tensor,
    floor: tl.tensor,
    all_zero: tl.constexpr,
    wanted: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Write the cells of the `wanted` rows, hidden where no bias is above `floor`. Returns each row's largest bias."""
    ROWS: tl.constexpr = wanted.shape[0]
    tops = tl.full([ROWS, KEYS // WORD], -float("inf"), tl.float32)
    ahead = load_columns(bias_rows, row, row * 0, extent.rows, extent.keys, ROWS, KEYS, 16)
    for chunk in steps(0, tl.cdiv(extent.keys, KEYS)):
        col = chunk * KEYS
        bias = ahead.to(tl.float32)
        ahead = load_columns(bias_rows, row, col + KEYS, extent.rows, extent.keys, ROWS, KEYS, 16)
        if col + KEYS > extent.keys:
            bias = tl.where(tl.arange(0, KEYS)[None, :] < extent.keys - col, bias, -float("inf"))
        bias = bias.reshape(ROWS, KEYS // WORD, WORD)
        top, distance = tl.max(bias, 2), tl.sum(tl.abs(bias), 2)  # the sum keeps a NaN, which the maximum drops
        if false_value is not None:  # nothing above it, and by the sum nothing below
            top = tl.where((top == false_value) & (distance == -WORD * false_value), -float("inf"), top)
        cells = tl.where(distance == 0, all_zero, tl.where((top > floor) | (distance != distance), PARTIAL, HIDDEN))
        _store_cells(cell_rows, row, col, cells.to(tl.int8), wanted, extent)
        tops = tl.maximum(tops, top)
    return tl.max(tops, 1)


@triton.jit
def survey_bias(
    bias_rows: Rows,
    cell_rows: Rows,
    extent: Extent,
    false_value: tl.tensor,
    floor: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # From the end: a bias has often just been written, and that part is still in L2.
    batch, head, row = _own_rows(tl.num_programs(0) - 1 - tl.program_id(0), extent, ROWS)
    bias_rows, cell_rows = select_head(bias_rows, batch, head), select_head(cell_rows, batch, head)
    top = _survey(bias_rows, cell_rows, row, extent, false_value, floor, CLEAR, tl.full([ROWS], 1, tl.int1), KEYS)
    # A row of nothing but fills may skip none. One with a far bias needs its origin in all blocks of the backward.
    again = ((top > -float("inf")) & (top < floor / 2)) | (top > FAR)
    if tl.max(again.to(tl.int32)) != 0:
        tl.debug_barrier()
        _survey(bias_rows, cell_rows, row, extent, false_value, -float("inf"), PARTIAL, again, KEYS)


@triton.jit
def list_blocks(
    cell_rows: Rows,
    lists: Lists,
    tile_counter: tl.tensor,
    list_heads: tl.tensor,
    merged_heads: tl.tensor,
    sizes: Sizes,
    band: Band,
    packing: Packing,
    BY_KEY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One list serves `merged_heads` heads of the mask. Also zeroes the counter of a persistent kernel."""
    WORDS: tl.constexpr = (BLOCK_N + WORD - 1) // WORD
    height = BLOCK_M if packing is None else packing.queries
    tiles = tl.cdiv(sizes.len_k, BLOCK_N) if BY_KEY else tl.cdiv(sizes.len_q, height)
    batch, head = tl.program_id(0) // tiles // list_heads, tl.program_id(0) // tiles % list_heads
    tile = tl.program_id(0) % tiles
    if BY_KEY:
        span = query_span(tile * BLOCK_N, band, sizes, BLOCK_M, BLOCK_N)
    else:
        span = key_span(tile * height, band, sizes, height, BLOCK_N)
    start = lists.base + (batch * lists.batch_stride + head * lists.head_stride + tile * lists.tile_stride)
    offsets = tl.arange(0, padded(BLOCK_M))[None, :, None]  # threads spread over the first axis, and sum along this one

    count = 0
    for chunk in steps(0, tl.cdiv(span.stop - span.first, BLOCKS)):
        blocks = span.first + chunk * BLOCKS + tl.arange(0, BLOCKS)
        own, other = tile + 0 * blocks[:, None, None], blocks[:, None, None]
        rows = (other if BY_KEY else own) * height + offsets
        words = (own if BY_KEY else other) * BLOCK_N // WORD
        inside = (other < span.stop) & (offsets < height) & (rows < sizes.len_q)
        starts = rows * cell_rows.row_stride + words
        if WORDS > 4:
            inside &= words + tl.arange(0, WORDS)[None, None, :] < tl.cdiv(sizes.len_k, 4 * WORD) * 4
        flags = tl.zeros(starts.shape, tl.int32)
        for member in steps(0, merged_heads):
            base = select_head(cell_rows, batch, head * merged_heads + member).base + starts
            SIZE: tl.constexpr = min(WORDS, 4) * cell_rows.base.dtype.element_ty.primitive_bitwidth // 8
            cells = tl.load(tl.multiple_of(base, [SIZE, SIZE, SIZE]) + tl.arange(0, WORDS)[None, None, :], inside)
            # Two counts in one word, for one reduction across threads.
            flags |= tl.sum(tl.where(inside, (cells != HIDDEN) + (cells != CLEAR) * 2**16, 0), 2, keep_dims=True)
        counts = tl.sum(flags, 1).reshape(BLOCKS)
        seen, partial = (counts % 2**16 != 0).to(tl.int32), counts >= 2**16
        tl.store(start + count + tl.cumsum(seen), 2 * blocks + partial, seen != 0)
        count += tl.sum(seen)
    tl.store(start, tl.maximum(count, 1))
    # A tile that sees nothing visits one hidden block. Keys past the end need no load.
    tl.store(start + 1, 2 * span.first + 1 if BY_KEY else 2 * tl.cdiv(sizes.len_k, BLOCK_N), count == 0)
    if tile_counter is not None:
        tl.store(tile_counter, 0, tl.program_id(0) == 0)
