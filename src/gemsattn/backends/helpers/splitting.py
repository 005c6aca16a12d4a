"""Into how many parts a gradient's sum is split, where it would leave too few programs. They are added afterwards."""

import functools
from collections.abc import Sequence

from ...core.params import FwdRefs
from ...runtime.device import Device
from ...runtime.rules import Tiles

# What it costs to start a program and write its part, and to add the parts up, in the queries that would take as long
_PROGRAM_COST, _SUM_COST = 512, 1536
_MOST_QUERY_PARTS = 32  # times the number of blocks, it stays within 32 bits


@functools.lru_cache(maxsize=64)
def _query_parts(programs: int, len_q: int, multiprocessors: int) -> int:
    """The programs are equally long, and so run in waves. The costs are fitted to the Hopper kernel's."""

    def cost(parts: int) -> float:
        waves = -(-programs * parts // multiprocessors)
        return waves * (len_q / parts + _PROGRAM_COST) + (_SUM_COST if parts > 1 else 0)

    return min(range(1, min(len_q // _PROGRAM_COST, _MOST_QUERY_PARTS) + 1), key=cost, default=1)


def gradient_parts(params: FwdRefs, tiles: Tiles, device: Device) -> int:
    """For each head of dk and dv. `backends.common.sharing` says which queries a part takes."""
    (batch, key_heads, len_k, _), (_, heads, len_q, _) = params.k.shape, params.q.shape
    group, programs = heads // key_heads, batch * key_heads * -(-len_k // tiles.block_n)
    wanted = tiles.split_below * device.multiprocessors
    has_band = params.masking.left is not None or params.masking.right is not None
    if programs * group < wanted and not (has_band or params.has_lists or params.has_sequences):
        return group * _query_parts(programs * group, len_q, device.multiprocessors)
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= wanted), group)


def bias_parts(params: FwdRefs, bias_shape: Sequence[int], tiles: Tiles, device: Device) -> int:
    """A program sums over all that share a block of the bias."""

    def blocks(shape: Sequence[int]) -> int:
        return shape[0] * shape[1] * -(-shape[2] // tiles.block_m)

    len_q, len_k = params.longest
    programs = blocks(bias_shape) * -(-len_k // tiles.block_n)
    wanted = tiles.split_below * device.multiprocessors
    return max(1, min(wanted // programs, blocks((params.batch, params.q.shape[1], len_q)) // blocks(bias_shape)))
