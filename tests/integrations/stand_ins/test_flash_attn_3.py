import importlib
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import gemsattn
from gemsattn.ops import prepared
from tests.api.entry_points import watch_forward
from tests.helpers import DEVICE, HALF, assert_counts

pytestmark = pytest.mark.usefixtures("portable")


@pytest.fixture
def fa3(stand_ins):
    return importlib.import_module("flash_attn_interface")


def randn(*shape):
    return torch.randn(*shape, 16, device=DEVICE, requires_grad=True)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def reference(q, k, v, softmax_scale=0.25, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0, qv=None):
    """One sequence `(L, H, D)`, in float64."""
    q, k, v = (tensor.double().transpose(0, 1) for tensor in (q, k, v))
    keys = torch.arange(k.shape[1], device=DEVICE)
    diagonal = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=DEVICE)[:, None]
    left, right = (99 if side < 0 else side for side in window_size)
    visible = (keys >= diagonal - left) & (keys <= diagonal + (0 if causal else right))
    if attention_chunk:
        visible &= keys // attention_chunk == diagonal // attention_chunk
    scores = (q @ k.mT + (0 if qv is None else qv.double().transpose(0, 1) @ v.mT)) * softmax_scale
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


@pytest.mark.parametrize("used_k", [None, [5, 3]])
def test_used_queries_of_a_batch(fa3, used_k):
    q, k, v = qkv = randn(2, 4, 2), randn(2, 6, 1), randn(2, 6, 1)
    used = {"seqused_q": ints([3, 1]), "seqused_k": used_k and ints(used_k)}
    got = fa3.flash_attn_varlen_func(*qkv, None, None, None, None, **used, causal=True, return_attn_probs=True)
    out, lse = torch.zeros_like(q), q.new_full((2, 2, 4), -math.inf)
    for b, (rows, keys) in enumerate(zip([3, 1], used_k or [6, 6], strict=True)):
        out[b, :rows], lse[b, :, :rows] = reference(q[b, :rows], k[b, :keys], v[b, :keys], causal=True)
    assert_right(got, (out, lse), qkv)
    with pytest.raises(ValueError, match="q has rank 3"):
        fa3.flash_attn_varlen_func(q[0], k, v, None, None, None, None, **used)


def test_more_used_queries_than_there_are_give_nan(fa3):
    q, offsets = randn(4, 1), ints([0, 2, 4])
    assert fa3.flash_attn_varlen_func(q, q, q, offsets, offsets, 2, 2, ints([3, 1])).isnan().all()


def test_rope_at_given_positions_is_refused_under_batch_invariant(fa3):
    q, k, v, k_cache, v_cache = (randn(1, length, 1).detach() for length in (2, 2, 2, 12, 12))
    angles, before = randn(12).detach()[:, :4], k_cache.clone()
    lengths = {"cache_seqlens": ints([6]), "rotary_seqlens": ints([3])}
    with gemsattn.batch_invariant(), pytest.raises(NotImplementedError, match="batch_invariant is on, and RoPE"):
        fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, None, angles.cos(), angles.sin(), **lengths)
    assert torch.equal(k_cache, before)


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
    assert gemsattn.stats().kernels == {"cache append": 1, "portable forward": 1}


def packed(sequences):
    """Returns the rows and their offsets, with a row before them and one after them that belong to no sequence."""
    spare, offsets = sequences[0][:1], ints([1, *map(len, sequences)]).cumsum(0).int()
    return torch.cat((spare, *sequences, spare)), offsets


@pytest.mark.parametrize(
    ("queries", "tokens", "starts", "is_paged", "options"),
    [
        ([1, 3, 2], [1, 3, 0], None, True, {"causal": True}),
        ([1, 3, 2], [2, 0, 4], [0, 7, 3], False, {}),
        ([1, 3, 2], 2, None, False, {"attention_chunk": 3}),
        (2, [2, 1, 3], None, True, {"window_size": (4, 1), "rotary_interleaved": False}),
        (2, 2, [0, 7, 3], True, {"causal": True}),
    ],
)
def test_packed_appends_and_rotary_seqlens(fa3, monkeypatch, queries, tokens, starts, is_paged, options):
    """A list of lengths stands for packed sequences, and one length for a batch."""
    from flash_attn.layers.rotary import apply_rotary_emb_torch

    monkeypatch.setenv("GEMSATTN_CHECK", "1")
    of_q, of_k = (each if isinstance(each, list) else [each] * 3 for each in (queries, tokens))
    qs, ks, vs = [randn(n, 2) for n in of_q], [randn(n, 1) for n in of_k], [randn(n, 1) for n in of_k]
    q, cu_seqlens_q = packed(qs) if of_q is queries else (torch.stack(qs), None)
    (k, cu_seqlens_k_new), (v, _) = (packed(x) if of_k is tokens else (torch.stack(x), None) for x in (ks, vs))
    rows, lengths, angles = randn(2, 3, 12, 1).detach(), [6, 0, 3], randn(12).detach()[:, :4]
    caches = rows.view(2, 9, 4, 1, 16).flip(1) if is_paged else rows.clone()
    given = {"page_table": ints([[2, 1, 0], [5, 4, 3], [8, 7, 6]]), "cache_batch_idx": ints([2, 1, 0])}
    given = (given if is_paged else {}) | {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k_new": cu_seqlens_k_new}
    given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_seqlens": starts and ints(starts)}
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=ints(lengths), max_seqlen_q=3, **given, **options)

    masking, expected = {name: value for name, value in options.items() if name != "rotary_interleaved"}, []

    def rotated(x, start, step=1):
        at = angles[start + step * torch.arange(len(x))]
        return apply_rotary_emb_torch(x.detach(), at.cos(), at.sin(), options.get("rotary_interleaved", True))

    for b, (length, start) in enumerate(zip(lengths, starts or lengths, strict=True)):
        end = length + of_k[b]
        rows[:, b, length:end] = torch.stack((rotated(ks[b], start), vs[b].detach()))
        expected.append(reference(rotated(qs[b], start, bool(masking)), *rows[:, b, :end], **masking)[0])
    assert_close(out if cu_seqlens_q is None else out[1:-1], torch.cat(expected).view(-1, *out.shape[1:]))
    assert_close(caches.flip(1).view_as(rows) if is_paged else caches, rows)
    assert gemsattn.stats().kernels == {"cache append": 1, "portable forward": 1}


def test_packed_queries_append_to_a_latent_cache(fa3):
    """The new tokens are cut from longer rows, so that no view can list them."""
    q, k, cache, angles = (x.detach() for x in (randn(2, 2), randn(2, 3, 1)[:, :2], randn(2, 3, 1), randn(3)[:, :4]))
    expected = torch.cat((cache[:, :1], k), 1)
    tensors = q, cache, cache[..., :8], k, k[..., :8]
    given = {"cache_seqlens": 1, "cu_seqlens_q": ints([0, 1, 2]), "max_seqlen_q": 1}
    with pytest.raises(ValueError, match="rotary_cos would rotate the values"):
        fa3.flash_attn_with_kvcache(*tensors, rotary_cos=angles.cos(), rotary_sin=angles.sin(), **given)
    out = fa3.flash_attn_with_kvcache(*tensors, **given)
    assert torch.equal(cache, expected)
    assert_close(out, torch.cat([reference(q[b, None], expected[b], expected[b, ..., :8])[0] for b in range(2)]))


@pytest.mark.parametrize("q_dtype", [HALF, torch.float8_e4m3fn])
def test_a_packed_append_to_fp8_equals_that_of_a_batch(fa3, q_dtype):
    q, k, v = (randn(2, 2, heads).detach().to(q_dtype) for heads in (2, 1, 1))
    caches, angles = randn(2, 2, 4, 1).detach().to(torch.float8_e4m3fn), torch.full((4, 8), torch.pi / 2, device=DEVICE)
    descales = torch.tensor([[[0.5], [2.0]], [[4.0], [0.25]]], device=DEVICE)
    given = {"k_descale": descales[0], "v_descale": descales[1], "cache_seqlens": ints([1, 2]), "causal": True}
    given |= {"rotary_cos": angles.cos().round(), "rotary_sin": angles.sin()}  # a quarter turn rounds nothing
    expected = fa3.flash_attn_with_kvcache(q, *(filled := caches.clone()), k, v, **given)
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_k_new=ints([0, 2, 4]), **given
    )
    assert_close((out, caches.float()), (expected, filled.float()))


@pytest.mark.parametrize(("offsets", "length"), [([0, 3], 1), ([2, 1], 1), ([-1, 1], 1), ([0, 2], -1)])
def test_a_malformed_append_writes_nothing_and_gives_nan(fa3, offsets, length):
    q, k, caches = randn(1, 1, 1), randn(2, 1), torch.zeros(2, 1, 4, 1, 16, device=DEVICE)
    out = fa3.flash_attn_with_kvcache(q, *caches, k, k, cache_seqlens=ints([length]), cu_seqlens_k_new=ints(offsets))
    assert out.isnan().all()
    assert not caches.any()


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_append_is_traced_whole(fa3, monkeypatch, is_packed):
    """A whole graph reads no tensor on the host."""
    monkeypatch.setenv("GEMSATTN_CHECK", "1")
    q, k, caches, angles = randn(1, 2, 1).detach(), randn(1, 2, 1).detach(), randn(2, 1, 4, 1).detach(), randn(4)[:, :4]
    given = {"rotary_cos": angles.cos().detach(), "rotary_sin": angles.sin().detach(), "cache_seqlens": ints([1])}
    k, offsets = (k[0], ints([0, 2])) if is_packed else (k, None)

    def step(caches):
        return fa3.flash_attn_with_kvcache(q, *caches, k, -k, cu_seqlens_k_new=offsets, attention_chunk=3, **given)

    expected = step(filled := [cache.clone() for cache in caches])
    caches = [cache.clone() for cache in caches]
    assert_close((torch.compile(step, fullgraph=True, backend="aot_eager")(caches), caches), (expected, filled))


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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qv": ints([0])}, "qv has dtype torch.int32"),
        ({"qv": torch.zeros(1, 2, 1, 8, device=DEVICE)}, r"qv has shape \(1, 2, 1, 8\)"),
        ({"attention_chunk": -1}, "attention_chunk must be positive"),
        ({"softmax_scale": "1"}, "scale must be a number"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": 3}, "cache_seqlens is 3; it must be from 0 to 2"),
        ({"cache_seqlens": -1}, "cache_seqlens is -1"),
        ({"v": None}, "k and v must be given together"),
        ({"k": None, "v": None, "cu_seqlens_k_new": ints([0, 2])}, "cu_seqlens_k_new needs new tokens"),
        ({"cu_seqlens_k_new": ints([0, 2])}, "k has rank 4"),
        ({"cu_seqlens_k_new": ints([0, 1, 2])}, r"cu_seqlens_k_new has shape \(3,\)"),
        ({"rotary_seqlens": ints([0])}, "rotary_seqlens needs rotary_cos"),
        ({"rotary_seqlens": ints([0]), "rotary_cos": ints([[1]])}, "must be given together"),
    ],
)
def test_bad_arguments_raise_before_the_cache_is_written(fa3, changes, message):
    q, caches = randn(1, 2, 1), torch.zeros(2, 1, 4, 1, 16, device=DEVICE)
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        fa3.flash_attn_with_kvcache(q, *caches, **{"k": q, "v": q, "cache_seqlens": 0, "attention_chunk": 2} | changes)
    assert not caches.any()


def test_an_append_drops_no_tangent(fa3):
    q, caches = randn(1, 2, 1), torch.zeros(2, 1, 4, 1, 16, device=DEVICE)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        fa3.flash_attn_with_kvcache(q, *caches, forward_ad.make_dual(q, q), q, cache_seqlens=0, attention_chunk=2)


@pytest.mark.parametrize("is_packed", [False, True])
def test_qv(fa3, is_packed):
    q, qv, rows = inputs = randn(3, 2), randn(3, 2), randn(5, 2)
    v, k = rows.split(1, 1)  # side by side, where one view of both would lose the gradient of k
    options = {"causal": True, "return_attn_probs": True}
    if is_packed:
        got = fa3.flash_attn_varlen_func(q, k, v, ints([0, 3]), ints([0, 5]), 3, 5, qv=qv, **options)
    else:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            got = [each[0] for each in fa3.flash_attn_func(q[None], k[None], v[None], qv=qv[None], **options)]
    assert_right(got, reference(q, k, v, 32**-0.5, causal=True, qv=qv), inputs)


@pytest.mark.parametrize("layout", ["side by side", "apart", "traced"])
def test_qv_on_pages_with_an_append(fa3, monkeypatch, layout):
    from flash_attn.layers.rotary import apply_rotary_emb_torch

    prepared.forget()
    seen = watch_forward(monkeypatch)
    q, qv, k, v, pool = (x.detach() for x in (randn(1, 2, 2), randn(1, 2, 2), *randn(2, 1, 2, 1), randn(8, 2, 2)))
    values, keys = pool[[5, 1]].flatten(0, 1)[:1].split(1, 1)
    v_cache, k_cache = (half.clone() if layout == "apart" else half for half in pool.split(1, 2))
    angles, places = randn(6).detach()[:, :4], {"cache_seqlens": ints([1]), "page_table": ints([[5, 1, 99]])}
    cos, sin = angles.cos(), angles.sin()

    def step(pool):
        caches = (k_cache, v_cache) if layout == "apart" else pool.split(1, 2)[::-1]
        return fa3.flash_attn_with_kvcache(q, *caches, k, v, qv, cos, sin, **places, causal=True)

    out = (torch.compile(step, fullgraph=True, backend="aot_eager") if layout == "traced" else step)(pool)
    new_q, new_k = (apply_rotary_emb_torch(x[0], cos[1:3], sin[1:3], True) for x in (q, k))
    keys, values = torch.cat((keys, new_k)), torch.cat((values, v[0]))
    assert_close(out[0], reference(new_q, keys, values, 32**-0.5, causal=True, qv=qv[0])[0])
    assert_close([cache[[5, 1]].flatten(0, 1)[:3] for cache in (k_cache, v_cache)], [keys, values])
    (call,) = seen
    assert call.is_latent
    assert (call.k.data_ptr() == pool.data_ptr()) if layout == "side by side" else (len(call.k) == 3)


def test_qv_on_copied_caches(fa3):
    q, qv, k, v = randn(1, 1, 2), randn(1, 1, 2), randn(3, 4, 1), randn(3, 4, 1)
    for entry, index in [(0, None), (2, ints([2]))]:
        out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=3, cache_batch_idx=index)
        assert_close(out[0], reference(q[0], k[entry, :3], v[entry, :3], 32**-0.5, qv=qv[0])[0])
    assert fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=3, cache_batch_idx=ints([3])).isnan().all()
    assert_counts("portable", forward=3)


@pytest.mark.parametrize(
    ("dim", "dtype", "message"),
    [(16, torch.float8_e4m3fn, "qv does not go with fp8"), (296, HALF, "together they may")],
)
def test_what_qv_does_not_go_with(fa3, dim, dtype, message):
    q = torch.zeros(1, 1, 1, dim, device=DEVICE).to(dtype)
    with pytest.raises(NotImplementedError, match=message):
        fa3.flash_attn_func(q, q, q, qv=q)
