"""All-fp8 inputs, and an fp8 cache under 16-bit queries."""

import pytest
import torch

from gemsattn.backends.helpers.tiles import Rows
from gemsattn.backends.hopper.transpose_values import transpose_values
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8, Masking
from gemsattn.ops.forward import forward
from tests.backends.checks import check_forward
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    HALF,
    assert_counts,
    describe_call,
    in_form,
    make_qkv,
    randn,
    size,
    without_ampere,
)
from tests.sequences import descales, make_call, scored, slopes

LENS_K = size((70, 9), (1500, 9))
LENGTHS = size((20, 70), (333, 700))


def descaled(params):
    return scored(params, descales=descales(params))


def all_float8(masking=CAUSAL, lengths=LENGTHS, dim=128, **options):
    options = {"batch": 2, "heads": size(2, 4), "key_heads": 2} | options
    return descaled(describe_call(make_qkv(*lengths, dim=dim, dtype=FLOAT8, grad=False, **options), masking))


def float8_cache(keys="cached", len_q=2, **options):
    options = {"heads": size(2, 4), "key_heads": 2, "key_dtype": FLOAT8} | options
    return descaled(make_call((len_q,) * 2, LENS_K, keys, CAUSAL, **options))


def with_descales(params, change):
    return scored(params, descales=tuple(change(*params.scoring.descales)))


CHANGES = {
    "none": lambda q, k, v: (None, None, None),
    "only k": lambda q, k, v: (None, k, None),
    "zero": lambda q, k, v: (q, k.tril(), v.triu()),
    "negative": lambda q, k, v: (-q, k - 2 * k.tril(), -v),
    "far from one": lambda q, k, v: (q * 1e-12, k * 1e12, v * 1e20),
    "large": lambda q, k, v: (q * 3, k * 3, v),
    "huge": lambda q, k, v: (q * 1e6, k * 1e6, v),
    "strided": lambda q, k, v: (q.T.contiguous().T, k[:1].expand(2, 2), v[:, :1].expand(2, 2)),
}


@pytest.mark.parametrize("masking", [FULL, CAUSAL, Masking(left=size(9, 200), right=0)])
@without_ampere
def test_all_float8(backend, masking):
    assert check_forward(backend, all_float8(masking)).out.dtype == torch.bfloat16


@pytest.mark.memcheck
@pytest.mark.parametrize("lengths", size([(1, 1), (30, 17)], [(1, 1), (130, 17), (17, 129)]))
@without_ampere
def test_ragged_lengths(backend, lengths):
    check_forward(backend, all_float8(lengths=lengths, heads=4))


@pytest.mark.parametrize(("dim", "dim_v"), [(48, 64), (112, 80)])
@without_ampere
def test_head_dims(backend, dim, dim_v):
    check_forward(backend, all_float8(dim=dim, dim_v=dim_v, batch=size(1, 2)))


@pytest.mark.parametrize("change", CHANGES)
@without_ampere
def test_any_descales_of_all_float8(backend, change):
    check_forward(backend, with_descales(all_float8(lengths=size((9, 20), LENGTHS)), CHANGES[change]))


@without_ampere
def test_small_weights_do_not_vanish(backend):
    """One key outweighs each other one 2000 times, which is beyond e4m3 unless the weights are scaled up."""
    params = scored(all_float8(FULL, size((3, 300), (200, 2000)), batch=1, heads=1, key_heads=1), scale=1.0)
    q, k, v = (torch.zeros(tensor.shape, device=DEVICE) for tensor in params.qkv)
    q[..., 0], k[:, :, 0, 0], v[:, :, 1:] = 1, 7.5, 1
    params = params._replace(q=q.to(FLOAT8), k=k.to(FLOAT8), v=v.to(FLOAT8))
    params = with_descales(params, lambda *each: map(torch.ones_like, each))
    # All weights round alike, so the error is whatever half a step of e4m3 allows.
    torch.testing.assert_close(forward(params).out.double(), reference.attention(params).out, atol=0, rtol=2**-4)
    assert_counts(backend, forward=1)


@without_ampere
def test_a_maximum_that_keeps_growing(backend):
    """A row_max that lags behind it must not push the weights beyond e4m3."""
    params = all_float8(FULL, size((9, 200), (200, 1000)), batch=1, heads=1, key_heads=1)
    q, k = params.q.float(), params.k.float()
    q[..., 0], k[..., 0] = 8, torch.linspace(-20, 20, k.shape[2])
    check_forward(backend, params._replace(q=q.to(FLOAT8), k=k.to(FLOAT8)))


def test_descales_come_before_softcap_and_alibi(portable):
    check_forward(portable, scored(all_float8(), softcap=1.5, alibi_slopes=slopes(size(2, 4))))


@pytest.mark.parametrize("form", ["bool", "bias"])
def test_all_float8_with_a_mask(portable, form):
    mask = in_form(form, randn(2, 1, *LENGTHS) > 0, torch.float32)
    check_forward(portable, all_float8(FULL).with_dense_mask(mask))


def test_all_float8_packed_with_odd_head_dims(portable):
    params = make_call((20, 0, 3), (9, 4, 70), masking=CAUSAL, dtype=FLOAT8, dim=19, dim_v=37, margins=(1, 2))
    check_forward(portable, descaled(params))


@pytest.mark.parametrize("dtype", [HALF, torch.float16, FLOAT8])
@pytest.mark.parametrize("keys", ["cached", "paged"])
def test_a_float8_cache(portable, keys, dtype):
    out, _ = check_forward(portable, float8_cache(keys, dtype=dtype)._replace(num_splits=2))
    assert out.dtype == (HALF if dtype == FLOAT8 else dtype)


@pytest.mark.parametrize("dim", size([18], [32, 64, 128, 256]))
@pytest.mark.parametrize("len_q", [1, 16, size(20, 200)])
def test_every_height_of_tile_on_a_float8_cache(portable, len_q, dim):
    check_forward(portable, float8_cache("paged", len_q, dim=dim))


def test_descales_belong_to_the_sequence_not_to_its_entry(portable):
    check_forward(portable, float8_cache(batch_index=[2, 0], leftpad=[3, 70]))


@pytest.mark.parametrize("change", CHANGES)
def test_any_descales_of_a_cache(portable, change):
    check_forward(portable, with_descales(float8_cache(len_q=1)._replace(num_splits=2), CHANGES[change]))


@pytest.mark.parametrize("exponent", [-60, -20, 20, 60])
def test_bfloat16_queries_keep_their_range(portable, exponent):
    params = float8_cache(len_q=1)._replace(num_splits=2)
    params = with_descales(params, lambda q, k, v: (q, k * 2.0**-exponent, v))
    check_forward(portable, params._replace(q=params.q * 2.0**exponent))


def test_a_huge_query_leaves_the_others_of_its_tile_alone(portable):
    params = float8_cache(heads=4)._replace(num_splits=2)
    params.q[:, 0, 0] *= 2.0**50
    check_forward(portable, params)


def test_every_finite_value_is_read_exactly(portable):
    values = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(FLOAT8).float().nan_to_num(0)
    params = make_call((1, 1), (1, 1), "cached", CAUSAL, heads=2, key_heads=2, key_dtype=FLOAT8)
    params.v[:, :, 0] = values.view(2, 2, 64).to(FLOAT8)
    out, _ = check_forward(portable, with_descales(descaled(params), CHANGES["none"]))
    assert torch.equal(out.flatten().float(), values)


@pytest.mark.no_gpu
def test_transposed_values_are_in_the_order_of_a_threads_weights():
    v = randn(2, 20, 3, 48, dtype=FLOAT8).transpose(1, 2)
    copy, counter = torch.full((2, 3, 48, 32), 255, dtype=torch.uint8).view(FLOAT8), torch.ones(1, dtype=torch.int32)
    transpose_values[2 * 3,](Rows(v, *v.stride()[:3]), copy, counter, 3, 20, 48, 32)
    order = [start + 2 * thread + column for start in (0, 16) for thread in range(4) for column in (0, 1, 8, 9)]
    assert torch.equal(copy.float(), torch.nn.functional.pad(v.float().mT, (0, 12))[..., order])
    assert counter.item() == 0
