"""Measuring paged caches and fp8 against our own plainer calls. Tensors are `(B, L, H, D)` here."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ...core import reference
from ...core.params import FLOAT8, FwdParams, Masking, Scoring
from .calls import first_line, last_key_head, make_inputs
from .rows import CallRow, ServingRow
from .timing import OURS, Call, Result, gpu_seconds, median_seconds

DENSE, BFLOAT16, TWO_CALLS = "our dense", "our bfloat16", "our two calls"


class Batch(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    descales: tuple[Tensor | None, ...] = (None,) * 3


class ServingCall(NamedTuple):
    """Holds a call that is ready to run, and the batches that its outputs are checked against."""

    attend: Callable[[], Sequence[Any]]  # gives an output for each batch
    batches: Sequence[Batch]  # what it attends to, without pages


def _batch(row: CallRow, device: torch.device) -> Batch:
    q, k, v = (tensor.transpose(1, 2) for tensor in make_inputs(row, device).qkv)
    return Batch(q, k, v)


def _ints(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _lengths(batch: Batch) -> Tensor:
    return _ints([batch.k.shape[1]] * len(batch.k), batch.k.device)


def _pages(batches: Sequence[Batch], page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the shuffled pages of k and of v, and their block table."""
    k, v = torch.cat([batch.k for batch in batches]), torch.cat([batch.v for batch in batches])
    order = torch.randperm(k.shape[0] * k.shape[1] // page_size, device=k.device)
    k_pages, v_pages = (tensor.view(-1, page_size, *tensor.shape[2:])[order] for tensor in (k, v))
    return k_pages, v_pages, order.argsort().int().view(len(k), -1)


def _quantised(tensor: Tensor, key_heads: int) -> tuple[Tensor, Tensor]:
    grouped = tensor.unflatten(2, (key_heads, -1))
    descale = grouped.abs().amax((1, 3, 4)).float() / torch.finfo(FLOAT8).max
    return (grouped / descale[:, None, :, None, None]).to(FLOAT8).flatten(2, 3), descale


def _dense(row: CallRow, batch: Batch) -> ServingCall:
    return ServingCall(lambda: [flash_attn_func(batch.q, batch.k, batch.v, causal=row.causal)], [batch])


def _on_pages(row: CallRow, batches: Sequence[Batch], k: Tensor, v: Tensor, table: Tensor) -> ServingCall:
    """Attends on the paged cache, with one call for each batch."""
    attend = functools.partial(flash_attn_with_kvcache, k_cache=k, v_cache=v, causal=row.causal)
    parts = list(zip(batches, map(_lengths, batches), table.split([len(batch.q) for batch in batches]), strict=True))
    return ServingCall(
        lambda: [attend(batch.q, cache_seqlens=used, block_table=rows) for batch, used, rows in parts], batches
    )


def _mixed(row: CallRow, batches: Sequence[Batch], k: Tensor, v: Tensor, table: Tensor) -> ServingCall:
    """Attends on the paged cache, with one varlen call for all batches."""
    q = torch.cat([batch.q.flatten(0, 1) for batch in batches])
    lengths = [batch.q.shape[1] for batch in batches for _ in batch.q]
    offsets = [_ints([0, *itertools.accumulate(each)], q.device) for each in (lengths, [row.len_k] * len(lengths))]
    shapes = [batch.q.shape for batch in batches]

    def attend() -> list[Tensor]:
        out: Any = flash_attn_varlen_func(
            q, k, v, offsets[0], offsets[1], max(lengths), row.len_k, causal=row.causal, block_table=table
        )
        parts = out.split([shape[0] * shape[1] for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    return ServingCall(attend, batches)


def _in_float8(row: ServingRow, batch: Batch) -> ServingCall:
    (k, k_descale), (v, v_descale) = (_quantised(tensor, row.call.key_heads) for tensor in (batch.k, batch.v))
    options: dict[str, Any] = {"causal": row.call.causal, "k_descale": k_descale, "v_descale": v_descale}
    if row.float8 == "cache":
        options["cache_seqlens"] = _lengths(batch)
        cached = Batch(batch.q, k, v, (None, k_descale, v_descale))
        if row.page_size is not None:
            k, v, options["block_table"] = _pages([cached], row.page_size)
        return ServingCall(lambda: [flash_attn_with_kvcache(batch.q, k, v, **options)], [cached])
    q, q_descale = _quantised(batch.q, row.call.key_heads)
    quantised = Batch(q, k, v, (q_descale, k_descale, v_descale))
    return ServingCall(lambda: [flash_attn_func(q, k, v, q_descale=q_descale, **options)], [quantised])


def serving_calls(row: ServingRow, batches: Sequence[Batch]) -> dict[str, ServingCall]:
    """Returns the baseline's call first, and then ours."""
    if row.float8 or row.page_size is None:
        return {BFLOAT16: _dense(row.call, batches[0]), OURS: _in_float8(row, batches[0])}
    pages = _pages(batches, row.page_size)
    if row.decodes:
        return {TWO_CALLS: _on_pages(row.call, batches, *pages), OURS: _mixed(row.call, batches, *pages)}
    return {DENSE: _dense(row.call, batches[0]), OURS: _on_pages(row.call, batches, *pages)}


def batch_faults(out: Tensor, batch: Batch, row: CallRow) -> list[str]:
    """Returns the errors of the last key head in the last sequence."""
    q, k, v, out = (last_key_head(each[-1:].transpose(1, 2), row) for each in (batch.q, batch.k, batch.v, out))
    descales = tuple(None if descale is None else descale[-1:, -1:] for descale in batch.descales)
    masking = Masking(right=0 if row.causal else None)
    return reference.faults([out], FwdParams(q, k, v, Scoring(row.dim**-0.5, descales), masking))


def _faults(call: ServingCall, row: CallRow) -> list[str]:
    pairs = zip(call.attend(), call.batches, strict=True)
    return [fault for out, batch in pairs for fault in batch_faults(out, batch, row)]


def measure_serving(row: ServingRow, device: torch.device, rounds: int) -> Result:
    torch.manual_seed(0)
    parts = [row.call, *[replace(row.call, batch=row.decodes, len_q=1)] * bool(row.decodes)]
    by_name = serving_calls(row, [_batch(part, device) for part in parts])
    flops = sum(part.flops("forward") or 0 for part in parts)
    result = Result(row.name, "forward", flops=flops, baseline=next(iter(by_name)))
    calls: dict[str, Call] = {}
    for name, call in by_name.items():
        try:
            if found := _faults(call, row.call):
                result.mark_wrong(name, found)
            else:
                calls[name] = call.attend
        except NotImplementedError as error:
            result.notes[name] = first_line(error)
    result.seconds = median_seconds(calls, gpu_seconds, device, rounds)
    return result
