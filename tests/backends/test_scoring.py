"""Softcap and ALiBi."""

import pytest
import torch

from gemsattn.core import reference
from gemsattn.core.params import BwdParams, Masking
from gemsattn.ops.gradients import bias_gradient
from tests.backends.checks import both_passes, check_both, check_forward, random_dout, with_dropout
from tests.helpers import CAUSAL, DEVICE, FULL, HALF, TOP_LEFT, assert_counts, describe_call, make_qkv, randn, size
from tests.sequences import HEADS, make_call, scored, slopes

LENGTHS = size((20, 70), (333, 500))


def call(masking=CAUSAL, lengths=LENGTHS, *, heads=HEADS, key_heads=1, batch=None, dtype=HALF, **scoring):
    qkv = make_qkv(*lengths, batch=batch, heads=heads, key_heads=key_heads, dtype=dtype, grad=False)
    return scored(describe_call(qkv, masking), **scoring)


@pytest.mark.parametrize(("softcap", "scale"), [(1.0, 0.125), (30.0, 1.0), (0.5, 6.25), (1e-3, 0.125), (1e30, 0.125)])
def test_softcap(backend, softcap, scale):
    """From scores of 100 times the cap, where tanh saturates, to a cap under which it must change nothing."""
    check_both(backend, call(softcap=softcap, scale=scale))


@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e6])
def test_softcap_keeps_float32_accuracy(portable, softcap):
    check_both(portable, call(dtype=torch.float32, softcap=softcap))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_softcap_with_any_scale(backend, scale):
    check_both(backend, call(softcap=2.0, scale=scale))


def test_softcap_tames_huge_scores(backend):
    params = call(softcap=5.0)
    check_both(backend, params._replace(q=params.q * 2**30))


def test_softcap_does_not_bring_hidden_keys_back(backend):
    len_q, len_k = size((40, 5), (400, 130))
    out, dq, *_ = check_both(backend, call(lengths=(len_q, len_k), softcap=1.0))
    assert not out[:, :, : len_q - len_k].any()
    assert not dq[:, :, : len_q - len_k].any()


def test_softcap_with_dropout(backend):
    check_both(backend, with_dropout(call(softcap=1.0)))


def test_the_cap_leaves_a_bias_and_alibi_alone(backend):
    params = call(FULL, softcap=0.5, alibi_slopes=slopes(HEADS) / 8)
    params, dout = params.with_dense_mask((3 * randn(1, HEADS, *LENGTHS)).requires_grad_()), random_dout(params)
    with torch.no_grad():
        outputs, grads, _ = both_passes(params, dout)
        dbias = bias_gradient(BwdParams(params, outputs, dout))
    assert reference.faults([outputs.out, *grads, dbias], params, dout) == []
    assert_counts(backend, forward=1, backward=1, bias_gradient=1)


@pytest.mark.parametrize(
    ("masking", "lengths"),
    [(CAUSAL, LENGTHS), (FULL, size((40, 9), (500, 130))), (TOP_LEFT, size((9, 40), (200, 500)))],
)
def test_alibi_has_a_slope_for_each_query_head_and_the_diagonal_of_the_band(backend, masking, lengths):
    check_both(backend, call(masking, lengths, heads=4, key_heads=2, alibi_slopes=slopes(4)))


def test_alibi_with_strided_slopes_for_each_sequence(backend):
    check_both(backend, call(lengths=size((20, 9), LENGTHS), batch=2, heads=2, alibi_slopes=slopes(2, 6).T[::3]))


def test_alibi_with_negative_zero_and_steep_slopes(backend):
    check_both(backend, call(heads=3, alibi_slopes=torch.tensor([-0.05, 0, 300], device=DEVICE)))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_alibi_ignores_the_scale(backend, scale):
    check_both(backend, call(alibi_slopes=slopes(HEADS), scale=scale))


def test_alibi_keeps_float32_accuracy_far_from_the_first_key(portable):
    """A slope times the position of the key alone gives the same softmax, but rounds the scores away."""
    check_both(portable, call(lengths=(3, size(200, 8000)), dtype=torch.float32, alibi_slopes=slopes(HEADS) + 4))


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("len_q", [1, 5])
def test_decoding_with_softcap_and_alibi(portable, len_q, num_splits):
    params = make_call((len_q,) * 2, size((150, 7), (1500, 7)), "cached", CAUSAL, heads=4, key_heads=2, leftpad=[9, 0])
    check_forward(portable, scored(params, softcap=2.0, alibi_slopes=slopes(2, 4) / 8)._replace(num_splits=num_splits))


@pytest.mark.parametrize("keys", ["packed", "paged"])
def test_each_sequence_has_its_own_diagonal(backend, keys):
    lengths = size(((20, 3, 9), (5, 70, 9)), ((300, 3, 129), (50, 700, 129)))
    params = make_call(*lengths, keys, Masking(left=size(30, 200), right=4))
    check = check_both if keys == "packed" else check_forward
    check(backend, scored(params, softcap=2.0, alibi_slopes=slopes(3, HEADS)))
