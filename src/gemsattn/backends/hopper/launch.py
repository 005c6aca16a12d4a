"""Which calls the Hopper kernels take, and which of the kernels a config stands for."""

from dataclasses import replace

import torch

from ...core.layout import TensorRef
from ...core.params import DECODING, BwdRefs, FwdRefs, Gradients
from ...core.spec import Spec
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import takes
from ..helpers.statistics import Statistics
from .backward import KEYS
from .backward_launch import add_one_pass, add_two_passes
from .config import HopperConfig
from .decoding_launch import add_decoding
from .forward_launch import add_prefill
from .pipeline import ROWS

_ROWS, _KEYS = ROWS.value, KEYS.value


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


def forward(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, config: HopperConfig) -> None:
    lse = lse or builder.unwanted(params.q.shape[:3], torch.float32)
    (add_decoding if config.block_m == _ROWS else add_prefill)(builder, params, out, lse, config)


def backward(
    builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: Statistics, config: HopperConfig
) -> None:
    (add_one_pass if config.block_n == _KEYS else add_two_passes)(builder, params, grads, stats, config)
