"""From a call's description to the kernel arguments that both families take."""

import functools
import math

import torch
from torch import Tensor

from ..kernels.common.call import Call
from ..kernels.common.dense_masks import Lists
from ..kernels.common.dropout import Dropout
from ..kernels.common.masking import Band
from ..kernels.common.sequences import Schedule, Sizes
from ..kernels.common.softmax import Scaling
from ..kernels.portable.bias import remeasure_far_rows
from ..kernels.portable.statistics import Statistics, prepare_backward
from ..kernels.portable.tiles import Rows
from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.rules import Tiles
from .dropout import rescale, threshold
from .layout import leading_strides
from .params import BwdParams, FwdParams
from .query import is_positive

ROW_PADDING = 128  # of the backward's statistics; no query block is larger
STREAMING_ELEMENTS = 4096  # a program of a memory-bound kernel: 32 for each of its threads


def rows(tensor: Tensor) -> Rows:
    return Rows(tensor, *leading_strides(tensor))


def sizes(params: FwdParams) -> Sizes:
    _, heads, len_q, _ = params.q.shape
    _, key_heads, len_k, _ = params.k.shape
    return Sizes(heads, heads // key_heads, len_q, len_k)


def band(params: FwdParams) -> Band:
    """Clamped to the lengths, so that a huge window cannot wrap."""
    masking, len_q, len_k = params.masking, params.q.shape[2], params.k.shape[2]
    diagonal = 0 if masking.top_left else len_k - len_q
    return Band(
        None if masking.left is None else max(diagonal - masking.left, -len_q),
        None if masking.right is None else min(diagonal + masking.right, len_k),
    )


@functools.lru_cache(maxsize=64)
def scaling(scale: float, has_bias: bool) -> Scaling:
    scale = float(scale)
    prescale, unit = (None, scale) if is_positive(scale) else (scale, 1.0)
    rate = unit / math.log(2)
    return Scaling(scale, prescale, rate, 2.0 ** math.ceil(math.log2(rate)), unit if has_bias else None)


def schedule(tensor: Tensor, block: int, tiles: Tiles, device: Device) -> Schedule:
    """The order in which programs take the blocks of `tensor`'s rows."""
    batch, heads, length, _ = tensor.shape
    ranks = -(-length // block)
    section = max(1, tiles.section_waves * device.multiprocessors // ranks)
    return Schedule(batch * heads * ranks, ranks, heads, section, batch * heads % section)


def describe_call(params: FwdParams, order: Schedule, lists: Lists | None = None) -> Call:
    scoring, asked = params.scoring, params.dropout
    has_bias = scoring.bias is not None
    dropout = asked and Dropout(asked.seed, threshold(asked.probability), rescale(asked.probability))
    false_value = params.masking.false_value if has_bias else None
    return Call(sizes(params), order, band(params), scaling(scoring.scale, has_bias), lists, false_value, dropout)


def precision(params: FwdParams, tiles: Tiles, device: Device) -> str:
    """The interpreter knows one precision, and 16-bit products have no other."""
    return tiles.precision if params.q.element_size() == 4 and device.target is not None else "ieee"


def statistics(params: FwdParams) -> Statistics:
    q = params.q
    padded_len = -(-q.shape[2] // ROW_PADDING) * ROW_PADDING
    empty = functools.partial(q.new_empty, (*q.shape[:2], padded_len), dtype=torch.float32)
    return Statistics(empty(), empty(), None if params.scoring.bias is None else empty(), padded_len)


def streaming_block(dim: int) -> int:
    """The rows that a program of a memory-bound kernel takes."""
    return min(ROW_PADDING, STREAMING_ELEMENTS >> (dim - 1).bit_length())


def _remeasure(params: FwdParams, bias: Tensor, stats: Statistics, tiles: Tiles, device: Device) -> Launch:
    order = schedule(params.q, tiles.block_m, tiles, device)
    constants = (params.q.shape[3], tiles.block_m, tiles.block_m, precision(params, tiles, device))
    args = (rows(params.q), rows(params.k), rows(bias), stats, describe_call(params, order), *constants)
    return Launch(remeasure_far_rows, order.tiles, args, {"num_warps": tiles.warps, "num_stages": 1})


def prepare(
    params: BwdParams,
    stats: Statistics,
    tiles: Tiles,
    device: Device,
    dq_sum: Tensor | None = None,
    tile_counter: Tensor | None = None,
) -> list[Launch]:
    """The launches that fill in `stats`, and zero the other two."""
    call, (out, lse) = params.forward, params.outputs
    dim = out.shape[3]
    block = streaming_block(dim)
    tensors = (rows(out), rows(params.dout), rows(lse), stats, dq_sum, tile_counter)
    args = (*tensors, sizes(call), dim, None if dq_sum is None else dq_sum.shape[1], block)
    launch = Launch(prepare_backward, stats.delta.numel() // block, args, {})
    bias = call.scoring.bias
    return [launch] if bias is None else [launch, _remeasure(call._replace(dropout=None), bias, stats, tiles, device)]
