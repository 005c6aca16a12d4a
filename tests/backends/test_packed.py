"""Packed sequences, forward and backward."""

import math

import pytest
import torch

from gemsattn.core import reference
from gemsattn.core.params import Masking, Sequences
from tests.backends.checks import both_passes, check_both, check_forward, far_apart, random_dout, with_dropout
from tests.helpers import CAUSAL, DEVICE, FULL, HALF, TOP_LEFT, assert_counts, describe_call, make_qkv, size, with_rules
from tests.sequences import HEADS, ints, laid_out, make_call, make_rows, packed, random_rows, with_keys

LENS_Q = size((5, 70, 0), (5, 700, 0, 1, 128, 257, 191, 64))
LENS_K = size((66, 9, 3), (660, 90, 3, 1, 128, 513, 191, 0))
SMALL_TILES = "{use: {family: portable, block_m: 16, block_n: 32, dq_block_m: 32, dq_block_n: 16, stages: 1}}"


@pytest.mark.parametrize("masking", [FULL, CAUSAL, TOP_LEFT, Masking(left=size(7, 150), right=2), Masking(0, 0)])
def test_bands_follow_each_sequence(backend, masking):
    check_both(backend, make_call(LENS_Q, LENS_K, masking=masking))


@pytest.mark.memcheck
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_ragged_sequences(backend, dim):
    lengths = size((1, 19, 2), (1, 193, 2, 127))
    check_both(backend, make_call(lengths, lengths[::-1], masking=CAUSAL, dim=dim))


def test_many_tiles_in_a_sequence():
    with with_rules(SMALL_TILES):
        check_both("portable", make_call((33, 16, 47), (32, 70, 15), masking=CAUSAL, heads=1))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_more_tiles_than_multiprocessors(backend, dim):
    lengths = torch.randint(0, 300, (70,)).tolist()
    check_both(backend, make_call(lengths, lengths, masking=CAUSAL, heads=6, key_heads=2, dim=dim))


def test_more_sequences_than_a_warp_has_lanes(backend):
    lengths = [(b % 17 == 0) * (b % 5 + 1) for b in range(size(36, 1100))]
    check_both(backend, make_call(lengths, lengths, masking=CAUSAL, heads=1))


@pytest.mark.parametrize(("dtype", "dim", "dim_v"), [(torch.float32, 64, 64), (torch.float16, 19, 37)])
def test_float32_and_odd_head_dims(portable, dtype, dim, dim_v):
    check_both(portable, make_call(LENS_Q, LENS_K, masking=CAUSAL, dtype=dtype, dim=dim, dim_v=dim_v))


@pytest.mark.parametrize(("masking", "poison"), [(FULL, math.nan), (CAUSAL, math.nan), (CAUSAL, math.inf)])
def test_garbage_from_a_neighbour(backend, masking, poison):
    lengths = size((3, 5, 20), (3, 5, 150))
    rows = [*make_rows(lengths, lengths), random_rows(lengths, HEADS, 64)]
    expected = [
        reference.results(laid_out(rows[:3], masking=masking), packed(rows[3])[0], t) for t in (torch.float64, HALF)
    ]
    for each in rows:
        each[1].fill_(poison)
    outputs, grads, _ = both_passes(laid_out(rows[:3], masking=masking), packed(rows[3])[0])
    others = [*range(3), *range(8, sum(lengths))]
    assert reference.compare(*([t[:, :, others] for t in each] for each in ([outputs.out, *grads], *expected))) == []
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize(("lens_q", "lens_k"), [((0, 1), (2, 0)), ((20, 0, 0), (0, 0, 70))])
def test_empty_sequences(backend, lens_q, lens_k):
    assert not any(result.any() for result in check_both(backend, make_call(lens_q, lens_k, masking=CAUSAL)))


@pytest.mark.parametrize(("lens_q", "lens_k"), [((2, 1), (0, 0)), ((0, 0), (2, 1)), ((), ())])
def test_calls_without_a_score(lens_q, lens_k):
    params = make_call(lens_q or (2,), lens_k or (2,))
    if not lens_q:
        params = params._replace(query_sequences=Sequences(ints([0]), 0), key_sequences=Sequences(ints([0]), 0))
    (out, lse), grads, _ = both_passes(params, random_dout(params))
    assert not any(result.any() for result in (out, *grads))
    torch.testing.assert_close(lse, torch.full(params.q.shape[:3], math.inf, device=DEVICE))
    assert_counts(None)


def test_rows_but_no_sequence_that_has_any(backend):
    params = make_call((0, 0), (0, 0), masking=CAUSAL, margins=(1, 2))
    (out, lse), grads, _ = both_passes(params, random_dout(params))
    assert not any(result.any() for result in (out, *grads))
    assert (lse == math.inf).all()


@pytest.mark.parametrize("margins", [(0, 0), (0, 1)])
def test_one_query_each_is_not_assumed(backend, margins):
    """With the spare row there are as many rows as sequences."""
    check_both(backend, make_call((1, 0, 1), (9, 4, 30), masking=CAUSAL, heads=2, margins=margins))


@pytest.mark.parametrize("heads", size([2], [1, 4]))
@pytest.mark.parametrize("margins", [(0, 3), (3, 0), size((130, 70), (700, 300))])
def test_spare_rows_are_cleared(backend, margins, heads):
    params = make_call((5, 20), (9, 4), masking=CAUSAL, heads=heads, margins=margins)._replace(empty_lse=-math.inf)
    dout = packed(random_rows((5, 20), heads, 64), *margins)[0]
    for result, source in zip(check_both(backend, params, dout), (dout, *params.qkv), strict=True):
        assert not result[source.isnan()].any()


@pytest.mark.parametrize("masking", [FULL, CAUSAL])
def test_used_and_left_padding(backend, masking):
    leftpad = [size(65, 300), *range(len(LENS_K) - 1)]
    params = make_call(LENS_Q, LENS_K, masking=masking, leftpad=leftpad, spare=size(5, 140))
    *_, dk, dv = check_both(backend, params)
    assert not dk[params.k.isnan()].any()
    assert not dv[params.v.isnan()].any()


@pytest.mark.parametrize("max_length", [1000, 2**31 - 1])
def test_the_longest_length_may_be_overstated(backend, max_length):
    params = with_keys(make_call((5, 20), (9, 4), masking=CAUSAL), max_length=max_length)
    check_both(backend, params._replace(query_sequences=params.query_sequences._replace(max_length=max_length)))


def test_strided_offsets(backend):
    params = make_call((5, 20), (9, 4), masking=CAUSAL)
    of_q, of_k = torch.stack([params.query_sequences.offsets, params.key_sequences.offsets], 1).unbind(1)
    check_both(backend, with_keys(params, offsets=of_k)._replace(query_sequences=Sequences(of_q, 20)))


def test_the_form_of_the_log_sum_exp_and_of_delta(backend):
    lengths = (130, 3, 20)
    params = make_call(lengths, (4, 9, 2), masking=TOP_LEFT, heads=2, margins=(2, 1))
    dout = random_dout(params)
    (out, lse), _, delta = both_passes(params, dout)
    assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((1, 2, 156), torch.float32, True)
    assert delta.shape == (1, 2, (1 + 3) * 128)
    places = [*range(130), *range(256, 259), *range(384, 404)]
    torch.testing.assert_close(delta[:, :, places], (out.float() * dout).sum(3)[:, :, 2:-1], atol=1e-4, rtol=1e-5)
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("options", [{}, {"leftpad": [3] * len(LENS_K), "spare": 2}])
def test_dropout(backend, options):
    check_both(backend, with_dropout(make_call(LENS_Q, LENS_K, masking=CAUSAL, margins=(3, 0), **options)))


def test_dropout_with_few_queries(portable):
    check_both(portable, with_dropout(make_call((1, 11), (40, 20), masking=CAUSAL, heads=size(2, 3))))


def test_equal_sequences_and_heads_drop_differently(backend):
    """With equal scores and the identity for values, the output is the pattern."""
    lengths, identity = (9, 20, 1, 8), torch.eye(64, dtype=HALF, device=DEVICE)[:, None]
    rows = [[each.zero_() for each in random_rows(lengths, 2, 64)], [identity] * 4, [identity] * 4]
    out, _ = check_forward(backend, with_dropout(laid_out(rows, masking=Masking(right=64)), 0.5))
    assert len(out.flatten(0, 2).unique(dim=0)) == 2 * sum(lengths)


def test_offsets_beyond_32_bits(backend):
    check_both(backend, far_apart(make_call((2, 1), (2, 1), masking=CAUSAL), 2, "qkv"))


@pytest.mark.gpu
def test_more_sequences_than_a_grid_axis_holds(backend):
    offsets = (torch.arange(66001, device=DEVICE) % 4).cumsum(0).int()
    qkv, sequences = make_qkv(int(offsets[-1]), batch=1, heads=1, grad=False), Sequences(offsets, 3)
    check_both(backend, describe_call(qkv, CAUSAL)._replace(query_sequences=sequences, key_sequences=sequences))
