"""Measuring a step of decoding on a paged cache: even and skewed batches, and latent attention."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .calls import first_line
from .decoding_rivals import rivals_for
from .decoding_rows import DecodingRow
from .implementations import IMPLEMENTATIONS
from .paged_batch import Attend, PagedBatch, paged_batches
from .rows import CallRow
from .serving import DENSE, TWO_CALLS, batch_faults
from .timing import FLASHMLA, OURS, Result, gpu_seconds, median_seconds

EVEN, EAGER = "our even, by bytes", "our eager call"


class DecodingCall(NamedTuple):
    prepare: Callable[[CallRow, Sequence[PagedBatch]], Attend]
    batches: Sequence[PagedBatch]


def _on_pages(row: CallRow, batches: Sequence[PagedBatch]) -> Attend:
    """Attends with one call for each batch."""
    attend: Callable[..., Any] = functools.partial(flash_attn_with_kvcache, causal=row.causal)
    return lambda: [attend(q, k, v, cache_seqlens=lengths, block_table=table) for q, k, v, table, lengths in batches]


def _dense(row: CallRow, batches: Sequence[PagedBatch]) -> Attend:
    ((q, k_pages, v_pages, table, _),) = batches
    k, v = (pages[table].flatten(1, 2) for pages in (k_pages, v_pages))
    attend: Callable[..., Any] = functools.partial(flash_attn_func, causal=row.causal)
    return lambda: [attend(q, k, v)]


def _replayed(row: CallRow, batches: Sequence[PagedBatch]) -> Attend:
    """Captures the call on even lengths, and replays it after the batch's own are written over them."""
    (batch,) = batches
    if not batch.q.is_cuda:
        raise NotImplementedError("a CUDA graph needs a GPU")
    lengths = torch.full_like(batch.lengths, row.len_k)
    attend = _on_pages(row, [batch._replace(lengths=lengths)])
    attend()  # nothing can be compiled or loaded during a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = attend()
    lengths.copy_(batch.lengths)

    def replay(_keep_alive: Tensor = lengths) -> Sequence[Tensor]:  # the graph holds only its address
        graph.replay()
        return outs

    return replay


def _masked(row: CallRow, batches: Sequence[PagedBatch]) -> Attend:
    """Attends through SDPA, on a dense cache that is padded to the longest sequence."""
    (batch,) = batches
    longest = int(batch.lengths.max())
    k, v = (pages.new_zeros(len(batch.q), longest, *pages.shape[2:]) for pages in (batch.k, batch.v))
    for index, length in enumerate(batch.lengths.tolist()):
        sequence = batch.sequence(index)
        k[index, :length], v[index, :length] = sequence.k[0], sequence.v[0]
    sdpa = IMPLEMENTATIONS[OURS](row, torch.arange(longest, device=k.device) < batch.lengths[:, None, None, None])
    assert sdpa is not None
    qkv = [tensor.transpose(1, 2) for tensor in (batch.q, k, v)]
    return lambda: [sdpa.attend(*qkv).transpose(1, 2)]


def _packed(row: CallRow, batches: Sequence[PagedBatch]) -> Attend:
    """Attends with one varlen call for all batches."""
    qs, (k, *_), (v, *_), tables, lengths = zip(*batches, strict=True)
    q, table, used = torch.cat([each.flatten(0, 1) for each in qs]), torch.cat(tables), torch.cat(lengths)
    counts, longest = [each.shape[1] for each in qs for _ in each], int(used.max())
    offsets = used.new_tensor([0, *itertools.accumulate(counts)])

    def attend() -> list[Tensor]:
        out: Any = flash_attn_varlen_func(
            q, k, v, offsets, None, max(counts), longest, causal=row.causal, block_table=table, seqused_k=used
        )
        parts = out.split([each.shape[0] * each.shape[1] for each in qs])
        return [part.view_as(each) for part, each in zip(parts, qs, strict=True)]

    return attend


def _our_calls(row: DecodingRow, batches: Sequence[PagedBatch]) -> dict[str, DecodingCall]:
    """Returns the baseline's call first, unless that is another library's, and then ours."""
    plain = DecodingCall(_on_pages, batches)
    if row.is_latent:
        return {OURS: plain}
    if not row.skewed:
        return {DENSE: DecodingCall(_dense, batches), OURS: plain}
    if row.form == "graph":
        return {EAGER: plain, OURS: DecodingCall(_replayed, batches)}
    if row.form == "mixed":
        return {TWO_CALLS: plain, OURS: DecodingCall(_packed, batches)}
    even = paged_batches(row, [(row.call.len_q, row.even_lengths())], batches[0].q.device)
    return {EVEN: DecodingCall(_on_pages, even), OURS: DecodingCall(_masked, batches) if row.form == "mask" else plain}


def _faults(attend: Attend, batches: Sequence[PagedBatch], row: CallRow) -> list[str]:
    """Returns the errors of the last key head in the shortest, the longest and the last sequence of each batch."""
    found = []
    for out, batch in zip(attend(), batches, strict=True):
        for index in sorted({int(batch.lengths.argmin()), int(batch.lengths.argmax()), len(batch.q) - 1}):
            found += batch_faults(out[index, None], batch.sequence(index), row)
    return found


def measure_decoding(row: DecodingRow, libraries: Sequence[str], device: torch.device, rounds: int) -> Result:
    torch.manual_seed(0)
    batches = paged_batches(row, row.parts(), device)
    ours = _our_calls(row, batches)
    result = Result(row.name, "forward", flops=row.flops(), baseline=FLASHMLA if row.is_latent else next(iter(ours)))
    calls: dict[tuple[str, int], Attend] = {}  # by implementation and setting
    for name, call in ours.items():
        try:
            attend = call.prepare(row.call, call.batches)
            if found := _faults(attend, call.batches, row.call):
                result.mark_wrong(name, found)
            else:
                calls[name, 0] = attend
        except (NotImplementedError, torch.OutOfMemoryError) as error:  # the padded cache takes 16 GiB
            result.notes[name] = first_line(error)
    for name, settings in rivals_for(row).items():
        for setting, prepare in enumerate(settings if name in libraries else ()):
            try:
                attend = prepare(batches[0])
                if found := _faults(attend, batches, row.call):  # the bound is our promise, not theirs
                    result.notes[name] = f"timed, though its {found[0]}"
                calls[name, setting] = attend
            except Exception as error:  # another library may fail in any way
                result.notes[name] = first_line(error)
    for (name, _), seconds in median_seconds(calls, gpu_seconds, device, rounds).items():
        result.seconds[name] = min(seconds, result.seconds.get(name, seconds))
    if EVEN in result.seconds:  # the speed-up is then the ratio of the bytes that the two read in a second
        result.seconds[EVEN] *= sum(row.skewed) / sum(row.even_lengths())
    return result
