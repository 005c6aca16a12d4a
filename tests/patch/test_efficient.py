"""`aten::_efficient_attention_forward` and its backward, and `causal_lower_right`, which runs on them in float32."""

import contextlib

import pytest
import torch
from torch.nn.attention import bias as causal_biases
from torch.utils.checkpoint import checkpoint

import gemsattn
from tests.helpers import (
    CAUSAL,
    FULL,
    ON_GPU,
    TOP_LEFT,
    assert_counts,
    assert_one_pattern,
    assert_right,
    compile_whole,
    make_qkv,
    next_dropout,
    randn,
    sdpa,
    size,
)
from tests.patch.test_aten_overrides import layouts
from tests.patch.test_varlen import offloading
from tests.sequences import ints

aten = torch.ops.aten
LEN_Q, LEN_K = size(20, 300), size(32, 512)


def inputs(**options):
    return make_qkv(LEN_Q, LEN_K, batch=size(2, 1), dtype=torch.float32, **options)


def results(qkv, mask_type=2, bias=None, dropout_p=0.0, packing=(None,) * 4, **options):
    rows = (tensor.transpose(1, 2) for tensor in qkv)
    return aten._efficient_attention_forward(*rows, bias, *packing, dropout_p, mask_type, True, **options)


def efficient(*args, **options):
    return results(*args, **options)[0].transpose(1, 2)


def lower_right(*qkv):
    return sdpa(*qkv, causal_biases.causal_lower_right(LEN_Q, LEN_K))


@pytest.fixture
def _efficient_for_lower_right(monkeypatch):
    """PyTorch chooses it on a GPU only."""
    if not ON_GPU:
        monkeypatch.setattr(causal_biases, "can_use_efficient_attention", lambda *_: True)


@pytest.fixture
def _stock_kernel(monkeypatch):
    """The CPU has none, so the meta kernel stands in."""

    def on_meta(_kernel, _keyset, args, kwargs):
        moved = [each.to("meta") if torch.is_tensor(each) else each for each in args]
        found = aten._efficient_attention_forward(*moved)
        return tuple(torch.zeros_like(each, device="cpu") if torch.is_tensor(each) else each for each in found)

    if not ON_GPU:
        monkeypatch.setattr("gemsattn.patch.aten_overrides.with_stock_ops", on_meta)


@pytest.mark.parametrize(("mask_type", "masking"), [(0, FULL), (1, TOP_LEFT), (2, CAUSAL)])
def test_a_backward_follows_our_forward(portable, mask_type, masking):
    qkv = inputs(dim_v=32)
    with gemsattn.enable(strict=True):
        out = efficient(qkv, mask_type, scale=0.2)
    assert_right(out, qkv, masking, 0.2)
    assert_counts(portable, forward=1, backward=1, handled=1)


@pytest.mark.usefixtures("_efficient_for_lower_right")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_causal_lower_right_in_float32(portable, checkpointed):
    qkv = inputs()
    with gemsattn.enable(strict=True):
        out = checkpoint(lower_right, *qkv, use_reentrant=False) if checkpointed else lower_right(*qkv)
    assert_right(out, qkv, CAUSAL)
    assert_counts(portable, forward=1 + checkpointed, backward=1, handled=1 + checkpointed)


@pytest.mark.parametrize("how", ["eager", "offloaded", "compiled"])
def test_our_dropout_and_bias_get_our_backward_whatever_the_switch(portable, how):
    qkv = inputs()
    bias, dropout = randn(*qkv[0].shape[:3], LEN_K, dtype=torch.float32).requires_grad_(), next_dropout(0.3)
    torch.compiler.reset()
    call = compile_whole(efficient) if how == "compiled" else efficient
    with gemsattn.enable(strict=True), offloading() if how == "offloaded" else contextlib.nullcontext():
        out = call(qkv, 2, bias, 0.3)
    assert_right(out, qkv, CAUSAL, mask=bias, dropout=dropout)
    assert_counts(portable, forward=1, backward=1, handled=1, bias_gradient=1)


@pytest.mark.parametrize("contiguous", [False, True])
def test_results_are_laid_out_as_the_meta_kernel_says(contiguous):
    def run(q, k, v):
        out, lse, seed, offset, *lengths = found = results((q, k, v))
        tensors = out, *(tensor.transpose(1, 2) for tensor in (q, k, v)), None, out, None, None
        grads = aten._efficient_attention_backward(*tensors, *lengths, lse, 0.0, seed, offset, 2, False)
        return layouts(found), layouts(grads[:3])

    qkv = [tensor.contiguous() if contiguous else tensor for tensor in inputs(dim_v=32, grad=False)]
    with gemsattn.enable(strict=True):
        forward, backward = run(*qkv)
    assert forward == layouts(results([tensor.to("meta") for tensor in qkv]))
    assert backward == layouts([torch.empty_like(tensor.transpose(1, 2)) for tensor in qkv])
    assert gemsattn.stats().handled == 1


@pytest.mark.usefixtures("_stock_kernel")
@pytest.mark.parametrize("reason", ["cu_seqlens_q in efficient attention", "window_size"])
def test_what_we_decline_is_counted_or_raises(reason):
    qkv = make_qkv(LEN_Q, LEN_K, batch=1, dtype=torch.float32, grad=False)
    packing = ints([0, 8, LEN_Q]), ints([0, 8, LEN_K]), LEN_Q, LEN_K
    options = {"window_size": 8} if reason == "window_size" else {"packing": packing}
    expected = efficient(qkv, **options) if ON_GPU else torch.zeros_like(qkv[0])
    with gemsattn.enable():
        assert torch.equal(efficient(qkv, **options), expected)
    with gemsattn.enable(strict=True), pytest.raises(NotImplementedError, match=reason):
        efficient(qkv, **options)
    assert_counts(None, reasons={reason: 1})


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_backward_follows_pytorchs_forward(dropout_p):
    qkv = inputs()
    with gemsattn.enable(strict=True):
        with gemsattn.disable():
            out = efficient(qkv, dropout_p=dropout_p)
        (dv,) = torch.autograd.grad(out, qkv[2], out)
    assert_one_pattern(out, qkv[2], dv)
    assert_counts(None)


@pytest.mark.gpu
def test_the_log_sum_exp_is_pytorchs():
    qkv = inputs(grad=False)
    expected = results(qkv)
    with gemsattn.enable(strict=True):
        got = results(qkv)
    torch.testing.assert_close(got[1][..., :LEN_Q], expected[1][..., :LEN_Q], atol=1e-3, rtol=1e-4)
    assert (got[1].shape, got[4:]) == (expected[1].shape, expected[4:])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors_keep_their_own_reason():
    x = torch.nested.nested_tensor([randn(n, 2, 64, dtype=torch.float32) for n in (30, 50)]).transpose(1, 2)
    with gemsattn.enable():
        sdpa(x, x, x)
    assert_counts(None, reasons={"nested tensor": 1})
