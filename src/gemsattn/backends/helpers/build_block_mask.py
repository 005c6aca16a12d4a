"""Building the block mask for a kernel's tile sizes, from the classes of words or blocks and from segment ids."""

import torch
import triton
import triton.language as tl

from ...core.layout import TensorRef, leading_strides
from ...core.params import FwdRefs
from ...runtime.launch import Constant, Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from ..common.band import Band
from ..common.block_mask import BlockMask
from ..common.block_range import key_block_range, query_block_range
from ..common.masking import WORD
from ..common.mods import EMPTY_BLOCK, FULL_BLOCK, ClassGrid
from ..common.segments import Segments, classify_by_segment, key_ids, query_ids
from ..common.seqlen_info import SeqlenInfo, Sequence, Sizes, mask_size, sequence_at
from ..common.tile_scheduler import PackGQA
from .arguments import band, rows, segments, seqlens, sizes
from .classify_mask import EMPTY, FULL, bias_classes
from .mods.arguments import class_grid
from .mods.classify import Lists, classify_short_lists, describe_lists, mod_classes
from .tiles import Rows, loop_range, padded, select_head

_BLOCKS_AT_ONCE = 32


@triton.jit
def _classify_blocks(
    class_rows: Rows,
    seq: Sequence,
    first_head: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Says for each block whether it is not empty, and whether it is not full. A block has a line of `rows`."""
    WORDS: tl.constexpr = (BLOCK_N + WORD - 1) // WORD
    words, inside = (cols // WORD)[:, None, None], (inside & (rows < seq.len_q))[:, :, None]
    starts = rows[:, :, None] * class_rows.row_stride + words  # threads spread over the blocks, and sum along the rows
    if WORDS > 4:
        inside &= words + tl.arange(0, WORDS)[None, None, :] < tl.cdiv(seq.len_k, 4 * WORD) * 4
    flags = tl.zeros(starts.shape, tl.int32)
    for member in loop_range(0, heads):
        base = select_head(class_rows, seq.batch, first_head + member).base + starts
        SIZE: tl.constexpr = min(WORDS, 4) * class_rows.base.dtype.element_ty.primitive_bitwidth // 8
        classes = tl.load(tl.multiple_of(base, [SIZE, SIZE, SIZE]) + tl.arange(0, WORDS)[None, None, :], inside)
        # Two counts in one word, for one reduction across threads.
        flags |= tl.sum(tl.where(inside, (classes != EMPTY) + (classes != FULL) * 2**16, 0), 2, keep_dims=True)
    counts = tl.sum(flags, 1).reshape(rows.shape[0])
    return counts % 2**16 != 0, counts >= 2**16


@triton.jit
def _classify_by_grid(
    grid: ClassGrid,
    seq: Sequence,
    first_head: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    height: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Says for each block, which starts at `rows` and `cols`, whether it is not empty, and whether it is not full."""
    last_row = tl.maximum(tl.minimum(rows + height, seq.len_q) - 1, 0) // grid.height
    last_column = tl.maximum(tl.minimum(cols + BLOCK_N, seq.len_k) - 1, 0) // grid.width
    first_row, first_column = tl.minimum(rows // grid.height, last_row), tl.minimum(cols // grid.width, last_column)
    down, across = tl.max(last_row - first_row) + 1, tl.max(last_column - first_column) + 1
    visible, partial = rows < 0, rows < 0
    for step in loop_range(0, heads * down * across):
        start = grid.base + (seq.batch * grid.batch_stride + (first_head + step // across // down) * grid.head_stride)
        row = tl.minimum(first_row + step // across % down, last_row)
        kind = tl.load(start + row * grid.row_stride + tl.minimum(first_column + step % across, last_column))
        visible, partial = visible | (kind != EMPTY_BLOCK), partial | (kind != FULL_BLOCK)
    return visible, partial


@triton.jit
def build_block_mask(
    bias_class_rows: Rows,
    mask_class_rows: Rows,
    segments: Segments,
    grid: ClassGrid,
    partial_lists: Lists,
    full_lists: Lists,
    are_short: tl.tensor,
    block_mask: BlockMask,
    tile_counter: tl.tensor,
    block_mask_heads: tl.tensor,
    merged_heads: tl.tensor,
    sizes: Sizes,
    seqlens: SeqlenInfo,
    band: Band,
    pack_gqa: PackGQA,
    BY_KEY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Writes one tile's entries, which serve `merged_heads` heads. Also zeroes a persistent kernel's tile counter."""
    height = BLOCK_M if pack_gqa is None else pack_gqa.queries
    mask_len_q, mask_len_k = mask_size(sizes, seqlens)
    tiles = tl.cdiv(mask_len_k, BLOCK_N) if BY_KEY else tl.cdiv(mask_len_q, height)
    batch, head = tl.program_id(0) // tiles // block_mask_heads, tl.program_id(0) // tiles % block_mask_heads
    seq, tile = sequence_at(batch, sizes, seqlens), tl.program_id(0) % tiles
    if partial_lists is not None:
        classify_short_lists(
            partial_lists, full_lists, are_short, grid, batch, head * merged_heads, merged_heads, tile * height, height
        )
    if BY_KEY:
        block_range = query_block_range(tile * BLOCK_N, band, seq, BLOCK_M, BLOCK_N)
    else:
        block_range = key_block_range(tile * height, band, seq, height, BLOCK_N)
    stop = block_range.stop
    if seqlens.sequences is not None:
        stop = tl.where(tile * BLOCK_N < seq.len_k if BY_KEY else tile * height < seq.len_q, stop, block_range.first)
    start = block_mask.base + (
        batch * block_mask.batch_stride + head * block_mask.head_stride + tile * block_mask.tile_stride
    )
    down = tl.arange(0, padded(BLOCK_M))[None, :]

    count = 0
    for chunk in loop_range(0, tl.cdiv(stop - block_range.first, BLOCKS)):
        blocks = block_range.first + chunk * BLOCKS + tl.arange(0, BLOCKS)
        visible, partial, own = blocks < stop, blocks < 0, tile + 0 * blocks
        rows, cols = (blocks if BY_KEY else own)[:, None] * height + down, (own if BY_KEY else blocks) * BLOCK_N
        inside = visible[:, None] & (down < height)
        for index in tl.static_range(2):
            if (bias_class_rows, mask_class_rows)[index] is not None:
                found = _classify_blocks(
                    (bias_class_rows, mask_class_rows)[index],
                    seq,
                    head * merged_heads,
                    merged_heads,
                    rows,
                    cols,
                    inside,
                    BLOCK_N,
                )
                visible, partial = visible & found[0], partial | found[1]
        if segments is not None:
            queries = (blocks[:, None] if BY_KEY else tile) * height + tl.minimum(down, height - 1)
            keys = (tile if BY_KEY else blocks[:, None]) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            of_queries, of_keys = query_ids(segments, seq, queries), key_ids(segments, seq, keys)
            found = classify_by_segment(of_keys, of_queries) if BY_KEY else classify_by_segment(of_queries, of_keys)
            visible, partial = visible & found[0], partial | found[1]
        if grid is not None:
            first_rows = (blocks if BY_KEY else own) * height
            found = _classify_by_grid(grid, seq, head * merged_heads, merged_heads, first_rows, cols, height, BLOCK_N)
            visible, partial = visible & found[0], partial | found[1]
        tl.store(start + count + tl.cumsum(visible.to(tl.int32)), 2 * blocks + partial, visible)
        count += tl.sum(visible.to(tl.int32))
    tl.store(start, tl.maximum(count, 1))
    # A tile that sees nothing visits one empty block. Keys past the end need no load.
    tl.store(start + 1, 2 * block_range.first + 1 if BY_KEY else 2 * tl.cdiv(seq.len_k, BLOCK_N), count == 0)
    if tile_counter is not None:
        tl.store(tile_counter, 0, tl.program_id(0) == 0)


def uses_block_mask(params: FwdRefs, config: KernelConfig) -> bool:
    """Says whether a call gets a block mask. On a dense batch, most get one only if the config asks."""
    if not params.has_tensor_mask:
        return False
    masking = params.masking
    has_both = masking.mask is not None and params.scoring.bias is not None
    needs_one = has_both or masking.segment_ids is not None or masking.block_lists is not None or params.has_sequences
    return config.survey or needs_one


class BlockMaskBuilder:
    """Adds the launches that build the block masks of one pass. A bool mask must be in bits by now."""

    def __init__(self, builder: PassBuilder, params: FwdRefs, few_rows: bool = False) -> None:
        self._builder, self._params = builder, params
        bias = params.scoring.bias
        self._classes = None if bias is None else bias_classes(builder, params, bias, few_rows), params.masking.mask
        self._of_mod = mod_classes(builder, params)

    def block_mask(
        self,
        block_m: int,
        block_n: int,
        *,
        by_key: bool,
        tile_counter: TensorRef | None = None,
        pack_gqa: PackGQA | None = None,
    ) -> BlockMask:
        """Returns a block mask for these tile sizes. By key, or under PackGQA, one head of it serves several."""
        params = self._params
        call_sizes, ids, (len_q, len_k) = sizes(params), params.masking.segment_ids or (), params.longest
        heads_per_tile, height, _ = pack_gqa or (call_sizes.group if by_key else 1, block_m, 0)
        query_blocks, key_blocks = -(-len_q // height), -(-len_k // block_n)
        tiles, blocks = (key_blocks, query_blocks) if by_key else (query_blocks, key_blocks)
        of_mod, lists = self._of_mod, None if by_key else params.masking.block_lists
        given = [classes for classes in (*self._classes, of_mod.classes if of_mod else None) if classes is not None]
        batch = params.batch if params.has_sequences else max(tensor.shape[0] for tensor in (*given, *ids))
        heads = max((classes.shape[1] for classes in given), default=1)
        merged = heads_per_tile if heads > 1 else 1
        entries = self._builder.scratch((batch, heads // merged, tiles, 1 + blocks), torch.int32)
        has_one_source = of_mod is not None and len(given) == 1 and not ids and merged == 1 and pack_gqa is None
        nests = of_mod is not None and of_mod.block_size[0] % block_m == of_mod.block_size[1] % block_n == 0
        block_mask = BlockMask(entries, *leading_strides(entries), Constant(has_one_source and nests))
        sources = (*(None if classes is None else rows(classes) for classes in self._classes), segments(params))
        args = (
            *sources,
            of_mod and class_grid(of_mod),
            *(describe_lists(lists, of_mod) if lists and of_mod else (None, None, None)),
            block_mask,
            tile_counter,
            heads // merged,
            merged,
            call_sizes,
            seqlens(params),
            band(params),
            pack_gqa,
        )
        constants = (by_key, block_m, block_n, _BLOCKS_AT_ONCE)
        programs = batch * heads // merged * tiles
        self._builder.add(Launch(build_block_mask, programs, args, constants, (("num_warps", 8),)))
        return block_mask
