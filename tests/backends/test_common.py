"""The integer logic that the backends share, against brute force, at the Hopper kernels' tile sizes too."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from gemsattn.backends.common.block_range import key_block_range, query_block_range
from gemsattn.backends.common.seqlen_info import page_divmod
from gemsattn.backends.common.tile_scheduler import find_slot, tile_coord
from gemsattn.backends.helpers import arguments
from gemsattn.backends.portable.config import PortableConfig
from gemsattn.core import reference
from gemsattn.core.params import Masking
from gemsattn.runtime.device import Device
from tests.helpers import DEVICE, describe_call
from tests.watching import named

BLOCKS = 16


@triton.jit
def block_ranges_kernel(out, band, sizes, BY_KEY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    tiles = tl.arange(0, 16)
    if BY_KEY:
        block_range = query_block_range(tiles * BLOCK_N, band, sizes, BLOCK_M, BLOCK_N)
    else:
        block_range = key_block_range(tiles * BLOCK_M, band, sizes, BLOCK_M, BLOCK_N)
    for field in tl.static_range(4):
        tl.store(out + 4 * tiles + field, block_range[field])


@triton.jit
def coords_kernel(out, scheduler):
    tiles = tl.arange(0, 256)
    coord = tile_coord(tiles, scheduler)
    for field in tl.static_range(3):
        tl.store(out + 3 * tiles + field, coord[field])


@triton.jit
def slots_kernel(out, offsets, count, total, ROWS: tl.constexpr):
    sequence, number = find_slot(tl.program_id(0), offsets, count, total, ROWS)
    tl.store(out + 2 * tl.program_id(0), sequence)
    tl.store(out + 2 * tl.program_id(0) + 1, number)


@triton.jit
def positions_kernel(out, positions, pages):
    column, row = page_divmod(tl.load(positions + tl.arange(0, 64)), pages)
    tl.store(out + tl.arange(0, 64), column)
    tl.store(out + 64 + tl.arange(0, 64), row)


@pytest.mark.no_gpu
@pytest.mark.parametrize("rows", [128, 192])
def test_packed_tiles_take_one_slot_each_and_no_more_for_the_longest(rows):
    lengths = [1, 0, 2000, 127, 128, 129, 0, 383, 5]
    offsets = torch.tensor([3, *lengths]).cumsum(0).int()
    total = int(offsets[-1])
    out = torch.empty(total // rows + len(lengths), 2, dtype=torch.int32)
    slots_kernel[len(out),](out, offsets, len(lengths), total, rows)
    busy = [(sequence, number) for sequence, number in out.tolist() if 0 <= number * rows < lengths[sequence]]
    assert busy == [(sequence, number) for sequence, n in enumerate(lengths) for number in range(-(-n // rows))]
    assert len(out) - len(busy) <= len(lengths)


@pytest.mark.no_gpu
@pytest.mark.parametrize("size", [1, 3, 7, 16, 17, 255, 2**16 + 1, 2**28 + 1, 2**29])
def test_positions_split_exactly_into_pages(size):
    table = torch.empty(1, 1, dtype=torch.int32)
    pages = arguments.describe_pages(named(table), named(torch.empty(1, 1, size, 1, device="meta")))
    assert pages.reciprocal < 2**31
    multiples = torch.linspace(0, 2**29 // size, 32, dtype=torch.float64).long() * size
    positions, out = torch.cat([multiples, (multiples - 1).abs()]).int(), torch.empty(2, 64, dtype=torch.int32)
    positions_kernel[1,](out, positions, pages._replace(table=table))
    assert torch.equal(out, torch.stack([positions // size, positions % size]))


@pytest.mark.no_gpu
@pytest.mark.parametrize(("block_m", "block_n"), [(64, 128), (128, 128), (192, 128), (128, 64)])
@pytest.mark.parametrize("by_key", [False, True])
def test_block_ranges_are_tight_and_cover_all_that_is_visible(by_key, block_m, block_n):
    widths = (None, 0, 63, 128, 300)
    for len_q, len_k, left, right in itertools.product((1, 192, 513), (64, 257, 640), widths, widths):
        q, k = torch.empty(1, 1, len_q, 1), torch.empty(1, 1, len_k, 1)
        params = describe_call([q, k, k], Masking(left, right))
        out = torch.empty(BLOCKS, 4, dtype=torch.int32, device=DEVICE)
        block_ranges_kernel[1,](out, arguments.band(params), arguments.sizes(params), by_key, block_m, block_n)
        visible = reference.visibility(params)
        tile, block = (block_n, block_m) if by_key else (block_m, block_n)
        for rows, (first, stop, full_first, full_stop) in zip(
            (visible.T if by_key else visible).split(tile), out.tolist(), strict=False
        ):
            blocks = rows.split(block, 1)
            seen = [index for index, part in enumerate(blocks) if part.any()]
            assert 0 <= first < stop <= len(blocks)
            assert list(range(first, stop)) == seen or (not seen and stop == first + 1) or len(rows) < tile
            assert set(seen) <= set(range(first, stop))
            whole = [index for index, part in enumerate(blocks) if part.all() and part.shape == (tile, block)]
            full = [index for index in range(first, stop) if full_first <= index < full_stop]
            assert full == whole or (len(rows) < tile and not by_key and all(blocks[i].all() for i in full))


@pytest.mark.no_gpu
@pytest.mark.parametrize("waves", [0, 1, 2, 100])
def test_the_schedule_takes_every_tile_once_and_ends_on_short_ones(waves):
    config = PortableConfig(16, 16, 1, section_waves=waves)
    scheduler = arguments.make_scheduler(3, 7, 5, config, Device("", "", "", 12, 0))
    out = torch.empty(256, 3, dtype=torch.int32, device=DEVICE)
    coords_kernel[1,](out, scheduler)
    coords = out[: scheduler.tiles].tolist()
    assert sorted(map(tuple, coords)) == list(itertools.product(range(3), range(7), range(5)))
    last_section = [tile_in_head for *_, tile_in_head in coords[-5 * scheduler.swizzle_heads :]]
    assert last_section == sorted(last_section)
