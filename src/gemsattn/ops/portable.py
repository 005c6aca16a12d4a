"""The launches of the portable kernels."""

from collections.abc import Sequence

from torch import Tensor

from ..kernels.portable.backward import portable_backward_keys, portable_backward_queries
from ..kernels.portable.bias import Terms, bias_gradient
from ..kernels.portable.forward import portable_forward
from ..kernels.portable.statistics import Statistics
from ..kernels.portable.tiles import Rows
from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.rules import Query, Tiles
from .arguments import ROW_PADDING, describe_call, precision, prepare, rows, schedule
from .masks import Prepass
from .params import BwdParams, FwdParams, Gradients, Outputs


def accepts(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    if tiles.block_m.bit_count() != 1:
        return False
    if query.direction == "forward":
        return params.v.shape[3] % tiles.value_slices == 0
    return max(tiles.block_m, tiles.dq_block_m or 0) <= ROW_PADDING


def _constants(params: FwdParams, block_m: int, block_n: int, tiles: Tiles, device: Device) -> tuple[int | str, ...]:
    return params.q.shape[3], params.v.shape[3], block_m, block_n, precision(params, tiles, device)


def _options(tiles: Tiles, stages: int | None = None) -> dict[str, int]:
    return {"num_warps": tiles.warps, "num_stages": stages or tiles.stages}


def _slices(tensor: Tensor, tiles: Tiles) -> Sequence[Tensor]:
    """Equal parts of a row are as well aligned as dense rows of their own width."""
    return (tensor,) if tiles.value_slices == 1 else tensor.chunk(tiles.value_slices, 3)


def _mask_rows(params: FwdParams) -> Rows | None:
    return None if (mask := params.dense_mask) is None else rows(mask)


def _sources(params: BwdParams) -> tuple[Rows | None, ...]:
    call = params.forward
    return *map(rows, (call.q, call.k, call.v, params.dout)), _mask_rows(call)


def forward(params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]:
    """Each slice of the value's columns computes the scores again, but leaves registers for more queries."""
    order, prepass = schedule(params.q, tiles.block_m, tiles, device), Prepass(params)
    meaning = describe_call(params, order, prepass.lists(tiles.block_m, tiles.block_n, by_key=False))
    launches = prepass.launches
    for v, out in zip(_slices(params.v, tiles), _slices(outputs.out, tiles), strict=True):
        tensors = (rows(params.q), rows(params.k), rows(v), _mask_rows(params), rows(out), outputs.lse)
        constants = (params.q.shape[3], v.shape[3], tiles.block_m, tiles.block_n, precision(params, tiles, device))
        args = (*tensors, params.empty_lse, meaning, *constants)
        launches.append(Launch(portable_forward, order.tiles, args, _options(tiles)))
    return launches


def backward(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call, sources = params.forward, _sources(params)
    dq_block_m, dq_block_n = tiles.dq_block_m or tiles.block_m, tiles.dq_block_n or tiles.block_n
    prepass, launches = Prepass(call), prepare(params, stats, tiles, device)
    for kernel, results, by_key, block_m, block_n in (
        (portable_backward_queries, (grads.dq,), False, dq_block_m, dq_block_n),
        (portable_backward_keys, (grads.dk, grads.dv), True, tiles.block_m, tiles.block_n),
    ):
        order = schedule(results[0], block_n if by_key else block_m, tiles, device)
        meaning = describe_call(call, order, prepass.lists(block_m, block_n, by_key=by_key))
        args = (*sources, *map(rows, results), stats, meaning, *_constants(call, block_m, block_n, tiles, device))
        launches.append(Launch(kernel, order.tiles, args, _options(tiles, None if by_key else tiles.dq_stages)))
    return [*prepass.launches, *launches]


def bias_backward(
    params: BwdParams, dbias: Tensor, parts: int, stats: Statistics, tiles: Tiles, device: Device
) -> list[Launch]:
    """`dbias` has `parts` entries in a row for each batch entry of the bias."""
    call = params.forward
    batch, heads, len_q, _ = call.q.shape
    sums_rows = dbias.shape[2] < len_q
    row_blocks = -(-len_q // tiles.block_m) if sums_rows else 1
    terms = Terms(batch * parts // dbias.shape[0], heads // dbias.shape[1], row_blocks, parts, int(sums_rows))
    order = schedule(dbias, tiles.block_m, tiles, device)
    constants = _constants(call, tiles.block_m, tiles.block_n, tiles, device)
    args = (*_sources(params), rows(dbias), stats, terms, describe_call(call, order), *constants)
    programs = order.tiles * -(-dbias.shape[3] // tiles.block_n)
    return [*prepare(params, stats, tiles, device), Launch(bias_gradient, programs, args, _options(tiles))]
