"""The launches of the Hopper kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.dense_masks import WORD
from ..kernels.hopper.backward import HELD_DIM, KEYS, hopper_backward
from ..kernels.hopper.backward_keys import hopper_backward_keys
from ..kernels.hopper.columns import Dims
from ..kernels.hopper.forward import hopper_forward
from ..kernels.hopper.gluon_compat import TensorDescriptor, gl
from ..kernels.hopper.pipeline import ROWS
from ..kernels.hopper.tiles import FAR
from ..kernels.hopper.walking import QUERIES
from ..kernels.portable.clearing import zero_counter
from ..kernels.portable.statistics import Statistics
from ..kernels.portable.transposition import transpose_values
from ..runtime.device import Device
from ..runtime.launch import Launch, scratch
from ..runtime.rules import Query, Tiles
from . import portable
from .arguments import describe_call, key_schedule, query_schedule, rows
from .layout import leading_strides
from .masks import Prepass
from .params import FLOAT8, BwdParams, FwdParams, Gradients, Outputs
from .streaming import finish, prepare

_ROWS, _QUERIES, _KEYS, _FAR = ROWS.value, QUERIES.value, KEYS.value, FAR.value
_REGISTER_FILE = 65536
_WITH_FLOAT8 = {"float8_keys", "causal", "window", "grouped"}


def _panel(params: FwdParams) -> int:
    """The width of a TMA block. TMA fills the columns that a tensor lacks with zeros, and drops them on the way out."""
    return 128 if 64 < max(params.q.shape[3], params.v.shape[3]) <= 128 else 64


def _multiplied_dims(params: FwdParams, tiles: Tiles) -> Dims:
    """Trimming 112 would take three pieces of one panel to save an eighth."""
    if not tiles.trim:
        return Dims(_panel(params), _panel(params))
    dim, dim_v = (-(-tensor.shape[3] // 16) * 16 for tensor in (params.q, params.v))
    return Dims(128 if dim == 112 else dim, 128 if dim_v == 112 else dim_v)


def _accepts_forward(query: Query, tiles: Tiles) -> bool:
    features = query.features
    if "split" in features or tiles.stages < 2:
        return False
    if query.head_dim > 128 and (tiles.block_m != 2 * _ROWS or not tiles.out_buffers or "cache" in features):
        return False
    if "float8_keys" in features:
        plain = query.dtype == "float8" and _WITH_FLOAT8.issuperset(features) and not tiles.trim
        return plain and tiles.out_buffers and tiles.block_m in (2 * _ROWS, 3 * _ROWS) and tiles.block_n in (64, 128)
    heights = (2 * _ROWS,) if "cache" in features else (2 * _ROWS, 3 * _ROWS)  # its producer needs registers
    fewest_keys = 128 if "mask" in features else 32 if "cache" in features else 16  # TMA moves 16 bytes or more
    most_keys = 256 if tiles.block_m == 2 * _ROWS else 128  # ptxas gives four warpgroups 128 registers a thread
    return tiles.block_m in heights and fewest_keys <= tiles.block_n <= most_keys


def _accepts_backward(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    if "cache" in query.features or tiles.block_m != _QUERIES:  # TMA cannot find the ends of the sequences in a cache
        return False
    if tiles.block_n == _KEYS:  # it sums dq with atomics, and holds both dk and dv in a warpgroup's registers
        return "deterministic" not in query.features and query.head_dim <= 128
    has_dense_mask = "mask" in query.features or "bias" in query.features
    return tiles.block_n == _ROWS and not has_dense_mask and portable.accepts(params, query, tiles)  # for dq


def accepts(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    dim, dim_v, vector = params.q.shape[3], params.v.shape[3], 16 // params.k.element_size()
    if query.dtype == "float32" or query.head_dim > (256 if tiles.trim else 128) or dim % vector or dim_v % vector:
        return False
    if _panel(params) == 128 and min(dim, dim_v) <= 64:
        return False
    has_bias = params.scoring.bias is not None
    if has_bias and params.masking.mask is not None:  # there is one channel for either
        return False
    if query.direction == "forward":
        return _accepts_forward(query, tiles)
    if has_bias and params.has_sequences:  # TMA would bring the rows behind a sequence's last, which may hold NaN
        return False
    return query.direction == "backward" and _accepts_backward(params, query, tiles)


@functools.cache
def _layout(swizzle: int, element_size: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle, 8 * element_size, rank=rank)


def _blocks_of(tensor: Tensor, block: int, width: int, packed: bool) -> Any:
    """`kernels.hopper.tiles` says how the descriptor of a packed tensor bounds its sequences."""
    _, heads, length, dim = shape = tensor.shape
    _, head_stride, row_stride = strides = leading_strides(tensor)
    size = tensor.element_size()
    if not packed:
        return TensorDescriptor(
            tensor, shape, [*strides, 1], [1, 1, block, width], _layout(min(128, width * size), size, 4)
        )
    bounds, steps = (
        [_FAR + 1, length + 1, heads, _FAR, dim],
        [2**64 // _FAR - row_stride, row_stride, head_stride, row_stride, 1],
    )
    return TensorDescriptor(tensor, bounds, steps, [1, 1, 1, block, width], _layout(128, size, 5))


def _query_blocks(params: FwdParams, tensor: Tensor, block: int) -> Any:
    return _blocks_of(tensor, block, _panel(params), params.query_offsets is not None)


def _key_blocks(params: FwdParams, tensor: Tensor, block: int) -> Any:
    return _blocks_of(tensor, block, _panel(params), params.has_sequences and not params.has_cache)


def _mask_blocks(params: FwdParams, keys: int) -> Any:
    if (mask := params.dense_mask) is None:
        return None
    size = mask.element_size()
    columns, swizzle = (keys, min(128, keys * size)) if mask.is_floating_point() else (keys // WORD.value, 0)
    shape, strides = [params.batch, params.q.shape[1], params.longest[0], mask.shape[3]], [*leading_strides(mask), 1]
    return TensorDescriptor(mask, shape, strides, [1, 1, _ROWS, columns], _layout(swizzle, size, 4))


def _statistic_blocks(array: Tensor | None) -> Any:
    return None if array is None else TensorDescriptor(array, [array.numel()], [1], [_QUERIES], _layout(0, 4, 1))


def _options(groups: int) -> dict[str, int]:
    """Registers are handed out evenly at launch, the producer's warpgroup included."""
    return {"num_warps": 4, "maxnreg": _REGISTER_FILE // (128 * (groups + 1)) // 8 * 8}


def _transposing(v: Tensor, block: int, width: int, tile_counter: Tensor) -> tuple[Launch, Any]:
    batch, heads, len_k, dim = v.shape
    blocks = -(-len_k // block)
    copy = scratch(v.new_empty((batch, heads, dim, blocks * block)))
    launch = Launch(
        transpose_values, batch * heads * blocks, (rows(v), copy, tile_counter, heads, len_k, dim, block), {}
    )
    return launch, TensorDescriptor(copy, copy.shape, copy.stride(), [1, 1, width, block], _layout(block, 1, 4))


def forward(params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]:
    order = query_schedule(params, tiles.block_m, tiles, device)
    groups, prepass = tiles.block_m // _ROWS, Prepass(params)
    tile_counter = scratch(params.q.new_empty(1, dtype=torch.int32))  # whichever launch comes first zeroes it
    lists = prepass.lists(tiles.block_m, tiles.block_n, by_key=False, tile_counter=tile_counter)
    if params.v.dtype == FLOAT8:
        first, values = _transposing(params.v, tiles.block_n, _panel(params), tile_counter)
    else:
        first = Launch(zero_counter, 1, (tile_counter,), {"num_warps": 1})
        values = _key_blocks(params, params.v, tiles.block_n)
    args = (
        _query_blocks(params, params.q, _ROWS),
        _key_blocks(params, params.k, tiles.block_n),
        values,
        _mask_blocks(params, tiles.block_n),
        _query_blocks(params, outputs.out, _ROWS),
        *((params.k, params.v) if params.has_cache else (None, None)),
        outputs.lse,
        params.empty_lse,
        tile_counter,
        describe_call(params, order, lists),
        _multiplied_dims(params, tiles),
        groups,
        tiles.stages,
        tiles.mask_stages,
        tiles.out_buffers,
    )
    main = Launch(hopper_forward, min(order.tiles, device.multiprocessors), args, _options(groups))
    return [*(prepass.launches or [first]), main]


def _backward_sources(params: BwdParams, stats: Statistics, keys: int) -> tuple[Any, ...]:
    call = params.forward
    return (
        _query_blocks(call, call.q, _QUERIES),
        _key_blocks(call, call.k, keys),
        _key_blocks(call, call.v, keys),
        _query_blocks(call, params.dout, _QUERIES),
        *map(_statistic_blocks, (stats.shift, stats.delta)),
    )


def _one_pass(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call, padded_rows = params.forward, stats.delta.numel()
    width, dims = _panel(call), _multiplied_dims(call, tiles)
    dq_sum = stats.delta.new_empty((padded_rows, width))
    tile_counter = stats.delta.new_empty(1, dtype=torch.int32)
    order, prepass = key_schedule(call, grads.dk, _KEYS, tiles, device), Prepass(call)
    dq_block = [_QUERIES // 2, width] if width == HELD_DIM.value else [_QUERIES, width // 2]
    args = (
        *_backward_sources(params, stats, _KEYS),
        _statistic_blocks(stats.origin),
        _mask_blocks(call, _KEYS),
        TensorDescriptor(dq_sum, [padded_rows, dims.keys], [width, 1], dq_block, _layout(128, 4, 2)),
        _key_blocks(call, grads.dk, _ROWS),
        _key_blocks(call, grads.dv, _ROWS),
        tile_counter,
        stats.padded_len,
        describe_call(call, order, prepass.lists(_QUERIES, _KEYS, by_key=True)),
        dims,
        tiles.stages,
        tiles.mask_stages,
    )
    return [
        *prepass.launches,
        *prepare(params, stats, tiles, device, dq_sum, tile_counter),
        Launch(hopper_backward, min(order.tiles, device.multiprocessors), args, _options(2)),
        finish(call, dq_sum, grads.dq, stats),
    ]


def _two_passes(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call, tile_counter = params.forward, stats.delta.new_empty(1, dtype=torch.int32)
    order = key_schedule(call, grads.dk, _ROWS, tiles, device)
    args = (
        *_backward_sources(params, stats, _ROWS),
        _key_blocks(call, grads.dk, _ROWS),
        _key_blocks(call, grads.dv, _ROWS),
        tile_counter,
        stats.padded_len,
        describe_call(call, order),
        _multiplied_dims(call, tiles),
        tiles.stages,
    )
    return [
        *prepare(params, stats, tiles, device, tile_counter=tile_counter),
        portable.dq_pass(params, grads.dq, stats, Prepass(call), tiles, device),
        Launch(hopper_backward_keys, min(order.tiles, device.multiprocessors), args, _options(2)),
    ]


def backward(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    return (_one_pass if tiles.block_n == _KEYS else _two_passes)(params, grads, stats, tiles, device)
