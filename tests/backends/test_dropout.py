"""Dropout's pattern: its generator, its statistics, and that every kernel and tile agrees on it."""

import pytest
import torch

from gemsattn.core import reference
from gemsattn.core.params import Dropout
from gemsattn.ops.attend import attend
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    HALF,
    TESTED_BACKENDS,
    assert_counts,
    assert_right,
    check_kernels,
    describe_call,
    in_form,
    make_qkv,
    next_dropout,
    only_backend,
    randn,
    size,
    with_rules,
)


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0, 0), 0, (0x257A3673, 0xCD26BE2A)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0xAB302C4D, 0x3DC9D239)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xBEDBBE6B, 0xE4C770B3)),
    ],
)
def test_philox_gives_random123s_known_answers(counter, key, answer):
    assert tuple(map(int, reference.philox(*torch.tensor([*counter, key])))) == answer


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_weights_are_dropped_independently(probability):
    """Neighbours along every axis, the four weights of one Philox block, and the next call's pattern."""
    qkv = make_qkv(256, batch=2, heads=2, dim=1)
    first, second = (
        reference.kept(describe_call(qkv), Dropout(probability, torch.tensor(seed, device=DEVICE))).double()
        for seed in (12345, 12346)
    )
    noise = 5 / (first.numel() / 2) ** 0.5
    assert first.mean().item() == pytest.approx(1 - probability, abs=noise * (probability * (1 - probability)) ** 0.5)
    shifted = [first.roll(step, axis) for axis in (2, 3) for step in (1, 8, 16)]
    for other in (*shifted, first.roll((8, 8), (2, 3)), first.flip(0), first.flip(1), second):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < noise


@pytest.mark.memcheck
@pytest.mark.parametrize("masking", [FULL, CAUSAL])
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_both_passes_use_the_pattern(backend, dim, masking):
    qkv = make_qkv(size(70, 601), size(131, 777), batch=size(1, 3), heads=size(2, 12), key_heads=size(1, 4), dim=dim)
    check_kernels(backend, qkv, masking, dropout_p=0.3)


@pytest.mark.parametrize("form", ["bool", "bias"])
def test_with_a_mask(backend, form):
    qkv = make_qkv(size(20, 300), size(70, 400), batch=2)
    check_kernels(backend, qkv, mask=in_form(form, randn(2, 1, 1, qkv[1].shape[2]) > 0), dropout_p=0.1)


def test_the_pattern_does_not_depend_on_the_config():
    forward = "{when: {pass: forward}, use: {family: portable, block_m: 16, block_n: 64, stages: 1}}"
    backward = "{use: {family: portable, block_m: 32, block_n: 16, dq_block_m: 64, dq_block_n: 32, stages: 1}}"
    with with_rules(forward, backward):
        check_kernels("portable", make_qkv(50, 70, heads=1), CAUSAL, dropout_p=0.5)


@pytest.mark.parametrize("later", TESTED_BACKENDS)
def test_the_backward_may_be_another_backends_and_come_after_other_draws(backend, later):
    qkv, dropout = make_qkv(), next_dropout(0.4)
    out = attend(describe_call(qkv, CAUSAL, dropout=Dropout(0.4))).out
    assert_counts(backend, forward=1)
    with only_backend(later):
        assert_right(out, qkv, CAUSAL, dropout=dropout)
    assert_counts(later, backward=1)


def test_the_seed_repeats_a_pattern_and_nothing_else_does(backend):
    """With equal scores and the identity for values, the output is the pattern."""
    q = torch.zeros(2, 2, 16, 64, dtype=HALF, device=DEVICE)
    identity = torch.eye(64, dtype=HALF, device=DEVICE).expand(2, 2, 64, 64)

    def draw():
        return attend(describe_call([q, identity, identity], dropout=Dropout(0.5))).out

    torch.manual_seed(7)
    first, second = draw(), draw()
    torch.manual_seed(7)
    assert torch.equal(draw(), first)
    assert first.unique().tolist() == [0, 2 / 64]
    assert len(torch.cat([first, second]).flatten(0, 2).unique(dim=0)) == 2 * 2 * 2 * 16
    assert_counts(backend, forward=3)


def test_dropping_everything_gives_zeros(backend):
    assert not any(result.any() for result in check_kernels(backend, make_qkv(), dropout_p=1.0))
