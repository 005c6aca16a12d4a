"""The launches of the portable kernels."""

import torch
from torch import Tensor

from ...core.layout import TensorRef
from ...core.params import DECODING, BwdRefs, FwdRefs, Gradients
from ...core.spec import Spec
from ...runtime.device import Device
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import takes
from ..common.tile_scheduler import Packing, Schedule
from ..helpers.arguments import describe_call, key_schedule, precision, query_schedule, rows, schedule, value_slices
from ..helpers.build_block_mask import Prepass, makes_lists
from ..helpers.fill_rows import fill_output
from ..helpers.preprocess import prepare
from ..helpers.statistics import Statistics
from ..helpers.tiles import Rows, rows_a_program
from .backward import portable_backward_keys, portable_backward_queries
from .bias_gradient import Terms, bias_gradient, bias_parts
from .config import AMD_OPTIONS, PortableConfig
from .forward import OVERLAPPING, PART_TAIL, Output, Parts, combine_parts, portable_forward

_PART_TAIL, _OVERLAPPING = PART_TAIL.value, OVERLAPPING.value


def accepts(params: FwdRefs, spec: Spec, tiles: PortableConfig) -> bool:
    return takes(tiles, spec) and (spec.direction != "forward" or spec.value_dim % tiles.value_slices == 0)


def reads_bool_mask(params: FwdRefs, tiles: PortableConfig) -> bool:
    """Without lists nothing else needs the bits."""
    return not makes_lists(params, tiles)


def _constants(
    params: FwdRefs, block_m: int, block_n: int, tiles: PortableConfig, device: Device
) -> tuple[int | str, ...]:
    return params.q.shape[3], params.v.shape[3], block_m, block_n, precision(params, tiles, device)


def _options(tiles: PortableConfig, device: Device, stages: int | None = None) -> tuple[tuple[str, int], ...]:
    options = ("num_warps", tiles.warps), ("num_stages", stages or tiles.stages)
    if device.vendor == "nvidia":
        return options
    return *options, *((name, value) for name in AMD_OPTIONS if (value := getattr(tiles, name)) is not None)


def _mask_rows(params: FwdRefs) -> Rows | None:
    return None if (mask := params.dense_mask) is None else rows(mask)


def _sources(params: BwdRefs) -> tuple[Rows | None, ...]:
    call = params.forward
    return *map(rows, (call.q, call.k, call.v, params.dout)), _mask_rows(call)


def _packing(params: FwdRefs, block_m: int) -> Packing:
    """As many heads of a group as divide it and fit a tile."""
    group = params.q.shape[1] // params.k.shape[1]
    heads = group if group <= block_m else next(n for n in range(block_m, 0, -1) if group % n == 0)
    return Packing(heads, block_m // heads)


def _splits(params: FwdRefs, order: Schedule, tiles: PortableConfig, device: Device) -> int:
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
    if most <= 1:
        return 1
    counts = (max(1, min(waves * wave // programs, most)) for waves in range(3))
    return min(counts, key=lambda splits: -(-programs * splits // wave) * (most / splits + 1))


def _parts(builder: PassBuilder, params: FwdRefs, count: int, dim: int) -> Parts:
    height = params.longest[0]
    if count == 1:
        return Parts(builder.unwanted((1,), torch.float32), height, count)
    width = max(16, 1 << (dim - 1).bit_length()) + _PART_TAIL
    return Parts(builder.scratch((params.batch, params.q.shape[1], height, count, width), torch.float32), height, count)


def forward(
    builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, tiles: PortableConfig
) -> None:
    """Each slice of the value's columns computes the scores again, but leaves registers for more queries."""
    device, (_, heads, _, dim), packing, lists = builder.device, params.q.shape, None, None
    if tiles.pack_heads:
        packing = _packing(params, tiles.block_m)
        ranks = max(1, -(-params.longest[0] // packing.queries))
        order = schedule(params.batch, heads // packing.heads, ranks, tiles, device)
    else:
        order = query_schedule(params, tiles.block_m, tiles, device)
    may_split = tiles.split_below > 0 or params.num_splits > 1
    splits = _splits(params, order, tiles, device) if may_split else 1
    lse, capability = lse or builder.unwanted(params.q.shape[:3], torch.float32), device.capability
    if makes_lists(params, tiles):
        prepass = Prepass(builder, params, few_rows=tiles.pack_heads)
        lists = prepass.lists(tiles.block_m, tiles.block_n, by_key=False, packing=packing)
    bounded = tiles.pack_heads or splits > 1
    call = describe_call(params, order, lists, packing, bounded)
    for v, written in zip(value_slices(params.v, tiles), value_slices(out, tiles), strict=True):
        dim_v, output = v.shape[3], Output(rows(written), lse, params.empty_lse)
        parts = _parts(builder, params, splits, dim_v) if may_split else None
        args = (rows(params.q), rows(params.k), rows(v), _mask_rows(params), output, parts, call)
        constants = (dim, dim_v, tiles.block_m, tiles.block_n, precision(params, tiles, device), capability)
        builder.add(Launch(portable_forward, order.tiles * splits, args, constants, _options(tiles, device)))
        if parts is not None:
            programs = params.batch * heads * parts.height if splits > 1 else 0
            early = (("launch_pdl", True),) if capability >= _OVERLAPPING else ()
            constants_of_join = (dim_v, rows_a_program(dim_v), capability)
            builder.add(Launch(combine_parts, programs, (parts, output, call), constants_of_join, early))
    if params.query_offsets is not None:  # the kernels find the malformed sequences of a dense batch themselves
        fill_output(builder, params, out, lse, bounded)


def backward(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, tiles: PortableConfig
) -> None:
    call, device, sources = params.forward, builder.device, _sources(params)
    block_m, block_n = tiles.dq_block_m or tiles.block_m, tiles.dq_block_n or tiles.block_n
    by_query = by_key = None
    if makes_lists(call, tiles):
        prepass = Prepass(builder, call)
        by_query = prepass.lists(block_m, block_n, by_key=False)
        by_key = prepass.lists(tiles.block_m, tiles.block_n, by_key=True)
    prepare(builder, params, stats, tiles)

    order = query_schedule(call, block_m, tiles, device)
    args = (*sources, rows(grads.dq), stats, describe_call(call, order, by_query))
    constants, options = _constants(call, block_m, block_n, tiles, device), _options(tiles, device, tiles.dq_stages)
    builder.add(Launch(portable_backward_queries, order.tiles, args, constants, options))

    order = key_schedule(call, grads.dk, tiles.block_n, tiles, device)
    args = (*sources, rows(grads.dk), rows(grads.dv), stats, describe_call(call, order, by_key))
    constants, options = _constants(call, tiles.block_m, tiles.block_n, tiles, device), _options(tiles, device)
    builder.add(Launch(portable_backward_keys, order.tiles, args, constants, options))


def _sum_parts(total: Tensor, parts: Tensor) -> None:
    """Adds up the parts of each batch entry, which lie side by side."""
    torch.sum(parts.unflatten(0, (total.shape[0], -1)), 1, out=total)


def bias_backward(
    builder: PassBuilder, params: BwdRefs, total: TensorRef, stats: Statistics, has_stats: bool, tiles: PortableConfig
) -> None:
    call, device, shape = params.forward, builder.device, total.shape
    batch, heads, len_q = call.batch, call.q.shape[1], call.longest[0]
    parts = bias_parts(call, shape, tiles, device)
    dbias = total if parts == 1 else builder.padded_scratch((shape[0] * parts, *shape[1:]), total.dtype)
    if not has_stats:
        prepare(builder, params, stats, tiles)
    sums_rows = dbias.shape[2] < len_q
    row_blocks = -(-len_q // tiles.block_m) if sums_rows else 1
    terms = Terms(batch * parts // dbias.shape[0], heads // dbias.shape[1], row_blocks, parts, int(sums_rows))
    order = schedule(dbias.shape[0], dbias.shape[1], -(-dbias.shape[2] // tiles.block_m), tiles, device)
    args = (*_sources(params), rows(dbias), stats, terms, describe_call(call, order))
    constants = _constants(call, tiles.block_m, tiles.block_n, tiles, device)
    programs = order.tiles * -(-dbias.shape[3] // tiles.block_n)
    builder.add(Launch(bias_gradient, programs, args, constants, _options(tiles, device)))
    if parts > 1:
        builder.call(_sum_parts, total, dbias)
