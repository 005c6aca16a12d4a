"""The launches of a decoding step on Hopper."""

from dataclasses import replace

from ...core.layout import TensorRef
from ...core.params import FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..helpers.arguments import describe_call, invariant_options, rows
from ..helpers.combine_splits import Output
from ..helpers.fill_rows import fill_output
from ..helpers.split_plan import add_join, describe_splits, packed_tiles, plan_splits, program_count
from .config import HopperConfig
from .decoding import hopper_decoding, is_small_tile
from .decoding_producer import BOX
from .launch_choices import multiplied_dims, speculates
from .pipeline import ROWS
from .tensor_maps import TensorMaps

_ROWS, _BOX = ROWS.value, BOX.value


def add_decoding(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef, config: HopperConfig) -> None:
    dim_v, dims = params.v.shape[3], multiplied_dims(params.q, params.v, _BOX)
    pack_gqa, scheduler = packed_tiles(params, _ROWS)
    is_small = is_small_tile(dims.values, config.block_n)
    if not is_small:  # it takes the room of two, so that a wave has half as many
        config = replace(config, split_below=-(-config.split_below // 2))
    plan = plan_splits(params, scheduler, False, config, builder.device)
    splits = describe_splits(builder, params, plan, dim_v, config, has_balance=True)
    call = describe_call(params, scheduler, pack_gqa=pack_gqa, caps_len_q=True)
    output = Output(rows(out), lse, params.empty_lse)
    maps = TensorMaps(params, _BOX)
    v = None if params.is_latent and dim_v % _BOX == 0 else params.v
    pools = maps.of_pool(params.k, config.block_n), v and maps.of_pool(v, config.block_n), params.k, v
    args = (rows(params.q), *pools, output, dim_v, *splits, call)
    options = (("num_warps", 4), ("maxnreg", 128 if is_small else 168), *invariant_options(params))
    constants = dims, config.stages, speculates(params)
    builder.add(Launch(hopper_decoding, program_count(params, plan, scheduler), args, constants, options))
    add_join(builder, params, plan, splits, output, call, dim_v)
    if params.query_offsets is not None:  # the kernel finds the malformed sequences of a dense batch itself
        fill_output(builder, params, out, lse, caps_len_q=True)
