"""PyTorch's own `flex_attention` under `enable()`."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import gemsattn
from gemsattn.patch import flex_override
from gemsattn.runtime import tables
from tests.flex.oracles import assert_agrees, by_broadcasting
from tests.helpers import DEVICE, assert_counts, in_force, make_qkv, randn, size

pytestmark = [pytest.mark.filterwarnings("ignore:flex_attention called without"), pytest.mark.usefixtures("portable")]
LENGTH = size(32, 256)
ROWS = torch.ones(LENGTH, 4, device=DEVICE)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def alibi(slopes):
    return lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx) / LENGTH


def with_lse(q, k, v, score_mod, block_mask):
    out, aux = flex_attention(q, k, v, score_mod, block_mask, return_aux=AuxRequest(lse=True))
    return out, aux.lse


@pytest.fixture(autouse=True)
def _fresh_graphs():
    torch.compiler.reset()


def float_qkv():
    return make_qkv(LENGTH, dim=16, dtype=torch.float32, grad=False)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_program_that_imported_it_by_name_runs_on_our_kernels(is_compiled):
    attend = torch.compile(with_lse, fullgraph=True, backend="aot_eager") if is_compiled else with_lse
    mask = create_block_mask(causal, None, None, LENGTH, LENGTH, DEVICE, 16)
    for _ in range(2):
        with gemsattn.enable(strict=True):
            assert_agrees(None, make_qkv(LENGTH), alibi, [randn(2, dtype=torch.float32)], mask, ours=attend)
        assert_counts("portable", forward=1, backward=1, bias_gradient=1, handled=1)


def diagonal_blocks():
    columns = torch.tensor([[[[0, 1], [1, 0]]]], device=DEVICE).int()
    return BlockMask.from_kv_blocks(torch.ones_like(columns[..., 0]), columns, BLOCK_SIZE=LENGTH // 2)


def test_a_compiled_checkpoint_holds_our_ops():
    compiled = torch.compile(
        lambda *args: checkpoint(with_lse, *args, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    with gemsattn.enable(strict=True):
        assert_agrees(None, make_qkv(LENGTH), alibi, [randn(2, dtype=torch.float32)], diagonal_blocks(), ours=compiled)
    assert_counts("portable", forward=2, backward=1, bias_gradient=1, handled=2)


def test_a_graph_break_in_a_function_does_not_lose_the_lists():
    def breaking(score, b, h, q_idx, kv_idx):
        torch._dynamo.graph_break()
        return score

    qkv, mask = float_qkv(), diagonal_blocks()
    with gemsattn.enable(strict=True):
        got = torch.compile(lambda *qkv: flex_attention(*qkv, breaking, mask), backend="eager")(*qkv)
    torch.testing.assert_close(got, by_broadcasting(*qkv, None, mask)[0])
    assert_counts("portable", forward=1, handled=1)


def test_lists_count_where_they_do_in_pytorch():
    """Uncompiled, it reads only a block mask's function."""
    qkv, mask = float_qkv(), diagonal_blocks()
    stock = flex_attention(*qkv, block_mask=mask)
    with gemsattn.enable(strict=True):
        torch.testing.assert_close(flex_attention(*qkv, block_mask=mask), stock)
        compiled = torch.compile(flex_attention, backend="eager")(*qkv, block_mask=mask)
    torch.testing.assert_close(compiled, by_broadcasting(*qkv, None, mask)[0])
    assert_counts("portable", forward=2, handled=2)


def _needs_a_tensor(score, b, h, q_idx, kv_idx):
    assert isinstance(score, torch.Tensor)
    return score


@pytest.mark.parametrize(
    ("reason", "message", "options"),
    [
        (
            "op in score_mod or mask_mod",
            "uses dot",
            {"score_mod": lambda s, b, h, q, k: s * torch.dot(ROWS[q], ROWS[k])},
        ),
        ("op in score_mod or mask_mod", "cannot be traced", {"score_mod": _needs_a_tensor}),
        ("kernel_options BACKEND", "names one of PyTorch's", {"kernel_options": {"BACKEND": "TRITON"}}),
        ("dtype float64", "has dtype torch.float64", {}),
    ],
)
def test_what_we_cannot_take_stays_with_pytorch(reason, message, options):
    qkv = [tensor if options else tensor.double() for tensor in float_qkv()]
    expected = flex_attention(*qkv, **options)
    with gemsattn.enable():
        assert torch.equal(flex_attention(*qkv, **options), expected)
    assert_counts("portable", reasons={reason: 1})
    with gemsattn.enable(strict=True), pytest.raises(NotImplementedError, match=message):
        flex_attention(*qkv, **options)


def test_a_compiled_fallback_is_counted_as_it_is_traced():
    qkv, compiled = float_qkv(), torch.compile(flex_attention, fullgraph=True, backend="eager")

    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.atan(score) + ROWS[q_idx].sum()

    with gemsattn.enable():
        outs = [compiled(*qkv, score_mod) for _ in range(2)]
    torch.testing.assert_close(outs[1], by_broadcasting(*qkv, lambda score, *_: score.atan(), None)[0])
    assert_counts("portable", reasons={"op in score_mod or mask_mod": 1})


def test_invalid_calls_get_pytorchs_errors():
    q, k, v = float_qkv()
    with gemsattn.enable(strict=True), pytest.raises((ValueError, RuntimeError), match="block_mask was created for"):
        flex_attention(q, k, v, block_mask=create_block_mask(causal, None, None, 8, 8, DEVICE))
    assert_counts("portable")


def test_a_checkpoint_recomputes_as_it_first_ran():
    q, k, v = make_qkv(LENGTH)
    with gemsattn.enable():
        out = checkpoint(flex_attention, q, k, v, alibi(randn(2)), use_reentrant=False)
    out.sum().backward()
    assert gemsattn.stats().kernels == {"portable forward": 2, "portable backward": 1}


def test_an_exported_graph_holds_pytorchs_op():
    class Model(torch.nn.Module):
        def forward(self, q):
            return flex_attention(q, q, q, lambda score, b, h, q_idx, kv_idx: score * 2)

    for strict in (False, True):
        with gemsattn.enable():
            code = torch.export.export(Model(), (float_qkv()[0],), strict=strict).graph_module.code
        assert ("higher_order.flex_attention" in code, "gemsattn" in code) == (True, False)


def test_on_an_untuned_gpu_only_uncompiled_and_strict_calls_are_ours(monkeypatch):
    monkeypatch.setattr(tables, "is_measured", lambda device: False)
    qkv, compiled = float_qkv(), torch.compile(flex_attention, fullgraph=True, backend="eager")
    with gemsattn.enable():
        torch.testing.assert_close(flex_attention(*qkv), compiled(*qkv))
    assert_counts("portable", forward=1, handled=1, reasons={"untuned GPU (run gemsattn tune)": 1})
    with gemsattn.enable(strict=True):
        compiled(*qkv)
    assert_counts("portable", forward=1, handled=1)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("reason", ["tensor subclass", "flex_attention under a transform", "scale", "no kernel"])
def test_other_reasons_to_stay_with_pytorch(reason):
    q, k, v = float_qkv()
    subclassed, scale = q.as_subclass(Subclass), torch.tensor([0.3], device=DEVICE)
    calls = {
        "tensor subclass": lambda: flex_attention(subclassed, k, v),
        "flex_attention under a transform": torch.autograd.forward_ad.dual_level()(lambda: flex_attention(q, k, v)),
        "scale": lambda: flex_attention(q, k, v, scale=scale),
        "no kernel": lambda: flex_attention(q, k, v),
    }
    expected = calls[reason]()
    with gemsattn.enable(), in_force():  # no table gives a kernel
        assert torch.equal(calls[reason](), expected)
    assert_counts("portable", reasons={reason: 1})


def test_a_deterministic_gradient_of_a_captured_tensor_stays_with_pytorch():
    qkv, slopes = float_qkv(), randn(2, dtype=torch.float32).requires_grad_()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with gemsattn.enable():
            got = flex_attention(*qkv, alibi(slopes))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(got, by_broadcasting(*qkv, alibi(slopes), None)[0])
    assert_counts("portable", reasons={"deterministic gradient of score_mod": 1})


def test_an_unknown_version_is_left_alone(monkeypatch):
    def unknown(query, key, value, new_argument=None):
        return query

    monkeypatch.setattr(torch.nn.attention.flex_attention, "flex_attention", unknown)
    with pytest.warns(UserWarning, match="does not know this version of flex_attention"):
        flex_override.hook_flex_attention()
    assert unknown(1, 2, 3) == 1
