"""The launches of the portable kernels."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...core.layout import TensorRef
from ...core.params import DECODING, FLOAT8, BwdParams, BwdRefs, FwdRefs, Gradients, Outputs
from ...core.spec import Spec
from ...runtime.device import Device
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import takes
from ..common.block_mask import BlockMask
from ..common.per_head import PerHead
from ..helpers.arguments import (
    describe_call,
    invariant_options,
    key_scheduler,
    make_scheduler,
    mask_rows,
    precision,
    query_scheduler,
    rows,
    value_slices,
)
from ..helpers.build_block_mask import BlockMaskBuilder, uses_block_mask
from ..helpers.combine_splits import Output
from ..helpers.fill_rows import fill_output
from ..helpers.mods.arguments import captured_gradients_of
from ..helpers.preprocess import add_preprocess
from ..helpers.split_plan import add_join, describe_splits, packed_tiles, plan_splits, program_count
from ..helpers.statistics import Statistics, reserve_statistics
from ..helpers.tiles import Rows
from ..interface import TangentRefs
from .backward import portable_backward_keys, portable_backward_queries
from .bias_gradient import BiasReduction, bias_gradient, bias_split_count
from .captured_gradients import portable_captured_gradients
from .config import AMD_OPTIONS, PortableConfig
from .forward import portable_forward
from .head_dim_splits import first_split_width, splits_forward
from .tangent import InputTangents, portable_tangent

_RESIDENT_WARPS = 8  # whose registers fit a multiprocessor, however many they take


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


def invariant_configs(params: FwdRefs, spec: Spec, config: PortableConfig) -> list[PortableConfig]:
    """Keeps the tiles and the warps, which decide the order of every sum."""
    if spec.value_dim % config.value_slices:
        return []
    base = replace(config, pack_heads=params.longest[0] <= DECODING, split_below=0, survey=True)
    return [replace(base, stages=stages) for stages in range(config.stages, 0, -1)]


def _reads_values_in_keys(params: FwdRefs, config: PortableConfig) -> bool:
    """Says whether the values are the first head-dim split of the keys, which the forward then loads just once."""
    dim, dim_v = params.q.shape[3], params.v.shape[3]
    is_split = splits_forward(dim, config.block_m, params.k.dtype == FLOAT8)
    return params.is_latent and is_split and first_split_width(dim) == dim_v and config.value_slices == 1


def forward(
    builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, config: PortableConfig
) -> None:
    """Adds the forward's launches.

    Each slice of the value's columns computes the scores again, but leaves registers for more queries.
    """
    device, pack_gqa, block_mask = builder.device, None, None
    if config.pack_heads:
        pack_gqa, scheduler = packed_tiles(params, config.block_m)
    else:
        scheduler = query_scheduler(params, config.block_m, config, device)
    lse = lse or builder.unwanted(params.q.shape[:3], torch.float32)
    if has_block_mask := uses_block_mask(params, config):
        masks = BlockMaskBuilder(builder, params, few_rows=config.pack_heads)
        block_mask = masks.block_mask(config.block_m, config.block_n, by_key=False, pack_gqa=pack_gqa)
    plan = plan_splits(params, scheduler, has_block_mask, config, device, _RESIDENT_WARPS // config.warps)
    may_split = config.split_below > 0 or params.num_splits > 1
    has_balance = config.pack_heads and (params.has_sequences or has_block_mask)
    caps_len_q = config.pack_heads or plan.needs_join
    call = describe_call(params, scheduler, block_mask, pack_gqa, caps_len_q)
    programs, options = program_count(params, plan, scheduler), _options(config, device) + invariant_options(params)
    tiles = config.block_m, config.block_n, precision(params, config, device), device.capability
    for v, written in zip(value_slices(params.v, config), value_slices(out, config), strict=True):
        dim_v, output = v.shape[3], Output(rows(written), lse, params.empty_lse)
        splits = describe_splits(builder, params, plan, dim_v, config, has_balance) if may_split else None
        values = None if _reads_values_in_keys(params, config) else rows(v)
        args = (rows(params.q), rows(params.k), values, mask_rows(params), output, *(splits or (None, None)), call)
        builder.add(Launch(portable_forward, programs, args, (params.q.shape[3], dim_v, *tiles), options))
        if splits is not None:
            add_join(builder, params, plan, splits, output, call, dim_v)
    if params.query_offsets is not None:  # the kernel finds the malformed sequences of a dense batch itself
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
