"""The launches that turn a dense mask, a bias and segment ids into lists of the blocks that each tile visits."""

import torch
from torch import Tensor

from ...core.layout import TensorRef, as_stored, has_aligned_rows, leading_strides
from ...core.params import FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.rules import Tiles
from ..common.dense_masks import WORD, Lists
from ..common.schedule import Packing
from .arguments import band, extents, rows, segments, sizes
from .listing import list_blocks
from .prepass import FILL, Extent, pack_mask, survey_bias

# A program of a memory-bound kernel reads 8 KB at a time.
_ROWS, _PACKED_KEYS, _SURVEYED = 16, 512, 4096
_LISTED_BLOCKS = 32
_VECTOR = 4  # cells: TMA moves 16 bytes or more
_KEYS_A_VECTOR = _VECTOR * WORD.value


def _cells_shape(mask: TensorRef) -> tuple[int, ...]:
    return *mask.shape[:3], -(-mask.shape[3] // _KEYS_A_VECTOR) * _VECTOR


def mask_bytes(builder: PassBuilder, mask: TensorRef, len_k: int) -> TensorRef:
    """Names a bool mask as bytes whose keys are adjacent. Dimensions that broadcast get size 1."""
    mask = as_stored(mask, len_k)
    if mask.strides[3] != 1 and len_k > 1:
        copy = builder.scratch(mask.shape, torch.bool)
        builder.call(Tensor.copy_, copy, mask)
        mask = copy
    return mask.as_dtype(torch.uint8)


def mask_bits(builder: PassBuilder, mask: TensorRef, len_k: int, *, is_result: bool = False) -> TensorRef:
    """Packs a bool mask into bits, 32 keys to an int32."""
    source = mask_bytes(builder, mask, len_k)
    batch, heads, height, _ = source.shape
    bits = (builder.result if is_result else builder.scratch)(_cells_shape(source), torch.int32)
    args = (rows(source), rows(bits), Extent(heads, height, len_k), int(has_aligned_rows(source)))
    programs = batch * heads * -(-height // _ROWS) * -(-len_k // _PACKED_KEYS)
    builder.add(Launch(pack_mask, programs, args, (_ROWS, _PACKED_KEYS)))
    return bits


def makes_lists(params: FwdRefs, tiles: Tiles) -> bool:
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
        self._cells = None if bias is None else self._survey(bias, 1 if few_rows else _ROWS), params.masking.mask

    def _survey(self, bias: TensorRef, block: int) -> TensorRef:
        masking = self._params.masking
        batch, heads, height, len_k = bias.shape
        cells = self._builder.scratch(_cells_shape(bias), torch.int8)
        # The survey cannot tell whether a row's better keys lie inside a band, a mask or a sequence.
        limits = masking.left, masking.right, masking.mask, masking.segment_ids, self._params.key_sequences
        floor = FILL.value if all(limit is None for limit in limits) else -torch.inf
        args = (rows(bias), rows(cells), Extent(heads, height, len_k), masking.false_value, floor)
        self._builder.add(Launch(survey_bias, batch * heads * -(-height // block), args, (block, _SURVEYED // block)))
        return cells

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
