"""The switch of `batch_invariant`: what it does to the hooks, to checkpoints and to compiled graphs."""

import threading

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import gemsattn
from gemsattn.core import invariance
from gemsattn.core.params import FLOAT8
from gemsattn.ops import plan
from tests.helpers import DEVICE, assert_one_pattern, assert_right, make_qkv, randn, sdpa

ROWS = 8


def small(**options):
    return make_qkv(ROWS, batch=1, heads=1, **options)


def causal_mask():
    return torch.ones(ROWS, ROWS, dtype=torch.bool, device=DEVICE).tril()


def raises():
    return pytest.raises(NotImplementedError, match="batch_invariant")


@pytest.fixture
def planned(monkeypatch):
    """Whether each forward that is planned is invariant."""
    seen = []
    monkeypatch.setattr(
        plan, "watchers", [lambda params, key: key.spec.direction == "forward" and seen.append(params.is_invariant)]
    )
    return seen


def test_it_enables_the_hooks_until_it_ends_or_they_are_disabled():
    wide = small(dtype=torch.float64, grad=False)
    with gemsattn.batch_invariant():
        assert gemsattn.is_enabled()
        with gemsattn.enable(), raises():
            sdpa(*wide)
        with gemsattn.disable():
            sdpa(*wide)
        with gemsattn.batch_invariant(False):
            assert not gemsattn.is_enabled()
        with raises():
            sdpa(*wide)
    assert not gemsattn.is_enabled()
    with gemsattn.enable():
        gemsattn.batch_invariant()
        gemsattn.batch_invariant(False)
        sdpa(*wide)
    assert gemsattn.stats().reasons == {"dtype float64": 1}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_no_hook_falls_back():
    qkv, rows = small(grad=False), randn(1, ROWS, 16, dtype=torch.float32)
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True, device=DEVICE).eval()
    with gemsattn.batch_invariant():
        with raises(), sdpa_kernel(SDPBackend.MATH):
            sdpa(*qkv)
        with raises():
            layer(rows, rows, rows, need_weights=True)
        with raises():
            flex_attention(*qkv, kernel_options={"BACKEND": "TRITON"})
    assert gemsattn.stats().fallbacks == 0


def test_ring_attention_raises():
    """It does so before any exchange, so the other rank need not exist."""
    qkv = [each.contiguous() for each in small(grad=False)]
    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with (
            gemsattn.batch_invariant(),
            context_parallel(init_device_mesh(DEVICE.type, (2,)), buffers=qkv, buffer_seq_dims=[2] * 3),
            pytest.raises(NotImplementedError, match="batch_invariant is on, and ring attention"),
        ):
            sdpa(*qkv)
    finally:
        distributed.destroy_process_group()


def test_explain_says_that_a_call_would_raise():
    with gemsattn.batch_invariant():
        explanation = gemsattn.explain(*small(dtype=torch.float64))
    assert str(explanation).startswith("Under batch_invariant this call would raise")


def test_fp8_is_not_dequantised_for_a_backward():
    q, k, v = (each.transpose(1, 2) for each in small())
    with gemsattn.batch_invariant(), raises():
        gemsattn.attention(q, k.detach().to(FLOAT8), v.detach().to(FLOAT8))


@pytest.mark.parametrize("attend", [sdpa, gemsattn.scaled_dot_product_attention], ids=["hook", "direct"])
def test_a_checkpoint_stays_invariant_after_the_block(attend, planned):
    qkv, mask = small(), causal_mask()
    with gemsattn.batch_invariant():
        out = checkpoint(attend, *qkv, mask, use_reentrant=False)
    assert_right(out, qkv, mask=mask)
    assert set(planned) == {True}
    assert gemsattn.stats().handled == (2 if attend is sdpa else 0)


@pytest.mark.parametrize(
    ("attend", "reentrant"),
    [(sdpa, False), (sdpa, True), (gemsattn.scaled_dot_product_attention, False)],
    ids=["hook", "reentrant", "direct"],
)
def test_a_checkpoint_with_dropout_is_recomputed_inside_the_block(attend, reentrant, planned):
    q, k, v = (each.detach().requires_grad_() for each in small())
    with gemsattn.enable():
        out = checkpoint(attend, q, k, v, None, 0.5, use_reentrant=reentrant)
        with gemsattn.batch_invariant():
            out.backward(out.detach())
    assert_one_pattern(out, v, v.grad)
    assert set(planned) == {False}


def test_a_recomputation_leaves_other_threads_invariant():
    seen = []

    def look():
        other = threading.Thread(target=lambda: seen.append(invariance.is_on))
        other.start()
        other.join()
        seen.append(invariance.is_on)

    with gemsattn.batch_invariant():
        invariance.pinned(False, look)()
        seen.append(invariance.is_on)
    assert seen == [True, False, True]


@pytest.mark.parametrize("case", ["fused", "bool mask", "math path"])
@torch.no_grad()
def test_a_graph_holds_only_the_calls_that_keep_the_promise(case):
    """The others break it, and run eagerly."""
    q, k, v = small(dtype=torch.float32)
    # No fused backend takes values whose last stride is not 1.
    arguments = q, k, v.mT.contiguous().mT if case == "math path" else v, causal_mask() if case == "bool mask" else None
    torch.compiler.reset()
    with gemsattn.batch_invariant():
        compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=case == "fused", dynamic=True)
        assert torch.equal(compiled(*arguments), sdpa(*arguments))
    assert gemsattn.stats().handled == 2
