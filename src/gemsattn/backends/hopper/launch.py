"""The launches of the Hopper kernels."""

from typing import Any

import torch
from torch import Tensor

from ...core.params import FLOAT8, BwdParams, FwdParams, Gradients, Outputs
from ...runtime.device import Device
from ...runtime.launch import Launch, scratch
from ...runtime.rules import Query, Tiles
from ..common.schedule import Schedule
from ..helpers.arguments import describe_call, key_schedule, query_schedule, rows, value_slices
from ..helpers.block_masks import Prepass
from ..helpers.clearing import zero_counter
from ..helpers.launch import finish, prepare
from ..helpers.statistics import Statistics
from ..helpers.transposition import transpose_values
from .adding import PARTS
from .backward import HELD_DIM, KEYS, hopper_backward
from .backward_keys import hopper_backward_keys
from .backward_queries import hopper_backward_queries
from .columns import Dims
from .forward import hopper_forward
from .pipeline import ROWS
from .tensor_maps import Blocks, statistic_blocks, sum_blocks
from .walking import QUERIES, Order

_ROWS, _QUERIES, _KEYS = ROWS.value, QUERIES.value, KEYS.value
_REGISTER_FILE = 65536
_WIDEST_SUM = 256  # an accumulator's columns: half of a warpgroup's registers
_WITH_FLOAT8 = {"float8_keys", "causal", "window", "grouped"}


def _panel(params: FwdParams, is_forward: bool) -> int:
    """Wider panels make wider products, which are faster. But TMA is slow on a half that lies outside the tensor, and
    beyond head dim 128 only the forward has room for them."""
    narrower, wider = sorted((params.q.shape[3], params.v.shape[3]))
    return 128 if 64 < wider <= 128 or (is_forward and narrower > 192 and wider <= 256) else 64


def _multiplied_dims(q: Tensor, v: Tensor, panel: int) -> Dims:
    """Rounded up to 16. But a last piece of 16 columns beside one of 32 costs as much as it saves."""
    if q.dtype == FLOAT8:
        return Dims(panel, panel)
    dim, dim_v = (-(-tensor.shape[3] // 16) * 16 for tensor in (q, v))
    return Dims(dim + 16 * (dim % 64 == 48), dim_v + 16 * (dim_v % 64 == 48))


def _accepts_forward(query: Query, tiles: Tiles) -> bool:
    features = query.features
    if "split" in features or tiles.stages < 2:
        return False
    if query.head_dim > 128 and (tiles.block_m != 2 * _ROWS or not tiles.out_buffers or "cache" in features):
        return False
    if "float8_keys" in features:
        plain = query.dtype == "float8" and _WITH_FLOAT8.issuperset(features) and query.head_dim <= 128
        return plain and tiles.out_buffers and tiles.block_m in (2 * _ROWS, 3 * _ROWS) and tiles.block_n in (64, 128)
    heights = (2 * _ROWS,) if "cache" in features else (2 * _ROWS, 3 * _ROWS)  # its producer needs registers
    fewest_keys = 128 if "mask" in features else 32 if "cache" in features else 16  # TMA moves 16 bytes or more
    most_keys = 256 if tiles.block_m == 2 * _ROWS else 128  # ptxas gives four warpgroups 128 registers a thread
    return tiles.block_m in heights and fewest_keys <= tiles.block_n <= most_keys


def _accepts_backward(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    if "cache" in query.features or tiles.block_m != _QUERIES:  # TMA cannot find the ends of the sequences in a cache
        return False
    if tiles.block_n == _KEYS:  # it holds both dk and dv in a warpgroup's registers
        # Malformed offsets could make a tile wait for its turn for ever.
        return query.head_dim <= 128 and not ("deterministic" in query.features and params.has_sequences)
    has_dense_mask = "mask" in query.features or "bias" in query.features
    return tiles.block_n == _ROWS and not has_dense_mask and query.head_dim <= _WIDEST_SUM


def accepts(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    dim, dim_v, vector = params.q.shape[3], params.v.shape[3], 16 // params.k.element_size()
    slices = tiles.value_slices if query.direction == "forward" and dim_v > _WIDEST_SUM else 1
    if query.dtype == "float32" or dim % vector or dim_v % (vector * slices) or dim_v > _WIDEST_SUM * slices:
        return False
    if min(dim, dim_v) <= 64 < query.head_dim <= 128:
        return False
    has_bias = params.scoring.bias is not None
    if has_bias and params.masking.mask is not None:  # there is one channel for either
        return False
    if query.direction == "forward":
        return slices == tiles.value_slices and _accepts_forward(query, tiles)
    if has_bias and params.has_sequences:  # TMA would bring the rows behind a sequence's last, which may hold NaN
        return False
    return query.direction == "backward" and _accepts_backward(params, query, tiles)


def _persistent(kernel: Any, order: Schedule, args: tuple[Any, ...], device: Device, groups: int = 2) -> Launch:
    """Registers are handed out evenly at launch, the producer's warpgroup included."""
    options = {"num_warps": 4, "maxnreg": _REGISTER_FILE // (128 * (groups + 1)) // 8 * 8}
    return Launch(kernel, min(order.tiles, device.multiprocessors), args, options)


def _transposing(v: Tensor, block: int, tile_counter: Tensor) -> tuple[Launch, Tensor]:
    batch, heads, len_k, dim = v.shape
    blocks = -(-len_k // block)
    copy = scratch(v.new_empty((batch, heads, dim, blocks * block)))
    args = (rows(v), copy, tile_counter, heads, len_k, dim, block)
    return Launch(transpose_values, batch * heads * blocks, args, {}), copy


def _is_dealt(params: FwdParams, order: Schedule, device: Device) -> bool:
    """Whether the work is so little, or so even, that a launch to zero a counter costs more than the balance gains."""
    if params.has_sequences:
        return False
    waves = order.tiles / device.multiprocessors
    is_even = params.masking.left is None and params.masking.right is None
    return waves <= 2 or (is_even and waves <= 12 and waves * params.k.shape[2] <= 4096)


def forward(params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]:
    order, blocks = query_schedule(params, tiles.block_m, tiles, device), Blocks(params, _panel(params, True))
    groups, prepass = tiles.block_m // _ROWS, Prepass(params, survey=tiles.survey)
    tile_counter = scratch(params.q.new_empty(1, dtype=torch.int32))  # whichever launch comes first zeroes it
    lists = prepass.lists(tiles.block_m, tiles.block_n, by_key=False, tile_counter=tile_counter)
    is_dealt = lists is None and _is_dealt(params, order, device)
    launches: list[Launch] = []
    for v, out in zip(value_slices(params.v, tiles), value_slices(outputs.out, tiles), strict=True):
        if v.dtype == FLOAT8:
            first, transposed = _transposing(v, tiles.block_n, tile_counter)
            values = blocks.of_transposed(transposed, tiles.block_n)
        else:
            first = Launch(zero_counter, int(not is_dealt), (tile_counter,), {"num_warps": 1})
            values = blocks.of_keys(v, tiles.block_n)
        args = (
            blocks.of_queries(params.q),
            blocks.of_keys(params.k, tiles.block_n),
            values,
            blocks.of_mask(tiles.block_n),
            blocks.of_queries(out),
            *((params.k, v) if params.has_cache else (None, None)),
            outputs.lse,
            params.empty_lse,
            tile_counter,
            int(is_dealt),
            describe_call(params, order, lists),
            _multiplied_dims(params.q, v, blocks.panel),
            groups,
            tiles.stages,
            tiles.mask_stages,
            tiles.out_buffers,
        )
        launches += [first] if launches else prepass.launches or [first]
        launches.append(_persistent(hopper_forward, order, args, device, groups))
    return launches


def _backward_sources(params: BwdParams, blocks: Blocks, keys: int) -> tuple[Any, ...]:
    q, k, v = params.forward[:3]
    return blocks.of_queries(q), blocks.of_keys(k, keys), blocks.of_keys(v, keys), blocks.of_queries(params.dout)


def _one_pass(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call, width = params.forward, _panel(params.forward, False)
    blocks, dims = Blocks(call, width), _multiplied_dims(call.q, call.v, width)
    order, prepass = key_schedule(call, grads.dk, _KEYS, tiles, device), Prepass(call, survey=tiles.survey)
    lists = prepass.lists(_QUERIES, _KEYS, by_key=True)
    adding = Order(params.deterministic, tiles.first_stores and lists is None and call.band_holds_first_key)
    dq_sum = stats.delta.new_empty((stats.delta.numel(), width))
    counters = stats.delta.new_empty((order.tiles + 1) * PARTS.value if adding.waits else 1, dtype=torch.int32)
    args = (
        *_backward_sources(params, blocks, _KEYS),
        *map(statistic_blocks, (stats.shift, stats.delta, stats.origin)),
        blocks.of_mask(_KEYS),
        sum_blocks(dq_sum, dims.keys, [_QUERIES // 2, width] if width == HELD_DIM.value else [_QUERIES, width // 2]),
        blocks.of_keys(grads.dk),
        blocks.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(call, order, lists),
        dims,
        tiles.stages,
        tiles.mask_stages,
        adding,
    )
    return [
        *prepass.launches,
        *prepare(params, stats, tiles, device, None if adding.first_stores else dq_sum, counters),
        _persistent(hopper_backward, order, args, device),
        finish(call, dq_sum, grads.dq, stats, is_interleaved=width != HELD_DIM.value),
    ]


def _two_passes(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call, counters = params.forward, stats.delta.new_empty(2, dtype=torch.int32)
    blocks = Blocks(call, _panel(call, False))
    sources, dims = _backward_sources(params, blocks, _ROWS), _multiplied_dims(call.q, call.v, blocks.panel)
    by_query = query_schedule(call, 2 * _ROWS, tiles, device)
    by_key = key_schedule(call, grads.dk, _ROWS, tiles, device)
    for_dq = (
        *sources,
        blocks.of_queries(grads.dq),
        stats.shift,
        stats.delta,
        counters[1:],
        stats.padded_len,
        describe_call(call, by_query),
        dims,
        tiles.dq_stages or tiles.stages,
    )
    for_keys = (
        *sources,
        *map(statistic_blocks, (stats.shift, stats.delta)),
        blocks.of_keys(grads.dk),
        blocks.of_keys(grads.dv),
        counters,
        stats.padded_len,
        describe_call(call, by_key),
        dims,
        tiles.stages,
    )
    return [
        *prepare(params, stats, tiles, device, counters=counters),
        _persistent(hopper_backward_queries, by_query, for_dq, device),
        _persistent(hopper_backward_keys, by_key, for_keys, device),
    ]


def backward(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    return (_one_pass if tiles.block_n == _KEYS else _two_passes)(params, grads, stats, tiles, device)
