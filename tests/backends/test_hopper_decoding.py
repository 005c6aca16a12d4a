"""The Gluon kernel that decodes for many heads on each key, as latent attention has."""

import pytest
import torch

from gemsattn.core.params import Masking
from gemsattn.ops.forward import forward
from tests.backends.checks import assert_outputs, check_forward, fences
from tests.helpers import CAUSAL, HALF, assert_counts, needs_hopper, randn, size, with_rules
from tests.sequences import make_call, scored, slopes
from tests.watching import launched

pytestmark = needs_hopper
LENS_K = (size(200, 3000), 9)


def decoding_rule(block_n=64):
    use = f"family: hopper, block_m: 64, block_n: {block_n}, stages: 2, pack_heads: true, split_below: 1"
    return with_rules(f"{{when: {{pass: forward}}, use: {{{use}}}}}")


def latent_call(lens_q, lens_k=LENS_K, keys="paged", heads=16, **options):
    params = make_call(lens_q, lens_k, keys, CAUSAL, heads=heads, dim=576, dim_v=8, **options)
    return params._replace(v=params.k[..., :512])


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("len_q", "heads", "page_size", "num_splits"),
    [(1, 16, 64, 1), (4, 20, 3, 2), (2, size(66, 128), 128, 0), *size([], [(3, 128, 16, 7), (1, 64, 1, 200)])],
)
def test_latent_attention_reads_its_cache_once(len_q, heads, page_size, num_splits):
    params = latent_call((len_q,) * 2, heads=heads, page_size=page_size)._replace(num_splits=num_splits)
    with decoding_rule(), launched() as launches:
        check_forward("hopper", params)
    _, _, values, *_ = launches[0].args
    assert values is None


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("keys", "lens_q"), [("dense", (3, 3)), ("cached", (1, 1)), ("packed", (2, 19)), ("paged", (1, 2, 19))]
)
def test_latent_attention_in_other_layouts(keys, lens_q):
    options = {"leftpad": [5, 70], "batch_index": [2, 0]} if keys == "cached" else {}
    lens_k = (LENS_K[0],) * 2 if keys == "dense" else (*LENS_K, 30)[: len(lens_q)]
    params = latent_call(lens_q, lens_k, keys, heads=8, dtype=torch.float16, **options)
    with decoding_rule(), fences():
        assert_outputs(forward(params), params)
    assert_counts("hopper", forward=2 if keys == "paged" else 1)  # decodings beside a prefill get a pass of their own


@pytest.mark.parametrize("num_splits", [1, 3])
def test_the_follower_rescales_when_a_maximum_rises(num_splits):
    params = latent_call((1, 1), keys="cached")._replace(num_splits=num_splits)
    params.k[0, 0, 70::50, 512:] = 8 * params.q[0, 0, 0, 512:]
    with decoding_rule():
        check_forward("hopper", params)


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "dim_v", "block_n"), [(40, 40, 128), (96, 88, 64), (192, 256, 64), (320, 392, 32)])
def test_head_dims(dim, dim_v, block_n):
    params = make_call((5, 5), LENS_K, "paged", CAUSAL, heads=14, key_heads=2, dim=dim, dim_v=dim_v, page_size=128)
    with decoding_rule(block_n):
        check_forward("hopper", params._replace(num_splits=size(1 + (dim > 128), 0)))


@pytest.mark.parametrize("num_splits", [1, 2])
def test_a_window_with_softcap_alibi_and_sinks(num_splits):
    params = make_call((9, 9), LENS_K, "cached", Masking(left=150, right=0), heads=8)._replace(num_splits=num_splits)
    with decoding_rule():
        check_forward("hopper", scored(params, softcap=20.0, alibi_slopes=slopes(8), sinks=randn(8, dtype=HALF)))


@pytest.mark.gpu
def test_the_shipped_table_takes_latent_attention_and_repeats_its_bits():
    params = latent_call((1,) * 6, [1500, 700, 100, 64, 3, 333], heads=128, page_size=64)
    first, _ = check_forward("hopper", params)
    assert all(torch.equal(forward(params).out, first) for _ in range(30))
    assert_counts("hopper", forward=30)
