"""Packed, cached and paged sequences as a padded batch, for the reference: differentiable, and with no host read."""

from typing import NamedTuple

import torch
from torch import Tensor

from .params import FwdParams, Sequences


class Places(NamedTuple):
    """Says where rows lie: row i of sequence b is `tensor[entries[b, i], :, rows[b, i]]`, for i below `lengths[b]`."""

    entries: Tensor
    rows: Tensor
    lengths: Tensor  # (B, 1)
    is_cut: Tensor  # whether any sequence is longer than its stated maximum, and so has lost rows

    @property
    def inside(self) -> Tensor:
        return torch.arange(self.rows.shape[1], device=self.rows.device) < self.lengths


def _places(tensor: Tensor, sequences: Sequences, batch: int, longest: int) -> Places:
    offsets, used, leftpad = sequences.offsets, sequences.used, sequences.leftpad
    block_table, batch_index, page_size = sequences.block_table, sequences.batch_index, tensor.shape[2]
    numbers = torch.arange(batch, device=tensor.device)[:, None]
    entries = numbers if batch_index is None else batch_index[:, None]
    first = torch.zeros_like(numbers) if leftpad is None else leftpad[:, None].long()
    end = torch.full_like(numbers, page_size * (1 if block_table is None else block_table.shape[1]))
    if offsets is not None and (block_table is None or used is None):
        end = end.minimum(offsets.diff()[:, None])
    if used is not None:
        end = end.minimum(used[:, None] + sequences.appended)
    rows = first + torch.arange(longest, device=tensor.device)
    if block_table is not None:
        entries, rows = block_table[entries, (rows // page_size).clamp(0, block_table.shape[1] - 1)], rows % page_size
    elif offsets is not None:
        entries, rows = torch.zeros_like(numbers), offsets[:-1, None] + rows
    return Places(entries.expand_as(rows), rows, (end - first).clamp(0, longest), (end - first > longest).any())


def places(params: FwdParams) -> tuple[Places, Places]:
    """Returns where the queries lie, and where the keys do."""
    len_q, len_k = params.longest
    return (
        _places(params.q, params.query_sequences or Sequences(), params.batch, len_q),
        _places(params.k, params.key_sequences or Sequences(), params.batch, len_k),
    )


def is_cut(params: FwdParams) -> Tensor:
    """Says whether a sequence is longer than its stated maximum."""
    of_queries, of_keys = places(params)
    return of_queries.is_cut | of_keys.is_cut


def padded(tensor: Tensor, where: Places, wanted: Tensor) -> Tensor:
    """Gathers a padded batch `(B, H, longest, D)`.

    Rows that are not `wanted` are 0, whatever they held, and pass on no gradient.
    """
    entries, rows = where.entries.clamp(0, tensor.shape[0] - 1), where.rows.clamp(0, tensor.shape[2] - 1)
    gathered = tensor[entries, :, rows]
    return gathered.where(wanted[..., None, None], 0).transpose(1, 2)


def padded_ids(ids: Tensor, sequences: Sequences, batch: int, longest: int) -> Tensor:
    """Gathers the segment ids of a tensor's rows into `(B, longest)`."""
    rows = torch.arange(longest, device=ids.device).expand(batch, -1)
    if sequences.leftpad is not None:
        rows = rows + sequences.leftpad[:, None]
    if sequences.offsets is not None and sequences.block_table is None:
        rows = rows + sequences.offsets[:-1, None]
    return ids.expand(batch, -1).gather(1, rows.clamp(0, ids.shape[1] - 1))


def packed(tensor: Tensor, where: Places, total: int, fill: float) -> Tensor:
    """Packs `(B, H, longest, ...)` into `(1, H, total, ...)`, with `fill` in the rows of no sequence."""
    by_row = tensor.transpose(1, 2)
    rows = where.rows.clamp(0, total).where(where.inside, total)  # padding goes to one more row, which is cut off
    return by_row.new_full((total + 1, *by_row.shape[2:]), fill).index_put((rows,), by_row)[None, :-1].transpose(1, 2)
