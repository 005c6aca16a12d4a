"""`flash_attn_varlen_func`, `mha_varlen_fwd` and `mha_varlen_bwd`."""

import itertools
import math

import pytest
import torch

import gemsattn
from gemsattn import flash_attn_varlen_func, mha_varlen_bwd, mha_varlen_fwd
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8, Dropout, Masking
from tests.api.entry_points import (
    LENGTHS,
    assert_differentiates,
    assert_ran,
    descale_arguments,
    heads_first,
    offsets,
    packed_call,
    paged_call,
    tensors,
    watch_forward,
    with_gradients,
)
from tests.helpers import DEVICE, assert_counts, next_dropout, randn, size
from tests.sequences import descales, ints, scored, slopes, with_keys


def test_output_gradients_and_log_sum_exp(backend):
    params = with_gradients(packed_call(margins=(2, 3)))
    out, lse, p = flash_attn_varlen_func(**tensors(params), **offsets(params), causal=True, return_attn_probs=True)
    assert (out.is_contiguous(), lse.requires_grad, p.numel()) == (True, False, 0)
    torch.testing.assert_close(lse, reference.attention(params).lse[0].float())
    assert_differentiates(out, params)
    assert_counts(backend, forward=1, backward=1)


def test_every_option_at_once(backend):
    params = with_gradients(packed_call(masking=Masking(6, 2)))
    params = scored(params, scale=0.2, softcap=1.5, alibi_slopes=(alibi := slopes(3, 4)))
    params = params._replace(dropout=next_dropout(0.2))
    arguments = *tensors(params).values(), *offsets(params).values()
    out, _, p = flash_attn_varlen_func(*arguments, 0.2, 0.2, False, (6, 2), 1.5, alibi, False, True)
    assert p.shape == (3, 4, size(128, 384), size(128, 384))
    keep = ~p[..., : max(LENGTHS[0]), : max(LENGTHS[1])].signbit()
    assert reference.faults([heads_first(out)], params, keep=keep) == []
    assert_differentiates(out, params)
    assert_counts(backend, forward=1, backward=1)


def test_every_option_at_once_in_the_cpp_order(backend):
    params = scored(packed_call(masking=Masking(6, 2)), scale=0.2, softcap=1.5, alibi_slopes=(alibi := slopes(3, 4)))
    (q, k, v), (cu_q, cu_k, *maxima) = tensors(params).values(), offsets(params).values()
    dout, given = randn(*q.shape), [torch.full_like(tensor, math.nan) for tensor in (q, q, k, v)]
    shared, gen = (alibi, *maxima, 0.2, 0.2, False, False, 6, 2, 1.5), torch.Generator(DEVICE).manual_seed(3)
    out, lse, p, rng_state = mha_varlen_fwd(q, k, v, given[0], cu_q, cu_k, None, None, None, *shared, True, gen)
    *grads, _ = mha_varlen_bwd(dout, q, k, v, out, lse, *given[1:], cu_q, cu_k, *shared, False, None, rng_state)

    assert all(result is wanted for result, wanted in zip((out, *grads), given, strict=True))
    params = params._replace(dropout=Dropout(0.2, rng_state[0]))
    assert reference.faults([*map(heads_first, (out, *grads))], params, heads_first(dout)) == []
    len_q, len_k = params.longest
    assert torch.equal(p[..., :len_q, :len_k], reference.signed_probabilities(params).to(p.dtype))
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("zero_tensors", [False, True])
def test_spare_rows_are_zeroed_and_softmax_d_has_flash_attentions_layout(backend, zero_tensors):
    params = packed_call(margins=(2, 3), lengths=(size((130, 0, 4), LENGTHS[0]), LENGTHS[1]))
    given = {**tensors(params), **offsets(params), "is_causal": True, "zero_tensors": zero_tensors}
    dout = randn(*given["q"].shape)
    out, lse, *_ = mha_varlen_fwd(**given, out=torch.full_like(dout, math.nan))
    *grads, softmax_d = mha_varlen_bwd(dout, **given, out=out, softmax_lse=lse, dq=torch.full_like(dout, math.nan))
    assert reference.faults([*map(heads_first, (out, *grads))], params, heads_first(dout)) == []

    expected, sums = lse.new_zeros(4, len(out) + 128 * 3), (out.float() * dout).sum(2).T
    for sequence, (start, end) in enumerate(itertools.pairwise(given["cu_seqlens_q"].tolist())):
        expected[:, start + 128 * sequence : end + 128 * sequence] = sums[:, start:end]
    torch.testing.assert_close(softmax_d, expected, atol=1e-4, rtol=1e-4)
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("malformed", [[0, 2**31 - 1, 3, 5], [-(2**31), 4, -7, 10**6]])
def test_softmax_d_survives_malformed_offsets(backend, malformed):
    params = packed_call()
    given = {**tensors(params), **offsets(params), "is_causal": True}
    out, lse, *_ = mha_varlen_fwd(**given)
    softmax_d = mha_varlen_bwd(out, **given | {"cu_seqlens_q": ints(malformed)}, out=out, softmax_lse=lse)[3]
    assert softmax_d.cpu().shape == (4, len(out) + 128 * 3)
    assert_counts(backend, forward=1, backward=1)


def test_no_sequences():
    q, given = randn(3, 2, 64), {"cu_seqlens_q": ints([0]), "cu_seqlens_k": ints([0]), "max_seqlen_q": 0}
    out, lse, *_ = mha_varlen_fwd(q, q, q, **given, max_seqlen_k=0)
    *grads, softmax_d = mha_varlen_bwd(q, q, q, q, out, lse, **given, max_seqlen_k=0)
    assert (lse.shape, softmax_d.shape) == ((2, 3), (2, 3))
    assert not any(result.any() for result in (out, *grads, softmax_d))
    assert_counts(None)


def test_used_lengths_and_left_padding(backend):
    params = with_gradients(packed_call(leftpad=[2, 0, 1], spare=3))
    keys = params.key_sequences
    given = {**tensors(params), **offsets(params), "seqused_k": keys.used, "leftpad_k": keys.leftpad}
    out = flash_attn_varlen_func(**given, causal=True)
    assert torch.equal(mha_varlen_fwd(**given, is_causal=True)[0], out)
    assert_differentiates(out, params)
    assert_ran(f"{backend} forward", f"{backend} backward")


@pytest.mark.parametrize("create_graph", [False, True])
def test_pages_run_forward_only(backend, create_graph):
    params = with_gradients(with_keys(paged_call(), used=None))
    table = params.key_sequences.block_table
    out = flash_attn_varlen_func(**tensors(params), **offsets(params), causal=True, block_table=table)
    assert reference.faults([heads_first(out)], params) == []
    with pytest.raises(NotImplementedError, match="block_table has no backward"):
        torch.autograd.grad(out.sum(), params.q, create_graph=create_graph)
    assert_ran(f"{backend} forward")


def test_with_pages_used_lengths_replace_the_offsets(portable, monkeypatch):
    """Servers pass offsets that mean nothing."""
    params, seen = paged_call(leftpad=[7, 0, 1]), watch_forward(monkeypatch)
    params = params._replace(k=params.k.to(FLOAT8), v=params.v.to(FLOAT8))
    params, keys = scored(params, descales=descales(params)), params.key_sequences
    given = {**tensors(params), **offsets(params), **descale_arguments(params), "cu_seqlens_k": ints([0] * 4)}
    given |= {"seqused_k": keys.used, "leftpad_k": keys.leftpad, "block_table": keys.block_table}
    for out in (mha_varlen_fwd(**given, is_causal=True, num_splits=1)[0], flash_attn_varlen_func(**given, causal=True)):
        assert reference.faults([heads_first(out)], params) == []
    assert seen[0].num_splits == 1
    assert_ran("portable forward")


def test_with_pages_and_used_lengths_the_key_offsets_may_be_none(backend):
    params = paged_call()
    given = {**tensors(params), **offsets(params), "cu_seqlens_k": None}
    pages = {"seqused_k": params.key_sequences.used, "block_table": params.key_sequences.block_table}
    for out in (
        mha_varlen_fwd(**given | pages, is_causal=True)[0],
        flash_attn_varlen_func(**given | pages, causal=True),
    ):
        assert reference.faults([heads_first(out)], params) == []
    assert f"{backend} forward" in gemsattn.stats().kernels
    for name in pages:
        with pytest.raises(TypeError, match=r"cu_seqlens_k must be a torch\.Tensor"):
            flash_attn_varlen_func(**given | pages | {name: None})
    with pytest.raises(ValueError, match="max_seqlen_k must be 0 or more"):
        flash_attn_varlen_func(**given | pages | {"max_seqlen_k": -1})


def test_the_maxima_may_be_tensors(backend):
    params = packed_call()
    given = offsets(params) | {f"max_seqlen_{x}": offsets(params)[f"cu_seqlens_{x}"].diff().max() for x in "qk"}
    assert (
        reference.faults([heads_first(flash_attn_varlen_func(**tensors(params), **given, causal=True))], params) == []
    )
    assert_counts(backend, forward=1)


def test_deterministic_is_passed_on(only_deterministic_backwards):
    params = with_gradients(packed_call())
    given = {**tensors(params), **offsets(params), "deterministic": True}
    out, lse, _ = flash_attn_varlen_func(**given, causal=True, return_attn_probs=True)
    gemsattn.reset_stats()
    mha_varlen_bwd(out, **given, out=out, softmax_lse=lse, is_causal=True)
    assert_differentiates(out, params)
    assert_counts("portable", backward=2)


def test_second_derivatives(backend):
    params = with_gradients(packed_call())
    dout = randn(*tensors(params)["q"].shape)

    def curvature(out):
        (dq,) = torch.autograd.grad(out, params.q, heads_first(dout), create_graph=True)
        return torch.autograd.grad(dq.float().square().sum(), params.qkv)

    ours = curvature(heads_first(flash_attn_varlen_func(**tensors(params), **offsets(params), causal=True)))
    torch.testing.assert_close(ours, curvature(reference.attention(params, torch.float32).out.to(dout.dtype)))
    assert_counts(backend, forward=1)


def test_offsets_must_not_change_before_the_backward(backend):
    params = with_gradients(packed_call())
    out = flash_attn_varlen_func(**tensors(params), **offsets(params), causal=True)
    params.key_sequences.offsets.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def valid_arguments():
    t, cu = randn(5, 4, 16), ints([0, 2, 5])
    return {"q": t, "k": t, "v": t, "cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_seqlen_q": 3, "max_seqlen_k": 3}


def pages(table):
    return {**dict.fromkeys("kv", randn(3, 2, 4, 16)), "block_table": table}


PACKING_FAULTS = [
    (lambda: {"q": randn(1, 5, 4, 16)}, ValueError, "q has rank 4 .* must be 3"),
    (lambda: {"v": randn(6, 4, 16)}, ValueError, "k has length 5, but v has length 6"),
    (lambda: {"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
    (lambda: {"cu_seqlens_q": ints([0, 2, 5]).long()}, TypeError, "cu_seqlens_q has dtype torch.int64"),
    (lambda: {"cu_seqlens_q": ints([])}, ValueError, r"cu_seqlens_q has shape \(0,\)"),
    (lambda: {"cu_seqlens_q": ints(5)}, ValueError, r"cu_seqlens_q has shape \(\)"),
    (lambda: {"cu_seqlens_k": ints([0, 5])}, ValueError, r"cu_seqlens_k has shape \(2,\); it must be \(3,\)"),
    (lambda: {"cu_seqlens_k": ints([0, 2, 5]).to("meta")}, ValueError, "cu_seqlens_k is on device meta"),
    (lambda: {"max_seqlen_q": 3.0}, TypeError, "max_seqlen_q must be an integer"),
    (lambda: {"max_seqlen_k": -1}, ValueError, "max_seqlen_k must be 0 or more"),
    (lambda: {"alibi_slopes": slopes(1, 4)}, ValueError, r"alibi_slopes has shape .* \(4,\) or \(2, 4\)"),
]
KEY_FAULTS = [
    (lambda: {"seqused_k": ints([1])}, ValueError, "seqused_k has shape"),
    (lambda: {"leftpad_k": [0, 0]}, TypeError, "leftpad_k must be a torch.Tensor"),
    (lambda: {"block_table": ints([[0], [1]])}, ValueError, "k has rank 3 .* must be 4"),
    (lambda: pages(ints([0, 1])), ValueError, "block_table has rank 1"),
    (lambda: pages(ints([[0, 1]])), ValueError, r"block_table has shape \(1, 2\); it must be \(2, 2\)"),
    (lambda: pages(ints([[0], [1]]).long()), TypeError, "block_table has dtype torch.int64"),
    (lambda: pages(ints([[0], [1]]).expand(2, 2**29)), NotImplementedError, "block_table has room for"),
]


@pytest.mark.parametrize(("change", "error", "message"), [*PACKING_FAULTS, *KEY_FAULTS])
def test_the_forwards_name_bad_input_and_write_nothing(change, error, message):
    out = torch.ones_like(randn(5, 4, 16))
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(**valid_arguments() | change())
    with pytest.raises(error, match=message):
        mha_varlen_fwd(**valid_arguments() | change(), out=out)
    assert (out == 1).all()
    assert_counts(None)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *PACKING_FAULTS,
        (lambda: {"softmax_lse": slopes(1, 4, 5)}, ValueError, r"softmax_lse has shape .* must be \(4, 5\)"),
        (lambda: {"dk": randn(1, 5, 4, 16)}, ValueError, r"dk has shape .* must be \(5, 4, 16\)"),
        (lambda: {"zero_tensors": 2}, TypeError, "zero_tensors must be a bool"),
    ],
)
def test_the_backward_names_bad_input_and_writes_nothing(change, error, message):
    t = randn(5, 4, 16)
    given = {"dout": t, "out": t, "softmax_lse": slopes(4, 5), "dq": t.clone()}
    with pytest.raises(error, match=message):
        mha_varlen_bwd(**valid_arguments() | given | change())
    assert torch.equal(given["dq"], t)
    assert_counts(None)
