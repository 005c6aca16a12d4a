import pytest
import torch

from gemsattn.core.layout import has_aligned_rows
from gemsattn.ops.copies import readable_bias
from gemsattn.ops.plan import new_planner
from tests.helpers import HALF, randn


def assert_readable(bias):
    builder = new_planner([bias], bias.device).builder
    named = readable_bias(builder, builder.ref(0), bias.shape[3])
    assert has_aligned_rows(named)
    readable = named.in_memory(builder.build().run([bias], [bias.data_ptr()]))
    assert (readable.data_ptr() | readable.stride(2) * readable.itemsize * (readable.shape[2] > 1)) % 16 == 0
    assert readable.dtype == bias.dtype
    assert torch.equal(readable.expand_as(bias), bias)


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize("keys", [1, 2, 4, 6, 12, 13])
def test_a_bias_is_copied_whole_at_any_alignment(dtype, keys):
    for before in range(5):
        for after in range(5):
            assert_readable(randn(2, 3, 5, before + keys + after, dtype=dtype)[..., before : before + keys])


LAYOUTS = {
    "transposed": lambda bias: bias.mT.contiguous().mT,
    "broadcast": lambda bias: bias[:1, :, :1].expand_as(bias),
    "one-value-a-row": lambda bias: bias[..., :1].expand_as(bias),
    "odd-stride-of-a-single-head": lambda bias: bias.as_strided((2, 1, 6, 12), (72, 7, 12, 1)),
    "lazily-negated": torch._neg_view,
    "learned": lambda bias: bias.requires_grad_(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bias_is_copied_whole_in_any_layout(layout):
    assert_readable(LAYOUTS[layout](randn(2, 3, 6, 12)))
