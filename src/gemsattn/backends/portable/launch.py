"""The launches of the portable kernels."""

from torch import Tensor

from ...core.params import DECODING, BwdParams, FwdParams, Gradients, Outputs
from ...runtime.device import Device
from ...runtime.launch import Launch, scratch
from ...runtime.rules import AMD_OPTIONS, Query, Tiles
from ..common.padding import ROW_PADDING
from ..common.schedule import Packing, Schedule
from ..helpers.arguments import describe_call, key_schedule, precision, query_schedule, rows, schedule, value_slices
from ..helpers.bias import Terms, bias_gradient
from ..helpers.block_masks import Prepass
from ..helpers.launch import prepare, streaming_block
from ..helpers.statistics import Statistics
from ..helpers.tiles import Rows, padded
from .backward import portable_backward_keys, portable_backward_queries
from .forward import OVERLAPPING, PART_TAIL, Output, Parts, combine_parts, portable_forward


def accepts(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    if tiles.block_m.bit_count() != 1:
        return False
    if query.direction == "forward":
        # Dropout draws for blocks of one head.
        return params.v.shape[3] % tiles.value_slices == 0 and not (tiles.pack_heads and "dropout" in query.features)
    return max(tiles.block_m, tiles.dq_block_m or 0) <= ROW_PADDING


def _constants(params: FwdParams, block_m: int, block_n: int, tiles: Tiles, device: Device) -> tuple[int | str, ...]:
    return params.q.shape[3], params.v.shape[3], block_m, block_n, precision(params, tiles, device)


def _options(tiles: Tiles, stages: int | None = None) -> dict[str, int]:
    """Other vendors' compilers ignore AMD's."""
    amd = {name: value for name in AMD_OPTIONS if (value := getattr(tiles, name)) is not None}
    return {"num_warps": tiles.warps, "num_stages": stages or tiles.stages, **amd}


def _mask_rows(params: FwdParams) -> Rows | None:
    return None if (mask := params.dense_mask) is None else rows(mask)


def _sources(params: BwdParams) -> tuple[Rows | None, ...]:
    call = params.forward
    return *map(rows, (call.q, call.k, call.v, params.dout)), _mask_rows(call)


def _packing(params: FwdParams, block_m: int) -> Packing:
    """As many heads of a group as divide it and fit a tile."""
    group = params.q.shape[1] // params.k.shape[1]
    heads = next(n for n in range(min(group, block_m), 0, -1) if group % n == 0)
    return Packing(heads, block_m // heads)


def _splits(params: FwdParams, order: Schedule, tiles: Tiles, device: Device) -> int:
    (len_q, len_k), left = params.longest, params.masking.left
    if left is not None and not params.masking.top_left:
        len_k = min(len_k, left + len_q)
    programs = order.tiles
    if params.query_offsets is not None:
        # The parts are padded to the longest sequence, which must not cost much. Most tiles of a padded grid are idle.
        if len_q > DECODING and params.batch * len_q > 2 * params.q.shape[2]:
            return 1
        programs //= order.ranks if tiles.pack_heads else 1
    if params.num_splits:
        return max(1, min(params.num_splits, -(-len_k // tiles.block_n)))
    return _best_splits(programs, tiles.split_below * device.multiprocessors, len_k // tiles.split_keys)


def _best_splits(programs: int, wave: int, most: int) -> int:
    """None, or enough to fill one wave or two. A program's start costs as much as a shortest part: `most` would fit."""
    counts = (max(1, min(waves * wave // programs, most)) for waves in range(3))
    return min(counts, key=lambda splits: -(-programs * splits // wave) * (most / splits + 1))


def _parts(params: FwdParams, count: int, dim: int, stand_in: Tensor) -> Parts:
    height = params.longest[0]
    shape = (params.batch, params.q.shape[1], height, count, padded(dim) + PART_TAIL.value)
    return Parts(stand_in if count == 1 else scratch(stand_in.new_empty(shape)), height, count)


def forward(params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]:
    """Each slice of the value's columns computes the scores again, but leaves registers for more queries."""
    heads, dim, packing = params.q.shape[1], params.q.shape[3], None
    if tiles.pack_heads:
        packing = _packing(params, tiles.block_m)
        ranks = max(1, -(-params.longest[0] // packing.queries))
        order = schedule(params.batch, heads // packing.heads, ranks, tiles, device)
    else:
        order = query_schedule(params, tiles.block_m, tiles, device)
    may_split = tiles.split_below > 0 or params.num_splits > 1
    splits = _splits(params, order, tiles, device) if may_split else 1
    prepass = Prepass(params, few_rows=tiles.pack_heads, survey=tiles.survey)
    lists = prepass.lists(tiles.block_m, tiles.block_n, by_key=False, packing=packing)
    meaning = describe_call(params, order, lists, packing, bounded=tiles.pack_heads or splits > 1)
    launches, capability = prepass.launches, device.capability
    for v, out in zip(value_slices(params.v, tiles), value_slices(outputs.out, tiles), strict=True):
        dim_v, output = v.shape[3], Output(rows(out), outputs.lse, params.empty_lse)
        parts = _parts(params, splits, dim_v, outputs.lse) if may_split else None
        tensors = (rows(params.q), rows(params.k), rows(v), _mask_rows(params), output, parts)
        constants = (dim, dim_v, tiles.block_m, tiles.block_n, precision(params, tiles, device), capability)
        launches.append(
            Launch(portable_forward, order.tiles * splits, (*tensors, meaning, *constants), _options(tiles))
        )
        if parts is not None:
            programs = params.batch * heads * parts.height if splits > 1 else 0
            args = (parts, output, meaning, dim_v, streaming_block(dim_v), capability)
            launches.append(
                Launch(combine_parts, programs, args, {"launch_pdl": True} if capability >= OVERLAPPING.value else {})
            )
    return launches


def _dq_pass(
    params: BwdParams, dq: Tensor, stats: Statistics, prepass: Prepass, tiles: Tiles, device: Device
) -> Launch:
    call, block_m, block_n = params.forward, tiles.dq_block_m or tiles.block_m, tiles.dq_block_n or tiles.block_n
    order = query_schedule(call, block_m, tiles, device)
    meaning = describe_call(call, order, prepass.lists(block_m, block_n, by_key=False))
    args = (*_sources(params), rows(dq), stats, meaning, *_constants(call, block_m, block_n, tiles, device))
    return Launch(portable_backward_queries, order.tiles, args, _options(tiles, tiles.dq_stages))


def backward(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call, prepass = params.forward, Prepass(params.forward, survey=tiles.survey)
    launches = [*prepare(params, stats, tiles, device), _dq_pass(params, grads.dq, stats, prepass, tiles, device)]
    order = key_schedule(call, grads.dk, tiles.block_n, tiles, device)
    meaning = describe_call(call, order, prepass.lists(tiles.block_m, tiles.block_n, by_key=True))
    constants = _constants(call, tiles.block_m, tiles.block_n, tiles, device)
    args = (*_sources(params), rows(grads.dk), rows(grads.dv), stats, meaning, *constants)
    return [*prepass.launches, *launches, Launch(portable_backward_keys, order.tiles, args, _options(tiles))]


def bias_backward(
    params: BwdParams, dbias: Tensor, parts: int, stats: Statistics, tiles: Tiles, device: Device
) -> list[Launch]:
    """`dbias` has `parts` entries in a row for each batch entry of the bias."""
    call = params.forward
    batch, heads, len_q = call.batch, call.q.shape[1], call.longest[0]
    sums_rows = dbias.shape[2] < len_q
    row_blocks = -(-len_q // tiles.block_m) if sums_rows else 1
    terms = Terms(batch * parts // dbias.shape[0], heads // dbias.shape[1], row_blocks, parts, int(sums_rows))
    order = schedule(dbias.shape[0], dbias.shape[1], -(-dbias.shape[2] // tiles.block_m), tiles, device)
    constants = _constants(call, tiles.block_m, tiles.block_n, tiles, device)
    args = (*_sources(params), rows(dbias), stats, terms, describe_call(call, order), *constants)
    programs = order.tiles * -(-dbias.shape[3] // tiles.block_n)
    return [*prepare(params, stats, tiles, device), Launch(bias_gradient, programs, args, _options(tiles))]
