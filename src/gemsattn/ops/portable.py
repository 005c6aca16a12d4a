"""The launches of the portable kernels."""

from ..kernels.portable.backward import portable_backward_keys, portable_backward_queries
from ..kernels.portable.forward import portable_forward
from ..kernels.portable.statistics import Statistics
from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.rules import Query, Tiles
from .arguments import ROW_PADDING, band, prepare, rows, scaling, schedule, sizes
from .params import BwdParams, FwdParams, Gradients, Outputs


def accepts(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    within_padding = max(tiles.block_m, tiles.dq_block_m or 0) <= ROW_PADDING
    return tiles.block_m.bit_count() == 1 and (query.direction == "forward" or within_padding)


def _constants(params: FwdParams, block_m: int, block_n: int, tiles: Tiles, device: Device) -> tuple[int | str, ...]:
    # The interpreter knows one precision, and 16-bit products have no other.
    precision = tiles.precision if params.q.element_size() == 4 and device.target is not None else "ieee"
    return params.q.shape[3], params.v.shape[3], block_m, block_n, precision


def _options(tiles: Tiles) -> dict[str, int]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages}


def forward(params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]:
    order = schedule(params.q, tiles.block_m, tiles, device)
    args = (
        *map(rows, (params.q, params.k, params.v, outputs.out)),
        outputs.lse,
        params.empty_lse,
        sizes(params),
        order,
        band(params),
        scaling(params.scoring.scale),
        *_constants(params, tiles.block_m, tiles.block_n, tiles, device),
    )
    return [Launch(portable_forward, order.tiles, args, _options(tiles))]


def backward(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call = params.forward
    sources = tuple(map(rows, (call.q, call.k, call.v, params.dout)))
    dq_block_m, dq_block_n = tiles.dq_block_m or tiles.block_m, tiles.dq_block_n or tiles.block_n
    launches = [prepare(params, stats, None, None)]
    for kernel, results, owned, block_m, block_n in (
        (portable_backward_queries, (grads.dq,), dq_block_m, dq_block_m, dq_block_n),
        (portable_backward_keys, (grads.dk, grads.dv), tiles.block_n, tiles.block_m, tiles.block_n),
    ):
        order = schedule(results[0], owned, tiles, device)
        meaning = (sizes(call), order, band(call), scaling(call.scoring.scale))
        args = (*sources, *map(rows, results), stats, *meaning, *_constants(call, block_m, block_n, tiles, device))
        launches.append(Launch(kernel, order.tiles, args, _options(tiles)))
    return launches
