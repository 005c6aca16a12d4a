import importlib
import math

import pytest
import torch
from torch.testing import assert_close

import gemsattn
from tests.helpers import DEVICE, assert_counts

pytestmark = pytest.mark.usefixtures("portable")


@pytest.fixture
def fa3(stand_ins):
    return importlib.import_module("flash_attn_interface")


def randn(*shape):
    return torch.randn(*shape, 16, device=DEVICE, requires_grad=True)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def reference(q, k, v, softmax_scale=0.25, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0):
    """One sequence `(L, H, D)`, in float64."""
    q, k, v = (tensor.double().transpose(0, 1) for tensor in (q, k, v))
    keys = torch.arange(k.shape[1], device=DEVICE)
    diagonal = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=DEVICE)[:, None]
    left, right = (99 if side < 0 else side for side in window_size)
    visible = (keys >= diagonal - left) & (keys <= diagonal + (0 if causal else right))
    if attention_chunk:
        visible &= keys // attention_chunk == diagonal // attention_chunk
    scores = q @ k.mT * softmax_scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~visible, -math.inf)
    out = torch.where(visible, scores.softmax(-1), 0) @ v
    return out.transpose(0, 1).float(), scores.logsumexp(-1).float()


def batched(results):
    return tuple(map(torch.stack, zip(*results, strict=True)))


def assert_right(got, expected, inputs):
    assert_close(got, expected)
    dout = torch.randn_like(got[0])
    assert_close(torch.autograd.grad(got[0], inputs, dout), torch.autograd.grad(expected[0], inputs, dout))
    assert_counts("portable", forward=1, backward=1)


@pytest.mark.parametrize(
    ("len_q", "len_k", "options"),
    [
        (5, 9, {"softmax_scale": 0.4, "window_size": (2, 1), "softcap": 2.0}),
        (6, 11, {"attention_chunk": 4}),
        (11, 6, {"attention_chunk": 4, "causal": True, "window_size": (2, -1)}),
    ],
)
def test_dense(fa3, len_q, len_k, options):
    qkv = randn(2, len_q, 2), randn(2, len_k, 1), randn(2, len_k, 1)
    got = fa3.flash_attn_func(*qkv, **options, sm_margin=8, return_attn_probs=True)
    assert_right(got, batched(reference(*each, **options) for each in zip(*qkv, strict=True)), qkv)


def test_stacked_heads_keep_their_dtype_under_autocast(fa3):
    qkv = randn(1, 5, 4)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = fa3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=2)
    assert_close(out[0], reference(*qkv[0].split([2, 1, 1], 1), causal=True)[0])


@pytest.mark.parametrize(("used_q", "used_k"), [(None, None), ([2, 0, 5], [4, 1, 7])])
def test_packed_chunks(fa3, used_q, used_k):
    q, k, v = qkv = randn(11, 2), randn(16, 1), randn(16, 1)
    of_queries, of_keys, options = [0, 3, 4, 11], [0, 5, 7, 16], {"attention_chunk": 3, "causal": True}
    used = (None, None) if used_q is None else (ints(used_q), ints(used_k))
    sequences = ints(of_queries), ints(of_keys), 7, 9, *used
    got = fa3.flash_attn_varlen_func(*qkv, *sequences, **options, return_attn_probs=True)
    out, lse = torch.zeros_like(q), q.new_full((2, 11), -math.inf)
    for b in range(3):
        rows = slice(of_queries[b], of_queries[b] + used_q[b] if used_q else of_queries[b + 1])
        keys = slice(of_keys[b], of_keys[b] + used_k[b] if used_k else of_keys[b + 1])
        out[rows], lse[:, rows] = reference(q[rows], k[keys], v[keys], **options)
    assert_right(got, (out, lse), qkv)


def test_more_used_queries_than_there_are_give_nan(fa3):
    q, offsets = randn(4, 1), ints([0, 2, 4])
    assert fa3.flash_attn_varlen_func(q, q, q, offsets, offsets, 2, 2, ints([3, 1])).isnan().all()


@pytest.mark.parametrize("chunk", [0, 3])
@pytest.mark.parametrize("is_paged", [False, True])
def test_appending_to_a_cache(fa3, is_paged, chunk):
    from flash_attn.layers.rotary import apply_rotary_emb_torch

    q, k, v, k_rows, v_rows = randn(2, 2, 2), randn(2, 2, 1), randn(2, 2, 1), randn(2, 12, 1), randn(2, 12, 1)
    caches = [(rows.view(6, 4, 1, 16) if is_paged else rows).detach().flip(0) for rows in (k_rows, v_rows)]
    places = {"page_table": ints([[2, 1, 0], [5, 4, 3]])} if is_paged else {}
    places |= {"cache_batch_idx": ints([1, 0]), "cache_leftpad": ints([1, 2]), "cache_seqlens": ints([6, 9])}
    angles, options = randn(12).detach()[:, :4], {"causal": True, "attention_chunk": chunk}
    cos, sin = angles.cos(), angles.sin()
    got = fa3.flash_attn_with_kvcache(q, *caches, k, v, None, cos, sin, **places, **options, return_softmax_lse=True)
    expected = []
    for b, (start, end) in enumerate([(1, 6), (2, 9)]):
        new_q, new_k = (apply_rotary_emb_torch(x[b], cos[end : end + 2], sin[end : end + 2], True) for x in (q, k))
        keys = torch.cat((k_rows[b, start:end], new_k)), torch.cat((v_rows[b, start:end], v[b]))
        expected.append(reference(new_q, *keys, **options))
    assert_close(got, batched(expected))
    assert not got[0].requires_grad
    assert set(gemsattn.stats().kernels) == {"cache append", "portable forward"}


@pytest.mark.parametrize("length", [None, 7])
def test_packed_queries_on_pages(fa3, length):
    q, k, v, table = randn(5, 2), randn(4, 4, 1), randn(4, 4, 1), ints([[3, 0], [1, 2]])
    places = {"page_table": table, "cache_seqlens": length, "cu_seqlens_q": ints([0, 1, 5]), "max_seqlen_q": 4}
    out = fa3.flash_attn_with_kvcache(q, k, v, **places, attention_chunk=5)
    keys = (pages[table].flatten(1, 2)[:, :length] for pages in (k, v))
    expected = [reference(*each, attention_chunk=5)[0] for each in zip(q.split([1, 4]), *keys, strict=True)]
    assert_close(out, torch.cat(expected))
    assert_counts("portable", forward=1)


def test_an_empty_cache_has_a_log_sum_exp_of_minus_infinity(fa3):
    q = randn(1, 1, 1)
    assert fa3.flash_attn_with_kvcache(q, q, q, cache_seqlens=0, return_softmax_lse=True)[1].item() == -math.inf
    assert_close(fa3.flash_attn_with_kvcache(q, q, q), q)


def test_combine(fa3):
    q, k, v = randn(3, 2), randn(8, 2), randn(8, 2)
    outs, lses = batched(reference(q, *half) for half in zip(k.split(4), v.split(4), strict=True))
    given = torch.empty_like(q)[None].clone()
    out, lse = fa3.flash_attn_combine(outs[:, None], lses.mT[:, None], given)
    assert out is given
    assert_close((out[0], lse[0].T), reference(q, k, v))


def test_what_is_not_taken_raises_before_the_cache_is_written(fa3):
    q, cache, offsets = randn(1, 2, 1), torch.zeros(1, 4, 1, 16, device=DEVICE), ints([0, 2])
    with pytest.raises(NotImplementedError, match="qv"):
        fa3.flash_attn_func(q, q, q, qv=q)
    with pytest.raises(NotImplementedError, match="seqused_q"):
        fa3.flash_attn_varlen_func(q, q, q, None, None, None, None, ints([1]))
    for name in ("qv", "cu_seqlens_k_new", "rotary_seqlens", "cu_seqlens_q"):
        with pytest.raises(NotImplementedError, match=name):
            fa3.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=0, **{name: offsets})
    with pytest.raises(ValueError, match="attention_chunk"):
        fa3.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=0, attention_chunk=-1)
    assert not cache.any()
