"""Split-KV: which of a sequence's key blocks a program takes, and where it leaves its partial result.

Splits are even, so that each sequence has the same number, unless decoding finds on the device that the lengths are
skewed. Then the blocks of all sequences are laid end to end and cut into equal shares, as in Stream-K. A share may hold
the end of one sequence, several whole ones and the start of another. It is run by one program for each tile that a
sequence has. Every program adds up the lengths itself, so there is no pre-pass, and a CUDA graph follows them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .band import trim_to_window
from .block_mask import make_block_iterator
from .block_range import BlockRange, key_block_range
from .call import Call
from .seqlen_info import Sequence, sequence_at
from .tile_scheduler import Tile, is_in_launch, query_tile

LENGTHS_AT_ONCE = tl.constexpr(512)
SPLIT_TAIL = tl.constexpr(4)  # `row_max` and `row_sum` follow a split's accumulator, and keep the next one aligned


class Balance(NamedTuple):
    """Lets a launch under PackGQA divide the keys by the lengths on the device."""

    partials: tl.tensor  # int32 (B, 2), or null. The forward writes each sequence's first partial result, and how many
    batch: int  # of the scheduler: 1 under `PackGQA.is_unpadded`
    num_splits: int  # of each sequence, if they are even
    shares: int  # of a skewed batch; 0 keeps the splits even
    splits_per_share: int  # the even splits that the programs of one share would have to run in turn
    min_blocks: int  # that are worth a split
    startup_blocks: int  # that take as long as starting on a sequence


class SplitKv(NamedTuple):
    """Holds the partial results: float32 `(partials, H, height, padded(DIM_V) + SPLIT_TAIL)`."""

    base: tl.tensor
    height: int
    num_splits: int  # of each sequence, in a launch without a `Balance`


class Split(NamedTuple):
    """Describes one program's part of a sequence's keys. A sequence's only split writes the output itself."""

    number: tl.tensor
    count: tl.tensor
    partial: tl.tensor  # the index of its partial result
    is_even: tl.tensor
    # The steps of a split that is not even, counted from the tile's first. `split_steps` cuts them to the tile's.
    first: tl.tensor
    stop: tl.tensor


class Cursor(NamedTuple):
    """Walks through a share. Under even splits, each split costs 1."""

    batch: tl.tensor  # the next sequence
    start: tl.tensor  # where that starts, counting the costs of all before it
    share_size: tl.tensor
    is_even: tl.tensor


@triton.jit
def _share(call: Call) -> tl.tensor:
    return tl.program_id(0) // (call.scheduler.heads * call.scheduler.tiles_per_head)


@triton.jit
def _cost(batch: tl.tensor, balance: Balance, call: Call, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Estimates the steps of a sequence, or each of a vector. A mask for each head is judged by its first."""
    zero, inside = batch * 0, tl.minimum(batch, balance.batch - 1)
    seq = trim_to_window(sequence_at(inside, call.sizes, call.seqlens), call.band, call.trims_window)
    in_band = key_block_range(zero, call.band, seq, seq.len_q, BLOCK_N)
    steps = make_block_iterator(in_band, call.block_mask, inside, zero, zero).block_range
    has_work = batch < balance.batch
    if call.seqlens.cu_seqlens_q is not None:
        has_work &= (seq.len_q > 0) & is_in_launch(seq, call.seqlens)
    return tl.where(has_work, steps.stop - steps.first + balance.startup_blocks, 0)


@triton.jit
def open_share(balance: Balance, call: Call, lanes: tl.tensor, BLOCK_N: tl.constexpr) -> Cursor:
    """Finds this program's first sequence. `lanes` counts from 0 to `LENGTHS_AT_ONCE`."""
    share = _share(call)
    zero = share * 0
    total, most, chunk = zero, zero, zero
    while (chunk < balance.batch) & (balance.shares > 0):
        costs = _cost(chunk + lanes, balance, call, BLOCK_N)
        total, most, chunk = total + tl.sum(costs, 0), tl.maximum(most, tl.max(costs, 0)), chunk + lanes.shape[0]
    size, is_even = zero + 1, share >= 0
    if balance.shares > 0:
        startup, mean = balance.startup_blocks, (total + balance.batch - 1) // balance.batch
        least = tl.maximum(tl.minimum(balance.min_blocks + startup, mean), 1)
        size = tl.maximum((total + balance.shares - 1) // balance.shares, least)
        even_cost = (
            (most - startup + balance.num_splits - 1) // balance.num_splits + startup
        ) * balance.splits_per_share
        # A share that cuts through sequences has one more start, and its partial results have to be joined.
        is_even = even_cost <= size + startup + size // 16
    if is_even:
        # Splits run side by side. Whole sequences follow each other in a program, which reads the lengths only once.
        size = tl.where(balance.num_splits == 1, zero + balance.splits_per_share, 1)
        batch = share * size // balance.num_splits
        start = batch * balance.num_splits
    else:
        low = tl.minimum(share, (total + size - 1) // size) * size
        batch, start, passed, chunk = zero, zero, zero, zero
        while (chunk < balance.batch) & (passed <= low):
            ends = passed + tl.cumsum(_cost(chunk + lanes, balance, call, BLOCK_N), 0)
            batch += tl.sum((ends <= low).to(tl.int32), 0)
            start = tl.maximum(start, tl.max(tl.where(ends <= low, ends, 0), 0))
            passed, chunk = tl.max(ends, 0), chunk + lanes.shape[0]
    return Cursor(batch, start, size, is_even)


@triton.jit
def has_splits_left(cursor: Cursor, balance: Balance, call: Call) -> tl.tensor:
    return (cursor.batch < balance.batch) & (cursor.start // cursor.share_size <= _share(call))


@triton.jit
def next_split(cursor: Cursor, balance: Balance, call: Call, BLOCK_N: tl.constexpr) -> tuple[Tile, Split, Cursor]:
    """Returns this program's tile of the next sequence, its split of that, and the cursor after it."""
    share, size = _share(call), cursor.share_size
    tiles = call.scheduler.heads * call.scheduler.tiles_per_head
    index = cursor.batch * tiles + tl.program_id(0) % tiles
    tile = query_tile(index, call.scheduler, call.sizes, call.seqlens, call.pack_gqa, None)
    stop = cursor.start + balance.num_splits
    if cursor.is_even == 0:
        stop = cursor.start + _cost(cursor.batch, balance, call, BLOCK_N)
    first_share, first = cursor.start // size, share * size - cursor.start - balance.startup_blocks
    count = (stop - 1) // size - first_share + 1
    # From each split to the next either the sequence or the share rises, so their sum is a unique index.
    split = Split(share - first_share, count, cursor.batch + share, cursor.is_even, first, first + size)
    return tile, split, Cursor(cursor.batch + 1, stop, size, cursor.is_even)


@triton.jit
def even_split(seq: Sequence, split_kv: SplitKv, call: Call) -> Split:
    """Returns this program's split in a launch without a `Balance`, which runs all tiles once for each split."""
    number = tl.program_id(0) // call.scheduler.tiles
    is_even, unused = number >= 0, number * 0
    return Split(number, split_kv.num_splits, seq.batch * split_kv.num_splits + number, is_even, unused, unused)


@triton.jit
def split_steps(split: Split, block_range: BlockRange) -> tuple[tl.tensor, tl.tensor]:
    """Returns a split's first step and its stop. Together the splits cover the range, whatever `_cost` said."""
    steps = block_range.stop - block_range.first
    each = (steps + split.count - 1) // split.count
    first = tl.where(split.is_even, split.number * each, split.first)
    stop = tl.where(split.is_even, first + each, tl.where(split.number == split.count - 1, steps, split.stop))
    return block_range.first + tl.maximum(first, 0), block_range.first + tl.minimum(stop, steps)


@triton.jit
def note_partials(split: Split, seq: Sequence, balance: Balance) -> None:
    """Tells the join where a sequence's partial results lie."""
    is_wanted = (split.number == 0) & (balance.partials.to(tl.int64) != 0)
    tl.store(balance.partials + 2 * seq.batch, split.partial, is_wanted)
    tl.store(balance.partials + 2 * seq.batch + 1, split.count, is_wanted)


@triton.jit
def partial_rows(
    split_kv: SplitKv, partial: tl.tensor, head: tl.tensor, query: tl.tensor, call: Call, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns pointers to the partial results of rows."""
    row = (partial.to(tl.int64) * call.sizes.heads + head) * split_kv.height + query
    return tl.multiple_of(split_kv.base + row * (WIDTH + SPLIT_TAIL), 16)
