import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gemsattn
from tests.helpers import (
    DEVICE,
    HALF,
    TOP_LEFT,
    assert_counts,
    assert_right,
    make_qkv,
    next_dropout,
    randn,
    size,
)

ours = gemsattn.scaled_dot_product_attention


def test_it_runs_without_enable(backend):
    qkv = make_qkv(size(20, 300), size(30, 500), heads=4, key_heads=2)
    out = ours(query=qkv[0], key=qkv[1], value=qkv[2], is_causal=True, scale=0.2, enable_gqa=True)
    assert_right(out, qkv, TOP_LEFT, 0.2)
    assert_counts(backend, forward=1, backward=1)


def test_autocast(backend):
    q, k, _ = make_qkv(dtype=torch.float32, grad=False)
    v, bias = randn(*k.shape), randn(1, 1, 1, k.shape[2], dtype=torch.float16)
    with torch.autocast(DEVICE.type, HALF):
        out = ours(q, k, v, bias)
    assert_right(out, [q.to(HALF), k.to(HALF), v], mask=bias.to(HALF))
    assert_counts(backend, forward=1)


def test_it_compiles_whole(backend):
    qkv = make_qkv()
    torch.compiler.reset()
    out = torch.compile(lambda *x: ours(*x, is_causal=True), fullgraph=True, backend="aot_eager")(*qkv)
    assert_right(out, qkv, TOP_LEFT)
    assert_counts(backend, forward=1, backward=1)


def test_a_mode_sees_an_op(backend):
    qkv = make_qkv()
    with FlopCounterMode(display=False):
        assert_right(ours(*qkv), qkv)
    assert_counts(backend, forward=1, backward=1)


def test_it_compiles_whole_with_a_learned_bias_and_dropout(backend):
    qkv, bias = make_qkv(20, 30), randn(1, 2, 20, 30).requires_grad_()
    dropout = next_dropout(0.2)
    torch.compiler.reset()
    out = torch.compile(ours, fullgraph=True, backend="aot_eager")(*qkv, bias, 0.2)
    assert_right(out, qkv, mask=bias, dropout=dropout)
    assert_counts(backend, forward=1, backward=1, bias_gradient=1)


def test_a_lazy_negation_and_a_tensor_scale(backend):
    q, k, v = make_qkv(grad=False)
    assert_right(ours(q, k, torch._neg_view(v), scale=torch.tensor(0.25)), [q, k, -v], scale=0.25)
    assert_counts(backend, forward=1)


def test_no_heads_and_second_derivatives():
    qkv = make_qkv(heads=0)
    assert torch.autograd.grad(ours(*qkv).sum(), qkv, create_graph=True)[0].shape == qkv[0].shape


@pytest.mark.parametrize(("batch", "len_q", "len_k"), [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_empty_inputs_give_zeros(batch, len_q, len_k):
    qkv = make_qkv(len_q, len_k, batch=batch)
    out = ours(*qkv)
    for result, like in zip((out, *torch.autograd.grad(out.sum(), qkv)), (qkv[0], *qkv), strict=True):
        assert torch.equal(result, torch.zeros_like(like))
    assert_counts(None)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: {"query": [1.0]}, TypeError, "query must be a torch.Tensor, got list"),
        (lambda q: {"key": q.to_sparse()}, TypeError, "key must be a dense tensor"),
        (lambda q: dict.fromkeys(("query", "key", "value"), q.double()), TypeError, "query has dtype torch.float64"),
        (
            lambda q: dict.fromkeys(("query", "key", "value"), q.to(torch.float8_e4m3fn)),
            TypeError,
            "query has dtype torch.float8_e4m3fn",
        ),
        (lambda q: {"value": q.float()}, TypeError, "value has dtype torch.float32, but query has torch.bfloat16"),
        (lambda q: {"key": q[0, 0, 0]}, ValueError, "each needs a rank of 2 or more"),
        (lambda q: {"key": q.to("meta")}, ValueError, "key is on device meta"),
        (lambda q: dict.fromkeys(("query", "key", "value"), q.to("meta")), ValueError, "query is on device meta"),
        (lambda q: {"key": q[:, :2], "value": q[:, :2]}, ValueError, "need enable_gqa=True"),
        (
            lambda q: {"key": q[:, :3], "value": q[:, :3], "enable_gqa": True},
            ValueError,
            "must divide the query's",
        ),
        (lambda q: {"value": q[:, :2]}, ValueError, "heads do not match"),
        (lambda q: {"value": q.repeat(2, 1, 1, 1)}, ValueError, "batch sizes do not broadcast"),
        (lambda q: {"value": q[:, :, :3]}, ValueError, "key has length 5, but value has length 3"),
        (lambda q: {"key": q[..., :8]}, ValueError, "query has head dim 16, but key has head dim 8"),
        (lambda q: {"value": q.repeat(1, 1, 1, 33)}, NotImplementedError, "value has head dim 528"),
        (lambda q: {"query": q[:, :, :1].expand(-1, -1, 2**30, -1)}, NotImplementedError, "query has length"),
        (lambda q: {"attn_mask": q[..., :4] > 0}, ValueError, "attn_mask has shape .* does not broadcast"),
        (lambda q: {"attn_mask": q[None, ..., :5]}, ValueError, "attn_mask has shape .* does not broadcast"),
        (lambda q: {"attn_mask": q[..., :5].int()}, TypeError, "attn_mask has dtype torch.int32"),
        (lambda q: {"attn_mask": q[..., :5].half()}, TypeError, "attn_mask has dtype torch.float16"),
        (lambda q: {"attn_mask": q[..., :5].to("meta")}, ValueError, "attn_mask is on device meta"),
        (lambda q: {"attn_mask": q[..., :5], "is_causal": True}, ValueError, "attn_mask must be None when is_causal"),
        (lambda q: {"dropout_p": -0.1}, ValueError, "dropout_p must be between 0 and 1"),
        (lambda q: {"scale": float("nan")}, ValueError, "scale=nan"),
        (lambda q: {"scale": "1"}, TypeError, "scale must be a number"),
        (lambda q: {"is_causal": "False"}, TypeError, "is_causal must be a bool"),
    ],
)
def test_bad_input_is_named(change, error, message):
    q = randn(2, 4, 5, 16)
    with pytest.raises(error, match=message):
        ours(**{"query": q, "key": q, "value": q, **change(q)})
    assert_counts(None)
