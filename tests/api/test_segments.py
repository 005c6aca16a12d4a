"""A query sees the keys with its own id."""

import math

import pytest
import torch

from gemsattn import attention
from tests.api.combinations import arguments, check_attention
from tests.helpers import DEVICE, assert_counts, randn, size

LENGTH = size(40, 500)


def with_ids(of_queries, of_keys, batch=1):
    args = arguments("dense", (of_queries.shape[-1],) * batch, (of_keys.shape[-1],) * batch)
    return args | {"q_segment_ids": of_queries.expand(batch, -1), "kv_segment_ids": of_keys.expand(batch, -1)}


@pytest.mark.memcheck
def test_ids_need_no_order_and_negative_ones_are_padding(backend):
    ids = torch.randint(-2, 3, (LENGTH,), dtype=torch.int32, device=DEVICE)
    out, lse = check_attention(backend, with_ids(ids, ids, batch=2))
    assert not out[:, ids < 0].any()
    assert torch.equal(lse[0, 0] == -math.inf, ids < 0)


def test_ids_that_differ_only_beyond_32_bits(backend):
    ids = torch.arange(LENGTH, device=DEVICE) // 7 * 2**32
    check_attention(backend, with_ids(ids, ids))


def test_one_row_of_ids_serves_a_batch_at_any_stride(backend):
    ids = (torch.arange(2 * LENGTH, dtype=torch.int32, device=DEVICE) // 30)[::2]
    args = with_ids(ids, ids, batch=2)
    expected, _ = check_attention(backend, args, backward=False)
    assert torch.equal(attention(**args | {"q_segment_ids": ids, "kv_segment_ids": ids[None]}), expected)


def test_tiles_without_a_match_are_never_read(backend):
    """Masking would not stop the NaN in the other segment, since 0 x NaN is NaN. No tile straddles the boundary."""
    length = size(128, 768)
    ids = torch.arange(2 * length, dtype=torch.int32, device=DEVICE) // length
    clean = [randn(1, length, 1, 64).requires_grad_() for _ in range(3)]
    whole = [torch.cat([tensor, torch.full_like(tensor.detach(), math.nan)], 1) for tensor in clean]
    out, expected = attention(*whole, q_segment_ids=ids, kv_segment_ids=ids)[:, :length], attention(*clean)
    got, wanted = ((each, *torch.autograd.grad(each, clean, expected.detach())) for each in (out, expected))
    torch.testing.assert_close(got, wanted, atol=0.01, rtol=0.02)
    assert_counts(backend, forward=2, backward=2)
