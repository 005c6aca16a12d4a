"""The launches of the Hopper kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.dense_masks import WORD
from ..kernels.hopper.backward import HELD_DIM, KEYS, QUERIES, hopper_backward
from ..kernels.hopper.forward import hopper_forward
from ..kernels.hopper.gluon_compat import TensorDescriptor, gl
from ..kernels.hopper.pipeline import ROWS
from ..kernels.portable.statistics import Statistics, finish_backward
from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.rules import Query, Tiles
from .arguments import describe_call, prepare, rows, schedule, sizes, streaming_block
from .layout import leading_strides
from .masks import Prepass
from .params import BwdParams, FwdParams, Gradients, Outputs

_ROWS, _QUERIES, _KEYS = ROWS.value, QUERIES.value, KEYS.value
_REGISTER_FILE = 65536


def _width(dim: int) -> int:
    """The kernels' head dim. TMA fills the columns that a tensor lacks with zeros, and drops them on the way out."""
    return 64 if dim <= 64 else 128


def accepts(params: FwdParams, query: Query, tiles: Tiles) -> bool:
    dim, dim_v = params.q.shape[3], params.v.shape[3]
    width = _width(dim)
    if query.dtype == "float32" or query.head_dim > 128 or dim % 8 or dim_v % 8 or width != _width(dim_v):
        return False
    if query.direction == "forward":
        fewest_keys = 128 if "mask" in query.features else 16  # TMA moves 16 bytes or more
        return tiles.block_m in (2 * _ROWS, 3 * _ROWS) and fewest_keys <= tiles.block_n <= 256 and tiles.stages >= 2
    may_use_atomics = query.direction == "backward" and "deterministic" not in query.features
    return may_use_atomics and (tiles.block_m, tiles.block_n) == (_QUERIES, _KEYS)


@functools.cache
def _layout(swizzle: int, element_size: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle, 8 * element_size, rank=rank)


def _blocks_of(tensor: Tensor, block: int) -> Any:
    shape, strides = tensor.shape, [*leading_strides(tensor), 1]
    return TensorDescriptor(tensor, shape, strides, [1, 1, block, _width(shape[3])], _layout(128, 2, 4))


def _mask_blocks(params: FwdParams, keys: int) -> Any:
    if (mask := params.dense_mask) is None:
        return None
    size = mask.element_size()
    columns, swizzle = (keys, min(128, keys * size)) if mask.is_floating_point() else (keys // WORD.value, 0)
    shape, strides = [*params.q.shape[:3], mask.shape[3]], [*leading_strides(mask), 1]
    return TensorDescriptor(mask, shape, strides, [1, 1, _ROWS, columns], _layout(swizzle, size, 4))


def _statistic_blocks(array: Tensor | None) -> Any:
    return None if array is None else TensorDescriptor(array, [array.numel()], [1], [_QUERIES], _layout(0, 4, 1))


def _options(groups: int) -> dict[str, int]:
    """Registers are handed out evenly at launch, the producer's warpgroup included."""
    return {"num_warps": 4, "maxnreg": _REGISTER_FILE // (128 * (groups + 1)) // 8 * 8}


def forward(params: FwdParams, outputs: Outputs, tiles: Tiles, device: Device) -> list[Launch]:
    order = schedule(params.q, tiles.block_m, tiles, device)
    groups, prepass = tiles.block_m // _ROWS, Prepass(params)
    allocate = params.q.new_zeros if params.dense_mask is None else params.q.new_empty  # the pre-pass zeroes it
    tile_counter = allocate(1, dtype=torch.int32)
    lists = prepass.lists(tiles.block_m, tiles.block_n, by_key=False, tile_counter=tile_counter)
    args = (
        _blocks_of(params.q, _ROWS),
        _blocks_of(params.k, tiles.block_n),
        _blocks_of(params.v, tiles.block_n),
        _mask_blocks(params, tiles.block_n),
        _blocks_of(outputs.out, _ROWS),
        outputs.lse,
        params.empty_lse,
        tile_counter,
        describe_call(params, order, lists),
        groups,
        tiles.stages,
        tiles.mask_stages,
        tiles.out_buffers,
    )
    return [*prepass.launches, Launch(hopper_forward, min(order.tiles, device.multiprocessors), args, _options(groups))]


def backward(params: BwdParams, grads: Gradients, stats: Statistics, tiles: Tiles, device: Device) -> list[Launch]:
    call = params.forward
    dim = call.q.shape[3]
    width, padded_rows = _width(dim), stats.delta.numel()
    dq_sum = stats.delta.new_empty((padded_rows, width))
    tile_counter = stats.delta.new_empty(1, dtype=torch.int32)
    order, prepass = schedule(grads.dk, _KEYS, tiles, device), Prepass(call)
    dq_block = [_QUERIES // 2, width] if width == HELD_DIM.value else [_QUERIES, width // 2]
    args = (
        _blocks_of(call.q, tiles.block_m),
        _blocks_of(call.k, _KEYS),
        _blocks_of(call.v, _KEYS),
        _blocks_of(params.dout, tiles.block_m),
        *map(_statistic_blocks, (stats.shift, stats.delta, stats.origin)),
        _mask_blocks(call, _KEYS),
        TensorDescriptor(dq_sum, [padded_rows, width], [width, 1], dq_block, _layout(128, 4, 2)),
        _blocks_of(grads.dk, _ROWS),
        _blocks_of(grads.dv, _ROWS),
        tile_counter,
        stats.padded_len,
        describe_call(call, order, prepass.lists(_QUERIES, _KEYS, by_key=True)),
        tiles.stages,
        tiles.mask_stages,
    )
    block = streaming_block(width)
    finish = (dq_sum, rows(grads.dq), stats.padded_len, sizes(call), float(call.scoring.scale), dim, width, block)
    return [
        *prepass.launches,
        *prepare(params, stats, tiles, device, dq_sum, tile_counter),
        Launch(hopper_backward, min(order.tiles, device.multiprocessors), args, _options(2)),
        Launch(finish_backward, padded_rows // block, finish, {}),
    ]
