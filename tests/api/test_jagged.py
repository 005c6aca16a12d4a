"""`jagged_dense_flash_attention`, against its definition."""

import itertools

import pytest
import torch

import gemsattn
from gemsattn import jagged_dense_flash_attention
from gemsattn.core import reference
from tests.backends.checks import fences
from tests.helpers import DEVICE, HALF, assert_counts, compile_whole, preferring, randn, size

LENGTHS = size((19, 0, 1, 7), (301, 0, 1, 1000, 64))
WIDTH, DIM = size(5, 32), size(16, 128)


def make_inputs(lengths=LENGTHS, dtype=HALF, width=WIDTH, bias_rows=None):
    batch, total = len(lengths), sum(lengths)
    shapes = (total, DIM), (batch, DIM, width), (total, DIM), (batch, bias_rows or max(lengths, default=0), width)
    q, k, v, bias = (randn(*shape, dtype=dtype) for shape in shapes)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)
    return [tensor.requires_grad_() for tensor in (q, k * DIM**-0.5, v, bias)], offsets


def by_definition(q, k, v, bias, offsets, max_seq_len):
    results = []
    for b, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        rows = slice(start, min(end, start + max_seq_len))
        results.append((q[rows] @ k[b] + bias[b, : len(q[rows])]).softmax(0).T @ v[rows])
    return torch.stack(results)


def check(tensors, offsets, max_seq_len, function=jagged_dense_flash_attention):
    dout = randn(len(offsets) - 1, tensors[1].shape[2], DIM, dtype=tensors[0].dtype)

    def results(function, dtype):
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
        out = function(*inputs, offsets, max_seq_len)
        return [out, *torch.autograd.grad(out, inputs, dout.to(dtype))]

    got = results(function, dout.dtype)
    assert reference.compare(got, results(by_definition, torch.float64), results(by_definition, dout.dtype)) == []
    return got


@pytest.mark.memcheck
@pytest.mark.parametrize("max_seq_len", [max(LENGTHS), size(6, 100), 10**6])
def test_the_output_and_all_four_gradients(backend, max_seq_len):
    with preferring(backend), fences():
        out, dq, _, _, dbias = check(*make_inputs(), max_seq_len)
    backward = "portable" if backend == "hopper" else backend
    assert gemsattn.stats().kernels == {f"{backend} forward": 1, f"{backward} backward": 1, "portable bias gradient": 1}
    assert not out[1].any()
    assert not dq[min(max_seq_len, LENGTHS[0]) : LENGTHS[0]].any()
    assert not dbias[3, min(max_seq_len, LENGTHS[3]) :].any()


@pytest.mark.parametrize("width", [1, size(17, 200)])
def test_float32_with_other_widths_and_a_longer_bias(portable, width):
    tensors, offsets = make_inputs(dtype=torch.float32, width=width, bias_rows=max(LENGTHS) + 3)
    check(tensors, offsets.int(), max(LENGTHS) + 1)
    assert gemsattn.stats().kernels["portable backward"] == 1


def test_no_sample_has_more_than_one_row(portable):
    check(*make_inputs((1, 0, 1)), 1)
    assert gemsattn.stats().kernels["portable backward"] == 1


@pytest.mark.parametrize(("lengths", "max_seq_len"), [((0, 0), 4), ((3, 2), 0), ((), 4)])
def test_nothing_to_attend_to_gives_zeros(lengths, max_seq_len):
    tensors, offsets = make_inputs(lengths)
    out = jagged_dense_flash_attention(*tensors, offsets, max_seq_len)
    assert out.shape == (len(lengths), WIDTH, DIM)
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), tensors)))
    assert_counts(None)


def test_it_compiles_whole(portable):
    torch.compiler.reset()
    check(*make_inputs(), max(LENGTHS), compile_whole(jagged_dense_flash_attention))
    assert gemsattn.stats().kernels["portable backward"] == 1


def test_checking_allows_a_cut_and_names_bad_offsets(portable, monkeypatch):
    monkeypatch.setenv("GEMSATTN_CHECK", "1")
    tensors, offsets = make_inputs()
    check(tensors, offsets, 6)
    with pytest.raises(ValueError, match=r"^offsets\["):
        jagged_dense_flash_attention(*tensors, offsets * 2, 6)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: q[None], ValueError, "q has rank 3"),
        ("q", lambda q: q[:, :8], ValueError, f"k has head dim {DIM}, but q has head dim 8"),
        ("v", lambda v: v[1:], ValueError, "q has length .*, but v has length"),
        ("v", lambda v: v.float(), TypeError, "v has dtype torch.float32"),
        ("attn_bias", lambda bias: bias[..., 1:], ValueError, "attn_bias has shape"),
        ("attn_bias", lambda bias: bias > 0, TypeError, "attn_bias has dtype torch.bool"),
        ("attn_bias", lambda _: None, TypeError, "attn_bias must be"),
        ("offsets", lambda offsets: offsets[1:], ValueError, "offsets has shape"),
        ("offsets", lambda offsets: offsets.float(), TypeError, "offsets has dtype"),
        ("max_seq_len", lambda _: -1, ValueError, "max_seq_len must be 0 or more"),
        ("max_seq_len", lambda _: None, TypeError, "max_seq_len must be"),
    ],
)
def test_bad_input_is_named(name, change, error, message):
    tensors, offsets = make_inputs()
    given = dict(zip(("q", "k", "v", "attn_bias", "offsets", "max_seq_len"), (*tensors, offsets, 9), strict=True))
    with pytest.raises(error, match=message):
        jagged_dense_flash_attention(**given | {name: change(given[name])})
    assert_counts(None)
