"""Inputs on which fused attention is known to go wrong."""

import math

import pytest
import torch

import gemsattn
from gemsattn.core.params import Masking
from gemsattn.ops.attend import attend
from tests.backends.checks import check_forward
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    TOP_LEFT,
    assert_counts,
    check_kernels,
    describe_call,
    in_form,
    make_qkv,
    randn,
    size,
)

FORMS = [None, "bool", "additive"]


def causal_as(form, len_q, len_k):
    """As a band, or as a dense mask, whose full and partial blocks take different paths through the softmax."""
    if form is None:
        return {"masking": CAUSAL}
    return {"mask": in_form(form, torch.ones(1, 1, len_q, len_k, dtype=torch.bool, device=DEVICE).tril(len_k - len_q))}


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-45, 1e-9, 1.0])
@pytest.mark.parametrize("length", [2, size(70, 400)])
def test_any_scale(backend, length, scale):
    check_kernels(backend, make_qkv(length), CAUSAL, scale)


@pytest.mark.parametrize("scale", [0.0, -0.3, 3.0])
@pytest.mark.parametrize("form", FORMS[1:])
def test_any_scale_under_a_mask(backend, form, scale):
    lengths = size((20, 100), (400, 400))
    check_kernels(backend, make_qkv(*lengths, heads=1), scale=scale, **causal_as(form, *lengths))


def test_rows_without_a_key_are_zero(backend):
    len_q, len_k = size((140, 5), (700, 130))
    out, dq, *_ = check_kernels(backend, make_qkv(len_q, len_k), CAUSAL)
    assert not out[:, :, : len_q - len_k].any()
    assert not dq[:, :, : len_q - len_k].any()


def test_unseen_keys_get_zero_gradient(backend):
    *_, dk, dv = check_kernels(backend, make_qkv(3, size(140, 700)), TOP_LEFT)
    assert not dk[:, :, 3:].any()
    assert not dv[:, :, 3:].any()


def test_a_single_key_gives_the_scores_no_gradient(backend):
    _, dq, dk, _ = check_kernels(backend, make_qkv(size(20, 3000), 1), dropout_p=0.1)
    assert not dq.any()
    assert not dk.any()


def test_a_huge_window_hides_nothing(backend):
    check_kernels(backend, make_qkv(size(70, 400), 9), Masking(2**31 - 1, 2**31 - 1))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("len_k", [1, size(70, 300)])
@pytest.mark.parametrize("magnitude", [1e4, 1e5, 1e12])
def test_huge_scores_pick_one_value(backend, len_k, magnitude, biased):
    """Scores of 1e9 and more. The fused multiply-add that this guards against exists only on a GPU."""
    q, k, v = make_qkv(size(20, 200), len_k, grad=False)
    q[..., 0] = k[..., 0] = 8  # no score near 0
    qkv = [tensor.requires_grad_() for tensor in (q * magnitude, k * magnitude, v)]
    bias = (torch.arange(len_k, device=DEVICE) % 256 == 0).to(q.dtype)[None, None, None] if biased else None
    out = attend(describe_call(qkv, mask=bias)).out
    winners = (qkv[0].double() @ qkv[1].double().mT).argmax(-1)
    assert torch.equal(out, v.gather(2, winners[..., None].expand_as(out)))
    dq, dk, dv = torch.autograd.grad(out, qkv, torch.ones_like(out))
    assert dq.isfinite().all()
    assert dk.isfinite().all()
    assert torch.equal(dv[..., 0].long(), torch.nn.functional.one_hot(winners, len_k).sum(2))
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("magnitude", [30, 300, 3000])
def test_large_scores_give_the_one_value_to_its_last_bit(backend, magnitude):
    """Here the rounding error of row_max shows, but cannot overflow."""
    q, k, v = make_qkv(size(20, 200), 1, grad=False)
    out = attend(describe_call([q * magnitude, k * magnitude, v])).out
    torch.testing.assert_close(out, v.expand_as(out), atol=0, rtol=torch.finfo(v.dtype).eps)
    assert_counts(backend, forward=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("growth", [0.02, 0.3, 4.0])
def test_a_maximum_that_keeps_growing(backend, dtype, growth):
    """row_max lags behind it, in some rows more than in others."""
    q, k, v = make_qkv(size(20, 200), size(200, 1000), dtype=dtype, grad=False)
    k[..., 0] = growth * (torch.arange(k.shape[2]) - k.shape[2])
    check_kernels(backend, [q, k, v])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("jump", [9.0, 9.8, 11.2, 30.0, 200.0])
def test_one_row_whose_maximum_jumps_late(backend, dtype, jump):
    """To just below and above what is accepted under the old row_max, and beyond float16 and float32."""
    q, k, v = make_qkv(size(20, 1100), size(300, 700), heads=1, dtype=dtype, grad=False)
    q[..., 0], k[..., 0], q[:, :, 17] = 0, 0, 0
    q[:, :, 17, 0], k[:, :, -40, 0], k[:, :, -3, 0] = 8, jump, jump - 1
    check_forward(backend, describe_call([q, k, v]))


def test_a_later_query_changes_no_bit_of_the_earlier_rows(backend):
    """Their weights are large enough to move row_max, but only the last row's must."""
    q, k, v = make_qkv(256, heads=1, grad=False)
    q *= 0.1
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, 240:, 0], k[:, :, 192:196, 0] = 6.5, 8
    before = attend(describe_call([q, k, v], CAUSAL)).out
    q[:, :, -1, 0] = 30
    assert torch.equal(attend(describe_call([q, k, v], CAUSAL)).out[:, :, :-1], before[:, :, :-1])
    assert_counts(backend, forward=2)


def shifted(qkv, offset):
    """Adds `offset` to every unscaled score."""
    q, k, v = (tensor.detach().clone() for tensor in qkv)
    q[..., 0], k[..., 0] = offset, 1
    return q, k, v


@pytest.mark.parametrize("form", FORMS)
def test_very_negative_scores_beat_hidden_keys(backend, form):
    lengths = size((40, 100), (300, 300))
    check_kernels(backend, shifted(make_qkv(*lengths), -(2.0**24)), **causal_as(form, *lengths))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_padding_keys_do_not_overflow_the_backward(backend, dtype):
    check_kernels(backend, shifted(make_qkv(size(20, 200), size(70, 131), dtype=dtype), -1024.0))


def test_padding_keys_do_not_overflow_under_a_low_bias(backend):
    bias = (randn(1, 1, 1, size(70, 131)) - 100).requires_grad_()
    check_kernels(backend, make_qkv(size(20, 200), bias.shape[3]), mask=bias)


@pytest.mark.parametrize("masking", [FULL, CAUSAL])
def test_nan_reaches_its_own_row_only(backend, masking):
    q, k, v = make_qkv(size(70, 300), grad=False)
    q[0, 1, 5, 0] = math.nan
    out = attend(describe_call([q.requires_grad_(), k, v], masking)).out
    (dq,) = torch.autograd.grad(out, q, randn(*out.shape))
    for result in (out, dq):
        assert result[0, 1, 5].isnan().all()
        assert result.isnan().sum() == result.shape[3]
    assert_counts(backend, forward=1, backward=1)


def test_the_bias_gradient_repeats_its_bits():
    qkv, bias = make_qkv(batch=size(2, 16), grad=False), randn(1, 1, 1, size(24, 333)).requires_grad_()
    out = attend(describe_call(qkv, mask=bias)).out
    gemsattn.reset_stats()
    first, second = (torch.autograd.grad(out, bias, out.detach(), retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert_counts(None, bias_gradient=2)
