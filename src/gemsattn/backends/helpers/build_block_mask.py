"""Each tile of the kernel that is to run gets a list of its blocks, from the cells of masks and from segment ids."""

import torch
import triton
import triton.language as tl

from ...core.layout import TensorRef, leading_strides
from ...core.params import FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from ..common.block_mask import WORD, Lists
from ..common.block_range import key_span, query_span
from ..common.masking import Band
from ..common.segments import Segments, judge_segments, key_ids, query_ids
from ..common.seqlen_info import Extents, Sequence, Sizes, mask_size, sequence_at
from ..common.tile_scheduler import Packing
from .arguments import band, extents, rows, segments, sizes
from .classify_mask import CLEAR, HIDDEN, bias_classes
from .tiles import Rows, padded, select_head, steps

_LISTED_BLOCKS = 32


@triton.jit
def _judge_cells(
    cell_rows: Rows,
    seq: Sequence,
    first_head: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each block, whether anything is visible, and whether anything is not clear. A block has a line of `rows`."""
    WORDS: tl.constexpr = (BLOCK_N + WORD - 1) // WORD
    words, inside = (cols // WORD)[:, None, None], (inside & (rows < seq.len_q))[:, :, None]
    starts = rows[:, :, None] * cell_rows.row_stride + words  # threads spread over the blocks, and sum along the rows
    if WORDS > 4:
        inside &= words + tl.arange(0, WORDS)[None, None, :] < tl.cdiv(seq.len_k, 4 * WORD) * 4
    flags = tl.zeros(starts.shape, tl.int32)
    for member in steps(0, heads):
        base = select_head(cell_rows, seq.batch, first_head + member).base + starts
        SIZE: tl.constexpr = min(WORDS, 4) * cell_rows.base.dtype.element_ty.primitive_bitwidth // 8
        cells = tl.load(tl.multiple_of(base, [SIZE, SIZE, SIZE]) + tl.arange(0, WORDS)[None, None, :], inside)
        # Two counts in one word, for one reduction across threads.
        flags |= tl.sum(tl.where(inside, (cells != HIDDEN) + (cells != CLEAR) * 2**16, 0), 2, keep_dims=True)
    counts = tl.sum(flags, 1).reshape(rows.shape[0])
    return counts % 2**16 != 0, counts >= 2**16


@triton.jit
def list_blocks(
    bias_cells: Rows,
    mask_cells: Rows,
    segments: Segments,
    lists: Lists,
    tile_counter: tl.tensor,
    list_heads: tl.tensor,
    merged_heads: tl.tensor,
    sizes: Sizes,
    extents: Extents,
    band: Band,
    packing: Packing,
    BY_KEY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One list serves `merged_heads` heads of the mask. Also zeroes the counter of a persistent kernel."""
    height = BLOCK_M if packing is None else packing.queries
    most_queries, most_keys = mask_size(sizes, extents)
    tiles = tl.cdiv(most_keys, BLOCK_N) if BY_KEY else tl.cdiv(most_queries, height)
    batch, head = tl.program_id(0) // tiles // list_heads, tl.program_id(0) // tiles % list_heads
    seq, tile = sequence_at(batch, sizes, extents), tl.program_id(0) % tiles
    if BY_KEY:
        span = query_span(tile * BLOCK_N, band, seq, BLOCK_M, BLOCK_N)
    else:
        span = key_span(tile * height, band, seq, height, BLOCK_N)
    stop = span.stop
    if extents.sequences is not None:
        stop = tl.where(tile * BLOCK_N < seq.len_k if BY_KEY else tile * height < seq.len_q, stop, span.first)
    start = lists.base + (batch * lists.batch_stride + head * lists.head_stride + tile * lists.tile_stride)
    offsets = tl.arange(0, padded(BLOCK_M))[None, :]

    count = 0
    for chunk in steps(0, tl.cdiv(stop - span.first, BLOCKS)):
        blocks = span.first + chunk * BLOCKS + tl.arange(0, BLOCKS)
        seen, partial, own = blocks < stop, blocks < 0, tile + 0 * blocks
        rows, cols = (blocks if BY_KEY else own)[:, None] * height + offsets, (own if BY_KEY else blocks) * BLOCK_N
        inside = seen[:, None] & (offsets < height)
        for index in tl.static_range(2):
            if (bias_cells, mask_cells)[index] is not None:
                found = _judge_cells(
                    (bias_cells, mask_cells)[index], seq, head * merged_heads, merged_heads, rows, cols, inside, BLOCK_N
                )
                seen, partial = seen & found[0], partial | found[1]
        if segments is not None:
            queries = (blocks[:, None] if BY_KEY else tile) * height + tl.minimum(offsets, height - 1)
            keys = (tile if BY_KEY else blocks[:, None]) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            of_queries, of_keys = query_ids(segments, seq, queries), key_ids(segments, seq, keys)
            found = judge_segments(of_keys, of_queries) if BY_KEY else judge_segments(of_queries, of_keys)
            seen, partial = seen & found[0], partial | found[1]
        tl.store(start + count + tl.cumsum(seen.to(tl.int32)), 2 * blocks + partial, seen)
        count += tl.sum(seen.to(tl.int32))
    tl.store(start, tl.maximum(count, 1))
    # A tile that sees nothing visits one hidden block. Keys past the end need no load.
    tl.store(start + 1, 2 * span.first + 1 if BY_KEY else 2 * tl.cdiv(seq.len_k, BLOCK_N), count == 0)
    if tile_counter is not None:
        tl.store(tile_counter, 0, tl.program_id(0) == 0)


def makes_lists(params: FwdRefs, tiles: KernelConfig) -> bool:
    """A mask or a bias that comes alone, on a dense batch, can do without lists if the rule says so."""
    if not params.has_lists:
        return False
    masking = params.masking
    has_both = masking.mask is not None and params.scoring.bias is not None
    return tiles.survey or has_both or masking.segment_ids is not None or params.has_sequences


class Prepass:
    """States the launches that make the lists which a kernel asks for. A bool mask must be in bits by now."""

    def __init__(self, builder: PassBuilder, params: FwdRefs, few_rows: bool = False) -> None:
        self._builder, self._params = builder, params
        bias = params.scoring.bias
        self._cells = None if bias is None else bias_classes(builder, params, bias, few_rows), params.masking.mask

    def lists(
        self,
        block_m: int,
        block_n: int,
        *,
        by_key: bool,
        tile_counter: TensorRef | None = None,
        packing: Packing | None = None,
    ) -> Lists:
        """By key there is a list for each key head, which serves its whole group; likewise for packed heads."""
        params = self._params
        call, ids, (len_q, len_k) = sizes(params), params.masking.segment_ids or (), params.longest
        sharing, height = packing or (call.group if by_key else 1, block_m)
        query_blocks, key_blocks = -(-len_q // height), -(-len_k // block_n)
        tiles, blocks = (key_blocks, query_blocks) if by_key else (query_blocks, key_blocks)
        given = [cells for cells in self._cells if cells is not None]
        batch = params.batch if params.has_sequences else max(tensor.shape[0] for tensor in (*given, *ids))
        heads = max((cells.shape[1] for cells in given), default=1)
        merged = sharing if heads > 1 else 1
        entries = self._builder.scratch((batch, heads // merged, tiles, 1 + blocks), torch.int32)
        lists = Lists(entries, *leading_strides(entries))
        sources = (*(None if cells is None else rows(cells) for cells in self._cells), segments(params))
        args = (*sources, lists, tile_counter, heads // merged, merged, call, extents(params), band(params), packing)
        constants = (by_key, block_m, block_n, _LISTED_BLOCKS)
        self._builder.add(Launch(list_blocks, batch * heads // merged * tiles, args, constants, (("num_warps", 8),)))
        return lists
