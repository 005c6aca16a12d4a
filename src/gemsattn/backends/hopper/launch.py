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
from ..common.tile_scheduler import Schedule
from ..helpers.arguments import describe_call, key_schedule, query_schedule, value_slices
from ..helpers.build_block_mask import Prepass, makes_lists
from ..helpers.fill_rows import fill_output
from ..helpers.postprocess import finish
from ..helpers.preprocess import prepare
from ..helpers.statistics import Statistics
from .backward import HELD_DIM, KEYS, hopper_backward
from .backward_keys import hopper_backward_keys
from .backward_producer import QUERIES, Order
from .backward_queries import hopper_backward_queries
from .config import HopperConfig
from .dq_reduction import PARTS
from .forward import hopper_forward
from .head_dim_splits import Dims
from .pipeline import ROWS
from .preprocess import transposed_values, zero_counter
from .tensor_maps import Blocks, statistic_blocks, sum_blocks

_ROWS, _QUERIES, _KEYS = ROWS.value, QUERIES.value, KEYS.value
_REGISTER_FILE = 65536


def _panel(params: FwdRefs, is_forward: bool) -> int:
    """Wider panels make wider products, which are faster. But TMA is slow on a half that lies outside the tensor, and
    beyond head dim 128 only the forward has room for them."""
    narrower, wider = sorted((params.q.shape[3], params.v.shape[3]))
    return 128 if 64 < wider <= 128 or (is_forward and narrower > 192 and wider <= 256) else 64


def _multiplied_dims(q: TensorRef, v: TensorRef, panel: int) -> Dims:
    """Rounded up to 16. But a last piece of 16 columns beside one of 32 costs as much as it saves."""
    if q.dtype == FLOAT8:
        return Dims(panel, panel)
    dim, dim_v = (-(-tensor.shape[3] // 16) * 16 for tensor in (q, v))
    return Dims(dim + 16 * (dim % 64 == 48), dim_v + 16 * (dim_v % 64 == 48))


def accepts(params: FwdRefs, spec: Spec, tiles: HopperConfig) -> bool:
    dim, dim_v, vector = params.q.shape[3], params.v.shape[3], 16 // params.k.dtype.itemsize
    slices = tiles.value_slices if spec.direction == "forward" else 1
    return takes(tiles, spec) and not (
        dim % vector  # TMA needs rows of whole vectors
        or dim_v % (vector * slices)
        or dim <= 64 < dim_v <= 128
        or params.k.dtype != params.q.dtype
        or (params.scoring.bias is not None and params.masking.mask is not None)  # one pipeline carries either
    )


def reads_bool_mask(params: FwdRefs, tiles: HopperConfig) -> bool:
    """TMA needs aligned rows, which the bits have."""
    return False


def _persistent(
    builder: PassBuilder,
    kernel: Any,
    order: Schedule,
    args: tuple[Any, ...],
    constants: tuple[Any, ...],
    groups: int = 2,
) -> None:
    """Registers are handed out evenly at launch, the producer's warpgroup included."""
    programs, registers = min(order.tiles, builder.device.multiprocessors), _REGISTER_FILE // (128 * (groups + 1))
    builder.add(Launch(kernel, programs, args, constants, (("num_warps", 4), ("maxnreg", registers // 8 * 8))))


def _is_even(params: FwdRefs) -> bool:
    """Says whether all tiles take the same time."""
    masking = params.masking
    return masking.left is None and masking.right is None and not (params.has_sequences or params.has_lists)


def _head_by_head(order: Schedule) -> Schedule:
    """Sections balance uneven tiles. Even ones would only crowd L2 with more heads, which costs 2 to 7%."""
    return Schedule(order.tiles, order.ranks, order.heads, 1, 0)


def _is_dealt(params: FwdRefs, order: Schedule, device: Device) -> bool:
    """Whether the work is so little, or so even, that a launch to zero a counter costs more than the balance gains."""
    if params.has_sequences:
        return False
    waves = order.tiles / device.multiprocessors
    has_no_band = params.masking.left is None and params.masking.right is None
    return waves <= 2 or (has_no_band and waves <= 12 and waves * params.k.shape[2] <= 4096)


def forward(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, tiles: HopperConfig) -> None:
    """Whichever launch comes before the main one also zeroes its tile counter."""
    device, groups = builder.device, tiles.block_m // _ROWS
    order, blocks = query_schedule(params, tiles.block_m, tiles, device), Blocks(params, _panel(params, True))
    if _is_even(params):
        order = _head_by_head(order)
    has_lists, lists = makes_lists(params, tiles), None
    is_dealt = not has_lists and _is_dealt(params, order, device)
    is_counted = not is_dealt or params.v.dtype == FLOAT8  # the transposition zeroes it in any case
    tile_counter, is_zeroed = (builder.scratch if is_counted else builder.unwanted)((1,), torch.int32), False
    lse = lse or builder.unwanted(params.q.shape[:3], torch.float32)
    if has_lists:
        lists = Prepass(builder, params).lists(tiles.block_m, tiles.block_n, by_key=False, tile_counter=tile_counter)
        is_zeroed = True
    for v, written in zip(value_slices(params.v, tiles), value_slices(out, tiles), strict=True):
        if v.dtype == FLOAT8:
            values = blocks.of_transposed(transposed_values(builder, v, tiles.block_n, tile_counter), tiles.block_n)
        else:
            values = blocks.of_keys(v, tiles.block_n)
            if not is_zeroed:
                builder.add(Launch(zero_counter, int(not is_dealt), (tile_counter,), (), (("num_warps", 1),)))
        args = (
            blocks.of_queries(params.q),
            blocks.of_keys(params.k, tiles.block_n),
            values,
            blocks.of_mask(tiles.block_n),
            blocks.of_queries(written),
            *((params.k, v) if params.has_cache else (None, None)),
            lse,
            params.empty_lse,
            tile_counter,
            int(is_dealt),
            describe_call(params, order, lists),
        )
        dims = _multiplied_dims(params.q, v, blocks.panel)
        constants = (dims, groups, tiles.stages, tiles.mask_stages, tiles.out_buffers)
        _persistent(builder, hopper_forward, order, args, constants, groups)
        is_zeroed = False
    fill_output(builder, params, out, lse)


def _backward_sources(params: BwdRefs, blocks: Blocks, keys: int) -> tuple[TensorMap, ...]:
    call = params.forward
    k, v = blocks.of_keys(call.k, keys), blocks.of_keys(call.v, keys)
    return blocks.of_queries(call.q), k, v, blocks.of_queries(params.dout)


def _one_pass(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, tiles: HopperConfig
) -> None:
    call, width = params.forward, _panel(params.forward, False)
    blocks, dims = Blocks(call, width), _multiplied_dims(call.q, call.v, width)
    order = key_schedule(call, grads.dk, _KEYS, tiles, builder.device)
    lists = Prepass(builder, call).lists(_QUERIES, _KEYS, by_key=True) if makes_lists(call, tiles) else None
    adding = Order(params.deterministic, tiles.first_stores and lists is None and call.band_holds_first_key)
    if _is_even(call) and not adding.waits:
        order = _head_by_head(order)
    dq_sum = builder.scratch((math.prod(stats.delta.shape), width), torch.float32)
    counters = builder.scratch(((order.tiles + 1) * PARTS.value if adding.waits else 1,), torch.int32)
    args = (
        *_backward_sources(params, blocks, _KEYS),
        *map(statistic_blocks, (stats.shift, stats.delta, stats.origin)),
        blocks.of_mask(_KEYS),
        sum_blocks(dq_sum, dims.keys, (_QUERIES // 2, width) if width == HELD_DIM.value else (_QUERIES, width // 2)),
        blocks.of_keys(grads.dk),
        blocks.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(call, order, lists),
    )
    prepare(builder, params, stats, tiles, None if adding.first_stores else dq_sum, counters)
    _persistent(builder, hopper_backward, order, args, (dims, tiles.stages, tiles.mask_stages, adding))
    finish(builder, call, dq_sum, grads.dq, stats, is_interleaved=width != HELD_DIM.value)


def _two_passes(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, tiles: HopperConfig
) -> None:
    call, counters = params.forward, builder.scratch((2,), torch.int32)
    blocks = Blocks(call, _panel(call, False))
    sources, dims = _backward_sources(params, blocks, _ROWS), _multiplied_dims(call.q, call.v, blocks.panel)
    by_query = query_schedule(call, 2 * _ROWS, tiles, builder.device)
    by_key = key_schedule(call, grads.dk, _ROWS, tiles, builder.device)
    for_dq = (
        *sources,
        blocks.of_queries(grads.dq),
        stats.shift,
        stats.delta,
        counters.narrow(0, 1, 1),
        stats.padded_len,
        describe_call(call, by_query),
    )
    for_keys = (
        *sources,
        *map(statistic_blocks, (stats.shift, stats.delta)),
        blocks.of_keys(grads.dk),
        blocks.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(call, by_key),
    )
    prepare(builder, params, stats, tiles, counters=counters)
    _persistent(builder, hopper_backward_queries, by_query, for_dq, (dims, tiles.dq_stages or tiles.stages))
    _persistent(builder, hopper_backward_keys, by_key, for_keys, (dims, tiles.stages))


def backward(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, tiles: HopperConfig
) -> None:
    (_one_pass if tiles.block_n == _KEYS else _two_passes)(builder, params, grads, stats, tiles)
