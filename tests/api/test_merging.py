"""Attention over parts of the keys, joined."""

import math

import pytest
import torch

from gemsattn import attention, merge_attentions
from tests.api.combinations import arguments, plainly
from tests.helpers import DEVICE, assert_counts, randn, size

LENGTH = size(24, 300)


def parts(count=2, shape=(1, 5, 2, 4), dtype=torch.float64):
    *batch, rows, heads, _ = shape
    lses = randn(count, *batch, heads, rows, dtype=torch.promote_types(dtype, torch.float32))
    return randn(count, *shape, dtype=dtype).requires_grad_(), lses.requires_grad_()


def test_parts_give_the_whole_and_its_gradients(portable):
    """Some rows see nothing of a part, one part is a single key, and the first row sees nothing at all."""
    args = arguments("dense", (LENGTH,), (LENGTH,), heads=2, dtype=torch.float32)
    args["bias"], args["sinks"] = randn(LENGTH, LENGTH, dtype=torch.float32), randn(2, dtype=torch.float32)
    sources = [tensor.requires_grad_() for tensor in args.values()]
    q, k, v, bias, sinks = sources
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).tril(-1)
    results = [
        attention(q, k[:, keys], v[:, keys], mask=mask[:, keys], bias=bias[:, keys], sinks=own, return_lse=True)
        for keys, own in ((slice(9), None), (slice(9, 10), None), (slice(10, None), sinks))
    ]
    merged, whole = merge_attentions(*zip(*results, strict=True)), plainly(args | {"mask": mask}, torch.float32)
    incoming = [torch.randn_like(tensor) for tensor in whole]
    got, expected = ((*each, *torch.autograd.grad(each, sources, incoming)) for each in (merged, whole))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert_counts(portable, forward=3, backward=3, bias_gradient=2)  # the bias of a single key needs no kernel


@pytest.mark.parametrize("shape", [(1, 5, 2, 4), (5, 2, 4)])
def test_both_results_have_the_right_derivatives(shape):
    assert torch.autograd.gradcheck(merge_attentions, parts(3, shape))


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_a_part_that_saw_nothing_is_left_out_whatever_it_holds(empty):
    outs, lses = parts()
    with torch.no_grad():
        outs[1], lses[1], lses[0, ..., 0] = math.nan, empty, empty
    out, lse = merge_attentions(outs, lses)
    assert torch.equal(out[:, 1:], outs[0, :, 1:])
    assert torch.equal(lse[..., 1:], lses[0, ..., 1:])
    assert not out[:, 0].any()
    assert (lse[..., 0] == -math.inf).all()
    grads = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert all(grad.isfinite().all() and not grad[1].any() for grad in grads)


def test_16_bits_are_rounded_once_also_when_compiled():
    outs, lses = parts(16, dtype=torch.bfloat16)
    expected = merge_attentions(outs.double(), lses.double())[0]
    for function in (merge_attentions, torch.compile(merge_attentions, fullgraph=True, backend="aot_eager")):
        out, lse = function(outs, lses)
        assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
        torch.testing.assert_close(out.double(), expected, atol=1e-6, rtol=2**-8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda outs, lses: (outs, lses[:1]), ValueError, "outs has 2 parts and lses has 1"),
        (lambda outs, lses: ([], []), ValueError, "at least one"),
        (lambda outs, lses: (None, lses), TypeError, "outs must be a list of tensors or their stack"),
        (lambda outs, lses: (outs, [lses[0], 1.0]), TypeError, r"lses\[1\] must be"),
        (lambda outs, lses: (outs[:, 0, 0], lses), ValueError, r"outs\[0\] has shape \(2, 4\)"),
        (lambda outs, lses: (outs.int(), lses), TypeError, r"outs\[0\] has dtype torch.int32"),
        (lambda outs, lses: (outs, lses.mT), ValueError, r"lses\[0\] has shape \(1, 5, 2\)"),
        (lambda outs, lses: ([outs[0], outs[1].float()], lses), TypeError, r"outs\[1\] has dtype"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        merge_attentions(*change(*parts()))
