"""gemsattn on a device and a back end that it has never heard of. `test_made_up_device.py` gives these a process."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemsattn
from gemsattn.api import sdpa as sdpa_door
from gemsattn.core import reference, torch_compat
from gemsattn.core.dropout import draw_seed
from gemsattn.core.params import FLOAT8, Dropout
from gemsattn.patch import sdpa_override
from gemsattn.runtime import tables
from gemsattn.runtime.device import accelerators, describe
from tests.helpers import (
    FULL,
    HALF,
    TOP_LEFT,
    assert_counts,
    assert_one_pattern,
    describe_call,
    in_form,
    make_qkv,
    randn,
    sdpa,
)
from tests.runtime.other_vendor import host_device, interpreted_backend

ACME = host_device.install()
interpreted_backend.install()


def moved(tensor, device):
    return None if tensor is None else tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def acme_qkv(*args, **options):
    return [moved(tensor, ACME) for tensor in make_qkv(*args, **options)]


def assert_right(out, qkv, masking=FULL, mask=None, dropout=None):
    """The oracle runs on the CPU."""
    assert out.device == ACME
    got, dout = [out], None
    if out.requires_grad:
        dout = randn(*out.shape, dtype=out.dtype)
        got += torch.autograd.grad(out, [t for t in (*qkv, mask) if t is not None and t.requires_grad], dout.to(ACME))
    call = describe_call([moved(t, "cpu") for t in qkv], masking, mask=moved(mask, "cpu"), dropout=dropout)
    assert reference.faults([t.detach().cpu() for t in got], call, dout) == []


def test_the_device_is_described_and_listed():
    device = describe(ACME)
    assert (device.name, device.vendor, device.model, device.arch) == ("Acme Rocket 9", "acme", "rocket-9", "mk-ii")
    assert (device.multiprocessors, device.shared_memory, device.capability) == (2, 65536, 0)
    assert accelerators() == [ACME]
    assert describe(torch.device("cpu")) is None


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_the_sdpa_override_takes_both_passes(dtype):
    qkv = acme_qkv(20, heads=2, key_heads=1, dtype=dtype)
    interpreted_backend.launched.clear()
    with gemsattn.enable(strict=True):
        assert gemsattn.explain(*qkv, is_causal=True, enable_gqa=True).forward.rule.startswith("default.yaml")
        out = sdpa(*qkv, is_causal=True, enable_gqa=True)
    assert_right(out, qkv, TOP_LEFT)
    assert_counts("portable", forward=1, backward=1, handled=1)
    assert {"portable_forward", "portable_backward_keys"} <= {name for name, _ in interpreted_backend.launched}


def test_a_direct_call_with_a_learned_bias():
    qkv, bias = acme_qkv(20), moved(randn(1, 1, 20, 20).requires_grad_(), ACME)
    assert_right(gemsattn.scaled_dot_product_attention(*qkv, bias), qkv, mask=bias)
    assert_counts("portable", forward=1, backward=1, bias_gradient=1)


def test_a_packed_call():
    qkv, offsets = acme_qkv(20), torch.tensor([0, 7, 20], dtype=torch.int32).to(ACME)
    out = gemsattn.flash_attn_varlen_func(*(t[0].transpose(0, 1) for t in qkv), offsets, offsets, 13, 13)
    first = torch.arange(20) < 7
    assert_right(out.transpose(0, 1)[None], qkv, mask=(first[:, None] == first)[None, None])
    assert_counts("portable", forward=1, backward=1)


@pytest.mark.parametrize("hooked", [True, False])
@pytest.mark.parametrize(("len_q", "len_k", "form"), [(20, 20, None), (20, 32, "bool"), (1, 600, None)])
def test_a_repeated_call_is_prepared_once_and_runs_on_its_own_tensors(monkeypatch, hooked, len_q, len_k, form):
    translated, translate = [], sdpa_door.translate
    for module in (sdpa_override, sdpa_door):
        monkeypatch.setattr(module, "translate", lambda *args: translated.append(1) or translate(*args))
    with gemsattn.enable(strict=True):
        for _ in range(2):
            qkv = acme_qkv(len_q, len_k, heads=1, grad=False)
            mask = form and in_form(form, randn(1, 1, len_q, len_k) > 0).to(ACME)
            assert_right((sdpa if hooked else gemsattn.scaled_dot_product_attention)(*qkv, mask), qkv, mask=mask)
    assert len(translated) == 1
    assert_counts("portable", forward=2, handled=2 * hooked)


def test_a_direct_call_follows_autocast():
    qkv = acme_qkv(20, dtype=torch.float32, grad=False)
    assert gemsattn.scaled_dot_product_attention(*qkv).dtype == torch.float32
    with torch.library._scoped_library("_", "IMPL") as library, torch.autocast(ACME.type, HALF):
        library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        out = gemsattn.scaled_dot_product_attention(*qkv)
    assert_right(out, [tensor.to(HALF) for tensor in qkv])
    assert_counts("portable", forward=2)


def test_a_mode_sees_a_direct_call_as_ops():
    qkv = acme_qkv(20)
    with FlopCounterMode(display=False) as counter:
        out = gemsattn.scaled_dot_product_attention(*qkv)
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.gemsattn._forward]
    assert_right(out, qkv)
    assert_counts("portable", forward=1, backward=1)


def test_a_direct_call_compiles():
    qkv = acme_qkv(20)
    assert_right(torch.compile(gemsattn.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")(*qkv), qkv)
    assert_counts("portable", forward=1, backward=1)


def test_dropout_draws_from_the_devices_generator():
    qkv = acme_qkv(20)
    with torch.random.fork_rng([0], device_type=ACME.type):
        dropout = Dropout(0.3, draw_seed(ACME).cpu())
    with gemsattn.enable(strict=True):
        assert_right(sdpa(*qkv, dropout_p=0.3), qkv, dropout=dropout)
    assert_counts("portable", forward=1, backward=1, handled=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_dropout_as_it_first_ran(reentrant):
    """Both calls find the CPU's generator at one position, so only the device's tells them apart."""
    calls = []
    for switch in (gemsattn.enable, gemsattn.disable):
        qkv = acme_qkv(20, dtype=torch.float32)
        torch.default_generator.manual_seed(1)
        with switch():
            calls.append((checkpoint(sdpa, *qkv, None, 0.5, use_reentrant=reentrant), qkv[2]))
    for out, v in calls:
        out.backward(out.detach())
        assert_one_pattern(out.detach().cpu(), v.detach().cpu(), v.grad.cpu())
    assert_counts("portable", forward=2, backward=1, handled=2)


def test_capture_is_asked_of_the_device(monkeypatch):
    tensor = torch.zeros(1).to(ACME)
    assert not torch_compat.is_capturing(tensor)
    monkeypatch.setattr(torch.acme, "capturing", True)
    assert torch_compat.is_capturing(tensor)


def in_float64(*qkv):
    return sdpa(*(tensor.double() for tensor in qkv))


def under_a_mode(*qkv):
    with FlopCounterMode(display=False):
        return sdpa(*qkv)


def under_a_transform(*qkv):
    return torch.func.vjp(sdpa, *qkv)[0]


def on_the_math_backend(*qkv):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*qkv)


@pytest.mark.parametrize(
    ("call", "reason", "message"),
    [
        (in_float64, "dtype float64", "has dtype torch.float64"),
        (under_a_mode, "mode or transform", "only calls on CUDA and ROCm"),
        (under_a_transform, "mode or transform", "only calls on CUDA and ROCm"),
        (on_the_math_backend, "sdpa_kernel(MATH)", "only the math backend"),
    ],
)
def test_what_the_sdpa_override_passes_on_is_a_fallback(call, reason, message):
    qkv = acme_qkv(8, dtype=torch.float32)
    stock = call(*qkv)
    with gemsattn.enable():
        assert torch.equal(call(*qkv).cpu(), stock.cpu())
    assert_counts("portable", reasons={reason: 1})
    with gemsattn.enable(strict=True), pytest.raises(NotImplementedError, match=message):
        call(*qkv)


def test_a_keyword_of_a_later_pytorch_is_named():
    qkv = acme_qkv(8)
    route = sdpa_override.sdpa_override_kernel(SimpleNamespace(call_boxed=lambda _keys, query, *_, **__: query))
    with gemsattn.enable():
        assert route(torch._C._dispatch_keys(qkv[0]), *qkv, sinks=True) is qkv[0]
    assert_counts("portable", reasons={"sinks": 1})


def test_a_device_that_triton_does_not_drive_falls_back_quietly(monkeypatch, request):
    monkeypatch.setattr(interpreted_backend.Driver, "get_active_torch_device", lambda _: torch.device("xpu", 0))
    describe.cache_clear()
    request.addfinalizer(describe.cache_clear)
    qkv = acme_qkv(8, dtype=torch.float32)
    with gemsattn.enable():
        assert_right(sdpa(*qkv), qkv)
    assert_counts("portable", reasons={"device acme": 1})
    with pytest.raises(ValueError, match="query is on device acme:0"):
        gemsattn.scaled_dot_product_attention(*qkv)


def test_fp8_is_refused():
    q, k, v = (tensor.transpose(1, 2) for tensor in acme_qkv(8, grad=False))
    with pytest.raises(NotImplementedError, match="Acme Rocket 9 is not known to compute with"):
        gemsattn.flash_attn_with_kvcache(q, k.to(FLOAT8), v.to(FLOAT8))


VENDOR_TABLE = """
format: 1
measured_on: null
rules:
  - use: {family: portable, block_m: 128, block_n: 256, warps: 4, stages: 1}  # more than its shared memory
  - use: {family: portable, block_m: 32, block_n: 16, warps: 2, stages: 3}
"""


@pytest.mark.parametrize("stem", ["default", "mk-ii", "rocket-9"])
def test_a_vendor_is_added_by_one_yaml_file(monkeypatch, request, tmp_path, stem):
    configs = shutil.copytree(tables.SHIPPED, tmp_path / "configs")
    (configs / "acme").mkdir()
    (configs / "acme" / f"{stem}.yaml").write_text(VENDOR_TABLE)
    monkeypatch.setattr(tables, "SHIPPED", configs)
    describe.cache_clear()  # a device's tables are read once
    request.addfinalizer(describe.cache_clear)
    qkv = acme_qkv(20, heads=1)
    explanation = gemsattn.explain(*qkv)
    for choice in (explanation.forward, explanation.backward):
        assert choice.rule.startswith(f"acme/{stem}.yaml")
        assert (choice.tiles.block_m, choice.tiles.block_n, choice.tiles.warps, choice.tiles.stages) == (32, 16, 2, 3)
    with gemsattn.enable(strict=True):
        out = sdpa(*qkv)
    name, constants = interpreted_backend.launched[-1]
    assert (name, constants["BLOCK_M"], constants["BLOCK_N"]) == ("portable_forward", 32, 16)
    assert_right(out, qkv)
