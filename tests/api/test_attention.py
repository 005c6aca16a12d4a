"""What `attention` refuses, and how it goes with the rest of PyTorch. `test_any_attention` has the combinations."""

import math

import pytest
import torch

import gemsattn
from gemsattn import attention
from gemsattn.api import attention as attention_module
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8
from tests.api.combinations import LAYOUTS, LEARNED, arguments, check_attention, id_shapes, plainly, runs, score_shape
from tests.helpers import (
    DEVICE,
    HALF,
    assert_counts,
    compile_whole,
    preferring,
    randn,
    size,
    use_of,
    with_rules,
    without_ampere,
)
from tests.sequences import ints

LENS_Q, LENS_K = size((9, 3), (140, 3)), size((20, 7), (300, 77))


def with_features(layout, dtype=HALF, lens_q=LENS_Q, lens_k=LENS_K, **options):
    args = arguments(layout, lens_q, lens_k, heads=2, dtype=dtype, **options)
    ids = [runs(shape, (0, 1), size(6, 60)) for shape in id_shapes(args)]
    return args | {
        "causal": True,
        "softcap": 5.0,
        "bias": randn(*score_shape(args), dtype=dtype),
        "sinks": randn(2, dtype=torch.float32),
        "q_segment_ids": ids[0],
        "kv_segment_ids": ids[1],
    }


def leaves(args, names=LEARNED):
    args |= {name: args[name].detach().nan_to_num().requires_grad_() for name in names}
    return [args[name] for name in names]


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


BAD = [
    ({"q": ones(5, 2, 64, dtype=HALF)}, ValueError, "q has rank 3"),
    ({"v": None}, TypeError, "v must be"),
    ({"causal": "upper"}, ValueError, "causal must be a bool, 'top_left' or 'bottom_right'"),
    ({"window": 3}, TypeError, "window must be a pair"),
    ({"window": (-1, 0)}, ValueError, "None to leave it open"),
    ({"window": (1.5, 0)}, TypeError, "each side of window"),
    ({"mask": ones(5, 7)}, TypeError, "mask has dtype torch.float32; it must be torch.bool"),
    ({"mask": ones(5, 6, dtype=torch.bool)}, ValueError, r"mask has shape .* does not broadcast to \(2, 2, 5, 7\)"),
    ({"bias": ones(5, 7, dtype=torch.bool)}, TypeError, "bias has dtype torch.bool"),
    ({"bias": ones(1, 2, 2, 5, 7)}, ValueError, "bias has shape"),
    ({"sinks": ones(3)}, ValueError, r"sinks has shape \(3,\); it must be \(2,\), \(1, n\) or \(2, n\)"),
    ({"sinks": ones(2, dtype=torch.int32)}, TypeError, "sinks has dtype torch.int32"),
    ({"sinks": [1.0, 2.0]}, TypeError, "sinks must be"),
    ({"q_segment_ids": ones(2, 5, dtype=torch.int32)}, ValueError, "must be given together"),
    ({"q_segment_ids": ones(2, 5), "kv_segment_ids": ones(2, 7)}, TypeError, "q_segment_ids has dtype torch.float32"),
    ({"q_segment_ids": ones(5).int(), "kv_segment_ids": ones(5).int()}, ValueError, "kv_segment_ids has shape"),
    ({"alibi_slopes": ones(2).requires_grad_()}, NotImplementedError, "alibi_slopes requires a gradient"),
    ({"softcap": -1.0}, ValueError, "softcap must be"),
    ({"scale": math.nan}, ValueError, "scale=nan is not finite"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1"),
    ({"max_seqlen_k": 7}, ValueError, "max_seqlen_k is given, but there are no sequences"),
    ({"seqused_k": ones(3).int()}, ValueError, "seqused_k has shape"),
    ({"seqused_k": ones(3).int(), "bias": ones(7)}, ValueError, "seqused_k has shape"),
    ({"leftpad_k": ones(2).int(), "bias": ones(3, 1, 1, 7)}, ValueError, "bias has a batch of 3"),
    ({"k_descale": ones(2, 1)}, ValueError, "k_descale needs k and v in torch.float8_e4m3fn"),
    ({"return_lse": "yes"}, TypeError, "return_lse"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD)
def test_bad_input_is_named(change, error, message):
    change = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in change.items()}
    with pytest.raises(error, match=message):
        attention(**arguments("dense", (5, 5), (7, 7), heads=2) | change)
    assert_counts(None)


def test_a_float32_query_is_told_the_one_dtype_of_its_bias():
    q, bias = randn(1, 2, 2, 16, dtype=torch.float32), randn(2, 2, dtype=torch.float16)
    with pytest.raises(TypeError, match=r"bias has dtype torch\.float16; it must be torch\.float32$"):
        attention(q, q, q, bias=bias)
    with pytest.raises(TypeError, match=r"it must be torch\.bool or torch\.float32$"):
        gemsattn.scaled_dot_product_attention(q, q, q, bias)


@pytest.mark.parametrize("backward", [False, True])
def test_checking_names_a_bad_page_even_if_pages_are_gathered(backward, monkeypatch):
    monkeypatch.setenv("GEMSATTN_CHECK", "1")
    args = arguments("paged", LENS_Q, LENS_K)
    args["block_table"][0, 0] = 999
    args["q"].requires_grad_(backward)
    with pytest.raises(ValueError, match=r"block_table\[0, 0\] is 999"):
        attention(**args)


@pytest.mark.parametrize("layout", ["cached", "paged", "packed"])
def test_a_bias_must_cover_the_left_padding(layout, monkeypatch):
    monkeypatch.setenv("GEMSATTN_CHECK", str(int(layout == "packed")))
    args = arguments(layout, (2,), (4,), leftpad=[3]) | {"max_seqlen_k": 4}
    with pytest.raises(ValueError, match=r"bias has 4 columns; it needs .* leftpad_k"):
        attention(**args, bias=randn(2, 4))


@pytest.mark.memcheck
@pytest.mark.parametrize("feature", ["nothing", "mask", "bias", "dropout_p"])
@pytest.mark.parametrize("layout", ["cached", "paged"])
def test_garbage_behind_the_window_reaches_no_result(backend, layout, feature):
    """The window starts within a block. A row of the lowest bias makes the backward measure its scores again."""
    len_q, len_k = 20, size(45, 400)
    args = arguments(layout, (len_q,), (len_k,)) | {"causal": True, "window": (6, 0)}
    bias = randn(*score_shape(args)).index_fill(2, ints([0]).long(), torch.finfo(HALF).min)
    args |= {
        name: value for name, value in {"mask": bias > -1, "bias": bias, "dropout_p": 0.3}.items() if name == feature
    }

    def results(fill):
        pools = {name: args[name].clone() for name in "kv"}
        for key in range(len_k - len_q - 6):
            where = (0, key) if layout == "cached" else (args["block_table"][0, key // 16], key % 16)
            pools["k"][where] = pools["v"][where] = fill
        learned = {name: each.detach().requires_grad_() for name, each in (args | pools).items() if name in LEARNED}
        torch.manual_seed(0)
        with preferring(backend):
            inferred, out = attention(**args | pools), attention(**args | learned)
            return inferred, out, *torch.autograd.grad(out, [*learned.values()], torch.ones_like(out))

    assert all(map(torch.equal, results(math.nan), results(1.0)))
    assert gemsattn.stats().kernels[f"{backend} forward"] == 4


@pytest.mark.parametrize("window", [(3, None), (None, 2), (None, None), (2**40, 0)])
def test_a_window_may_be_open(backend, window):
    check_attention(backend, arguments("dense", LENS_Q, LENS_K) | {"window": window})


def test_the_longest_lengths_may_be_left_out(backend):
    args = arguments("packed", LENS_Q, LENS_K) | {"causal": True}
    fewer = {name: value for name, value in args.items() if not name.startswith("max_seqlen")}
    for given in (args, fewer):
        check_attention(backend, given, backward=False)
    gemsattn.reset_stats()
    # The totals stand in for them, and could lead to another config, which rounds differently.
    with with_rules(f"{{when: {{pass: forward}}, use: {{{use_of(backend, 128, 64)}}}}}"):
        torch.testing.assert_close(attention(**fewer, return_lse=True), attention(**args, return_lse=True))
    assert gemsattn.stats().kernels == {f"{backend} forward": 2}


def test_a_bias_may_be_larger_than_the_longest_sequence(backend):
    args = arguments("packed", LENS_Q, LENS_K)
    check_attention(backend, args | {"bias": randn(1, 1, LENS_Q[0] + 4, LENS_K[0] + 9)})


@pytest.mark.parametrize("lens_k", [(1, 1), LENS_K])
def test_what_shifts_a_whole_row_gets_a_gradient_through_the_lse(backend, lens_k):
    """Through the output alone, the gradient of a single key's score and of a one-column bias is zero."""
    args = arguments("dense", LENS_Q, lens_k)
    check_attention(backend, args | {"bias": randn(*score_shape(args)[:3], 1)})


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_float8_queries_get_gradients_for_a_bias(backend, layout):
    args = arguments(layout, LENS_Q, LENS_K, dtype=FLOAT8)
    args |= {f"{name}_descale": torch.rand(2, 1, device=DEVICE) + 0.5 for name in "qkv"}
    out, _ = check_attention(backend, args | {"bias": randn(*score_shape(args))})
    assert out.dtype == HALF


@pytest.mark.parametrize("has_bias", [False, True])
@without_ampere
def test_deterministic_gradients_repeat(backend, has_bias):
    """With a bias, the shipped rules choose the portable kernels' two passes."""
    args = with_features("dense") | {"deterministic": True} | ({} if has_bias else {"bias": None})
    sources = leaves(args, [name for name in LEARNED if args[name] is not None])
    with preferring(backend):
        first, second = (torch.autograd.grad(attention(**args).square().sum(), sources) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert gemsattn.stats().kernels["portable backward" if has_bias else f"{backend} backward"] == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_packages_oracle_means_the_same(layout):
    """The benchmark and second derivatives rest on it."""
    args = with_features(layout, torch.float32)
    args["mask"] = randn(*score_shape(args)) > -1
    out, lse = reference.attention(attention_module.translate(**args))
    expected = plainly(args, torch.float64)
    torch.testing.assert_close((out.transpose(1, 2).squeeze(0), lse.squeeze(0)), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("layout", ["dense", "packed on pages"])
def test_second_derivatives(portable, layout):
    args = with_features(layout, torch.float32)
    sources = leaves(args)

    def penalty_gradients(out, lse):
        first = torch.autograd.grad(out.square().sum() + lse.sum(), sources, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), sources)

    got = penalty_gradients(*attention(**args, return_lse=True))
    torch.testing.assert_close(got, penalty_gradients(*plainly(args, torch.float32)), atol=2e-3, rtol=2e-3)
    assert gemsattn.stats().kernels["portable forward"] == 1


@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
def test_it_compiles_whole(portable, layout):
    torch.compiler.reset()
    args = with_features(layout) | {"return_lse": True}
    sources = leaves(args)

    def results(function):
        out, lse = function(**args)
        return out, lse, *torch.autograd.grad(out.float().square().sum() + lse.sum(), sources)

    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compile_whole(attention) if layout == "dense" else compiled), results(attention))
    assert_counts(portable, forward=2, backward=2, bias_gradient=2)


def test_a_repeated_call_reads_its_new_arguments_and_is_not_translated_again(backend, monkeypatch):
    first, second = (with_features("dense", lens_k=(64, 64)) for _ in range(2))
    expected = attention(**second)
    attention(**first)
    monkeypatch.delattr(attention_module, "translate")
    assert torch.equal(attention(**second), expected)
    assert not torch.equal(attention(**first), expected)
    assert_counts(backend, forward=4)


def test_autocast_narrows_the_operands_and_the_bias(backend):
    args = with_features("dense", torch.float32)
    with torch.autocast(DEVICE.type, HALF):
        got = attention(**args)
    assert torch.equal(got, attention(**args | {name: args[name].to(HALF) for name in ("q", "k", "v", "bias")}))
    assert_counts(backend, forward=2)


@pytest.mark.memcheck
@pytest.mark.parametrize("numbers", [[-5, 2**31 - 1], [500, 1], [2**31 - 1, -(2**31)]])
@pytest.mark.parametrize(
    ("layout", "name"),
    [("packed", "cu_seqlens_q"), ("packed", "cu_seqlens_k"), ("cached", "seqused_k"), ("paged", "leftpad_k")],
)
def test_malformed_lengths_stay_inside_masks_and_ids(backend, layout, name, numbers):
    """A sound sequence would find NaN beyond the bias, and `make memcheck` sees the other reads."""
    args = with_features(layout, lens_q=(20, 20), lens_k=(32, 7))
    shape = args["bias"].shape
    surrounded = torch.full([n + 16 for n in shape], math.nan, dtype=HALF, device=DEVICE)
    sources = leaves(args, "qkv")
    args["bias"] = surrounded[tuple(slice(8, 8 + n) for n in shape)].copy_(args["bias"])
    if name == "leftpad_k":  # beyond the end it would be no fault
        numbers = [number if number == 1 else -abs(number) for number in numbers]
    args[name] = ints([0, *numbers] if name.startswith("cu_") else numbers)
    with preferring(backend):
        out = attention(**args)
        grads = torch.autograd.grad(out, sources, torch.ones_like(out))
    assert gemsattn.stats().kernels[f"{backend} forward"] == 1
    has_sound_sequence = numbers[1] == 1 and not name.startswith("cu_")
    first, second = out.reshape(2, -1)
    assert first.isnan().all()
    assert second.isfinite().all() if has_sound_sequence else second.isnan().all()
    if has_sound_sequence:
        assert grads[0][1].isfinite().all()
