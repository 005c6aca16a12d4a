"""The launches of the Hopper kernels."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...core.layout import TensorRef
from ...core.mods.graph import KEY, nodes_of
from ...core.params import DECODING, FLOAT8, BwdRefs, FwdRefs, Gradients
from ...core.spec import Spec
from ...runtime.device import Device
from ...runtime.launch import Launch, TensorMap
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import takes
from ..common.tile_scheduler import TileScheduler
from ..helpers.arguments import describe_call, invariant_options, key_scheduler, query_scheduler, rows, value_slices
from ..helpers.build_block_mask import BlockMaskBuilder, uses_block_mask
from ..helpers.combine_splits import Output
from ..helpers.fill_rows import fill_output
from ..helpers.postprocess import add_postprocess
from ..helpers.preprocess import add_preprocess
from ..helpers.split_plan import add_join, describe_splits, packed_tiles, plan_splits, program_count
from ..helpers.statistics import Statistics
from .backward import KEYS, KV_IN_REGS_DIM, hopper_backward
from .backward_keys import hopper_backward_keys
from .backward_producer import QUERIES, DqOrder
from .backward_queries import hopper_backward_queries
from .config import HopperConfig
from .decoding import hopper_decoding
from .decoding_producer import BOX
from .dq_reduction import COUNTERS_PER_TILE
from .forward import hopper_forward
from .head_dim_splits import Dims
from .pipeline import ROWS
from .tensor_maps import TensorMaps, dq_accum_map, row_stat_map
from .tile_counter import zero_counter
from .transpose_values import transposed_values

_ROWS, _QUERIES, _KEYS, _BOX = ROWS.value, QUERIES.value, KEYS.value, BOX.value
_REGISTER_FILE = 65536


def _box_width(params: FwdRefs, is_forward: bool) -> int:
    """Returns the columns of a TMA box.

    Wider boxes make wider products, which are faster. But TMA is slow on a half that lies outside the tensor, and
    beyond head dim 128 only the forward has the shared memory for them.
    """
    narrower, wider = sorted((params.q.shape[3], params.v.shape[3]))
    return 128 if 64 < wider <= 128 or (is_forward and narrower > 192 and wider <= 256) else 64


def _multiplied_dims(q: TensorRef, v: TensorRef, box: int) -> Dims:
    """Rounds the head dims up to 16, or further: a last split of 16 beside one of 32 costs as much as it saves."""
    if q.dtype == FLOAT8:
        return Dims(box, box)
    dim, dim_v = (-(-tensor.shape[3] // 16) * 16 for tensor in (q, v))
    return Dims(dim + 16 * (dim % 64 == 48), dim_v + 16 * (dim_v % 64 == 48))


def _takes_rows(params: FwdRefs, slices: int = 1) -> bool:
    dim, dim_v, vector = params.q.shape[3], params.v.shape[3], 16 // params.k.dtype.itemsize
    has_whole_vectors = dim % vector == dim_v % (vector * slices) == 0  # which TMA needs
    return has_whole_vectors and not dim <= 64 < dim_v <= 128 and params.k.dtype == params.q.dtype


def accepts(params: FwdRefs, spec: Spec, config: HopperConfig) -> bool:
    has_both = params.scoring.bias is not None and params.masking.mask is not None  # one pipeline carries either
    slices = config.value_slices if spec.direction == "forward" else 1
    return takes(config, spec) and _takes_rows(params, slices) and not has_both


def invariant_configs(params: FwdRefs, spec: Spec, config: HopperConfig) -> list[HopperConfig]:
    """Keeps `block_n`, which alone decides a row's arithmetic. Only with 128 keys is every layout and mask taken."""
    smallest = HopperConfig(128, 128, 2, section_waves=config.section_waves, mask_stages=1, out_buffers=False)
    plain = spec._replace(features=())
    if config.block_n != smallest.block_n or params.q.dtype.itemsize != 2:
        return []
    if not (takes(smallest, plain) and _takes_rows(params)):
        return []
    decoding = [HopperConfig(_ROWS, 128, 3, pack_heads=True)] if params.longest[0] <= DECODING else []
    prefill = replace(config, pack_heads=False, mask_stages=1)
    return [*decoding, prefill, replace(smallest, out_buffers=True), smallest]


def reads_bool_mask(params: FwdRefs, config: HopperConfig) -> bool:
    """Says no: TMA needs aligned rows, which the bits have."""
    return False


def _add_persistent(
    builder: PassBuilder,
    kernel: Any,
    scheduler: TileScheduler,
    args: tuple[Any, ...],
    constants: tuple[Any, ...],
    warpgroups: int = 2,
    options: tuple[tuple[str, int], ...] = (),
) -> None:
    """Adds a persistent kernel's launch. All warpgroups start with equal registers, which the kernel redistributes."""
    programs = min(scheduler.tiles, builder.device.multiprocessors)
    registers = _REGISTER_FILE // (128 * (warpgroups + 1))
    builder.add(
        Launch(kernel, programs, args, constants, (("num_warps", 4), ("maxnreg", registers // 8 * 8), *options))
    )


def _has_uniform_tiles(params: FwdRefs) -> bool:
    """Says whether all tiles take the same time."""
    masking = params.masking
    return masking.left is None and masking.right is None and not (params.has_sequences or params.has_tensor_mask)


def _without_swizzle(scheduler: TileScheduler) -> TileScheduler:
    """Runs head by head. The swizzle balances uneven tiles; with even ones it only crowds L2, which costs 2 to 7%."""
    return TileScheduler(scheduler.tiles, scheduler.tiles_per_head, scheduler.heads, 1, 0)


def _is_static(params: FwdRefs, scheduler: TileScheduler, device: Device) -> bool:
    """Says whether the static scheduler is enough.

    It is if the work is so little, or so even, that a launch to zero a counter costs more than the balance gains.
    """
    if params.has_sequences:
        return False
    waves = scheduler.tiles / device.multiprocessors
    has_no_band = params.masking.left is None and params.masking.right is None
    return waves <= 2 or (has_no_band and waves <= 12 and waves * params.k.shape[2] <= 4096)


def _speculates(params: FwdRefs) -> bool:
    """Says whether a forward gets the speculative softmax.

    ALiBi raises `row_max` in every block, and so may any function of the key's position. A bias scales its blocks
    differently, and dropout has no registers left.
    """
    scoring, mod = params.scoring, params.scoring.score_mod
    may_rise = scoring.alibi_slopes is not None or (mod is not None and nodes_of(mod)[-1].reads(KEY))
    return not may_rise and scoring.bias is None and params.dropout is None


def _decoding(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef, config: HopperConfig) -> None:
    (pack_gqa, scheduler), dim_v = packed_tiles(params, _ROWS), params.v.shape[3]
    plan, dims = (
        plan_splits(params, scheduler, False, config, builder.device),
        _multiplied_dims(params.q, params.v, _BOX),
    )
    splits = describe_splits(builder, params, plan, dim_v, config, has_balance=True)
    call = describe_call(params, scheduler, pack_gqa=pack_gqa, caps_len_q=True)
    output, maps = Output(rows(out), lse, params.empty_lse), TensorMaps(params, _BOX)
    v = None if params.is_latent and dim_v % _BOX == 0 else params.v
    pools = maps.of_pool(params.k, config.block_n), v and maps.of_pool(v, config.block_n), params.k, v
    args = (rows(params.q), *pools, output, dim_v, *splits, call)
    # A small tile leaves the registers for a second program, which hides the first one's start.
    registers = 128 if dims.values <= 128 and config.block_n <= 64 else 168
    options = (("num_warps", 4), ("maxnreg", registers), *invariant_options(params))
    constants = dims, config.stages, _speculates(params)
    builder.add(Launch(hopper_decoding, program_count(params, plan, scheduler), args, constants, options))
    add_join(builder, params, plan, splits, output, call, dim_v)
    if params.query_offsets is not None:  # the kernel finds the malformed sequences of a dense batch itself
        fill_output(builder, params, out, lse, caps_len_q=True)


def forward(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, config: HopperConfig) -> None:
    lse = lse or builder.unwanted(params.q.shape[:3], torch.float32)
    (_decoding if config.block_m == _ROWS else _prefill)(builder, params, out, lse, config)


def _prefill(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef, config: HopperConfig) -> None:
    """Adds the persistent forward. Whichever launch comes before it also zeroes its tile counter."""
    device, warpgroups = builder.device, config.block_m // _ROWS
    scheduler = query_scheduler(params, config.block_m, config, device)
    maps = TensorMaps(params, _box_width(params, True))
    if _has_uniform_tiles(params):
        scheduler = _without_swizzle(scheduler)
    has_block_mask, block_mask = uses_block_mask(params, config), None
    is_static = not has_block_mask and _is_static(params, scheduler, device)
    is_counted = not is_static or params.v.dtype == FLOAT8  # the transposition zeroes it in any case
    tile_counter, is_zeroed = (builder.scratch if is_counted else builder.unwanted)((1,), torch.int32), False
    if has_block_mask:
        block_mask = BlockMaskBuilder(builder, params).block_mask(
            config.block_m, config.block_n, by_key=False, tile_counter=tile_counter
        )
        is_zeroed = True
    for v, written in zip(value_slices(params.v, config), value_slices(out, config), strict=True):
        if v.dtype == FLOAT8:
            values = maps.of_transposed(transposed_values(builder, v, config.block_n, tile_counter), config.block_n)
        else:
            values = maps.of_keys(v, config.block_n)
            if not is_zeroed:
                builder.add(Launch(zero_counter, int(not is_static), (tile_counter,), (), (("num_warps", 1),)))
        args = (
            maps.of_queries(params.q),
            maps.of_keys(params.k, config.block_n),
            values,
            maps.of_mask(config.block_n),
            maps.of_queries(written),
            *((params.k, v) if params.has_cache else (None, None)),
            lse,
            params.empty_lse,
            tile_counter,
            int(is_static),
            describe_call(params, scheduler, block_mask),
        )
        dims = _multiplied_dims(params.q, v, maps.box)
        constants = (dims, warpgroups, config.stages, config.mask_stages, config.out_buffers, _speculates(params))
        _add_persistent(builder, hopper_forward, scheduler, args, constants, warpgroups, invariant_options(params))
        is_zeroed = False
    fill_output(builder, params, out, lse)


def _backward_sources(params: BwdRefs, maps: TensorMaps, keys: int) -> tuple[TensorMap, ...]:
    fwd = params.forward
    k, v = maps.of_keys(fwd.k, keys), maps.of_keys(fwd.v, keys)
    return maps.of_queries(fwd.q), k, v, maps.of_queries(params.dout)


def _one_pass(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    fwd, width = params.forward, _box_width(params.forward, False)
    maps, dims = TensorMaps(fwd, width), _multiplied_dims(fwd.q, fwd.v, width)
    scheduler = key_scheduler(fwd, grads.dk, _KEYS, config, builder.device)
    block_mask = None
    if uses_block_mask(fwd, config):
        block_mask = BlockMaskBuilder(builder, fwd).block_mask(_QUERIES, _KEYS, by_key=True)
    dq_order = DqOrder(params.deterministic, config.first_stores and block_mask is None and fwd.band_holds_first_key)
    if _has_uniform_tiles(fwd) and not dq_order.waits:
        scheduler = _without_swizzle(scheduler)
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
    _add_persistent(builder, hopper_backward, scheduler, args, (dims, config.stages, config.mask_stages, dq_order))
    add_postprocess(builder, fwd, dq_accum, grads.dq, stats, "rows" if width == KV_IN_REGS_DIM.value else "interleaved")


def _two_passes(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    fwd, counters = params.forward, builder.scratch((2,), torch.int32)
    maps = TensorMaps(fwd, _box_width(fwd, False))
    sources, dims = _backward_sources(params, maps, _ROWS), _multiplied_dims(fwd.q, fwd.v, maps.box)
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
    _add_persistent(builder, hopper_backward_queries, by_query, for_dq, (dims, config.dq_stages or config.stages))
    _add_persistent(builder, hopper_backward_keys, by_key, for_keys, (dims, config.stages))


def backward(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    (_one_pass if config.block_n == _KEYS else _two_passes)(builder, params, grads, stats, config)
