"""The launches of the Ampere kernels."""

import math

import torch

from ...core.layout import TensorRef
from ...core.params import BwdRefs, FwdRefs, Gradients
from ...core.spec import Spec
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import takes
from ..helpers.arguments import describe_call, key_scheduler, mask_rows, query_scheduler, rows
from ..helpers.build_block_mask import BlockMaskBuilder, uses_block_mask
from ..helpers.fill_rows import fill_output
from ..helpers.postprocess import add_postprocess
from ..helpers.preprocess import add_preprocess
from ..helpers.statistics import Statistics
from .backward import ampere_backward
from .config import AmpereConfig
from .forward import ampere_forward
from .tiles import VECTOR

_NARROWEST_SLICE = 32


def accepts(params: FwdRefs, spec: Spec, config: AmpereConfig) -> bool:
    has_whole_vectors = params.q.shape[3] % VECTOR.value == params.v.shape[3] % VECTOR.value == 0
    return takes(config, spec) and has_whole_vectors


def reads_bool_mask(params: FwdRefs, config: AmpereConfig) -> bool:
    """Says no: bytes would take a register for each score."""
    return False


def invariant_configs(params: FwdRefs, spec: Spec, config: AmpereConfig) -> list[AmpereConfig]:
    """Offers none: without PackGQA, decoding would read the keys once for each head."""
    return []


def forward(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, config: AmpereConfig) -> None:
    scheduler, block_mask = query_scheduler(params, config.block_m, config, builder.device), None
    lse = lse or builder.unwanted(params.q.shape[:3], torch.float32)
    if uses_block_mask(params, config):
        block_mask = BlockMaskBuilder(builder, params).block_mask(config.block_m, config.block_n, by_key=False)
    call = describe_call(params, scheduler, block_mask)
    args = (*map(rows, params.qkv), mask_rows(params), rows(out), lse, params.empty_lse, call)
    constants = (params.q.shape[3], params.v.shape[3], config.block_m, config.block_n)
    builder.add(Launch(ampere_forward, scheduler.tiles, args, constants, (("num_warps", config.warps),)))
    fill_output(builder, params, out, lse)


def backward(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: AmpereConfig
) -> None:
    fwd, block_mask = params.forward, None
    scheduler = key_scheduler(fwd, grads.dk, config.block_n, config, builder.device)
    if uses_block_mask(fwd, config):
        block_mask = BlockMaskBuilder(builder, fwd).block_mask(config.block_m, config.block_n, by_key=True)
    dim, dim_v = fwd.q.shape[3], fwd.v.shape[3]
    width = max(_NARROWEST_SLICE, 1 << (dim - 1).bit_length())
    dq_accum = builder.scratch((math.prod(stats.delta.shape), width), torch.float32)
    sources = (*map(rows, (*fwd.qkv, params.dout)), mask_rows(fwd))
    args = (*sources, dq_accum, rows(grads.dk), rows(grads.dv), stats, describe_call(fwd, scheduler, block_mask))
    constants = (dim, dim_v, width, config.block_m, config.block_n, config.column_warps)
    add_preprocess(builder, params, stats, config, dq_accum)
    builder.add(Launch(ampere_backward, scheduler.tiles, args, constants, (("num_warps", config.warps),)))
    add_postprocess(builder, fwd, dq_accum, grads.dq, stats, "fragments")
