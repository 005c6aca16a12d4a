"""The launches of the Hopper backward, in one pass or in two."""

import math

import torch

from ...core.layout import TensorRef
from ...core.params import BwdRefs, Gradients
from ...runtime.launch import TensorMap
from ...runtime.passes import PassBuilder
from ..helpers.arguments import describe_call, key_scheduler, query_scheduler
from ..helpers.build_block_mask import BlockMaskBuilder, uses_block_mask
from ..helpers.postprocess import add_postprocess
from ..helpers.preprocess import add_preprocess
from ..helpers.statistics import Statistics
from .backward import KEYS, KV_IN_REGS_DIM, hopper_backward
from .backward_keys import hopper_backward_keys
from .backward_producer import QUERIES, DqOrder
from .backward_queries import hopper_backward_queries
from .config import HopperConfig
from .dq_reduction import COUNTERS_PER_TILE
from .launch_choices import add_persistent, box_width, has_uniform_tiles, multiplied_dims, without_swizzle
from .pipeline import ROWS
from .tensor_maps import TensorMaps, dq_accum_map, row_stat_map

_ROWS, _QUERIES, _KEYS = ROWS.value, QUERIES.value, KEYS.value


def _backward_sources(params: BwdRefs, maps: TensorMaps, keys: int) -> tuple[TensorMap, ...]:
    fwd = params.forward
    k, v = maps.of_keys(fwd.k, keys), maps.of_keys(fwd.v, keys)
    return maps.of_queries(fwd.q), k, v, maps.of_queries(params.dout)


def add_one_pass(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    fwd, width = params.forward, box_width(params.forward, False)
    maps, dims = TensorMaps(fwd, width), multiplied_dims(fwd.q, fwd.v, width)
    scheduler = key_scheduler(fwd, grads.dk, _KEYS, config, builder.device)
    block_mask = None
    if uses_block_mask(fwd, config):
        block_mask = BlockMaskBuilder(builder, fwd).block_mask(_QUERIES, _KEYS, by_key=True)
    dq_order = DqOrder(params.deterministic, config.first_stores and block_mask is None and fwd.band_holds_first_key)
    if has_uniform_tiles(fwd) and not dq_order.waits:
        scheduler = without_swizzle(scheduler)
    dq_accum = builder.scratch((math.prod(stats.delta.shape), width), torch.float32)
    counters = builder.scratch(((scheduler.tiles + 1) * COUNTERS_PER_TILE.value if dq_order.waits else 1,), torch.int32)
    args = (
        *_backward_sources(params, maps, _KEYS),
        *map(row_stat_map, (stats.lse_log2, stats.delta, stats.score_base)),
        maps.of_mask(_KEYS),
        dq_accum_map(
            dq_accum, dims.keys, (_QUERIES // 2, width) if width == KV_IN_REGS_DIM.value else (_QUERIES, width // 2)
        ),
        maps.of_keys(grads.dk),
        maps.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(fwd, scheduler, block_mask),
    )
    add_preprocess(builder, params, stats, config, None if dq_order.first_stores else dq_accum, counters)
    add_persistent(builder, hopper_backward, scheduler, args, (dims, config.stages, config.mask_stages, dq_order))
    add_postprocess(builder, fwd, dq_accum, grads.dq, stats, "rows" if width == KV_IN_REGS_DIM.value else "interleaved")


def add_two_passes(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    fwd, counters = params.forward, builder.scratch((2,), torch.int32)
    maps = TensorMaps(fwd, box_width(fwd, False))
    sources, dims = _backward_sources(params, maps, _ROWS), multiplied_dims(fwd.q, fwd.v, maps.box)
    by_query = query_scheduler(fwd, 2 * _ROWS, config, builder.device)
    by_key = key_scheduler(fwd, grads.dk, _ROWS, config, builder.device)
    for_dq = (
        *sources,
        maps.of_queries(grads.dq),
        stats.lse_log2,
        stats.delta,
        counters.narrow(0, 1, 1),
        stats.padded_len,
        describe_call(fwd, by_query),
    )
    for_keys = (
        *sources,
        *map(row_stat_map, (stats.lse_log2, stats.delta)),
        maps.of_keys(grads.dk),
        maps.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(fwd, by_key),
    )
    add_preprocess(builder, params, stats, config, counters=counters)
    add_persistent(builder, hopper_backward_queries, by_query, for_dq, (dims, config.dq_stages or config.stages))
    add_persistent(builder, hopper_backward_keys, by_key, for_keys, (dims, config.stages))
