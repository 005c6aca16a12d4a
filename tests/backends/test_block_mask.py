"""The block mask against brute force, at the Hopper kernels' tile sizes too."""

import pytest
import torch

from gemsattn.backends.helpers.build_block_mask import BlockMaskBuilder
from gemsattn.backends.helpers.classify_mask import mask_bits
from gemsattn.ops.binding import bind, binding_of
from gemsattn.ops.plan import new_planner
from tests.helpers import describe_call, in_form, make_qkv, randn

pytestmark = pytest.mark.no_gpu


def blocky(*shape):
    """Squares of 128 that are empty, full or random."""
    *leading, rows, keys = shape
    levels = torch.tensor([-9, -9, -9, 9, 9, 9, 0])[torch.randint(7, (*leading, -(-rows // 128), -(-keys // 128)))]
    return levels.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :keys] + randn(*shape) > 0


@pytest.mark.parametrize("form", ["bool", "additive"])
@pytest.mark.parametrize(
    ("block_m", "block_n", "by_key"), [(128, 128, False), (192, 128, False), (64, 128, True), (128, 16, False)]
)
def test_empty_blocks_are_left_out_and_only_partial_ones_read_the_mask(block_m, block_n, by_key, form):
    visible = blocky(1, 2, 300, 512)
    qkv = make_qkv(300, 512, heads=2, key_heads=1, dim=1)
    tensors = (*qkv, mask := in_form(form, visible))
    builder, binding = new_planner(tensors, mask.device).builder, binding_of(("q", "k", "v", "mask"), tensors)
    params = bind(builder, describe_call(qkv, mask=mask), binding.with_slots(bias=3))
    if form == "bool":
        params = params.with_dense_mask(mask_bits(builder, params.masking.mask, 512))
    named = BlockMaskBuilder(builder, params).block_mask(block_m, block_n, by_key=by_key).base
    block_mask = named.in_memory(builder.build().run(tensors, []))[0]

    for head, tiles in zip([visible[0].mT] if by_key else visible[0, :, None], block_mask.tolist(), strict=True):
        for tile, (count, *entries) in zip(head.split(block_n if by_key else block_m, 1), tiles, strict=True):
            blocks = enumerate(tile.split(block_m if by_key else block_n, 2))
            seen = [2 * index + (not block.all()) for index, block in blocks if block.any()]
            assert entries[:count] == seen or (not seen and count == 1)
