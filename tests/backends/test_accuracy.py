"""Errors beside those of other fused kernels, which round each weight but the top one of a row."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gemsattn.ops.attend import attend
from tests.helpers import CAUSAL, FULL, ON_HOPPER, assert_counts, describe_call, make_qkv, randn, sdpa, size

MOST_RMS, MOST_LARGEST = 1.1, 1.25  # times the other kernel's
BLOCK = 128


def spread_qkv(spread, len_q, len_k, dtype, **shape):
    return [(spread * each).requires_grad_() for each in make_qkv(len_q, len_k, dtype=dtype, grad=False, **shape)]


def rms(error):
    return error.square().mean().sqrt().item()


def online_softmax(q, k, v):
    """FlashAttention-2's roundings: each block's weights under the exact running maximum, and the output."""
    scores = q.double() @ k.double().mT / math.sqrt(q.shape[3])
    tops = scores.unflatten(3, (-1, BLOCK)).amax(4).cummax(3).values.repeat_interleave(BLOCK, 3)
    weights = (scores - tops).exp().to(v.dtype).double() * (tops - scores.logsumexp(3, keepdim=True)).exp()
    return (weights @ v.double()).to(v.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spread", [1.0, 1.7, 3.0])
def test_the_top_weight_loses_nothing_by_rounding(backend, dtype, spread):
    q, k, v = (each.detach() for each in spread_qkv(spread, size(128, 1024), 4 * BLOCK, dtype, heads=1, dim=128))
    exact = sdpa(q.double(), k.double(), v.double())
    assert rms(attend(describe_call([q, k, v])).out - exact) <= MOST_RMS * rms(online_softmax(q, k, v) - exact)
    assert_counts(backend, forward=1)


def with_gradients(out, qkv, dout):
    return [each.double() for each in (out, *torch.autograd.grad(out, qkv, dout.to(out.dtype)))]


@pytest.mark.gpu
@pytest.mark.parametrize("rival", [SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * ON_HOPPER], ids=str)
@pytest.mark.parametrize(("dim", "length", "masking"), [(128, 512, FULL), (64, 2048, CAUSAL)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spread", [1.0, 1.7, 3.0])
def test_errors_beside_stock_kernels(backend, spread, dtype, dim, length, masking, rival):
    """The largest error is a mean over the heads, since a single one is a matter of chance."""
    qkv, is_causal = spread_qkv(spread, length, length, dtype, heads=8, dim=dim), masking is CAUSAL
    dout, wide = randn(*qkv[0].shape, dtype=dtype), [each.detach().double().requires_grad_() for each in qkv]
    exact = with_gradients(sdpa(*wide, is_causal=is_causal), wide, dout)
    ours = with_gradients(attend(describe_call(qkv, masking)).out, qkv, dout)
    assert_counts(backend, forward=1, backward=1)
    with sdpa_kernel(rival):
        theirs = with_gradients(sdpa(*qkv, is_causal=is_causal), qkv, dout)
    for name, right, *results in zip(("out", "dq", "dk", "dv"), exact, ours, theirs, strict=True):
        errors = [result - right for result in results]
        largest = [error.abs().amax((2, 3)).mean().item() for error in errors]
        rms_ratio, largest_ratio = rms(errors[0]) / rms(errors[1]), largest[0] / largest[1]
        print(f"{name}: RMS {rms_ratio:.3f}, largest {largest_ratio:.3f}")
        assert rms_ratio <= MOST_RMS
        assert largest_ratio <= MOST_LARGEST
