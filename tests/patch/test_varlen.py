"""`aten::_flash_attention_forward` and its backward, and what runs on them: `varlen_attn` and jagged tensors."""

import contextlib
import itertools
import types

import pytest
import torch
from torch.nested._internal import sdpa as jagged_sdpa
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint

import gemsattn
from gemsattn.core import reference
from gemsattn.core.params import FwdParams, Masking, Scoring, Sequences
from gemsattn.core.torch_compat import schema_defaults, varlen_op
from gemsattn.patch import aten_overrides, pairing
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    ON_GPU,
    assert_counts,
    assert_one_pattern,
    compile_whole,
    make_qkv,
    next_dropout,
    randn,
    sdpa,
    size,
    with_rules,
)
from tests.sequences import ints

aten = torch.ops.aten
LENS_Q, LENS_K = size((18, 5), (300, 17, 129)), size((20, 9), (450, 17, 260))
MIXED_BATCH_PASSES = 2  # with `seqused_k`, sequences of few queries get a pass of their own
HAND_BACK = "{when: {pass: forward}, use: pytorch}"


@pytest.fixture(autouse=True)
def _no_history(monkeypatch):
    monkeypatch.setattr(pairing, "_extras_were_ours", set())
    torch.compiler.reset()


@pytest.fixture
def _flash_for_jagged(monkeypatch):
    """PyTorch chooses it on a GPU only."""
    if not ON_GPU:
        monkeypatch.setattr(jagged_sdpa, "_select_sdp_backend", lambda *_: SDPBackend.FLASH_ATTENTION)


def offsets(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def offloading():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor)


def inputs(packed=True, key_heads=1):
    """q, k, v, both offsets and both maxima."""
    rows_q, rows_k = ((sum(lengths),) if packed else (2, lengths[0]) for lengths in (LENS_Q, LENS_K))
    qkv = [randn(*rows, heads, 64) for rows, heads in ((rows_q, 2), (rows_k, key_heads), (rows_k, key_heads))]
    packing = (offsets(LENS_Q), offsets(LENS_K)) if packed else (None, None)
    return [*(tensor.requires_grad_() for tensor in qkv), *packing, max(LENS_Q), max(LENS_K)]


def flash(*args, dropout_p=0.0, causal=False, **options):
    return aten._flash_attention_forward(*args, dropout_p, causal, False, **options)


def head_major(tensor):
    return (tensor if tensor.dim() == 4 else tensor[None]).transpose(1, 2)


def described(args, masking=FULL, scale=0.125, dropout=None, seqused_k=None, alibi_slopes=None):
    *qkv, cum_q, cum_k, max_q, max_k = args
    sequences = () if cum_q is None else (Sequences(cum_q, max_q), Sequences(cum_k, max_k, seqused_k))
    return FwdParams(*map(head_major, qkv), Scoring(scale, alibi_slopes=alibi_slopes), masking, dropout, *sequences)


def assert_right(out, args, *description, **features):
    dout = torch.randn_like(out)
    got = [out, *torch.autograd.grad(out, args[:3], dout)]
    params = described(args, *description, **features)
    assert reference.faults([*map(head_major, got)], params, head_major(dout)) == []


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("options", "masking"),
    [
        ({"window_size_left": -1}, FULL),
        ({"window_size_left": 7, "window_size_right": 3}, Masking(7, 3)),
        ({"causal": True, "window_size_left": 4, "window_size_right": 3}, Masking(4, 0)),
    ],
)
def test_a_backward_follows_our_forward(backend, packed, options, masking):
    args = inputs(packed)
    with gemsattn.enable(strict=True):
        out, lse, *_ = flash(*args, scale=0.2, **options)
    expected = reference.attention(described(args, masking, 0.2)).lse.detach().float()
    torch.testing.assert_close(lse, expected[0] if packed else expected, atol=1e-3, rtol=1e-4)
    assert_right(out, args, masking, 0.2)
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_results_are_laid_out_as_the_meta_kernels_say(packed, by_head):
    def run(args):
        qkv = [tensor.detach().requires_grad_() for tensor in args[:3]]
        results = flash(*qkv, *args[3:])
        grads = torch.autograd.grad(results[0], qkv, torch.ones_like(results[0]))
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (*results, *grads)]

    args = inputs(packed, key_heads=2)
    if by_head:
        args[:3] = [tensor.transpose(-3, -2).contiguous().transpose(-3, -2) for tensor in args[:3]]
    with gemsattn.enable(strict=True):
        assert run(args) == run([arg.to("meta") if torch.is_tensor(arg) else arg for arg in args])
    assert gemsattn.stats().handled == 1


@pytest.mark.parametrize(("packed", "compiled"), [(False, False), (True, False), (True, True)])
def test_the_backward_knows_the_slopes_and_lengths_that_it_is_not_given(portable, packed, compiled):
    args = inputs(packed)
    extras = {"alibi_slopes": torch.tensor([0.3, 0.05], device=DEVICE)}
    if packed:
        extras["seqused_k"] = ints([length - 4 for length in LENS_K])
    given = {name: tensor.clone() for name, tensor in extras.items()}

    def call(*args):
        return flash(*args, **given)[0]

    with gemsattn.enable(strict=True):
        out = (compile_whole(call) if compiled else call)(*args)
    for tensor in given.values():
        tensor.zero_()
    assert_right(out, args, **extras)
    assert_counts(portable, forward=MIXED_BATCH_PASSES if packed else 1, backward=1, handled=1)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_backward_that_has_lost_its_lengths_raises(portable, dropout_p):
    args = inputs()
    with gemsattn.enable(strict=True):
        with offloading():
            out = flash(*args, dropout_p=dropout_p, seqused_k=ints(LENS_K))[0]
        with pytest.raises(NotImplementedError, match="seqused_k"):
            out.sum().backward()
    assert_counts(portable, forward=1 if dropout_p else MIXED_BATCH_PASSES, handled=1)


@pytest.mark.parametrize("how", ["eager", "offloaded", "compiled"])
def test_our_dropout_gets_our_backward_whatever_the_switch(portable, how):
    def call(*args):
        return flash(*args, dropout_p=0.3)[0]

    args = inputs()
    dropout = next_dropout(0.3)
    with gemsattn.enable(strict=True), offloading() if how == "offloaded" else contextlib.nullcontext():
        out = (compile_whole(call) if how == "compiled" else call)(*args)
    assert_right(out, args, dropout=dropout)
    assert_counts(portable, forward=1, backward=1, handled=1)


@pytest.mark.parametrize("compiled", [False, True])
def test_varlen_attn(backend, compiled):
    def call(*args):
        return varlen_attn(*args, window_size=(-1, 0))

    args = inputs(key_heads=2)
    with gemsattn.enable(strict=True):
        out = (compile_whole(call) if compiled else call)(*args)
    assert_right(out, args, CAUSAL)
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.parametrize("through_aten", [False, True])
def test_the_gradient_of_varlen_attns_log_sum_exp(portable, through_aten):
    """An older PyTorch drops it, and so do we. A newer one refuses it, and our `varlen_attn` override computes it."""
    args, options = inputs(key_heads=2), {"return_aux": AuxRequest(lse=True), "window_size": (9, 4), "scale": 0.2}
    gemsattn.enable(strict=True)
    with offloading() if through_aten else contextlib.nullcontext():
        for _ in range(2):
            out, lse = varlen_attn(*args, **options)
    assert (out.grad_fn.name() == "GemsAttentionBackward") != through_aten
    assert lse.shape == args[0].shape[1::-1]
    direct = gemsattn.flash_attn_varlen_func(*args, softmax_scale=0.2, window_size=(9, 4))
    torch.testing.assert_close(out, direct)
    dout, dlse = torch.randn_like(out), torch.ones_like(lse)
    if "return_lse" not in schema_defaults(varlen_op()):
        expected = torch.autograd.grad(out, args[:3], dout, retain_graph=True)
        assert not torch.autograd.grad(lse.sum(), args[0], retain_graph=True)[0].any()
        torch.testing.assert_close(torch.autograd.grad((out, lse), args[:3], (dout, dlse)), expected)
    elif through_aten:
        with pytest.raises(NotImplementedError, match="Backpropagating through the lse"):
            lse.sum().backward()
    else:
        exact = reference.attention(described(args, Masking(9, 4), 0.2)).lse
        got, expected = (torch.autograd.grad(each.sum(), args[:2]) for each in (lse, exact))
        torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02)


def test_varlen_attn_in_a_checkpoint(backend):
    args = inputs(key_heads=2)
    with gemsattn.enable(strict=True):
        assert_right(checkpoint(varlen_attn, *args, use_reentrant=False), args)
    assert_counts(backend, forward=2, backward=1, handled=2)


@pytest.mark.gpu
def test_varlen_attn_gives_pytorchs_log_sum_exp():
    args, options = inputs(key_heads=2), {"return_aux": AuxRequest(lse=True), "window_size": (40, 9), "scale": 0.2}
    expected = varlen_attn(*args, **options)[1]
    with gemsattn.enable(strict=True):
        torch.testing.assert_close(varlen_attn(*args, **options)[1], expected, atol=1e-3, rtol=1e-4)
    assert gemsattn.stats().handled == 1


@pytest.mark.gpu
@pytest.mark.parametrize("ours_first", [True, False])
def test_an_offloaded_backward_is_ours_if_its_forward_or_the_switch_is(backend, ours_first):
    args = inputs(key_heads=2)
    first, second = (gemsattn.enable, gemsattn.disable) if ours_first else (gemsattn.disable, gemsattn.enable)
    with first(), offloading():
        out = varlen_attn(*args)
    with second():
        assert_right(out, args)
    assert_counts(backend, forward=int(ours_first), backward=1, handled=int(ours_first))


def jagged(values, cum_seq, lengths):
    limits = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
    return torch.nested.nested_tensor_from_jagged(values, cum_seq.long(), **limits).transpose(1, 2)


def jagged_qkv(args):
    q, k, v, cum_q, cum_k = args[:5]
    cum_k = cum_k.long()  # one tensor, so that k and v share their ragged dimension
    return jagged(q, cum_q, LENS_Q), jagged(k, cum_k, LENS_K), jagged(v, cum_k, LENS_K)


@pytest.mark.usefixtures("_flash_for_jagged")
@pytest.mark.parametrize("compiled", [False, True])
def test_jagged_tensors(backend, compiled):
    def call(*qkv):
        return sdpa(*qkv, scale=0.2).transpose(1, 2).values()

    args = inputs(key_heads=2)
    with gemsattn.enable(strict=True):
        out = (compile_whole(call) if compiled else call)(*jagged_qkv(args))
    assert_right(out, args, FULL, 0.2)
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.usefixtures("_flash_for_jagged")
def test_explain_knows_jagged_tensors(backend):
    explanation = gemsattn.explain(*jagged_qkv(inputs(key_heads=2)))
    assert (explanation.forward.kernel, explanation.backward.kernel) == (f"{backend} forward", f"{backend} backward")
    assert_counts(None)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_jagged_tensors_in_float32_stay_with_pytorch():
    x = jagged(randn(sum(LENS_Q), 2, 64, dtype=torch.float32), offsets(LENS_Q), LENS_Q)
    expected = sdpa(x, x, x)
    with gemsattn.enable():
        assert torch.equal(sdpa(x, x, x).values(), expected.values())
    assert "in 16 bits" in str(gemsattn.explain(x, x, x))
    assert_counts(None, reasons=size({}, {"cu_seqlens_q in efficient attention": 1}))  # the CPU takes the math path


def test_cudnns_own_op_is_counted_or_raises():
    qkv = make_qkv(grad=False)
    length = qkv[0].shape[2]

    def call():
        return aten._cudnn_attention_forward(*qkv, None, None, None, length, length, True)[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        if not ON_GPU:
            library.impl("_cudnn_attention_forward", lambda q, *_: (q + 1, *[None] * 3, 0, 0, *[None] * 3), "CPU")
        expected = call()
        with gemsattn.enable():
            assert torch.equal(call(), expected)
        with gemsattn.enable(strict=True), pytest.raises(NotImplementedError, match="_cudnn_attention_forward"):
            call()
    assert_counts(None, reasons={"cuDNN's own op": 1})


def test_a_dimension_that_is_ragged_before_the_heads_makes_a_dense_call(backend):
    x = torch.nested.nested_tensor_from_jagged(randn(3, 2, size(20, 300), 64), ints([0, 1, 3]).long())
    assert gemsattn.explain(x, x, x).forward.kernel == f"{backend} forward"
    with gemsattn.enable(strict=True):
        sdpa(x, x, x)
    assert_counts(backend, forward=1, handled=1)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda args: [*args[:3], args[3].long(), *args[4:]], {}),
        (lambda args: [*args[:4], None, *args[5:]], {}),
        # PyTorch's kernel reads a fourth size without looking at the rank.
        pytest.param(lambda args: [*args[:3], None, None, *args[5:]], {}, marks=pytest.mark.no_gpu),
        (lambda args: [args[0][None], *args[1:]], {}),
        (lambda args: [*args[:2], args[2][..., :32], *args[3:]], {}),
        (lambda args: args, {"seqused_k": ints([1] * 9)}),
    ],
)
def test_invalid_input_is_left_to_pytorch(change, options):
    args = change(inputs())
    with pytest.raises(RuntimeError) as stock:
        flash(*args, **options)
    with gemsattn.enable(strict=True), pytest.raises(RuntimeError) as ours:
        flash(*args, **options)
    assert str(ours.value) == str(stock.value) if ON_GPU else "has no kernel for cpu" in str(ours.value)
    assert_counts(None)


def test_checking_names_a_bad_offset(monkeypatch):
    monkeypatch.setenv("GEMSATTN_CHECK", "1")
    args = inputs(key_heads=2)
    args[4][-1] += 1
    with gemsattn.enable(), pytest.raises(ValueError, match=r"cum_seq_k\[\d\] is \d+, beyond"):
        varlen_attn(*args)
    assert_counts(None)


def test_a_hand_back_rule_applies_unless_strict(portable):
    args = inputs(key_heads=2)
    with with_rules(HAND_BACK):
        with gemsattn.enable(), size(pytest.raises(NotImplementedError, match="for cpu"), contextlib.nullcontext()):
            assert_right(varlen_attn(*args), args)
        assert_counts(None, reasons=size({}, {"faster in PyTorch": 1}))
        with gemsattn.enable(strict=True):
            varlen_attn(*args)
    assert_counts(portable, forward=1, handled=1)


@pytest.mark.gpu
def test_a_declined_call_is_counted_or_raises():
    args, used = inputs(packed=False), ints([LENS_K[0]] * 2)
    with gemsattn.enable():
        assert_right(flash(*args, seqused_k=used)[0], args)
    assert_counts(None, reasons={"seqused_k without cum_seq_q": 1})
    with gemsattn.enable(strict=True), pytest.raises(NotImplementedError, match="seqused_k without cum_seq_q"):
        flash(*args, seqused_k=used)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_what_the_flash_override_of_sdpa_declines_is_counted_once(dropout_p):
    qkv = make_qkv()
    with with_rules(HAND_BACK), gemsattn.enable():
        out = aten._scaled_dot_product_flash_attention(*qkv, dropout_p)[0]
        (dv,) = torch.autograd.grad(out, qkv[2], out)
    assert_one_pattern(out, qkv[2], dv)
    assert_counts(None, reasons={"faster in PyTorch": 1})


@pytest.mark.no_gpu
def test_a_fused_op_that_pytorchs_kernel_calls_is_left_to_pytorch(portable):
    args = inputs()
    stock = types.SimpleNamespace(call_boxed=lambda _keyset, *args: flash(*args))
    with gemsattn.enable(strict=True):
        with pytest.raises(NotImplementedError, match="has no kernel for cpu"):
            aten_overrides.stock_kernel(None, stock)(None, *args)
        assert_counts(None)
        flash(*args)
    assert_counts(portable, forward=1, handled=1)
