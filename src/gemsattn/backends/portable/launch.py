"""The launches of the portable kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.layout import TensorRef
from ...core.params import DECODING, BwdParams, BwdRefs, FwdRefs, Gradients, Outputs
from ...core.spec import Spec
from ...runtime.device import Device
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import takes
from ..common.block_mask import BlockMask
from ..common.per_head import PerHead
from ..common.tile_scheduler import PackGQA, TileScheduler
from ..helpers.arguments import (
    describe_call,
    key_scheduler,
    make_scheduler,
    mask_rows,
    precision,
    query_scheduler,
    rows,
    value_slices,
)
from ..helpers.build_block_mask import BlockMaskBuilder, uses_block_mask
from ..helpers.fill_rows import fill_output
from ..helpers.mods.arguments import captured_gradients_of
from ..helpers.preprocess import add_preprocess
from ..helpers.statistics import Statistics, reserve_statistics
from ..helpers.tiles import Rows, rows_per_program
from ..interface import TangentRefs
from .backward import portable_backward_keys, portable_backward_queries
from .bias_gradient import BiasReduction, bias_gradient, bias_split_count
from .captured_gradients import portable_captured_gradients
from .config import AMD_OPTIONS, PortableConfig
from .forward import PDL_CAPABILITY, SPLIT_TAIL, Output, SplitKv, combine_splits, portable_forward
from .tangent import InputTangents, portable_tangent

_SPLIT_TAIL, _PDL_CAPABILITY = SPLIT_TAIL.value, PDL_CAPABILITY.value


def accepts(params: FwdRefs, spec: Spec, config: PortableConfig) -> bool:
    return takes(config, spec) and (spec.direction != "forward" or spec.value_dim % config.value_slices == 0)


def reads_bool_mask(params: FwdRefs, config: PortableConfig) -> bool:
    """Says yes unless there is a block mask, without which nothing needs the bits."""
    return not uses_block_mask(params, config)


def _constants(
    params: FwdRefs, block_m: int, block_n: int, config: PortableConfig, device: Device
) -> tuple[int | str, ...]:
    return params.q.shape[3], params.v.shape[3], block_m, block_n, precision(params, config, device)


def _options(config: PortableConfig, device: Device, stages: int | None = None) -> tuple[tuple[str, int], ...]:
    options = ("num_warps", config.warps), ("num_stages", stages or config.stages)
    if device.vendor == "nvidia":
        return options
    return *options, *((name, value) for name in AMD_OPTIONS if (value := getattr(config, name)) is not None)


def _sources(params: BwdRefs) -> tuple[Rows | None, ...]:
    fwd = params.forward
    return *map(rows, (fwd.q, fwd.k, fwd.v, params.dout)), mask_rows(fwd)


def _pack_gqa(params: FwdRefs, block_m: int) -> PackGQA:
    """Packs as many heads of a group as divide it and fit a tile."""
    group = params.q.shape[1] // params.k.shape[1]
    heads = group if group <= block_m else next(n for n in range(block_m, 0, -1) if group % n == 0)
    return PackGQA(heads, block_m // heads)


def _num_splits(params: FwdRefs, scheduler: TileScheduler, config: PortableConfig, device: Device) -> int:
    """Returns the number of KV splits."""
    (len_q, len_k), left = params.longest, params.masking.left
    if left is not None and not params.masking.top_left:
        len_k = min(len_k, left + len_q)
    programs = scheduler.tiles
    if params.query_offsets is not None:
        # Splits are padded to the longest sequence, which must not cost much. Most tiles of a padded grid are idle.
        if len_q > DECODING and params.batch * len_q > 2 * params.q.shape[2]:
            return 1
        programs //= scheduler.tiles_per_head if config.pack_heads else 1
    if params.num_splits:
        return max(1, min(params.num_splits, -(-len_k // config.block_n)))
    return _best_splits(programs, config.split_below * device.multiprocessors, len_k // config.split_keys)


def _best_splits(programs: int, wave: int, most: int) -> int:
    """Returns 1, or enough splits to fill one wave or two.

    A program's start costs as much as a shortest split, of which `most` would fit.
    """
    if most <= 1:
        return 1
    counts = (max(1, min(waves * wave // programs, most)) for waves in range(3))
    return min(counts, key=lambda splits: -(-programs * splits // wave) * (most / splits + 1))


def _split_kv(builder: PassBuilder, params: FwdRefs, count: int, dim: int) -> SplitKv:
    height = params.longest[0]
    if count == 1:
        return SplitKv(builder.unwanted((1,), torch.float32), height, count)
    width = max(16, 1 << (dim - 1).bit_length()) + _SPLIT_TAIL
    shape = params.batch, params.q.shape[1], height, count, width
    return SplitKv(builder.scratch(shape, torch.float32), height, count)


def forward(
    builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, config: PortableConfig
) -> None:
    """Adds the forward's launches.

    Each slice of the value's columns computes the scores again, but leaves registers for more queries.
    """
    device, (_, heads, _, dim), pack_gqa, block_mask = builder.device, params.q.shape, None, None
    if config.pack_heads:
        pack_gqa = _pack_gqa(params, config.block_m)
        tiles_per_head = max(1, -(-params.longest[0] // pack_gqa.queries))
        scheduler = make_scheduler(params.batch, heads // pack_gqa.heads, tiles_per_head, config, device)
    else:
        scheduler = query_scheduler(params, config.block_m, config, device)
    may_split = config.split_below > 0 or params.num_splits > 1
    splits = _num_splits(params, scheduler, config, device) if may_split else 1
    lse, capability = lse or builder.unwanted(params.q.shape[:3], torch.float32), device.capability
    if uses_block_mask(params, config):
        masks = BlockMaskBuilder(builder, params, few_rows=config.pack_heads)
        block_mask = masks.block_mask(config.block_m, config.block_n, by_key=False, pack_gqa=pack_gqa)
    caps_len_q = config.pack_heads or splits > 1
    call = describe_call(params, scheduler, block_mask, pack_gqa, caps_len_q)
    for v, written in zip(value_slices(params.v, config), value_slices(out, config), strict=True):
        dim_v, output = v.shape[3], Output(rows(written), lse, params.empty_lse)
        split_kv = _split_kv(builder, params, splits, dim_v) if may_split else None
        args = (rows(params.q), rows(params.k), rows(v), mask_rows(params), output, split_kv, call)
        constants = (dim, dim_v, config.block_m, config.block_n, precision(params, config, device), capability)
        builder.add(Launch(portable_forward, scheduler.tiles * splits, args, constants, _options(config, device)))
        if split_kv is not None:
            programs = params.batch * heads * split_kv.height if splits > 1 else 0
            pdl = (("launch_pdl", True),) if capability >= _PDL_CAPABILITY else ()
            combine_constants = (dim_v, rows_per_program(dim_v), capability)
            builder.add(Launch(combine_splits, programs, (split_kv, output, call), combine_constants, pdl))
    if params.query_offsets is not None:  # the kernels find the malformed sequences of a dense batch themselves
        fill_output(builder, params, out, lse, caps_len_q)


def backward(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: PortableConfig
) -> None:
    fwd, device, sources = params.forward, builder.device, _sources(params)
    block_m, block_n = config.dq_block_m or config.block_m, config.dq_block_n or config.block_n
    by_query = by_key = None
    if uses_block_mask(fwd, config):
        masks = BlockMaskBuilder(builder, fwd)
        by_query = masks.block_mask(block_m, block_n, by_key=False)
        by_key = masks.block_mask(config.block_m, config.block_n, by_key=True)
    add_preprocess(builder, params, stats, config)

    scheduler = query_scheduler(fwd, block_m, config, device)
    args = (*sources, rows(grads.dq), stats, describe_call(fwd, scheduler, by_query))
    constants, options = _constants(fwd, block_m, block_n, config, device), _options(config, device, config.dq_stages)
    builder.add(Launch(portable_backward_queries, scheduler.tiles, args, constants, options))

    scheduler = key_scheduler(fwd, grads.dk, config.block_n, config, device)
    args = (*sources, rows(grads.dk), rows(grads.dv), stats, describe_call(fwd, scheduler, by_key))
    constants, options = _constants(fwd, config.block_m, config.block_n, config, device), _options(config, device)
    builder.add(Launch(portable_backward_keys, scheduler.tiles, args, constants, options))


def _sum_splits(total: Tensor, splits: Tensor) -> None:
    """Adds up the splits of each batch entry, which lie side by side."""
    torch.sum(splits.unflatten(0, (total.shape[0], -1)), 1, out=total)


def bias_backward(
    builder: PassBuilder, params: BwdRefs, total: TensorRef, stats: Statistics, has_stats: bool, config: PortableConfig
) -> None:
    fwd, device, shape = params.forward, builder.device, total.shape
    batch, heads, len_q = fwd.batch, fwd.q.shape[1], fwd.longest[0]
    splits = bias_split_count(fwd, shape, config, device)
    dbias = total if splits == 1 else builder.padded_scratch((shape[0] * splits, *shape[1:]), total.dtype)
    if not has_stats:
        add_preprocess(builder, params, stats, config)
    sums_rows = dbias.shape[2] < len_q
    row_blocks = -(-len_q // config.block_m) if sums_rows else 1
    batches = batch * splits // dbias.shape[0]
    reduction = BiasReduction(batches, heads // dbias.shape[1], row_blocks, splits, int(sums_rows))
    scheduler = make_scheduler(dbias.shape[0], dbias.shape[1], -(-dbias.shape[2] // config.block_m), config, device)
    args = (*_sources(params), rows(dbias), stats, reduction, describe_call(fwd, scheduler))
    constants = _constants(fwd, config.block_m, config.block_n, config, device)
    programs = scheduler.tiles * -(-dbias.shape[3] // config.block_n)
    builder.add(Launch(bias_gradient, programs, args, constants, _options(config, device)))
    if splits > 1:
        builder.call(_sum_splits, total, dbias)


def _block_mask_by_query(builder: PassBuilder, params: FwdRefs, config: PortableConfig) -> BlockMask | None:
    if not uses_block_mask(params, config):
        return None
    return BlockMaskBuilder(builder, params).block_mask(config.block_m, config.block_n, by_key=False)


def captured_backward(
    builder: PassBuilder,
    params: BwdRefs,
    totals: Sequence[TensorRef | None],
    stats: Statistics,
    has_stats: bool,
    config: PortableConfig,
) -> None:
    fwd, device = params.forward, builder.device
    block_mask = _block_mask_by_query(builder, fwd, config)
    if not has_stats:
        add_preprocess(builder, params, stats, config)
    scheduler = query_scheduler(fwd, config.block_m, config, device)
    call = describe_call(fwd, scheduler, block_mask)._replace(captured_gradients=captured_gradients_of(fwd, totals))
    constants = _constants(fwd, config.block_m, config.block_n, config, device)
    args = (*_sources(params), rows(params.outputs.out), stats, call)
    builder.add(Launch(portable_captured_gradients, scheduler.tiles, args, constants, _options(config, device)))


def tangent(builder: PassBuilder, params: TangentRefs, into: Outputs[TensorRef], config: PortableConfig) -> None:
    fwd, device = params.forward, builder.device
    block_mask = _block_mask_by_query(builder, fwd, config)
    # The backward's preprocess gives P, also under a huge bias. The output stands in for `dout`, and delta is unused.
    as_backward = BwdParams(fwd, params.outputs, params.outputs.out)
    stats = reserve_statistics(builder, fwd, keeps_delta=False)
    add_preprocess(builder, as_backward, stats, config)

    *of_rows, of_sinks = params.tangents
    tq, tk, tv, tbias = (None if each is None else rows(each) for each in of_rows)
    given = InputTangents(tq, tk, tv, tbias, None if of_sinks is None else PerHead(of_sinks, 0, of_sinks.strides[0]))
    scheduler = query_scheduler(fwd, config.block_m, config, device)
    args = (*_sources(as_backward), given, *map(rows, into), stats, describe_call(fwd, scheduler, block_mask))
    constants = _constants(fwd, config.block_m, config.block_n, config, device)
    builder.add(Launch(portable_tangent, scheduler.tiles, args, constants, _options(config, device)))
    fill_output(builder, fwd._replace(empty_lse=0.0), *into)
