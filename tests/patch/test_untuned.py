"""Plain `enable()` on a GPU whose shipped tiles were never timed. The device at hand passes for one."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemsattn
from gemsattn.core import reference, torch_compat
from gemsattn.core.params import Masking
from gemsattn.ops import dry_run
from gemsattn.ops.dry_run import compile_pass
from gemsattn.ops.plan import UNTUNED, Planner, needs_tuning
from gemsattn.patch import stock_paths
from gemsattn.runtime import tables
from gemsattn.runtime.device import ARCHITECTURES
from gemsattn.runtime.passes import PassBuilder
from gemsattn.tools.compile import absent_gpu
from tests.backends.compiled.compile_for import describe_call
from tests.helpers import DEVICE, FULL, TOP_LEFT, additive, assert_counts, assert_right, make_qkv, randn, sdpa, size
from tests.patch.test_varlen import described, head_major, inputs
from tests.patch.test_varlen_backend import CUDNN, without_gradients

CALLERS = {
    "eager": sdpa,
    "checkpoint": lambda *args, **kwargs: checkpoint(sdpa, *args, use_reentrant=False, **kwargs),
}


@pytest.fixture
def untuned(monkeypatch):
    monkeypatch.setattr(tables, "_ships_measured", lambda _: False)


def assert_handed_back(calls=1):
    assert_counts(None, reasons={UNTUNED.label: calls})


def assert_taken():
    stats = gemsattn.stats()
    assert (stats.fallbacks, stats.handled > 0, bool(stats.kernels)) == (0, True, True)
    gemsattn.reset_stats()


def for_the_math_path():
    qkv = make_qkv(key_heads=1, dim=16, dim_v=10, dtype=torch.float32)
    assert torch._fused_sdp_choice(*qkv, enable_gqa=True) == SDPBackend.MATH.value
    return qkv


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("masking", [FULL, TOP_LEFT])
def test_a_call_for_a_fused_kernel_is_handed_back(untuned, caller, masking):
    qkv, is_causal = make_qkv(), masking == TOP_LEFT
    expected = sdpa(*qkv, is_causal=is_causal)
    with gemsattn.enable():
        assert gemsattn.explain(*qkv, is_causal=is_causal).reasons == (UNTUNED.message,)
        out = CALLERS[caller](*qkv, is_causal=is_causal)
        assert_handed_back()
        out.sum().backward()
    assert torch.equal(out, expected)
    assert not gemsattn.stats().kernels
    assert "gemsattn tune" in UNTUNED.label


def test_the_decision_is_cached(untuned, monkeypatch):
    fused, unfused = make_qkv(), for_the_math_path()
    with gemsattn.enable():
        for _ in range(2):
            sdpa(*fused)
            sdpa(*unfused, enable_gqa=True)
            monkeypatch.setattr(Planner, "choose", None)
            monkeypatch.setattr(torch_compat, "pytorchs_backends", None)
    assert (gemsattn.stats().handled, gemsattn.stats().reasons) == (2, {UNTUNED.label: 2})


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("form", [lambda visible: visible, additive], ids=["bool", "additive"])
def test_a_mask_is_taken(untuned, caller, form):
    qkv = make_qkv()
    mask = form(torch.ones(1, 1, qkv[0].shape[2], qkv[1].shape[2], dtype=torch.bool, device=DEVICE).tril())
    with gemsattn.enable():
        assert gemsattn.explain(*qkv, mask).handled
        assert_right(CALLERS[caller](*qkv, mask), qkv, mask=mask)
    assert_taken()


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("leading", [(), (None,)], ids=["rank 4", "rank 5"])
def test_a_call_for_the_math_path_is_taken(untuned, caller, leading):
    qkv = for_the_math_path()
    given = [each[leading] for each in qkv]
    with gemsattn.enable():
        assert gemsattn.explain(*given, enable_gqa=True).handled
        assert_right(CALLERS[caller](*given, enable_gqa=True).flatten(0, len(leading)), qkv)
    assert_taken()


def test_under_a_mode_each_call_is_counted_under_its_own_reason(untuned):
    with gemsattn.enable(), FlopCounterMode(display=False):
        sdpa(*make_qkv())
        sdpa(*for_the_math_path(), enable_gqa=True)
    assert gemsattn.stats().reasons == {UNTUNED.label: 1, "math path under a mode": 1}


def test_forward_mode_is_taken(untuned):
    qkv = tuple(make_qkv(grad=False))
    with gemsattn.enable():
        out, _ = torch.func.jvp(sdpa, qkv, qkv)
    assert_right(out, qkv)
    assert "portable tangent" in gemsattn.stats().kernels
    assert_taken()


def test_strict_and_direct_calls_are_taken(untuned):
    qkv = make_qkv(grad=False)
    with gemsattn.enable(strict=True):
        assert gemsattn.explain(*qkv).handled
        assert_right(sdpa(*qkv), qkv)
    with gemsattn.enable():
        assert_right(gemsattn.scaled_dot_product_attention(*qkv), qkv)
    assert sum(gemsattn.stats().kernels.values()) == 2
    assert_taken()


def test_a_rule_of_the_users_lifts_it_for_the_calls_that_it_matches(untuned, config):
    config.mkdir()
    use = "{family: portable, block_m: 32, block_n: 32, stages: 1}"
    (config / "mine.yaml").write_text(f"{{format: 1, rules: [{{when: {{with: causal}}, use: {use}}}]}}")
    qkv = make_qkv()
    with gemsattn.enable():
        assert_right(sdpa(*qkv, is_causal=True), qkv, TOP_LEFT)
        assert_taken()
        sdpa(*qkv)
        assert_handed_back()


def test_multi_head_attention(untuned):
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True, device=DEVICE).eval()
    x = randn(2, 9, 32, dtype=torch.float32)
    padding = torch.arange(9, device=DEVICE).expand(2, 9) > 6
    for mask, check in ((None, assert_handed_back), (padding, assert_taken)):
        with torch.no_grad():
            expected = layer(x, x, x, mask, need_weights=False)[0]
            with gemsattn.enable():
                torch.testing.assert_close(layer(x, x, x, mask, need_weights=False)[0], expected)
        check()


def test_varlen_attn_is_handed_back_even_with_a_window(untuned):
    args = inputs(key_heads=2)
    with gemsattn.enable():
        with size(pytest.raises(NotImplementedError, match="for cpu"), contextlib.nullcontext()):
            varlen_attn(*args, window_size=(5, 0))
        assert not torch.ops.later_torch_attn._varlen_attn(*without_gradients(args), backend=CUDNN)[0].any()
    assert_handed_back(size(1, 2))


def test_varlen_attn_is_taken_where_pytorch_has_no_kernel(untuned):
    args = without_gradients(inputs(key_heads=2))
    args[:3] = [each.float() for each in args[:3]]
    with gemsattn.enable():
        out = varlen_attn(*args, window_size=(5, 0))
    assert reference.faults([head_major(out)], described(args, Masking(5, 0))) == []
    assert_taken()


def test_a_vendor_without_a_fused_kernel_keeps_ours(untuned, monkeypatch):
    monkeypatch.setattr(stock_paths, "has_aten_overrides", lambda _: False)
    qkv = make_qkv(grad=False)
    with gemsattn.enable():
        assert_right(sdpa(*qkv), qkv)
    assert_taken()


@pytest.mark.parametrize("choice", [SDPBackend.OVERRIDEABLE, SDPBackend.MATH])
def test_pytorch_is_asked_on_an_intel_gpu(monkeypatch, choice):
    monkeypatch.setattr(torch_compat, "pytorchs_backends", lambda *_, **__: {choice})
    assert stock_paths.is_unfused((SimpleNamespace(is_xpu=True),), None, False) == (choice == SDPBackend.MATH)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_only_hopper_is_measured_and_there_the_default_table_counts_too(arch):
    device, is_guess = absent_gpu(arch), arch != "sm90"
    assert tables.is_measured(device) != is_guess
    for table in tables.in_force(device).tables:
        rule = next(rule for rule in table.rules if rule.config and not tables.is_simulated(rule, device))
        assert needs_tuning(rule, describe_call("float16", 64, None, 0, 0.1), device) == is_guess
        packed = describe_call("float16", 64, None, 0, 0.1, "packed")
        assert needs_tuning(rule, packed, device) == (is_guess and arch != "sm75")


@pytest.fixture
def is_left_untuned(monkeypatch):
    """Plans a call, without compiling it, for an sm86 whose shipped table is from a simulation."""
    device = absent_gpu("sm86")
    own, default = tables.shipped(device).tables
    rules = tuple(rule for rule in own.rules if rule.config)
    shipped = tables.Tables([own._replace(measured_on="sm86 simulated on NVIDIA H200", rules=rules), default])
    monkeypatch.setattr(tables, "shipped", lambda *_: shipped)
    assert not tables.is_measured(device)  # compiled FlexAttention asks, and no simulation times that

    def is_left_untuned(dtype, dim, *extras):
        params = describe_call(dtype, dim, None, 0, 0.1, *extras)
        return compile_pass(params, device=device, may_hand_back=True) is UNTUNED

    monkeypatch.setattr(PassBuilder, "compile", lambda *_: True)
    monkeypatch.setattr(dry_run, "find_binaries", lambda *_: [])
    return is_left_untuned


@pytest.mark.no_gpu
def test_a_simulation_lifts_it_only_for_what_it_has_timed(is_left_untuned):
    assert not any(is_left_untuned(dtype, dim) for dtype in ("float16", "bfloat16") for dim in (64, 96, 256))
    assert is_left_untuned("float32", 64)
    assert is_left_untuned("bfloat16", 512)
    assert is_left_untuned("bfloat16", 60)  # the Ampere kernels refuse it
    assert is_left_untuned("bfloat16", 128, "decoding")
    assert is_left_untuned("bfloat16", 128, "packed")
    assert not is_left_untuned("float32", 64, "mask")


@pytest.mark.no_gpu
def test_a_simulation_does_not_lift_it_before_a_deterministic_backward(is_left_untuned):
    torch.use_deterministic_algorithms(True)
    try:
        assert is_left_untuned("bfloat16", 128)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_table_from_the_tuner_makes_a_device_measured(config):
    (config / "nvidia").mkdir(parents=True)
    (config / "nvidia/sm80.yaml").write_text("{format: 1, measured_on: NVIDIA A100, rules: []}")
    tables.refresh()
    assert [tables.is_measured(absent_gpu(arch)) for arch in ("sm80", "sm86")] == [True, False]
