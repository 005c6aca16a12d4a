"""The launches of the Hopper kernels."""

import math
from typing import Any

import torch

from ...core.layout import TensorRef
from ...core.params import FLOAT8, BwdRefs, FwdRefs, Gradients
from ...core.spec import Spec
from ...runtime.device import Device
from ...runtime.launch import Launch, TensorMap
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import takes
from ..common.tile_scheduler import TileScheduler
from ..helpers.arguments import describe_call, key_scheduler, query_scheduler, value_slices
from ..helpers.build_block_mask import BlockMaskBuilder, uses_block_mask
from ..helpers.fill_rows import fill_output
from ..helpers.postprocess import finish
from ..helpers.preprocess import prepare
from ..helpers.statistics import Statistics
from .backward import HELD_DIM, KEYS, hopper_backward
from .backward_keys import hopper_backward_keys
from .backward_producer import QUERIES, DqOrder
from .backward_queries import hopper_backward_queries
from .config import HopperConfig
from .dq_reduction import PARTS
from .forward import hopper_forward
from .head_dim_splits import Dims
from .pipeline import ROWS
from .preprocess import transposed_values, zero_counter
from .tensor_maps import TensorMaps, dq_accum_map, statistic_map

_ROWS, _QUERIES, _KEYS = ROWS.value, QUERIES.value, KEYS.value
_REGISTER_FILE = 65536


def _box_width(params: FwdRefs, is_forward: bool) -> int:
    """Wider panels make wider products, which are faster. But TMA is slow on a half that lies outside the tensor, and
    beyond head dim 128 only the forward has room for them."""
    narrower, wider = sorted((params.q.shape[3], params.v.shape[3]))
    return 128 if 64 < wider <= 128 or (is_forward and narrower > 192 and wider <= 256) else 64


def _multiplied_dims(q: TensorRef, v: TensorRef, box: int) -> Dims:
    """Rounded up to 16. But a last piece of 16 columns beside one of 32 costs as much as it saves."""
    if q.dtype == FLOAT8:
        return Dims(box, box)
    dim, dim_v = (-(-tensor.shape[3] // 16) * 16 for tensor in (q, v))
    return Dims(dim + 16 * (dim % 64 == 48), dim_v + 16 * (dim_v % 64 == 48))


def accepts(params: FwdRefs, spec: Spec, config: HopperConfig) -> bool:
    dim, dim_v, vector = params.q.shape[3], params.v.shape[3], 16 // params.k.dtype.itemsize
    slices = config.value_slices if spec.direction == "forward" else 1
    return takes(config, spec) and not (
        dim % vector  # TMA needs rows of whole vectors
        or dim_v % (vector * slices)
        or dim <= 64 < dim_v <= 128
        or params.k.dtype != params.q.dtype
        or (params.scoring.bias is not None and params.masking.mask is not None)  # one pipeline carries either
    )


def reads_bool_mask(params: FwdRefs, config: HopperConfig) -> bool:
    """TMA needs aligned rows, which the bits have."""
    return False


def _persistent(
    builder: PassBuilder,
    kernel: Any,
    scheduler: TileScheduler,
    args: tuple[Any, ...],
    constants: tuple[Any, ...],
    groups: int = 2,
) -> None:
    """Registers are handed out evenly at launch, the producer's warpgroup included."""
    programs, registers = min(scheduler.tiles, builder.device.multiprocessors), _REGISTER_FILE // (128 * (groups + 1))
    builder.add(Launch(kernel, programs, args, constants, (("num_warps", 4), ("maxnreg", registers // 8 * 8))))


def _is_even(params: FwdRefs) -> bool:
    """Says whether all tiles take the same time."""
    masking = params.masking
    return masking.left is None and masking.right is None and not (params.has_sequences or params.has_tensor_mask)


def _head_by_head(scheduler: TileScheduler) -> TileScheduler:
    """Sections balance uneven tiles. Even ones would only crowd L2 with more heads, which costs 2 to 7%."""
    return TileScheduler(scheduler.tiles, scheduler.tiles_per_head, scheduler.heads, 1, 0)


def _is_static(params: FwdRefs, scheduler: TileScheduler, device: Device) -> bool:
    """Whether the work is so little, or so even, that a launch to zero a counter costs more than the balance gains."""
    if params.has_sequences:
        return False
    waves = scheduler.tiles / device.multiprocessors
    has_no_band = params.masking.left is None and params.masking.right is None
    return waves <= 2 or (has_no_band and waves <= 12 and waves * params.k.shape[2] <= 4096)


def forward(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, config: HopperConfig) -> None:
    """Whichever launch comes before the main one also zeroes its tile counter."""
    device, groups = builder.device, config.block_m // _ROWS
    scheduler, blocks = (
        query_scheduler(params, config.block_m, config, device),
        TensorMaps(params, _box_width(params, True)),
    )
    if _is_even(params):
        scheduler = _head_by_head(scheduler)
    has_tensor_mask, block_mask = uses_block_mask(params, config), None
    is_static = not has_tensor_mask and _is_static(params, scheduler, device)
    is_counted = not is_static or params.v.dtype == FLOAT8  # the transposition zeroes it in any case
    tile_counter, is_zeroed = (builder.scratch if is_counted else builder.unwanted)((1,), torch.int32), False
    lse = lse or builder.unwanted(params.q.shape[:3], torch.float32)
    if has_tensor_mask:
        block_mask = BlockMaskBuilder(builder, params).block_mask(
            config.block_m, config.block_n, by_key=False, tile_counter=tile_counter
        )
        is_zeroed = True
    for v, written in zip(value_slices(params.v, config), value_slices(out, config), strict=True):
        if v.dtype == FLOAT8:
            values = blocks.of_transposed(transposed_values(builder, v, config.block_n, tile_counter), config.block_n)
        else:
            values = blocks.of_keys(v, config.block_n)
            if not is_zeroed:
                builder.add(Launch(zero_counter, int(not is_static), (tile_counter,), (), (("num_warps", 1),)))
        args = (
            blocks.of_queries(params.q),
            blocks.of_keys(params.k, config.block_n),
            values,
            blocks.of_mask(config.block_n),
            blocks.of_queries(written),
            *((params.k, v) if params.has_cache else (None, None)),
            lse,
            params.empty_lse,
            tile_counter,
            int(is_static),
            describe_call(params, scheduler, block_mask),
        )
        dims = _multiplied_dims(params.q, v, blocks.box)
        constants = (dims, groups, config.stages, config.mask_stages, config.out_buffers)
        _persistent(builder, hopper_forward, scheduler, args, constants, groups)
        is_zeroed = False
    fill_output(builder, params, out, lse)


def _backward_sources(params: BwdRefs, blocks: TensorMaps, keys: int) -> tuple[TensorMap, ...]:
    call = params.forward
    k, v = blocks.of_keys(call.k, keys), blocks.of_keys(call.v, keys)
    return blocks.of_queries(call.q), k, v, blocks.of_queries(params.dout)


def _one_pass(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    call, width = params.forward, _box_width(params.forward, False)
    blocks, dims = TensorMaps(call, width), _multiplied_dims(call.q, call.v, width)
    scheduler = key_scheduler(call, grads.dk, _KEYS, config, builder.device)
    block_mask = (
        BlockMaskBuilder(builder, call).block_mask(_QUERIES, _KEYS, by_key=True)
        if uses_block_mask(call, config)
        else None
    )
    dq_order = DqOrder(params.deterministic, config.first_stores and block_mask is None and call.band_holds_first_key)
    if _is_even(call) and not dq_order.waits:
        scheduler = _head_by_head(scheduler)
    dq_accum = builder.scratch((math.prod(stats.delta.shape), width), torch.float32)
    counters = builder.scratch(((scheduler.tiles + 1) * PARTS.value if dq_order.waits else 1,), torch.int32)
    args = (
        *_backward_sources(params, blocks, _KEYS),
        *map(statistic_map, (stats.lse_log2, stats.delta, stats.score_base)),
        blocks.of_mask(_KEYS),
        dq_accum_map(
            dq_accum, dims.keys, (_QUERIES // 2, width) if width == HELD_DIM.value else (_QUERIES, width // 2)
        ),
        blocks.of_keys(grads.dk),
        blocks.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(call, scheduler, block_mask),
    )
    prepare(builder, params, stats, config, None if dq_order.first_stores else dq_accum, counters)
    _persistent(builder, hopper_backward, scheduler, args, (dims, config.stages, config.mask_stages, dq_order))
    finish(builder, call, dq_accum, grads.dq, stats, is_interleaved=width != HELD_DIM.value)


def _two_passes(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    call, counters = params.forward, builder.scratch((2,), torch.int32)
    blocks = TensorMaps(call, _box_width(call, False))
    sources, dims = _backward_sources(params, blocks, _ROWS), _multiplied_dims(call.q, call.v, blocks.box)
    by_query = query_scheduler(call, 2 * _ROWS, config, builder.device)
    by_key = key_scheduler(call, grads.dk, _ROWS, config, builder.device)
    for_dq = (
        *sources,
        blocks.of_queries(grads.dq),
        stats.lse_log2,
        stats.delta,
        counters.narrow(0, 1, 1),
        stats.padded_len,
        describe_call(call, by_query),
    )
    for_keys = (
        *sources,
        *map(statistic_map, (stats.lse_log2, stats.delta)),
        blocks.of_keys(grads.dk),
        blocks.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(call, by_key),
    )
    prepare(builder, params, stats, config, counters=counters)
    _persistent(builder, hopper_backward_queries, by_query, for_dq, (dims, config.dq_stages or config.stages))
    _persistent(builder, hopper_backward_keys, by_key, for_keys, (dims, config.stages))


def backward(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    (_one_pass if config.block_n == _KEYS else _two_passes)(builder, params, grads, stats, config)
