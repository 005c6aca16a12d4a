"""The launches of the pre-pass over a dense mask, a bias and segment ids."""

import torch
from torch import Tensor

from ...core.layout import as_stored, has_aligned_rows, leading_strides
from ...core.params import FwdParams
from ...runtime.device import Device
from ...runtime.launch import Launch, run_alone, scratch
from ..common.dense_masks import WORD, Lists
from ..common.schedule import Packing
from .arguments import band, extents, rows, segments, sizes
from .listing import list_blocks
from .prepass import FILL, Extent, pack_mask, survey_bias

# A program of a memory-bound kernel reads 8 KB at a time.
_ROWS, _PACKED_KEYS, _SURVEYED = 16, 512, 4096
_LISTED_BLOCKS = 32
_VECTOR = 4  # cells: TMA moves 16 bytes or more


def _empty_cells(mask: Tensor, len_k: int, dtype: torch.dtype) -> Tensor:
    return scratch(mask.new_empty((*mask.shape[:3], -(-len_k // (_VECTOR * WORD.value)) * _VECTOR), dtype=dtype))


def bit_packing(mask_bytes: Tensor, bits: Tensor, *, is_aligned: bool = False) -> Launch:
    batch, heads, height, len_k = mask_bytes.shape
    args = (rows(mask_bytes), rows(bits), Extent(heads, height, len_k), int(is_aligned))
    programs = batch * heads * -(-height // _ROWS) * -(-len_k // _PACKED_KEYS)
    return Launch(pack_mask, programs, (*args, _ROWS, _PACKED_KEYS), {})


def pack(mask: Tensor, len_k: int, device: Device) -> Tensor:
    """A bool mask as bits, 32 keys to an int32. Dimensions that broadcast get size 1."""
    mask = as_stored(mask, len_k)
    bits = _empty_cells(mask, len_k, torch.int32)
    if not mask.is_meta:
        mask_bytes = (mask if mask.stride(3) == 1 else mask.contiguous()).view(torch.uint8)
        run_alone(bit_packing(mask_bytes, bits, is_aligned=has_aligned_rows(mask_bytes)), device, mask.device)
    return bits


class Prepass:
    """Collects the launches that make the lists which a kernel asks for."""

    def __init__(self, params: FwdParams, few_rows: bool = False, survey: bool = True) -> None:
        """A bias that comes alone, on a dense batch, can do without the `survey`."""
        self.params = params
        self.launches: list[Launch] = []
        bias, masking = params.scoring.bias, params.masking
        is_alone = masking.mask is None and masking.segment_ids is None and not params.has_sequences
        self._makes_lists = params.has_lists and (survey or not is_alone)
        cells = self._survey(bias, 1 if few_rows else _ROWS) if bias is not None and self._makes_lists else None
        self._cells = cells, masking.mask

    def _survey(self, bias: Tensor, block: int) -> Tensor:
        masking = self.params.masking
        batch, heads, height, len_k = bias.shape
        cells = _empty_cells(bias, len_k, torch.int8)
        # The survey cannot tell whether a row's better keys lie inside a band, a mask or a sequence.
        limits = masking.left, masking.right, masking.mask, masking.segment_ids, self.params.key_sequences
        floor = FILL.value if all(limit is None for limit in limits) else -torch.inf
        args = (rows(bias), rows(cells), Extent(heads, height, len_k), masking.false_value, floor)
        programs = batch * heads * -(-height // block)
        self.launches.append(Launch(survey_bias, programs, (*args, block, _SURVEYED // block), {}))
        return cells

    def lists(
        self,
        block_m: int,
        block_n: int,
        *,
        by_key: bool,
        tile_counter: Tensor | None = None,
        packing: Packing | None = None,
    ) -> Lists | None:
        """By key there is a list for each key head, which serves its whole group; likewise for packed heads."""
        params = self.params
        if not self._makes_lists:
            return None
        call, ids, (len_q, len_k) = sizes(params), params.masking.segment_ids or (), params.longest
        sharing, height = packing or (call.group if by_key else 1, block_m)
        query_blocks, key_blocks = -(-len_q // height), -(-len_k // block_n)
        tiles, blocks = (key_blocks, query_blocks) if by_key else (query_blocks, key_blocks)
        given = [cells for cells in self._cells if cells is not None]
        batch = params.batch if params.has_sequences else max(len(tensor) for tensor in (*given, *ids))
        heads = max((cells.shape[1] for cells in given), default=1)
        merged = sharing if heads > 1 else 1
        entries = scratch(params.q.new_empty((batch, heads // merged, tiles, 1 + blocks), dtype=torch.int32))
        lists = Lists(entries, *leading_strides(entries))
        sources = (*(None if cells is None else rows(cells) for cells in self._cells), segments(params))
        meaning = (heads // merged, merged, call, extents(params), band(params), packing)
        args = (*sources, lists, tile_counter, *meaning, by_key, block_m, block_n, _LISTED_BLOCKS)
        self.launches.append(Launch(list_blocks, batch * heads // merged * tiles, args, {"num_warps": 8}))
        return lists
