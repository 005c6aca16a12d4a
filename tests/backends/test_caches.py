"""Keys in a cache or in pages. Every slot that holds no key holds NaN, and every spare table entry junk."""

import math

import pytest
import torch

import gemsattn
from gemsattn.core.params import Masking, Sequences
from gemsattn.ops.forward import forward
from tests.backends.checks import assert_outputs, check_both, check_forward, far_apart, fences
from tests.helpers import CAUSAL, FULL, ON_HOPPER, assert_counts, size
from tests.sequences import JUNK_PAGE, ints, laid_out, make_call, make_rows, with_keys

LENS_K = size((70, 1, 33), (777, 1, 256))
DECODING, PREFILL = (2,) * 3, (size(20, 200),) * 3
LEFTPAD = size([3, 66, 0], [3, 260, 0])
both_phases = pytest.mark.parametrize("lens_q", [DECODING, PREFILL], ids=["decoding", "prefill"])
both_layouts = pytest.mark.parametrize("keys", ["cached", "paged"])


@both_phases
@both_layouts
@pytest.mark.parametrize("masking", [FULL, CAUSAL])
def test_garbage_past_the_length(backend, masking, keys, lens_q):
    check_forward(backend, make_call(lens_q, LENS_K, keys, masking))


@pytest.mark.memcheck
@both_layouts
def test_left_padding_and_a_batch_index(backend, keys):
    check_forward(backend, make_call(PREFILL, LENS_K, keys, CAUSAL, leftpad=LEFTPAD, batch_index=[4, 0, 2]))


@both_layouts
def test_index_tensors_may_be_strided(backend, keys):
    params = make_call(PREFILL, LENS_K, keys, CAUSAL, leftpad=LEFTPAD, batch_index=[4, 0, 2])
    given = {name: value for name, value in params.key_sequences._asdict().items() if torch.is_tensor(value)}
    strided = {name: torch.stack([value, value * 0 - 1], -1)[..., 0] for name, value in given.items()}
    check_forward(backend, with_keys(params, **strided))


@both_layouts
def test_sequences_may_share_an_entry(backend, keys):
    params = make_call(PREFILL, LENS_K, keys, CAUSAL, leftpad=[0, 0, 0], batch_index=[1, 0, 2])
    check_forward(backend, with_keys(params, batch_index=ints([1, 1, 1]), leftpad=ints([5, 0, 20])))


@both_phases
@both_layouts
@pytest.mark.parametrize("left", size([21], [0, 21, 300]))
def test_garbage_behind_the_window(backend, left, keys, lens_q):
    """A server may have given those pages away."""
    lens_k = size((150, 50, 3), (1000, 650, 3))
    rows = make_rows(lens_q, lens_k)
    unseen = [max(0, len_k - len_q - left) for len_q, len_k in zip(lens_q, lens_k, strict=True)]
    for k, v, count in zip(*rows[1:], unseen, strict=True):
        k[:count] = v[:count] = math.nan
    params = laid_out(rows, keys, Masking(left, 0))
    if keys == "paged":
        for pages, count in zip(params.key_sequences.block_table, unseen, strict=True):
            pages[: count // 16] = JUNK_PAGE
    check_forward(backend, params)


@both_phases
@pytest.mark.parametrize("page_size", [1, 5, 16, 256])
def test_page_sizes_with_left_padding(backend, page_size, lens_q):
    lens_k = size((70, 5), (1100, 5))
    params = make_call(lens_q[:2], lens_k, "paged", CAUSAL, page_size=page_size, leftpad=[7, 254], batch_index=[0, 1])
    check_forward(backend, params)


@pytest.mark.gpu
@both_phases
@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
def test_pages_at_head_dim_128(backend, page_size, lens_q):
    check_forward(
        backend, make_call(lens_q, LENS_K, "paged", CAUSAL, heads=8, key_heads=2, dim=128, page_size=page_size)
    )


@both_phases
@pytest.mark.parametrize("axis", size([1], [0, 1, 3]))
def test_keys_and_values_in_one_pool(backend, axis, lens_q):
    params = make_call(lens_q, LENS_K, "paged", CAUSAL, heads=2, key_heads=2)
    k, v = torch.stack([params.k, params.v], axis).unbind(axis)
    check_forward(backend, params._replace(k=k, v=v))


def test_a_cache_without_lengths_is_full(backend):
    params = make_call(PREFILL, (40,) * 3, "cached", CAUSAL, spare=0)
    check_forward(backend, params._replace(q=params.q[:2], key_sequences=Sequences()))


def test_offsets_give_the_lengths_of_paged_sequences(backend):
    params = make_call(size((20, 1, 5), (200, 1, 5)), LENS_K, "paged", CAUSAL)
    check_forward(
        backend, with_keys(params, used=None, offsets=ints([0, *LENS_K]).cumsum(0).int(), max_length=max(LENS_K))
    )


def test_used_overrides_the_offsets_of_paged_sequences(backend):
    """FlashAttention demands offsets but then ignores them, so servers pass zeros."""
    params = make_call(size((20, 1, 5), (200, 1, 5)), LENS_K, "paged", CAUSAL)
    check_forward(backend, with_keys(params, offsets=ints([0] * 4), max_length=max(LENS_K)))


MIXED = size(((1, 17, 0, 16), (70, 70, 5, 30)), ((1, 17, 0, 16, 400, 2), (1700, 17, 5, 300, 900, 0)))


@pytest.mark.parametrize("keys", ["cached", pytest.param("paged", marks=pytest.mark.memcheck)])
def test_prefill_and_decoding_in_one_batch(backend, keys):
    check_forward(backend, make_call(*MIXED, keys, CAUSAL, margins=(2, 3)))


@pytest.mark.parametrize("num_splits", [0, 3])
def test_a_mixed_batch_under_the_shipped_tables(num_splits):
    params = make_call(*MIXED, "paged", CAUSAL, heads=size(1, 8), margins=(2, 3))._replace(num_splits=num_splits)
    with fences():
        outputs = forward(params)
    assert_outputs(outputs, params)
    kernels = gemsattn.stats().kernels
    assert sum(kernels.values()) == 2
    assert set(kernels) <= ({"portable forward", "hopper forward"} if ON_HOPPER else {"portable forward"})


def test_the_backward_of_a_cache_is_zero_outside_its_sequences(portable):
    params = make_call(PREFILL, LENS_K, "cached", CAUSAL, leftpad=LEFTPAD)
    k, v = (torch.cat([cache, cache[:1] * math.nan]) for cache in params[1:3])
    *_, dk, dv = check_both(portable, params._replace(k=k, v=v))
    assert not dk[k.isnan()].any()
    assert not dv[v.isnan()].any()


@pytest.mark.parametrize("lens_q", size([DECODING], [DECODING, PREFILL]))
@both_layouts
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(backend, axis, keys, lens_q):
    params = far_apart(make_call(lens_q, (3, 3, 3), "cached", CAUSAL, heads=3, key_heads=3, spare=0), axis)
    if keys == "paged":
        params = with_keys(params, block_table=ints([[2, 0], [1, 2], [0, 1]]), used=ints([4, 6, 2]))
    check_forward(backend, params)


def test_a_cache_without_capacity():
    params = make_call(DECODING, (0, 0, 0), "cached", spare=0)
    assert_outputs(forward(params), params)
    assert_counts(None)
