"""Eager calls under `enable()`: the switch, the counters, fallbacks and `explain()`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel

import gemsattn
from gemsattn.core import reference
from gemsattn.runtime import tables
from gemsattn.runtime.compile import CompileError
from gemsattn.runtime.passes import PassBuilder
from tests.helpers import (
    DEVICE,
    FULL,
    HALF,
    TOP_LEFT,
    assert_counts,
    assert_right,
    describe_call,
    in_form,
    make_qkv,
    next_dropout,
    randn,
    run_python,
    sdpa,
    size,
    with_rules,
)

HAND_BACK = "{when: {pass: forward}, use: pytorch}"


def test_a_training_call(backend):
    qkv = make_qkv(size(20, 300), size(30, 500), heads=4, key_heads=2)
    with gemsattn.enable(strict=True):
        out = sdpa(query=qkv[0], key=qkv[1], value=qkv[2], is_causal=True, scale=-0.2, enable_gqa=True)
    assert_right(out, qkv, TOP_LEFT, -0.2)  # the backward follows its forward out of the block
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(backend, mode):
    with gemsattn.enable(strict=True), mode():
        qkv = make_qkv(heads=2, key_heads=1, dim_v=32, grad=False)
        out = sdpa(*qkv)
    assert_right(out, qkv)
    assert_counts(backend, forward=1, handled=1)


def test_autocast(backend):
    q, k, _ = make_qkv(dtype=torch.float32)
    v = randn(*k.shape)
    with gemsattn.enable(strict=True), torch.autocast(DEVICE.type, HALF):
        out = sdpa(q, k, v)
        out.sum().backward()
    assert_right(out.detach(), [q.to(HALF), k.to(HALF), v])
    assert q.grad.dtype == torch.float32
    assert_counts(backend, forward=1, backward=1, handled=1)


def test_a_mask_and_dropout_outlive_the_block(backend):
    qkv = make_qkv(20, 30)
    mask = randn(20, 30) > 0
    dropout = next_dropout(0.2)
    with gemsattn.enable(strict=True):
        out = sdpa(*qkv, mask, 0.2)
    assert_right(out, qkv, mask=mask[None, None], dropout=dropout)
    assert_counts(backend, forward=1, backward=1, handled=1)


def test_a_mask_with_is_causal_is_pytorchs_to_judge():
    q = randn(8, 8)
    with gemsattn.enable(strict=True), pytest.raises(RuntimeError, match="attn_mask should not be set"):
        sdpa(q, q, q, q, is_causal=True)
    assert_counts(None)


def test_other_ranks_give_a_contiguous_result(backend):
    q = randn(5, 3, 64).transpose(0, 1)
    with gemsattn.enable(strict=True):
        assert sdpa(q, q, q).is_contiguous()
    assert_counts(backend, forward=1, handled=1)


@pytest.mark.parametrize(("form", "dropout_p"), [(None, 0.0), ("bool", 0.3), ("bias", 0.3)])
def test_second_derivatives(portable, form, dropout_p):
    def second(attention):
        first = torch.autograd.grad(attention(x, x, x.detach()).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    x, visible = make_qkv(9, dtype=torch.float32)[0], randn(1, 1, 9, 9) > 0
    visible[:, :, 4] = False
    mask = form and in_form(form, visible, torch.float32).requires_grad_(form == "bias")
    leaves = [x, mask] if form == "bias" else [x]
    masking, dropout = (FULL, next_dropout(dropout_p)) if form else (TOP_LEFT, None)
    expected = second(lambda *qkv: reference.attention(describe_call(qkv, masking, None, mask, dropout)).out)
    with gemsattn.enable(strict=True):
        got = second(lambda *qkv: sdpa(*qkv, mask, dropout_p, is_causal=not form))
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)
    assert_counts(portable, forward=1, backward=1, handled=1, bias_gradient=int(form == "bias"))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(backend):
    qkv = make_qkv()
    with gemsattn.enable(strict=True):
        out = sdpa(*qkv)
    douts = randn(2, *out.shape)
    grads = torch.autograd.grad(out, qkv, douts, is_grads_batched=True)
    for dout, *each in zip(douts, *grads, strict=True):
        assert reference.faults([out, *each], describe_call(qkv), dout) == []
    assert_counts(backend, forward=1, backward=2, handled=1)


def test_empty_calls_are_handled():
    qkv = make_qkv(4, 0)
    with gemsattn.enable():
        assert torch.equal(sdpa(*qkv), torch.zeros_like(qkv[0]))
    assert_counts(None, handled=1)


def test_the_latest_call_wins_and_blocks_restore():
    qkv = make_qkv(4, dtype=torch.float64)
    assert not gemsattn.is_enabled()
    assert repr(gemsattn.enable(strict=True)) == "<gemsattn is enabled>"
    with gemsattn.disable():
        assert not gemsattn.is_enabled()
        with gemsattn.enable():
            sdpa(*qkv)
        assert not gemsattn.is_enabled()
    with pytest.raises(NotImplementedError, match="strict"):
        sdpa(*qkv)
    with pytest.raises(KeyError), gemsattn.disable():
        raise KeyError
    assert gemsattn.is_enabled()
    gemsattn.enable()
    sdpa(*qkv)
    assert_counts(None, reasons={"dtype float64": 2})


def test_blocks_in_two_threads_may_overlap():
    entered, may_leave = threading.Event(), threading.Event()

    def other_block():
        with gemsattn.enable():
            entered.set()
            may_leave.wait(60)
            return gemsattn.is_enabled()

    with ThreadPoolExecutor(1) as pool:
        with gemsattn.enable():
            other = pool.submit(other_block)
            entered.wait(60)
        may_leave.set()
        assert other.result()
    assert not gemsattn.is_enabled()


def test_a_block_restores_past_a_scope_that_was_never_entered():
    with gemsattn.enable():
        kept = gemsattn.enable(strict=True)
    assert repr(kept) == "<gemsattn is disabled>"


@pytest.mark.parametrize("switch", [gemsattn.enable, gemsattn.batch_invariant])
def test_a_scope_serves_one_block(switch):
    scope = switch()
    with scope:
        assert gemsattn.is_enabled()
    with pytest.raises(RuntimeError, match="anew for each `with` block"), scope:
        pass
    assert not gemsattn.is_enabled()


def test_a_rule_that_fails_to_compile_is_not_called_slower(monkeypatch):
    def failing(*_):
        raise CompileError("OSError: No space left on device")

    monkeypatch.setattr(PassBuilder, "compile", failing)
    rule = "{use: {family: portable, block_m: 16, block_n: 16, stages: 1}}"
    with with_rules(rule, HAND_BACK), gemsattn.enable(), pytest.warns(UserWarning, match="No space left"):
        sdpa(*make_qkv(grad=False))
    assert_counts(None, reasons={"no kernel": 1})


def test_disable_restores_stock_bit_for_bit():
    """In a process of its own, where the first results come from before any hook exists."""
    script = f"""
import sys, warnings, torch, gemsattn
assert "triton" not in sys.modules and not torch.cuda.is_initialized()
assert "gemsattn" not in torch._C._dispatch_dump("aten::scaled_dot_product_attention")
torch.manual_seed(0)
qkv = [torch.randn(1, 2, 40, 64, device="{DEVICE}", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
def run():
    out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
    return out.grad_fn.name(), out, *torch.autograd.grad(out.sum(), qkv)
before = run()
with warnings.catch_warnings():
    warnings.simplefilter("error")
    gemsattn.enable(strict=True)
during = run()
gemsattn.disable()
after = run()
assert before[0] == after[0] != during[0] and all(map(torch.equal, before[1:], after[1:]))
print(gemsattn.stats().handled, sum(gemsattn.stats().kernels.values()))
"""
    assert run_python("-c", script, TRITON_INTERPRET=size("1", "0")).split() == ["1", "2"]


def test_other_flash_implementations_come_and_go():
    """In a process of its own, so that the other is active before any hook exists."""
    script = f"""
import types, torch, gemsattn
from torch.nn import attention
op = torch.ops.aten._scaled_dot_product_flash_attention{size("_for_cpu", "")}.default
def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, lambda *_, **__: 1 / 0, "{DEVICE.type.upper()}")
    return types.SimpleNamespace(remove=library._destroy)
attention.register_flash_attention_impl("other", register_fn=register)
q = torch.randn(1, 2, 40, 64, device="{DEVICE}", dtype=torch.bfloat16)
def who():
    gemsattn.reset_stats()
    try:
        op(q, q, q)
    except ZeroDivisionError:
        return print("other")
    print("ours" if gemsattn.stats().handled else "stock")
attention.activate_flash_attention_impl("other")
with gemsattn.enable(): who()
who()
attention.restore_flash_attention_impl(); who()
attention.activate_flash_attention_impl("gemsattn"); who()
attention.activate_flash_attention_impl("other"); who()
attention.restore_flash_attention_impl(); who()
attention.register_flash_attention_impl("later", register_fn=register)
for name in ("other", "later"):
    gemsattn.enable(strict=True)
    attention.activate_flash_attention_impl(name); who()
    gemsattn.disable(); who()
    attention.restore_flash_attention_impl(); who()
"""
    runs = run_python("-c", script, TRITON_INTERPRET=size("1", "0")).split()
    assert runs == ["ours", "other", "stock"] * 4


def test_a_backward_follows_our_forward_past_the_activation_of_another(portable):
    name, key = f"_scaled_dot_product_flash_attention{size('_for_cpu', '')}", DEVICE.type.upper()

    def register():
        library = torch.library.Library("aten", "IMPL")
        for op in (name, f"{name}_backward"):
            library.impl(op, lambda *_, **__: 1 / 0, key)
        return SimpleNamespace(remove=library._destroy)

    qkv = make_qkv()
    with gemsattn.enable(strict=True):
        out = getattr(torch.ops.aten, name)(*qkv)[0]
    attention.register_flash_attention_impl("failing", register_fn=register)
    attention.activate_flash_attention_impl("failing")
    try:
        assert_right(out, qkv)
    finally:
        attention.restore_flash_attention_impl()
    assert_counts(portable, forward=1, backward=1, handled=1)


def test_without_the_interpreter_the_cpu_stays_with_pytorch():
    script = """
import torch, gemsattn
q = torch.randn(1, 2, 8, 16)
before = torch.nn.functional.scaled_dot_product_attention(q, q, q)
gemsattn.enable()
assert torch.equal(before, torch.nn.functional.scaled_dot_product_attention(q, q, q))
print(gemsattn.stats().reasons, gemsattn.explain(q, q, q))
"""
    output = run_python("-c", script)
    assert "{'device cpu': 1}" in output
    assert "TRITON_INTERPRET=1" in output


def test_toggling_while_other_threads_run(backend):
    qkv = make_qkv(size(4, 200), heads=1, grad=False)
    done = threading.Event()

    def toggle():
        while not done.wait(1e-4):
            (gemsattn.disable if gemsattn.is_enabled() else gemsattn.enable)()

    def work():
        outputs = []
        while len(outputs) < 100 or gemsattn.stats().handled < 20:
            outputs.append(sdpa(*qkv))
        return outputs

    with ThreadPoolExecutor(4) as pool:
        pool.submit(toggle)
        try:
            outputs = [out for worker in [pool.submit(work) for _ in range(3)] for out in worker.result()]
        finally:
            done.set()
    for out in outputs:
        assert_right(out, qkv)
    handled = gemsattn.stats().handled
    assert 20 <= handled < len(outputs)
    assert_counts(backend, forward=handled, handled=handled)


UNSUPPORTED = {
    "dtype float64": lambda q: ((q.double(),) * 3, {"dropout_p": 0.5}),
    "head dim": lambda q: ((q.repeat(1, 1, 1, 9),) * 3, {"attn_mask": q[..., :8] > -1}),
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_what_is_not_built_falls_back_and_is_counted_once(reason):
    q = randn(2, 2, 8, 64).requires_grad_()

    def run():
        torch.manual_seed(1)
        args, kwargs = UNSUPPORTED[reason](q)
        out = sdpa(*args, **kwargs)
        return out, *torch.autograd.grad(out.sum(), q)

    expected = run()
    with gemsattn.enable():
        assert all(map(torch.equal, run(), expected))
    with gemsattn.enable(strict=True), pytest.raises(NotImplementedError, match="gemsattn is strict"):
        run()
    assert_counts(None, reasons={reason: 1})


def test_a_subclass_is_counted_too():
    class Tagged(torch.Tensor):
        pass

    q = randn(8, 16).double().as_subclass(Tagged)
    with gemsattn.enable():
        sdpa(q, q, q)
    assert_counts(None, reasons={"dtype float64": 1})


def test_a_call_without_a_kernel_falls_back():
    qkv = make_qkv()
    expected = sdpa(*qkv)
    with tables.override(tables.Tables([])), gemsattn.enable():
        assert torch.equal(sdpa(*qkv), expected)
    assert_counts(None, reasons={"no kernel": 1})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_fall_back():
    x = torch.nested.nested_tensor([randn(2, n, 16) for n in (3, 5)])
    expected = sdpa(x, x, x)
    with gemsattn.enable():
        assert all(map(torch.equal, sdpa(x, x, x).unbind(), expected.unbind()))
    assert "nested" in str(gemsattn.explain(x, x, x))
    assert_counts(None, reasons={"nested tensor": 1})


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("fault", [lambda k: k.float(), lambda k: k[0, ..., :8], lambda k: k[:, :2]])
def test_invalid_input_gets_pytorchs_own_error(fault, strict):
    """None of these reaches cuDNN, which crashes when it is given the same invalid call twice."""
    q = randn(1, 4, 8, 64)
    with pytest.raises(RuntimeError) as stock:
        sdpa(q, fault(q), fault(q))
    with gemsattn.enable(strict=strict), pytest.raises(RuntimeError) as ours:
        sdpa(q, fault(q), fault(q))
    assert str(ours.value) == str(stock.value)
    assert_counts(None)


def test_sdpa_kernel_math_is_obeyed():
    qkv = make_qkv()
    with sdpa_kernel(SDPBackend.MATH):
        expected = sdpa(*qkv)
        with gemsattn.enable():
            assert torch.equal(sdpa(*qkv), expected)
        assert gemsattn.explain(*qkv).reasons == ("sdpa_kernel allows only the math backend",)
    assert_counts(None, reasons={"sdpa_kernel(MATH)": 1})


def test_a_hand_back_rule_binds_only_plain_enable():
    qkv = make_qkv()
    with with_rules(HAND_BACK):
        expected = sdpa(*qkv)
        with gemsattn.enable():
            out = sdpa(*qkv)
            out.sum().backward()
            assert "test.yaml rule 1 hands this call back" in str(gemsattn.explain(*qkv))
        assert torch.equal(out, expected)
        assert_counts(None, reasons={"faster in PyTorch": 1})
        with gemsattn.enable(strict=True):
            assert gemsattn.explain(*qkv).handled
            assert_right(sdpa(*qkv), qkv)
        gemsattn.scaled_dot_product_attention(*qkv)
    assert_counts("portable", forward=2, backward=1, handled=1)


def test_explain_names_what_then_runs(backend):
    qkv = make_qkv()
    explanation = gemsattn.explain(*qkv, is_causal=True)
    assert_counts(None)
    with gemsattn.enable():
        sdpa(*qkv, is_causal=True).sum().backward()
    assert gemsattn.stats().kernels == {explanation.forward.kernel: 1, explanation.backward.kernel: 1}
    assert str(explanation).startswith(f"{backend} forward: {explanation.forward.tiles.block_m} queries x ")
    assert ".yaml rule " in explanation.forward.rule
    with torch.no_grad():
        assert gemsattn.explain(*qkv).backward is None


def test_explain_names_the_bias_gradient():
    explanation = gemsattn.explain(*make_qkv(4, grad=False), randn(4, 4).requires_grad_())
    assert explanation.backward is None
    assert str(explanation).splitlines()[1].startswith("portable bias gradient: ")


def test_explain_gives_every_reason():
    q = randn(1, 2, 8, 16).double()
    explanation = gemsattn.explain(q, q, q, q[..., :7], dropout_p=1.5)
    assert not explanation.handled
    assert [reason.split()[0] for reason in explanation.reasons] == ["query", "attn_mask", "dropout_p"]
