"""The launches of the memory-bound kernels around a pass, for both families."""

import functools

import torch
from torch import Tensor

from ...core.params import BwdParams, FwdParams
from ...runtime.device import Device
from ...runtime.launch import Launch, run_alone
from ...runtime.rules import Tiles
from ..common.padding import ROW_PADDING, padded_length
from .arguments import describe_call, extents, precision, query_schedule, rows, sizes
from .bias import remeasure_far_rows
from .clearing import clear_spare_rows
from .statistics import Statistics, finish_backward, prepare_backward

STREAMING_ELEMENTS = 4096  # a program: 32 for each of its threads


def streaming_block(dim: int) -> int:
    """The rows that a program takes."""
    return min(ROW_PADDING, STREAMING_ELEMENTS >> (dim - 1).bit_length())


def statistics(params: FwdParams) -> Statistics:
    q = params.q
    length = padded_length(q.shape[2], None if params.query_offsets is None else params.batch)
    empty = functools.partial(q.new_empty, (*q.shape[:2], length), dtype=torch.float32)
    return Statistics(empty(), empty(), None if params.scoring.bias is None else empty(), length)


def _remeasure(params: BwdParams, bias: Tensor, stats: Statistics, tiles: Tiles, device: Device) -> Launch:
    call = params.forward._replace(dropout=None)
    order = query_schedule(call, tiles.block_m, tiles, device)
    tensors = map(rows, (call.q, call.k, bias, params.outputs.lse))
    constants = (call.q.shape[3], tiles.block_m, tiles.block_m, precision(call, tiles, device))
    args = (*tensors, int(params.has_all_keys), stats, describe_call(call, order), *constants)
    return Launch(remeasure_far_rows, order.tiles, args, {"num_warps": tiles.warps, "num_stages": 1})


def prepare(
    params: BwdParams,
    stats: Statistics,
    tiles: Tiles,
    device: Device,
    dq_sum: Tensor | None = None,
    counters: Tensor | None = None,
) -> list[Launch]:
    """The launches that fill in `stats`, and zero the other two."""
    call, (out, lse) = params.forward, params.outputs
    dim = out.shape[3]
    block = streaming_block(dim)
    dlse = (rows(lse), 0) if params.dlse is None else (rows(params.dlse), 1)
    zeroed = (dq_sum, counters, None if counters is None else len(counters))
    tensors = (rows(out), rows(params.dout), rows(lse), *dlse, stats, *zeroed)
    args = (*tensors, sizes(call), extents(call), dim, None if dq_sum is None else dq_sum.shape[1], block)
    launch = Launch(prepare_backward, stats.delta.numel() // block, args, {})
    bias = call.scoring.bias
    return [launch] if bias is None else [launch, _remeasure(params, bias, stats, tiles, device)]


def finish(params: FwdParams, dq_sum: Tensor, dq: Tensor, stats: Statistics, is_interleaved: bool) -> Launch:
    padded_rows, width = dq_sum.shape
    block = streaming_block(width)
    meaning = (stats.padded_len, sizes(params), extents(params), float(params.scoring.scale))
    args = (dq_sum, rows(dq), *meaning, dq.shape[3], width, block, is_interleaved)
    return Launch(finish_backward, padded_rows // block, args, {})


def clearing(packed: Tensor, offsets: Tensor, device: Device, lse: Tensor | None, empty_lse: float) -> Launch:
    _, heads, total, dim = packed.shape
    block = streaming_block(dim)
    lanes = max(1, min(device.multiprocessors // heads, total // block))
    args = (rows(packed), lse, empty_lse, offsets, len(offsets) - 1, heads, total, dim, block)
    return Launch(clear_spare_rows, heads * lanes, args, {})


def clear_outside(
    packed: Tensor, offsets: Tensor, device: Device, lse: Tensor | None = None, empty_lse: float = 0.0
) -> None:
    """Writes the rows that belong to no sequence."""
    kind = (packed.dtype, packed.shape[3], lse is None)
    run_alone(clearing(packed, offsets, device, lse, empty_lse), device, packed.device, kind)
