"""Other libraries' decoding on a paged cache. Each plans beforehand and untimed, as a server does once a step."""

import functools
import importlib
from collections.abc import Callable

import torch

from .decoding_rows import DecodingRow
from .paged_batch import Attend, PagedBatch, used_pages
from .timing import FLASHINFER, FLASHMLA

_WORKSPACE_BYTES = 128 << 20  # as FlashInfer recommends


def _flashinfer(batch: PagedBatch, use_tensor_cores: bool) -> Attend:
    make_wrapper = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
    q, (_, page_size, key_heads, dim) = batch.q[:, 0], batch.k.shape
    wrapper = make_wrapper(q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8), "NHD", use_tensor_cores=use_tensor_cores)
    is_used = used_pages(batch.lengths, page_size)
    offsets = torch.nn.functional.pad(is_used.sum(1).cumsum(0), (1, 0)).int()
    last_page_lengths = (batch.lengths - 1) % page_size + 1
    wrapper.plan(
        offsets, batch.table[is_used], last_page_lengths, q.shape[1], key_heads, dim, page_size, q_data_type=q.dtype
    )
    return lambda: [wrapper.run(q, (batch.k, batch.v))[:, None]]


def _flashmla(batch: PagedBatch, causal: bool) -> Attend:
    flash_mla = importlib.import_module("flash_mla")
    schedule, _ = flash_mla.get_mla_metadata()  # the first call fills it in
    arguments = batch.q, batch.k, batch.table, batch.lengths, batch.v.shape[-1], schedule
    return lambda: flash_mla.flash_mla_with_kvcache(*arguments, causal=causal)[:1]


def rivals_for(row: DecodingRow) -> dict[str, list[Callable[[PagedBatch], Attend]]]:
    """Returns the libraries that can run the row, with a function for each setting that may be their fastest."""
    if row.is_latent:
        return {FLASHMLA: [functools.partial(_flashmla, causal=row.call.causal)]}
    if row.form == "cache":
        return {FLASHINFER: [functools.partial(_flashinfer, use_tensor_cores=each) for each in (True, False)]}
    return {}
