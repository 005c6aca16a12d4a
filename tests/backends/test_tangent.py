"""The tangent pass, against the float64 oracle. `tests/api/test_forward_mode.py` draws combinations of features."""

import math

import pytest
import torch

from gemsattn.core.params import Masking
from gemsattn.ops.attend import attend
from tests.backends.checks import with_dropout
from tests.backends.tangents import check_tangents, inputs_of, random_tangents, with_tangents
from tests.helpers import CAUSAL, DEVICE, additive, assert_counts, describe_call, make_qkv, randn, size, with_rules
from tests.sequences import ints, make_call, scored, with_keys

LEN_Q, LEN_K = size((20, 70), (333, 701))
SMALL_TILES = "{when: {pass: tangent}, use: {family: portable, block_m: 16, block_n: 16, stages: 1}}"


def dense_call(masking=CAUSAL, mask=None, **options):
    options = {"key_heads": 1, "dim": size(16, 64), **options}
    return describe_call(make_qkv(LEN_Q, LEN_K, grad=False, **options), masking, mask=mask)


def with_bias_and_sinks(params):
    return scored(params, bias=randn(1, 2, *params.longest), sinks=randn(2, dtype=torch.float32))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_one_tangent_alone(backend, name):
    params = with_bias_and_sinks(dense_call(dim=64))
    check_tangents(params, random_tangents(inputs_of(params), [name]))
    assert_counts(backend, forward=1, tangent=1)


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "dim_v", "dtype"), [(36, 20, torch.float16), (7, 72, torch.float32)])
def test_ragged_shapes(dim, dim_v, dtype):
    with with_rules(SMALL_TILES):
        check_tangents(with_dropout(dense_call(Masking(30, 5), dim=dim, dim_v=dim_v, dtype=dtype)))


def test_a_bias_has_a_tangent_also_in_blocks_where_it_is_zero():
    keys = torch.arange(LEN_K, device=DEVICE)
    bias = additive((keys < LEN_K // 2).expand(1, 1, LEN_Q, -1))
    tangent = randn(*bias.shape).masked_fill(bias.isinf(), 0)
    with with_rules(SMALL_TILES):
        assert check_tangents(dense_call(Masking(), bias), {"bias": tangent})[1].any()


@pytest.mark.parametrize("shape", [(1, 1, 1, LEN_K), (1, 2, LEN_Q, 1)])
def test_the_tangent_of_a_bias_that_broadcasts(portable, shape):
    check_tangents(dense_call(mask=randn(*shape, dtype=torch.float32)))


def test_the_padding_of_a_tangent_is_not_read_as_a_number(portable):
    bias, tangent = (randn(1, 1, LEN_Q, LEN_K + 16 - LEN_K % 16) for _ in range(2))
    tangent[..., LEN_K:] = math.nan
    check_tangents(dense_call(mask=bias[..., :LEN_K]), {"bias": tangent[..., :LEN_K]})


@pytest.mark.parametrize("fill", [None, -math.inf, torch.finfo(torch.bfloat16).min])
def test_rows_that_see_nothing(portable, fill):
    visible = randn(1, 1, LEN_Q, LEN_K) > 0
    visible[:, :, :3] = False
    params = dense_call(Masking(), visible if fill is None else additive(visible, fill))
    _, tout, tlse = check_tangents(params)
    assert tout[:, :, :3].any() == tlse[:, :, :3].any() == (fill is not None and math.isfinite(fill))


def test_what_the_tangents_of_the_scores_share_cancels(portable):
    q, k, v = make_qkv(LEN_Q, 1, grad=False)
    _, tout, _ = check_tangents(describe_call([q, k, v]), {"k": 100 * randn(*k.shape)})
    assert tout.abs().max() < 1e-4


@pytest.mark.parametrize("sharpness", [0.01, 8, -1])
def test_flat_and_sharp_weights(portable, sharpness):
    params = dense_call()
    check_tangents(scored(params, scale=params.scoring.scale * sharpness))


def test_tensors_that_the_kernel_cannot_read_in_place(portable):
    params = dense_call()
    check_tangents(params._replace(**{name: getattr(params, name).mT.contiguous().mT for name in "qkv"}))


@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_call_without_keys(portable, has_sinks):
    q, k, v = make_qkv(3, 0, grad=False)
    primals = {"q": q, "sinks": randn(2, dtype=torch.float32)}
    tangents = random_tangents(primals, ["q", "sinks"][: 1 + has_sinks])
    params = describe_call([q, k, v])
    _, tout, tlse = with_tangents(
        lambda x: attend(scored(params, sinks=x["sinks"])._replace(q=x["q"])), primals, tangents
    )
    assert not tout.any()
    assert torch.equal(tlse, tangents.get("sinks", tlse.new_zeros(2))[:, None].expand_as(tlse))


@pytest.mark.memcheck
def test_a_malformed_sequence_gets_nan_and_leaves_the_others(portable):
    params = make_call([5, 6], [7, 9], "cached", dim=16)
    params = with_keys(params, used=ints([7, 10**6]))
    primals = {"q": params.q}
    _, tout, tlse = with_tangents(lambda x: attend(params._replace(**x)), primals, random_tangents(primals, "q"))
    for tangent in (tout, tlse):
        assert tangent[:, :, :5].isfinite().all()
        assert tangent[:, :, 5:].isnan().all()
