"""`flash_attn_func`, `mha_fwd` and `mha_bwd`."""

import math

import numpy
import pytest
import torch

import gemsattn
from gemsattn import flash_attn_func, mha_bwd, mha_fwd
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8, Dropout, Masking
from tests.api.entry_points import assert_differentiates, descale_arguments, watch_forward
from tests.helpers import (
    CAUSAL,
    DEVICE,
    assert_counts,
    assert_right,
    describe_call,
    make_qkv,
    next_dropout,
    randn,
    size,
    without_ampere,
)
from tests.sequences import descales, scored, slopes


def swapped(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def grouped_qkv(**kwargs):
    return make_qkv(size(20, 300), size(30, 500), heads=4, key_heads=2, **kwargs)


@pytest.mark.parametrize(
    ("options", "masking"),
    [
        ({}, Masking()),
        ({"causal": True}, CAUSAL),
        ({"causal": True, "window_size": (7, 7)}, Masking(7, 0)),
        ({"window_size": (0, 3)}, Masking(0, 3)),
        ({"window_size": [-1, 2**70]}, Masking()),
    ],
)
def test_flash_attn_func(backend, options, masking):
    qkv = grouped_qkv()
    out = flash_attn_func(*swapped(*qkv), softmax_scale=0.2, **options)
    assert out.is_contiguous()
    assert_right(out.transpose(1, 2), qkv, masking, 0.2)
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("make", [torch.tensor, numpy.array])
def test_a_window_may_be_an_array_that_changes_between_calls(portable, make):
    qkv, window = make_qkv(9, 12, grad=False), make([4, 1])
    for left in (4, 2):
        window[0] = left
        for out in (
            flash_attn_func(*swapped(*qkv), window_size=window),
            gemsattn.flash_attn_with_kvcache(*swapped(*qkv), window_size=window),
            gemsattn.attention(*swapped(*qkv), window=window),
        ):
            assert_right(out.transpose(1, 2), qkv, Masking(left, 1))
    assert_counts(portable, forward=6)


def test_a_negative_softcap_is_off(portable):
    qkv = make_qkv(9, 12)
    assert_right(flash_attn_func(*swapped(*qkv), softcap=-1.0).transpose(1, 2), qkv)
    for out in (mha_fwd(*swapped(*qkv), softcap=-1)[0], gemsattn.flash_attn_with_kvcache(*swapped(*qkv), softcap=-1)):
        assert_right(out.transpose(1, 2), qkv)
    assert_counts(portable, forward=3, backward=1)


def test_flash_attn_func_returns_the_log_sum_exp(backend):
    qkv = make_qkv(9, 5)
    _, lse, probabilities = flash_attn_func(*swapped(*qkv), causal=True, return_attn_probs=True)
    assert (lse[..., :4] == math.inf).all()
    torch.testing.assert_close(lse, reference.attention(describe_call(qkv, CAUSAL)).lse.float())
    assert (lse.requires_grad, probabilities.numel()) == (False, 0)
    assert_counts(backend, forward=1)


def test_flash_attn_func_passes_on_deterministic(only_deterministic_backwards):
    qkv = make_qkv(size(20, 1100), heads=size(2, 16))
    out = flash_attn_func(*swapped(*qkv), deterministic=True)
    gemsattn.reset_stats()
    assert_right(out.transpose(1, 2), qkv)
    assert_counts("portable", backward=1)


@pytest.mark.parametrize("destination", ["none", "dense", "misaligned", "transposed"])
def test_mha_forward_and_backward(backend, destination):
    def make(like):
        *leading, dim = like.shape
        return {
            "none": lambda: None,
            "dense": lambda: like.new_full(like.shape, math.nan),
            "misaligned": lambda: like.new_full((*leading, dim + 1), math.nan)[..., 1:],
            "transposed": lambda: like.new_full(like.mT.shape, math.nan).mT,
        }[destination]()

    qkv = grouped_qkv()
    q, k, v = swapped(*qkv)
    dout, given = randn(*q.shape), [make(tensor) for tensor in (q, q, k, v)]
    out, lse, p, rng_state = mha_fwd(q, k, v, given[0], None, 0.0, 0.2, True, 9, -1, 0.0, False, None)
    *grads, softmax_d = mha_bwd(
        dout, q, k, v, out, lse, *given[1:], None, 0.0, 0.2, True, 9, -1, 0.0, False, None, rng_state
    )

    params = describe_call(qkv, Masking(9, 0), 0.2)
    assert reference.faults(swapped(out, *grads), params, dout.transpose(1, 2)) == []
    assert all(wanted is None or result is wanted for result, wanted in zip((out, *grads), given, strict=True))
    assert not any(result.requires_grad for result in (out, *grads))
    assert (lse.shape, lse.dtype, p.numel(), rng_state.tolist()) == (qkv[0].shape[:3], torch.float32, 0, [0, 0])
    assert softmax_d.shape == (*lse.shape[:2], size(128, 384))
    torch.testing.assert_close(softmax_d[..., : q.shape[1]], (out.float() * dout).sum(3).mT, atol=1e-4, rtol=1e-4)
    assert_counts(backend, forward=1, backward=1)


def test_flash_attn_func_with_dropout(backend):
    qkv, dropout = grouped_qkv(), next_dropout(0.2)
    assert_right(flash_attn_func(*swapped(*qkv), 0.2).transpose(1, 2), qkv, dropout=dropout)
    assert_counts(backend, forward=1, backward=1)


def test_mha_draws_from_gen_and_hands_on_the_seed(backend):
    qkv = make_qkv(grad=False)
    q, k, v = swapped(*qkv)
    first, (out, lse, _, rng_state) = (
        mha_fwd(q, k, v, p_dropout=0.2, gen=torch.Generator(DEVICE).manual_seed(3)) for _ in range(2)
    )
    assert torch.equal(first[0], out)
    dout = randn(*q.shape)
    *grads, _ = mha_bwd(dout, q, k, v, out, lse, p_dropout=0.2, rng_state=rng_state)
    params = describe_call(qkv, dropout=Dropout(0.2, rng_state[0]))
    assert reference.faults(swapped(out, *grads), params, dout.transpose(1, 2)) == []
    assert_counts(backend, forward=2, backward=1)


def test_gradients_go_into_one_packed_tensor(backend):
    qkv = make_qkv(grad=False)
    q, k, v = swapped(*qkv)
    dout, packed = randn(*q.shape), q.new_full((*q.shape[:2], 3, *q.shape[2:]), math.nan)
    out, lse, *_ = mha_fwd(q, k, v)
    mha_bwd(dout, q, k, v, out, lse, *packed.unbind(2))
    assert reference.faults(swapped(out, *packed.unbind(2)), describe_call(qkv), dout.transpose(1, 2)) == []
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_takes_the_keys_block_by_block(portable, compiled):
    qkv = make_qkv(20, 9, dtype=torch.float32, grad=False)
    q, k, v = swapped(*qkv)
    (out, lse, *_), dout = mha_fwd(q, k, v), torch.randn_like(q)
    backward = torch.compile(mha_bwd, fullgraph=True, backend="aot_eager") if compiled else mha_bwd
    first, last = (backward(dout, q, k[:, keys], v[:, keys], out, lse) for keys in (slice(8), slice(8, 9)))
    got = out, first[0] + last[0], *(torch.cat([first[i], last[i]], 1) for i in (1, 2))
    assert reference.faults(swapped(*got), describe_call(qkv), dout.transpose(1, 2)) == []
    assert_counts(portable, forward=1, backward=2)


def test_out_may_be_an_input(backend):
    qkv = make_qkv(size(130, 1100), heads=size(1, 16), grad=False)
    q, k, v = swapped(*(tensor.clone() for tensor in qkv))
    assert mha_fwd(q, k, v, v)[0] is v
    assert_right(v.transpose(1, 2), qkv)
    assert_counts(backend, forward=1)


def test_autograd_learns_that_out_was_overwritten():
    q, k, v = swapped(*make_qkv(grad=False))
    out = torch.zeros_like(q)
    product = (out * randn(*q.shape).requires_grad_()).sum()
    mha_fwd(q, k, v, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_softcap_and_alibi_reach_both_passes(backend):
    qkv, alibi = grouped_qkv(), slopes(4)
    q, k, v = swapped(*qkv)
    dout, options = randn(*q.shape), {"softcap": 1.5, "alibi_slopes": alibi}
    params = scored(describe_call(qkv), **options)
    assert_differentiates(flash_attn_func(q, k, v, **options), params)
    out, lse, *_ = mha_fwd(q, k, v, **options)
    *grads, _ = mha_bwd(dout, q, k, v, out, lse, **options)
    assert reference.faults(swapped(out, *grads), params, dout.transpose(1, 2)) == []
    assert_counts(backend, forward=2, backward=2)


@pytest.mark.parametrize("entry_point", ["flash_attn_func", "mha_fwd"])
def test_the_probabilities_show_what_dropout_did(backend, entry_point):
    qkv = grouped_qkv()
    q, k, v = swapped(*qkv)
    if entry_point == "mha_fwd":
        out, _, p, _ = mha_fwd(q, k, v, p_dropout=0.2, return_softmax=True)
    else:
        out, _, p = flash_attn_func(q, k, v, 0.2, return_attn_probs=True)
    assert (p.shape, p.dtype, p.requires_grad) == ((len(q), 4, size(128, 384), size(128, 512)), q.dtype, False)
    inside = p[..., : q.shape[1], : k.shape[1]]
    assert inside.count_nonzero() == p.count_nonzero()
    weights = (qkv[0].float() @ qkv[1].float().repeat_interleave(2, 1).mT / 8).softmax(3)
    torch.testing.assert_close(inside.abs(), weights.to(p.dtype))
    assert reference.faults(swapped(out), describe_call(qkv, dropout=Dropout(0.2)), keep=~inside.signbit()) == []
    assert_counts(backend, forward=1)


@pytest.mark.parametrize("num_splits", [1, 3])
def test_mha_fwd_passes_on_num_splits(portable, monkeypatch, num_splits):
    qkv, seen = make_qkv(1, size(200, 3000), heads=4, key_heads=2, grad=False), watch_forward(monkeypatch)
    assert_right(mha_fwd(*swapped(*qkv), num_splits=num_splits)[0].transpose(1, 2), qkv)
    assert [params.num_splits for params in seen] == [num_splits]
    assert_counts(portable, forward=1)


@without_ampere
def test_fp8_inputs_give_bfloat16_and_no_gradient(backend):
    qkv = grouped_qkv(dtype=FLOAT8)
    params = describe_call(qkv)
    params = scored(params, descales=descales(params))
    given = torch.empty_like(swapped(*qkv)[0], dtype=torch.bfloat16)
    assert mha_fwd(*swapped(*qkv), given, **descale_arguments(params))[0] is given
    out = flash_attn_func(*swapped(*qkv), **descale_arguments(params))
    assert torch.equal(out, given)
    assert reference.faults(swapped(out), params) == []
    with pytest.raises(NotImplementedError, match="fp8 k and v has no backward"):
        out.sum().backward()
    assert_counts(backend, forward=2)


def test_mha_under_vmap(backend):
    q = randn(2, 1, size(5, 333), 2, 64)
    out = torch.vmap(lambda x: mha_fwd(x, x, x)[0])(q)
    assert_right(out[:, 0].transpose(1, 2), swapped(q[:, 0]) * 3)
    assert_counts(backend, forward=1)


def test_a_window_that_follows_the_length_compiles_once(backend):
    def attention(q, k, v):
        return flash_attn_func(q, k, v, window_size=(q.shape[1] // 2, 0))

    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((20, "default"), (31, "fail_on_recompile")):
        qkv = make_qkv(length, batch=3)
        with torch.compiler.set_stance(stance):
            assert_right(compiled(*swapped(*qkv)).transpose(1, 2), qkv, Masking(length // 2, 0))
    assert_counts(backend, forward=2, backward=2)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


def in_float8(tensor):
    return dict.fromkeys("kv", tensor.to(FLOAT8))


FLOAT8_FAULTS = [
    (lambda t: {"q": t.to(FLOAT8)}, TypeError, "q has dtype torch.float8_e4m3fn"),
    (lambda t: {"k": t.to(FLOAT8)}, TypeError, "v has dtype torch.bfloat16, but k has torch.float8_e4m3fn"),
    (lambda t: {**in_float8(t), "q": t.float()}, TypeError, "q has dtype torch.float32; with fp8 keys"),
    (lambda t: {"k_descale": slopes(2, 4)}, ValueError, "k_descale needs k and v in torch.float8_e4m3fn"),
    (lambda t: {**in_float8(t), "v_descale": slopes(4)}, ValueError, r"v_descale has shape .* must be \(2, 4\)"),
    (lambda t: {**in_float8(t), "q_descale": 0.5}, TypeError, "q_descale must be a torch.Tensor"),
]
SHARED_FAULTS = [
    (lambda t: {"q": None}, TypeError, "q must be a torch.Tensor"),
    (lambda t: dict.fromkeys("qkv", t.long()), TypeError, "q has dtype torch.int64"),
    (lambda t: {"k": t.half()}, TypeError, "k has dtype torch.float16"),
    (lambda t: {"v": t[0, 0, 0]}, ValueError, "v has rank 1"),
    (lambda t: {"v": t.to("meta")}, ValueError, "v is on device meta"),
    (lambda t: {"k": t[:, :, :3], "v": t[:, :, :3]}, ValueError, "q has 4 heads.* the 3 heads of k"),
    (lambda t: {"alibi_slopes": t[0, 0, :, 0]}, TypeError, "alibi_slopes has dtype torch.bfloat16"),
    (lambda t: {"alibi_slopes": slopes(2)}, ValueError, r"alibi_slopes has shape .* must be \(4,\) or \(2, 4\)"),
    (lambda t: {"alibi_slopes": slopes(4).to("meta")}, ValueError, "alibi_slopes is on device meta"),
    (lambda t: {"alibi_slopes": [0.5] * 4}, TypeError, "alibi_slopes must be a torch.Tensor"),
    (lambda t: {"softcap": math.nan}, ValueError, "softcap must be 0"),
    (lambda t: {"softcap": math.inf}, ValueError, "softcap must be 0"),
    (lambda t: {"softmax_scale": math.inf}, ValueError, "softmax_scale=inf"),
]
MHA_FAULTS = [
    (lambda t: {"p_dropout": 1.5}, ValueError, "p_dropout must be between 0 and 1"),
    (lambda t: {"window_size_left": 1.5}, TypeError, "window_size must be an integer"),
    (lambda t: {"gen": 7}, TypeError, "gen must be a torch.Generator"),
    (lambda t: {"out": t.float()}, TypeError, "out has dtype torch.float32; it must be torch.bfloat16"),
    (lambda t: {"out": t[:, :3]}, ValueError, r"out has shape \(2, 3, 4, 16\); it must be \(2, 5, 4, 16\)"),
    (lambda t: {"out": t.to("meta")}, ValueError, "out is on device meta"),
]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *SHARED_FAULTS,
        *FLOAT8_FAULTS,
        (lambda t: {**in_float8(t), "dropout_p": 0.5}, NotImplementedError, "dropout_p must be 0 with fp8"),
        (lambda t: {"deterministic": "no"}, TypeError, "deterministic must be a bool"),
        (lambda t: {"window_size": 3}, TypeError, "window_size must be a pair"),
        (lambda t: {"window_size": torch.tensor([1, 2, 3])}, TypeError, "window_size must be a pair"),
        (lambda t: {"window_size": torch.tensor([1.0, 2.0])}, TypeError, "window_size must be an integer"),
    ],
)
def test_flash_attn_func_names_bad_input(change, error, message):
    t = randn(2, 5, 4, 16)
    with pytest.raises(error, match=message):
        flash_attn_func(**{**dict.fromkeys("qkv", t), **change(t)})
    assert_counts(None)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *SHARED_FAULTS,
        *MHA_FAULTS,
        (lambda t: {"return_softmax": True}, ValueError, "return_softmax=True needs p_dropout"),
        *FLOAT8_FAULTS,
        (lambda t: {"num_splits": -1}, ValueError, "num_splits must be 0"),
        (lambda t: {"num_splits": 1.5}, TypeError, "num_splits must be an integer"),
        (lambda t: {"out": t[:1].expand_as(t)}, ValueError, "out has strides .* overlap"),
        (lambda t: {"out": in_inference_mode(t)}, ValueError, "out is an inference tensor"),
    ],
)
def test_mha_fwd_names_bad_input_and_writes_nothing(change, error, message):
    t = randn(2, 5, 4, 16)
    out, before = t.clone(), t.clone()
    with pytest.raises(error, match=message):
        mha_fwd(**{**dict.fromkeys("qkv", t), "out": out, **change(t)})
    assert torch.equal(out, before)
    assert torch.equal(t, before)
    assert_counts(None)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *SHARED_FAULTS,
        *MHA_FAULTS,
        (lambda t: in_float8(t), TypeError, "k has dtype torch.float8_e4m3fn"),
        (lambda t: {"dout": t[:1]}, ValueError, "dout has shape"),
        (lambda t: {"softmax_lse": t[..., 0].mT}, TypeError, "softmax_lse has dtype"),
        (lambda t: {"softmax_lse": t[..., 0].float()}, ValueError, "softmax_lse has shape"),
        (lambda t: {"dv": t.float()}, TypeError, "dv has dtype"),
        (lambda t: {"dk": t, "dv": t}, ValueError, "dk and dv share memory"),
        (
            lambda t: dict(zip(("dk", "dv"), t.repeat(2, 1, 1, 1).unfold(0, 2, 1).movedim(4, 1), strict=False)),
            ValueError,
            "dk and dv share memory",
        ),
        (lambda t: {"p_dropout": 0.5}, ValueError, "needs the rng_state"),
        (lambda t: {"p_dropout": 0.5, "rng_state": t[0, 0, 0].long()}, ValueError, "rng_state has shape"),
        (lambda t: {"rng_state": 3}, TypeError, "rng_state must be a torch.Tensor"),
    ],
)
def test_mha_bwd_names_bad_input_and_writes_nothing(change, error, message):
    t = randn(2, 5, 4, 16)
    grads = {name: t.clone() for name in ("dq", "dk", "dv")}
    inputs = {**dict.fromkeys(("dout", "q", "k", "v", "out"), t), "softmax_lse": t[..., 0].mT.float()}
    with pytest.raises(error, match=message):
        mha_bwd(**{**inputs, **grads, **change(t)})
    assert all(torch.equal(grad, t) for grad in grads.values())
    assert_counts(None)
