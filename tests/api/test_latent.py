"""Multi-head latent attention: head dim 576, and values that are a view of the keys' first columns."""

import functools

import pytest
import torch

import gemsattn
from gemsattn import fmha
from gemsattn.core import reference
from gemsattn.ops import prepared
from gemsattn.ops.plan import Planner
from tests.api.entry_points import assert_ran
from tests.helpers import CAUSAL, DEVICE, assert_right, describe_call, make_qkv, randn, sdpa, size
from tests.sequences import ints

pytestmark = pytest.mark.usefixtures("portable")

DIM, DIM_V = 48, 32  # whatever does not depend on the widths is tested on these


@pytest.fixture
def planned(monkeypatch):
    """Lists for each forward that is planned whether it is latent."""
    seen, choose = [], Planner.choose

    def watched(planner, params, direction, *args):
        if direction == "forward":
            seen.append(params.is_latent)
        return choose(planner, params, direction, *args)

    monkeypatch.setattr(Planner, "choose", watched)
    prepared.forget()
    return seen


def latent_qkv(len_q=1, len_k=5, dim=DIM, dim_v=DIM_V):
    q, k, _ = make_qkv(len_q, len_k, batch=1, key_heads=1, dim=dim, grad=False)
    return q, k, k[..., :dim_v]


def tokens_first(function):
    return lambda *qkv: function(*[tensor.transpose(1, 2) for tensor in qkv]).transpose(1, 2)


def hooked(q, k, v):
    with gemsattn.enable(strict=True):
        return sdpa(q, k, v, enable_gqa=True)


def varlen(q, k, v):
    return gemsattn.flash_attn_varlen_func(q[0], k[0], v[0], ints([0, 1]), ints([0, 5]), 1, 5)[None]


ENTRY_POINTS = {
    "enable": hooked,
    "sdpa": lambda *qkv: gemsattn.scaled_dot_product_attention(*qkv, enable_gqa=True),
    "broadcast": lambda *qkv: gemsattn.scaled_dot_product_attention(*[tensor[0] for tensor in qkv])[None],
    "flex": lambda *qkv: gemsattn.flex_attention(*qkv, enable_gqa=True),
    "attention": tokens_first(gemsattn.attention),
    "flash": tokens_first(gemsattn.flash_attn_func),
    "varlen": tokens_first(varlen),
    "kvcache": tokens_first(gemsattn.flash_attn_with_kvcache),
    "mha": tokens_first(lambda *qkv: gemsattn.mha_fwd_kvcache(*qkv, out=torch.empty_like(qkv[0][..., :DIM_V]))[0]),
    "fmha": tokens_first(fmha.memory_efficient_attention),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_view_of_the_keys_is_latent_and_the_same_layout_elsewhere_is_not(planned, name):
    (q, k, v), (_, _, elsewhere) = latent_qkv(), latent_qkv()
    ENTRY_POINTS[name](q, k, v)  # a process's first call loads the tables, which changes every key
    prepared.forget()
    planned.clear()
    for values in (v, elsewhere, v):
        assert_right(ENTRY_POINTS[name](q, k, values), (q, k, values))
    assert planned == [True, False]
    assert_ran("portable forward")


def test_forward_and_backward_at_head_dim_576(planned):
    qkv = [tensor.requires_grad_() for tensor in map(torch.detach, latent_qkv(size(17, 150), size(18, 333), 576, 512))]
    assert_right(tokens_first(functools.partial(gemsattn.attention, causal=True))(*qkv), qkv, CAUSAL)
    assert planned == [True]
    assert_ran("portable forward", "portable backward")


def test_the_limits_of_the_head_dims():
    with pytest.raises(NotImplementedError, match="q has head dim 584; accepted are 1 to 576"):
        gemsattn.attention(*[randn(1, 1, 1, dim) for dim in (584, 584, 512)])
    with pytest.raises(NotImplementedError, match="v has head dim 576; accepted are 1 to 512"):
        gemsattn.attention(*[randn(1, 1, 1, 576)] * 3)


def assert_decoded(out, q, keys, values):
    params = describe_call([tensor.transpose(1, 2) for tensor in (q, keys, values)])
    assert reference.faults([out.transpose(1, 2)], params) == []
    assert_ran("cache append", "portable forward")


def test_an_append_with_rope_at_head_dim_576():
    q, k, v, k_cache, v_cache = (
        randn(1, *shape) for shape in [(1, 2, 576), (1, 1, 576), (1, 1, 512), (4, 1, 576), (4, 1, 512)]
    )
    cos, sin = torch.zeros(4, 288, device=DEVICE), torch.ones(4, 288, device=DEVICE)  # a quarter turn rounds nothing
    out = gemsattn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, 3, rotary_interleaved=False)
    q, k = (torch.cat((-x[..., 288:], x[..., :288]), -1) for x in (q, k))
    torch.testing.assert_close((k_cache[:, 3:], v_cache[:, 3:]), (k, v), rtol=0, atol=0)
    assert_decoded(out, q, k_cache, v_cache)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_append_to_latent_pages(planned, is_compiled):
    q, k, pages, table, lengths = (
        randn(1, 1, 2, DIM),
        randn(1, 2, 1, DIM),
        randn(3, 2, 1, DIM),
        ints([[2, 0]]),
        ints([1]),
    )
    expected = pages.clone()
    expected[2, 1], expected[0, 0] = k[0]

    def step(pages, k):
        views = pages, pages[..., :DIM_V], k, k[..., :DIM_V]
        return gemsattn.flash_attn_with_kvcache(q, *views, cache_seqlens=lengths, block_table=table)

    out = (torch.compile(step, fullgraph=True, backend="aot_eager") if is_compiled else step)(pages, k)
    assert torch.equal(pages, expected)
    keys = expected[[2, 0]].view(1, 4, 1, DIM)[:, :3]
    assert_decoded(out, q, keys, keys[..., :DIM_V])
    assert planned == [True]


def test_an_fp8_latent_cache_is_written_from_k_alone():
    """Stored through both views, its first columns would be divided by whichever descale came last."""
    q, k, cache = randn(1, 1, 2, DIM), randn(1, 1, 1, DIM), randn(1, 1, 1, DIM, dtype=torch.float8_e4m3fn)
    descales = {
        name: torch.full((1, 1), each, device=DEVICE) for name, each in [("k_descale", 0.5), ("v_descale", 2.0)]
    }
    gemsattn.flash_attn_with_kvcache(q, cache, cache[..., :DIM_V], k, k[..., :DIM_V], cache_seqlens=0, **descales)
    assert torch.equal(cache.float(), (2 * k).to(cache.dtype).float())
    assert_ran("cache append", "portable forward")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda v: {"v": v.clone()}, "so v must be the same view of k"),
        (lambda v: {"v": None}, "so v must be the same view of k"),
        (lambda v: dict.fromkeys(("rotary_cos", "rotary_sin"), randn(4, 8)), "rotary_cos would rotate the values"),
    ],
)
def test_an_ambiguous_append_to_a_latent_cache_is_refused(change, message):
    k, cache = randn(1, 1, 1, DIM), torch.zeros_like(randn(1, 4, 1, DIM))
    given = {"k": k, "v": k[..., :DIM_V], "cache_seqlens": 0}
    with pytest.raises(ValueError, match=message):
        gemsattn.flash_attn_with_kvcache(k, cache, cache[..., :DIM_V], **given | change(given["v"]))
    assert not cache.any()
    assert_ran()
