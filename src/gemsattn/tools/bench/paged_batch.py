"""Random batches of any lengths on a cache of shuffled pages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .decoding_rows import DecodingRow
from .serving import Batch

# A call that is ready to run. It gives an output `(B, Lq, H, Dv)` for each of the batches that it attends on.
Attend = Callable[[], Sequence[Tensor]]


class PagedBatch(NamedTuple):
    q: Tensor  # (B, Lq, H, D)
    k: Tensor  # (pages, page size, Hk, D)
    v: Tensor
    table: Tensor
    lengths: Tensor

    def sequence(self, index: int) -> Batch:
        """Returns a copy of one sequence without pages."""
        pages, length = self.table[index], int(self.lengths[index])
        k, v = (cache[pages].flatten(0, 1)[None, :length] for cache in (self.k, self.v))
        return Batch(self.q[index, None], k, v)


def used_pages(lengths: Tensor, page_size: int) -> Tensor:
    """Returns which entries of the narrowest block table for these lengths hold keys."""
    return torch.arange(0, int(lengths.max()), page_size, device=lengths.device) < lengths[:, None]


def paged_batches(row: DecodingRow, parts: Sequence[tuple[int, list[int]]], device: torch.device) -> list[PagedBatch]:
    """Returns a batch for each query count and its key lengths. They share one cache, and no two sequences a page."""
    call, sizes = row.call, [len(lengths) for _, lengths in parts]
    lengths = torch.tensor([length for _, each in parts for length in each], dtype=torch.int32, device=device)
    is_used = used_pages(lengths, row.page_size)
    pages = torch.randperm(int(is_used.sum()), dtype=torch.int32, device=device)
    table = pages.new_zeros(is_used.shape).masked_scatter_(is_used, pages)
    k = torch.randn(len(pages), row.page_size, call.key_heads, call.dim, dtype=call.dtype, device=device)
    v = k[..., : call.dim_v] if row.is_latent else torch.randn_like(k)
    return [
        PagedBatch(k.new_empty(len(rows), len_q, call.heads, call.dim).normal_(), k, v, rows, used)
        for (len_q, _), rows, used in zip(parts, table.split(sizes), lengths.split(sizes), strict=True)
    ]
