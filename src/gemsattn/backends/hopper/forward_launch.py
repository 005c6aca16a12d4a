"""The launches of the persistent Hopper forward."""

import torch

from ...core.layout import TensorRef
from ...core.params import FLOAT8, FwdRefs
from ...runtime.device import Device
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..common.tile_scheduler import TileScheduler
from ..helpers.arguments import describe_call, invariant_options, query_scheduler, value_slices
from ..helpers.build_block_mask import BlockMaskBuilder, uses_block_mask
from ..helpers.fill_rows import fill_output
from .config import HopperConfig
from .forward import hopper_forward
from .launch_choices import add_persistent, box_width, has_uniform_tiles, multiplied_dims, speculates, without_swizzle
from .pipeline import ROWS
from .tensor_maps import TensorMaps
from .tile_counter import zero_counter
from .transpose_values import transposed_values

_ROWS = ROWS.value


def _is_static(params: FwdRefs, scheduler: TileScheduler, device: Device) -> bool:
    """Says whether the static scheduler is enough.

    It is if the work is so little, or so even, that a launch to zero a counter costs more than the balance gains.
    """
    if params.has_sequences:
        return False
    waves = scheduler.tiles / device.multiprocessors
    has_no_band = params.masking.left is None and params.masking.right is None
    return waves <= 2 or (has_no_band and waves <= 12 and waves * params.k.shape[2] <= 4096)


def add_prefill(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef, config: HopperConfig) -> None:
    """Adds the persistent forward. Whichever launch comes before it also zeroes its tile counter."""
    device, warpgroups = builder.device, config.block_m // _ROWS
    scheduler = query_scheduler(params, config.block_m, config, device)
    maps = TensorMaps(params, box_width(params, True))
    if has_uniform_tiles(params):
        scheduler = without_swizzle(scheduler)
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
        dims = multiplied_dims(params.q, v, maps.box)
        constants = (dims, warpgroups, config.stages, config.mask_stages, config.out_buffers, speculates(params))
        add_persistent(builder, hopper_forward, scheduler, args, constants, warpgroups, invariant_options(params))
        is_zeroed = False
    fill_output(builder, params, out, lse)
