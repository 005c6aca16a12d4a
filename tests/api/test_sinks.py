"""Logits that join each row's sum and have no value."""

import math

import pytest
import torch

from gemsattn import attention
from tests.api.combinations import arguments, check_attention, score_shape
from tests.helpers import DEVICE, HALF, assert_counts, randn, size
from tests.sequences import ints

LENS_Q, LENS_K = size((18,), (200,)), size((21,), (333,))


def floats(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def test_a_sink_is_neither_scaled_nor_capped(backend):
    """Four keys score 0, and the sinks weigh 12 together."""
    q, v = torch.zeros(1, 20, 2, 64, dtype=HALF, device=DEVICE), torch.ones(1, 4, 2, 64, dtype=HALF, device=DEVICE)
    out, lse = attention(q, v, v, scale=7.0, softcap=0.1, sinks=floats([5, 7]).log(), return_lse=True)
    assert (out == 0.25).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(16)))
    assert_counts(backend, forward=1)


@pytest.mark.parametrize("sinks", [(-math.inf, 1), (60, -60), ([-math.inf, -math.inf], [2, -math.inf])])
def test_sinks_that_weigh_nothing_or_everything(backend, sinks):
    """The first rows see no key, so they have only the sink."""
    args = arguments("dense", LENS_K, LENS_Q, heads=2) | {"sinks": floats(*sinks), "causal": True}
    out, lse = check_attention(backend, args, through_lse=False)
    assert not out[:, 0].any()
    torch.testing.assert_close(lse[0, :, 0], args["sinks"].view(2, -1).logsumexp(1))


def test_sinks_in_16_bits(backend):
    check_attention(backend, arguments("dense", LENS_Q, LENS_K, heads=2) | {"sinks": randn(2)})


def test_split_keys_count_a_sink_once(portable):
    args = arguments("cached", (1,), size((300,), (9000,)), heads=2)
    check_attention(portable, args | {"sinks": floats(6, 9)}, backward=False)


def test_a_sink_outweighs_a_row_of_the_lowest_bias(backend):
    args = arguments("dense", LENS_Q, LENS_K, heads=2)
    bias = randn(*score_shape(args))
    bias[:, :, ::3] = torch.finfo(HALF).min
    out, _ = check_attention(backend, args | {"bias": bias, "sinks": floats(1, -2)})
    assert not out[:, ::3].any()


@pytest.mark.parametrize("keys", [0, 5])
def test_rows_outside_all_sequences_have_no_sink(portable, keys):
    q, k, sinks = randn(4, 2, 64) * 0, randn(keys, 2, 64), floats(0, 0).requires_grad_()
    _, lse = attention(q, k, k, cu_seqlens_q=ints([1, 3]), cu_seqlens_k=ints([0, keys]), sinks=sinks, return_lse=True)
    assert (lse == -math.inf).tolist() == [[True, False, False, True]] * 2
    assert torch.autograd.grad(lse, sinks, torch.ones_like(lse))[0].tolist() == pytest.approx([2 / (keys + 1)] * 2)


def test_without_keys_the_lse_is_the_sink():
    q, k, sinks = randn(1, 3, 2, 64), randn(1, 0, 2, 64), floats(1, -2).requires_grad_()
    out, lse = attention(q, k, k, sinks=sinks, return_lse=True)
    assert not out.any()
    assert lse.tolist() == [[[1] * 3, [-2] * 3]]
    assert torch.autograd.grad(lse.sum(), sinks)[0].tolist() == [3, 3]
    assert torch.autograd.grad(attention(q, k, k, sinks=sinks).sum(), sinks)[0].tolist() == [0, 0]


@pytest.mark.parametrize("layout", ["dense", "packed"])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_bias_without_keys_gets_what_does_not_cancel_over_a_row(layout, has_sinks):
    """It is the log-sum-exp's gradient, less the sink's share: so the bias acts as minus the sink does."""
    args = arguments(layout, [20, 7], [30, 9], heads=2)
    bias = torch.zeros(2, 2, 20, 1, device=DEVICE, requires_grad=True)
    sinks = torch.zeros(2, device=DEVICE, requires_grad=True)
    _, lse = results = attention(**args, bias=bias, sinks=sinks if has_sinks else None, return_lse=True)
    dout, dlse = torch.randn_like(results[0]), torch.randn_like(lse).masked_fill(lse.isinf(), 0)
    dbias, dsinks = torch.autograd.grad(results, (bias, sinks), (dout, dlse), materialize_grads=True)
    of_heads = dlse.transpose(0, -2).flatten(1).sum(1)
    torch.testing.assert_close(dbias.sum((0, 2, 3)) + dsinks, of_heads, atol=1e-4, rtol=1e-4)
