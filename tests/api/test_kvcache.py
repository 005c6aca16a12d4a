"""`flash_attn_with_kvcache` and `mha_fwd_kvcache`."""

import math
import shutil

import pytest
import torch

from gemsattn import flash_attn_with_kvcache, mha_fwd_kvcache, stats
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8, Masking
from tests.api.entry_points import assert_ran, descale_arguments, heads_first, packed_call, tensors, watch_forward
from tests.helpers import CAUSAL, DEVICE, FULL, ON_GPU, assert_counts, compile_whole, randn, size
from tests.sequences import descales, ints, scored, slopes

LENGTHS = size((4, 21), (70, 1500))
NEW = 2


def cache_call(keys="cached", masking=CAUSAL, lengths=LENGTHS, **options):
    return packed_call(keys, masking, ((NEW,) * len(lengths), lengths), **options)


def slots(params):
    """The entries and rows of the last tokens of each sequence."""
    keys, page_size = params.key_sequences, params.k.shape[2]
    entries = (torch.arange(params.batch, device=DEVICE) if keys.batch_index is None else keys.batch_index)[:, None]
    rows = keys.used[:, None] + torch.arange(-NEW, 0, device=DEVICE)
    return (
        (entries, rows)
        if keys.block_table is None
        else (keys.block_table[entries, rows // page_size], rows % page_size)
    )


def before_append(params):
    """The arguments of a call that leaves the caches as they are in `params`."""
    keys, (q, k, v), where = params.key_sequences, tensors(params).values(), slots(params)
    given = {"q": q, "k_cache": k.clone(), "v_cache": v.clone(), "k": k[where], "v": v[where]}
    given["k_cache"][where] = given["v_cache"][where] = math.nan
    return given | {
        "cache_seqlens": keys.used - NEW,
        "cache_batch_idx": keys.batch_index,
        "cache_leftpad": keys.leftpad,
        "block_table": keys.block_table,
    }


def assert_appended(out, given, params):
    assert reference.faults([heads_first(out)], params) == []
    caches = [heads_first(given[name]) for name in ("k_cache", "v_cache")]
    torch.testing.assert_close(caches, [params.k, params.v], atol=0, rtol=0, equal_nan=True)


def quarter_turns(positions, half):
    """Whole quarters of a turn round nothing."""
    angles = torch.randint(4, (positions, half), device=DEVICE) * math.pi / 2
    return angles.cos().round(), angles.sin().round()


def turned_back(x, positions, cos, sin, interleaved):
    half = cos.shape[1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    cos, sin, result = cos[positions][:, :, None], sin[positions][:, :, None], x.clone()
    result[..., first] = x[..., first] * cos + x[..., second] * sin
    result[..., second] = x[..., second] * cos - x[..., first] * sin
    return result


def with_rotary(given, interleaved, q_per_token=True):
    pages = 1 if given["block_table"] is None else given["block_table"].shape[1]
    cos, sin = quarter_turns(pages * given["k_cache"].shape[1], 24)
    start, steps = given["cache_seqlens"][:, None], torch.arange(NEW, device=DEVICE)
    q = turned_back(given["q"], start + steps * q_per_token, cos, sin, interleaved)
    k = turned_back(given["k"], start + steps, cos, sin, interleaved)
    return given | {"q": q, "k": k, "rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}


def test_it_reads_a_cache_and_returns_the_log_sum_exp(backend):
    params = cache_call()
    q, k, v = (tensor.requires_grad_() for tensor in tensors(params).values())
    lengths = params.key_sequences.used
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True, return_softmax_lse=True)
    assert (out.is_contiguous(), out.requires_grad) == (True, False)
    assert reference.faults([heads_first(out)], params) == []
    torch.testing.assert_close(lse, reference.attention(params).lse.float())
    assert_counts(backend, forward=1)


def test_without_lengths_all_of_the_first_entries_count(portable):
    params = cache_call(lengths=LENGTHS[1:] * 2, spare=0)
    q, k, v = tensors(params).values()
    out = flash_attn_with_kvcache(q, torch.cat([k, k * 2]), torch.cat([v, v * 2]), causal=True)
    assert reference.faults([heads_first(out)], params) == []
    assert_counts(portable, forward=1)


def test_one_length_for_all(portable):
    params = cache_call("paged", lengths=LENGTHS[1:] * 2)
    given = with_rotary(before_append(params), interleaved=True) | {"cache_seqlens": LENGTHS[1] - NEW}
    given |= {name: given[name][: LENGTHS[1]] for name in ("rotary_cos", "rotary_sin")}  # no more than it needs
    assert_appended(flash_attn_with_kvcache(**given, causal=True), given, params)
    assert_ran("cache append", "portable forward")


@pytest.mark.parametrize(
    ("interleaved", "options", "masking"),
    [(True, {"causal": True}, CAUSAL), (False, {}, FULL), (False, {"window_size": (3, -1)}, Masking(3))],
)
def test_queries_turn_by_token_only_in_a_band(portable, interleaved, options, masking):
    params = cache_call(masking=masking)
    given = with_rotary(before_append(params), interleaved, q_per_token=bool(options))
    inputs = {name: given[name].clone() for name in ("q", "k", "cache_seqlens")}
    assert_appended(flash_attn_with_kvcache(**given, **options), given, params)
    assert all(torch.equal(given[name], tensor) for name, tensor in inputs.items())
    assert_ran("cache append", "portable forward")


@pytest.mark.parametrize("entry_point", ["python", "cpp"])
def test_every_option_at_once_and_by_position(portable, monkeypatch, entry_point):
    params = cache_call("paged", Masking(9, 0), page_size=3, leftpad=[5, 1], batch_index=[2, 0])
    params = scored(params, scale=0.2, softcap=1.5, alibi_slopes=(alibi := slopes(2, 4)))
    given, seen = with_rotary(before_append(params), interleaved=False), watch_forward(monkeypatch)
    q, k_cache, v_cache, k, v, lengths, index, leftpad, table, cos, sin, _ = given.values()
    if entry_point == "python":
        first = (q, k_cache, v_cache, k, v, cos, sin, lengths, index, leftpad, table)
        out, lse = flash_attn_with_kvcache(*first, 0.2, True, (9, -1), 1.5, False, alibi, 2, True)
    else:
        first, out = (q, k_cache, v_cache, k, v, lengths, cos, sin, index, leftpad, table), torch.empty_like(q)
        result, lse = mha_fwd_kvcache(*first, alibi, out, 0.2, True, 9, -1, 1.5, False, 2)
        assert result is out
    assert_appended(out, given, params)
    assert (lse.shape, seen[0].num_splits) == ((2, 4, NEW), 2)
    assert_ran("cache append", "portable forward")


@pytest.mark.parametrize("entry_point", [flash_attn_with_kvcache, mha_fwd_kvcache])
def test_an_fp8_cache(portable, entry_point):
    params = cache_call(masking=FULL)
    given = before_append(params)
    params = params._replace(k=params.k.to(FLOAT8), v=params.v.to(FLOAT8))
    params = scored(params, descales=descales(params))
    q, (*in_float8, lengths) = given["q"], [given[name] for name in ("k_cache", "v_cache", "k", "v", "cache_seqlens")]
    lengths = {"cache_seqlens" if entry_point is flash_attn_with_kvcache else "seqlens_k": lengths}
    result = entry_point(q, *(tensor.to(FLOAT8) for tensor in in_float8), **lengths, **descale_arguments(params))
    assert reference.faults([heads_first(result[0] if entry_point is mha_fwd_kvcache else result)], params) == []
    assert_ran("cache append", "portable forward")


def assert_not_copied(params, *caches):
    if ON_GPU or shutil.which("g++"):  # only Inductor turns functional ops back into ones that write
        assert [params.k.data_ptr(), params.v.data_ptr()] == [cache.data_ptr() for cache in caches]


def test_a_compiled_call_appends_in_place_and_follows_the_sizes(portable, monkeypatch):
    torch.compiler.reset()
    compiled, seen = compile_whole(flash_attn_with_kvcache, dynamic=True), watch_forward(monkeypatch)
    for lengths, stance in (((4, LENGTHS[1] + 6, 9), "default"), ((7, LENGTHS[1], 3, 8, 5), "fail_on_recompile")):
        params = cache_call(lengths=lengths)
        given = with_rotary(before_append(params), interleaved=True)
        with torch.compiler.set_stance(stance):
            assert_appended(compiled(**given, causal=True), given, params)
        assert_not_copied(seen[-1], given["k_cache"], given["v_cache"])
    assert_ran("cache append", "portable forward")


@pytest.mark.parametrize(("dynamic", "grad_mode"), [(False, torch.no_grad), (True, torch.inference_mode)])
@pytest.mark.parametrize("split_in_graph", [False, True])
def test_a_compiled_call_finds_caches_that_are_views_of_a_pool(
    portable, monkeypatch, split_in_graph, dynamic, grad_mode
):
    def step(layer, given):
        return flash_attn_with_kvcache(**given | {"k_cache": layer[0], "v_cache": layer[1]}, causal=True)

    params, seen = cache_call(), watch_forward(monkeypatch)
    given = before_append(params)
    torch.compiler.reset()
    with grad_mode():
        layer = torch.stack([given.pop("k_cache"), given.pop("v_cache")])
        pool = torch.stack([torch.zeros_like(layer), layer, torch.zeros_like(layer)])
        out = compile_whole(step, dynamic=dynamic)(pool[1] if split_in_graph else pool[1].unbind(), given)
    assert_appended(out, {"k_cache": pool[1, 0], "v_cache": pool[1, 1]}, params)
    assert not pool[::2].any()
    assert_not_copied(seen[0], *pool[1])
    assert_ran("cache append", "portable forward")


def test_autograd_learns_that_the_cache_changed(portable):
    given = before_append(cache_call())
    product = (given["v_cache"] * randn(64).requires_grad_()).sum()
    flash_attn_with_kvcache(**given, causal=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def rotary(cos, sin=None):
    return {"rotary_cos": cos, "rotary_sin": cos if sin is None else sin}


def test_a_cache_from_inference_mode_may_grow_outside_it(portable):
    params = cache_call()
    with torch.inference_mode():
        given = before_append(params)
    assert_appended(flash_attn_with_kvcache(**given, causal=True), given, params)
    assert_ran("cache append", "portable forward")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"q": None, "cache_seqlens": 3}, TypeError, "q must be a torch.Tensor"),
        (lambda: {"k_cache": randn(8, 2, 16)}, ValueError, "k_cache has rank 3"),
        (lambda: {"v_cache": randn(3, 8, 2, 16)}, ValueError, "k_cache and v_cache have batch sizes 2, 2 and 3"),
        (lambda: {"q": randn(3, 1, 4, 16)}, ValueError, "k_cache has 2 entries, too few for 3 sequences"),
        (lambda: {"k_cache": randn(1, 8, 2, 16).expand(2, -1, -1, -1)}, ValueError, "k_cache has strides .* overlap"),
        (lambda: dict.fromkeys(("k_cache", "v_cache"), randn(2, 8, 2, 16)), ValueError, "v_cache share memory"),
        (lambda: {"v": None}, ValueError, "k and v must be given together"),
        (lambda: {"k": 1.0}, TypeError, "k must be a torch.Tensor"),
        (lambda: {"k": randn(2, 1, 2, 16).float()}, TypeError, "k has dtype torch.float32"),
        (lambda: {"v": randn(2, 2, 2, 16)}, ValueError, r"v has shape .* must be \(2, 1, 2, 16\)"),
        (lambda: {"cache_seqlens": None}, ValueError, "k and v need cache_seqlens"),
        (lambda: {"cache_seqlens": [1, 2]}, TypeError, "cache_seqlens must be an integer"),
        (lambda: {"cache_seqlens": ints([1, 2]).long()}, TypeError, "cache_seqlens has dtype torch.int64"),
        (lambda: {"cache_seqlens": 8}, ValueError, "cache_seqlens is 8; it must be from 0 to 7"),
        (lambda: {"cache_seqlens": 4, **rotary(randn(4, 8))}, ValueError, "beyond the 4 rows of rotary_cos"),
        (lambda: rotary(randn(4, 8)), ValueError, "rotary_cos has 4 rows; it needs 8"),
        (lambda: {"block_table": ints([[0, 1]] * 2), **rotary(randn(8, 8))}, ValueError, "has 8 rows; it needs 16"),
        (
            lambda: {"q": randn(2, 3, 4, 16), "causal": True, "cache_seqlens": 2, **rotary(randn(4, 8))},
            ValueError,
            "beyond the 4 rows of rotary_cos",
        ),
        (lambda: dict.fromkeys("kv", randn(2, 9, 2, 16)), ValueError, "k has 9 new tokens, but .* room for 8"),
        (lambda: {"cache_leftpad": ints([0])}, ValueError, "cache_leftpad has shape"),
        (lambda: {"cache_batch_idx": ints([[0, 1]])}, ValueError, "cache_batch_idx has shape"),
        (lambda: {"rotary_sin": randn(8, 8)}, ValueError, "rotary_cos and rotary_sin must be given together"),
        (lambda: {"k": None, "v": None, **rotary(randn(8, 8))}, ValueError, "need new tokens"),
        (lambda: rotary(randn(8, 9)), ValueError, r"rotary_cos has shape .* \(positions, 1 to 8\)"),
        (lambda: rotary(randn(8, 8).int()), TypeError, "rotary_cos has dtype torch.int32"),
        (lambda: rotary(randn(8, 8), randn(7, 8)), ValueError, "rotary_sin has shape"),
        (lambda: {"rotary_interleaved": "neox"}, TypeError, "rotary_interleaved must be a bool"),
        (lambda: {"num_splits": -2}, ValueError, "num_splits must be 0"),
    ],
)
def test_bad_input_is_named_and_nothing_is_appended(change, error, message):
    cache, new = randn(2, 8, 2, 16), randn(2, 1, 2, 16)
    given = {"q": randn(2, 1, 4, 16), "k_cache": cache.clone(), "v_cache": cache.clone(), "k": new, "v": new}
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**given | {"cache_seqlens": ints([1, 2])} | change())
    assert all(torch.equal(given[name], cache) for name in ("k_cache", "v_cache"))
    assert_counts(None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"out": randn(2, 1, 2, 16)}, "out has shape"),
        (lambda: {"seqlens_k": ints([1])}, "seqlens_k has shape"),
        (lambda: {"leftpad_k": ints([1])}, "leftpad_k has shape"),
    ],
)
def test_mha_fwd_kvcache_uses_its_own_names(change, message):
    caches, new = randn(2, 2, 8, 2, 16), randn(2, 1, 2, 16)
    before = caches.clone()
    with pytest.raises(ValueError, match=message):
        mha_fwd_kvcache(randn(2, 1, 4, 16), *caches, new, new, **{"seqlens_k": ints([1, 2])} | change())
    assert torch.equal(caches, before)


def test_paged_caches_may_be_shifted_views_of_one_pool(portable):
    """Here the even pages of the pool hold keys, and the odd ones their values."""
    pool, (q, k, v) = torch.randn(4, 2, 1, 16, device=DEVICE), torch.randn(3, 1, 1, 1, 16, device=DEVICE)
    given = {"cache_seqlens": 2, "block_table": torch.tensor([[2, 0]], dtype=torch.int32, device=DEVICE)}
    keys, values = pool[:-1].clone(), pool[1:].clone()
    expected = flash_attn_with_kvcache(q, keys, values, k, v, **given)
    out = flash_attn_with_kvcache(q, pool[:-1], pool[1:], k, v, **given)
    torch.testing.assert_close((out, pool[::2], pool[1::2]), (expected, keys[::2], values[::2]), rtol=0, atol=0)
    assert stats().kernels["cache append"] == 2
    with pytest.raises(ValueError, match="share memory"):
        flash_attn_with_kvcache(q, pool, pool, k, v, **given)
    with pytest.raises(ValueError, match="which overlap"):
        flash_attn_with_kvcache(q, pool[:1].expand(3, -1, -1, -1), pool[1:], k, v, **given)
