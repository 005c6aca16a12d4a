"""The host's part of PackGQA and split-KV: the tiles, the number of splits, their memory and the join's launch."""

import math
from typing import NamedTuple

import torch

from ...core.params import DECODING, FwdRefs
from ...runtime.device import Device
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from ..common.call import Call
from ..common.split_kv import SPLIT_TAIL, Balance, SplitKv
from ..common.tile_scheduler import PackGQA, TileScheduler
from .combine_splits import PDL_CAPABILITY, Output, combine_splits
from .tiles import padded, rows_per_program

_SPLIT_TAIL, _PDL_CAPABILITY = SPLIT_TAIL.value, PDL_CAPABILITY.value
_JOINS_PER_MULTIPROCESSOR = 16  # that run at once

Splits = tuple[SplitKv, Balance | None]  # as the kernels take them


class SplitPlan(NamedTuple):
    """Holds the fields of `Balance` with these names."""

    num_splits: int
    shares: int = 0
    splits_per_share: int = 1

    @property
    def needs_join(self) -> bool:
        return self.num_splits > 1 or self.shares > 0


def _is_ragged_prefill(params: FwdRefs) -> bool:
    """Says whether padding packed queries to the longest sequence would more than double them, and they are many."""
    len_q = params.longest[0]
    return params.query_offsets is not None and len_q > DECODING and params.batch * len_q > 2 * params.q.shape[2]


def packed_tiles(params: FwdRefs, block_m: int) -> tuple[PackGQA, TileScheduler]:
    """Packs as many heads of a group as divide it and fit a tile. The tiles run sequence by sequence."""
    heads, group = params.q.shape[1], params.q.shape[1] // params.k.shape[1]
    packed = group if group <= block_m else next(n for n in range(block_m, 0, -1) if group % n == 0)
    pack_gqa = PackGQA(packed, block_m // packed, int(_is_ragged_prefill(params)))
    if pack_gqa.is_unpadded:
        batch, tiles_per_head = 1, params.q.shape[2] // pack_gqa.queries + params.batch
    else:
        batch, tiles_per_head = params.batch, max(1, -(-params.longest[0] // pack_gqa.queries))
    return pack_gqa, TileScheduler(batch * heads // packed * tiles_per_head, tiles_per_head, heads // packed, 1, 0)


def _best_splits(programs: int, wave: int, most: int) -> int:
    """Returns 1, or enough splits to fill one wave or two.

    A program's start costs as much as a shortest split, of which `most` would fit.
    """
    counts = (max(1, min(waves * wave // programs, most)) for waves in range(3))
    return min(counts, key=lambda splits: -(-programs * splits // wave) * (most / splits + 1))


def _may_be_skewed(params: FwdRefs, has_block_mask: bool, config: KernelConfig) -> bool:
    """Says whether only the device knows the work of a decoding's sequences, whose sum must fit 32 bits."""
    # A sequence's cost is its blocks, of which two may be partly filled, and at most `split_keys` and a block to start.
    blocks = params.batch * ((params.key_capacity + config.split_keys) // config.block_n + 3)
    is_decoding = config.pack_heads and params.longest[0] <= DECODING
    return is_decoding and params.batch > 1 and (params.has_sequences or has_block_mask) and blocks < 2**29


def _share_count(tiles: int, wave: int) -> int:
    """Returns the shares, of so many programs each, that fill the fewest waves to nine tenths."""
    waves = next((count for count in range(1, 4) if count * wave % tiles <= count * wave // 10), 4)
    return max(waves * wave // tiles, 1)


def plan_splits(
    params: FwdRefs,
    scheduler: TileScheduler,
    has_block_mask: bool,
    config: KernelConfig,
    device: Device,
    resident: int = 1,
) -> SplitPlan:
    """Plans the splits, given that a multiprocessor runs at least `resident` programs at once."""
    (len_q, len_k), left = params.longest, params.masking.left
    if left is not None and not params.masking.top_left:
        len_k = min(len_k, left + len_q)
    programs, wave = scheduler.tiles, config.split_below * device.multiprocessors
    if _is_ragged_prefill(params):  # partial results are padded to the longest sequence
        return SplitPlan(1)
    if params.query_offsets is not None and config.pack_heads and len_q <= DECODING:
        programs //= scheduler.tiles_per_head  # most such sequences have one query, and their other tiles are idle
    if params.num_splits:
        return SplitPlan(max(1, min(params.num_splits, -(-len_k // config.block_n))))
    if not wave or (most := len_k // config.split_keys) <= 1:
        return SplitPlan(1)
    splits = _best_splits(programs, wave, most)
    if not _may_be_skewed(params, has_block_mask, config):
        return SplitPlan(splits)
    shares = _share_count(programs // params.batch, max(config.split_below, resident) * device.multiprocessors)
    return SplitPlan(splits, shares, -(-params.batch * splits // shares))


def describe_splits(
    builder: PassBuilder, params: FwdRefs, plan: SplitPlan, dim: int, config: KernelConfig, has_balance: bool
) -> Splits:
    """Reserves the partial results of rows of `dim` columns."""
    reserve, batch = builder.scratch if plan.needs_join else builder.unwanted, params.batch
    partials, balance = batch * plan.num_splits, None
    if has_balance:
        least = -(-config.split_keys // config.block_n)
        scheduled = 1 if _is_ragged_prefill(params) else batch
        balance = Balance(reserve((batch, 2), torch.int32), scheduled, *plan, least, -(-least // 2))
        partials = batch + max(partials if plan.num_splits > 1 else 0, plan.shares)
    height, width = params.longest[0], padded(dim) + _SPLIT_TAIL
    shape = (partials, params.q.shape[1], height, width) if plan.needs_join else (1,)
    return SplitKv(reserve(shape, torch.float32), height, plan.num_splits), balance


def program_count(params: FwdRefs, plan: SplitPlan, scheduler: TileScheduler) -> int:
    if not plan.shares:
        return scheduler.tiles * plan.num_splits
    even = params.batch * plan.num_splits if plan.num_splits > 1 else 0
    return scheduler.tiles // params.batch * max(even, plan.shares)


def add_join(
    builder: PassBuilder, params: FwdRefs, plan: SplitPlan, splits: Splits, output: Output, call: Call, dim: int
) -> None:
    """Adds the launch of `combine_splits`. Many rows share programs, most of which only find nothing to join."""
    heads, capability = params.q.shape[1], builder.device.capability
    rows = params.batch * heads * params.longest[0]
    waves = -(-rows // (_JOINS_PER_MULTIPROCESSOR * builder.device.multiprocessors))
    heads_per_program = math.gcd(heads, 1 << (waves - 1).bit_length())
    programs = rows // heads_per_program if plan.needs_join else 0
    args, constants = (*splits, output, heads_per_program, call), (dim, rows_per_program(dim), capability)
    options = (("launch_pdl", True),) if capability >= _PDL_CAPABILITY else ()
    builder.add(Launch(combine_splits, programs, args, constants, options))
