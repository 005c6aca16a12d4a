"""The gradient of a bias, summed to its own shape."""

import pytest
import torch

from gemsattn.core import reference
from gemsattn.ops.attend import attend
from tests.helpers import (
    CAUSAL,
    HALF,
    assert_counts,
    check_kernels,
    describe_call,
    make_qkv,
    randn,
    size,
    with_rules,
)

FULL_SHAPE = (2, 2, size(35, 300), size(37, 333))


def learned_bias(stored, dtype=HALF):
    return randn(*(1 if axis == "_" else n for axis, n in zip(stored, FULL_SHAPE, strict=True)), dtype=dtype)


def inputs(**options):
    return make_qkv(*FULL_SHAPE[2:], batch=2, **options)


@pytest.mark.memcheck
@pytest.mark.parametrize("stored", ["BHQK", "_HQK", "B_QK", "__QK", "BH_K", "B__K", "___K"])
def test_it_is_summed_over_what_broadcasts(backend, stored):
    check_kernels(backend, inputs(), mask=learned_bias(stored).requires_grad_())


@pytest.mark.parametrize("split_below", [0, 3, 1000])
@pytest.mark.parametrize("stored", ["_HQK", "B__K"])
def test_the_sum_splits_any_way(stored, split_below):
    use = f"{{family: portable, block_m: 16, block_n: 32, stages: 1, split_below: {split_below}}}"
    with with_rules(f"{{when: {{pass: bias_gradient}}, use: {use}}}"):
        check_kernels("portable", inputs(), mask=learned_bias(stored).requires_grad_())


def test_with_grouped_heads_a_band_dropout_and_a_float32_bias(backend):
    bias = learned_bias("_HQK", torch.float32).requires_grad_()
    check_kernels(backend, inputs(key_heads=1), CAUSAL, mask=bias, dropout_p=0.2)


def test_t5s_layout(backend):
    bias = randn(*FULL_SHAPE[2:], 2).permute(2, 0, 1)[None].requires_grad_()
    check_kernels(backend, inputs(), scale=1.0, mask=bias)


@pytest.mark.parametrize("expanded", [False, True])
def test_only_the_bias_needs_one(backend, expanded):
    qkv, bias = inputs(grad=False), learned_bias("_HQK").requires_grad_()
    out = attend(describe_call(qkv, mask=bias.expand(FULL_SHAPE) if expanded else bias)).out
    dout = randn(*out.shape)
    params = describe_call(qkv, mask=bias)
    _, *others, _ = reference.results(params, dout, HALF)
    assert reference.faults([out, *others, *torch.autograd.grad(out, bias, dout)], params, dout) == []
    assert_counts(backend, forward=1, bias_gradient=1)


def test_what_all_keys_share_has_no_gradient(backend):
    bias = learned_bias("BHQ_").requires_grad_()
    (dbias,) = torch.autograd.grad(attend(describe_call(inputs(grad=False), mask=bias)).out.sum(), bias)
    assert torch.equal(dbias, torch.zeros_like(bias))
    assert_counts(backend, forward=1)
