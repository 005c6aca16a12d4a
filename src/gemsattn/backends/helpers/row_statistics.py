"""The launches of the memory-bound kernels before and after a backward pass."""

import math

import torch

from ...core.layout import TensorRef
from ...core.params import BwdRefs, FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.rules import Tiles
from ..common.padding import padded_length
from .arguments import describe_call, extents, precision, query_schedule, rows, sizes
from .bias import remeasure_far_rows
from .statistics import Statistics, finish_backward, prepare_backward
from .tiles import rows_a_program


def statistics(builder: PassBuilder, params: FwdRefs, keeps_delta: bool) -> Statistics:
    """Reserves the statistics. A delta that is kept becomes a result of the pass."""
    batch, heads, len_q, _ = params.q.shape
    length = padded_length(len_q, None if params.query_offsets is None else params.batch)
    shape = batch, heads, length
    shift = builder.scratch(shape, torch.float32)
    delta = (builder.result if keeps_delta else builder.scratch)(shape, torch.float32)
    origin = None if params.scoring.bias is None else builder.scratch(shape, torch.float32)
    return Statistics(shift, delta, origin, length)


def _remeasure(builder: PassBuilder, params: BwdRefs, bias: TensorRef, stats: Statistics, tiles: Tiles) -> None:
    call, device = params.forward._replace(dropout=None), builder.device
    order = query_schedule(call, tiles.block_m, tiles, device)
    tensors = map(rows, (call.q, call.k, bias, params.outputs.lse))
    args = (*tensors, int(params.has_all_keys), stats, describe_call(call, order))
    constants = (call.q.shape[3], tiles.block_m, tiles.block_m, precision(call, tiles, device))
    builder.add(
        Launch(remeasure_far_rows, order.tiles, args, constants, (("num_warps", tiles.warps), ("num_stages", 1)))
    )


def prepare(
    builder: PassBuilder,
    params: BwdRefs,
    stats: Statistics,
    tiles: Tiles,
    dq_sum: TensorRef | None = None,
    counters: TensorRef | None = None,
) -> None:
    """States the launches that fill in `stats`, and zero the other two."""
    call, (out, lse) = params.forward, params.outputs
    dim = out.shape[3]
    block = rows_a_program(dim)
    dlse = (rows(lse), 0) if params.dlse is None else (rows(params.dlse), 1)
    zeroed = (dq_sum, counters, None if counters is None else counters.shape[0])
    args = (rows(out), rows(params.dout), rows(lse), *dlse, stats, *zeroed, sizes(call), extents(call))
    constants = (dim, None if dq_sum is None else dq_sum.shape[1], block)
    builder.add(Launch(prepare_backward, math.prod(stats.delta.shape) // block, args, constants))
    if (bias := call.scoring.bias) is not None:
        _remeasure(builder, params, bias, stats, tiles)


def finish(
    builder: PassBuilder, params: FwdRefs, dq_sum: TensorRef, dq: TensorRef, stats: Statistics, is_interleaved: bool
) -> None:
    padded_rows, width = dq_sum.shape
    block = rows_a_program(width)
    args = (dq_sum, rows(dq), stats.padded_len, sizes(params), extents(params), float(params.scoring.scale))
    builder.add(Launch(finish_backward, padded_rows // block, args, (dq.shape[3], width, block, is_interleaved)))
