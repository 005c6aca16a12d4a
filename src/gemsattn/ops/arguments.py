"""From a call's description to the kernel arguments that both families take."""

import functools
import math

import torch
from torch import Tensor

from ..kernels.common.masking import Band
from ..kernels.common.sequences import Schedule, Sizes
from ..kernels.common.softmax import Scaling
from ..kernels.portable.statistics import Statistics, prepare_backward
from ..kernels.portable.tiles import Rows
from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.rules import Tiles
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
def scaling(scale: float) -> Scaling:
    scale = float(scale)
    prescale, rate = (None, scale / math.log(2)) if is_positive(scale) else (scale, 1 / math.log(2))
    return Scaling(scale, prescale, rate, 2.0 ** math.ceil(math.log2(rate)))


def schedule(tensor: Tensor, block: int, tiles: Tiles, device: Device) -> Schedule:
    """The order in which programs take the blocks of `tensor`'s rows."""
    batch, heads, length, _ = tensor.shape
    ranks = -(-length // block)
    section = max(1, tiles.section_waves * device.multiprocessors // ranks)
    return Schedule(batch * heads * ranks, ranks, heads, section, batch * heads % section)


def statistics(q: Tensor) -> Statistics:
    padded_len = -(-q.shape[2] // ROW_PADDING) * ROW_PADDING
    shape = (*q.shape[:2], padded_len)
    return Statistics(q.new_empty(shape, dtype=torch.float32), q.new_empty(shape, dtype=torch.float32), padded_len)


def streaming_block(dim: int) -> int:
    """The rows that a program of a memory-bound kernel takes."""
    return min(ROW_PADDING, STREAMING_ELEMENTS >> (dim - 1).bit_length())


def prepare(params: BwdParams, stats: Statistics, dq_sum: Tensor | None, tile_counter: Tensor | None) -> Launch:
    out, lse = params.outputs
    dim = out.shape[3]
    block = streaming_block(dim)
    tensors = (rows(out), rows(params.dout), rows(lse), stats, dq_sum, tile_counter)
    args = (*tensors, sizes(params.forward), dim, None if dq_sum is None else dq_sum.shape[1], block)
    return Launch(prepare_backward, stats.delta.numel() // block, args, {})
