"""The oracle agrees with PyTorch's math path, and its yardstick catches wrong results."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gemsattn.api.sdpa import translate
from gemsattn.ops import reference
from gemsattn.ops.params import Masking
from tests.helpers import CAUSAL, describe_call, make_qkv, randn, sdpa


@pytest.mark.parametrize("kind", ["causal", "bool", "additive"])
def test_it_means_what_pytorch_means(kind):
    qkv = make_qkv(5, 9, heads=4, key_heads=2, dtype=torch.float64)
    mask = {"causal": None, "bool": randn(5, 9) > 0, "additive": randn(5, 9, dtype=torch.float64)}[kind]
    if mask is not None:
        mask[1] = False if kind == "bool" else -math.inf
    with sdpa_kernel(SDPBackend.MATH):
        out = sdpa(*qkv, mask, is_causal=mask is None, scale=-0.2, enable_gqa=True)
    dout = torch.randn_like(out)
    params = translate(*qkv, mask, 0.0, mask is None, -0.2, True).params
    expected = [out, *torch.autograd.grad(out, qkv, dout)]
    torch.testing.assert_close(reference.results(params, dout, torch.float64), expected)


def test_windows_count_both_ends_from_the_bottom_right():
    visible = reference.visibility(describe_call(make_qkv(3, 5), Masking(left=1, right=1)))
    assert visible.int().tolist() == [[0, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]


def test_faults_are_found():
    params = describe_call(make_qkv(), CAUSAL)
    dout = randn(*params.q.shape)
    out, dq, dk, dv = (tensor.to(dout.dtype) for tensor in reference.results(params, dout, torch.float64))
    assert reference.faults([out, dq, dk, dv], params, dout) == []
    dq[0, 0, 0, 0] = math.nan
    found = reference.faults([out * 1.03, dq, dk.float(), dv], params, dout)
    assert [fault.split()[0] for fault in found] == ["out", "dq", "dk"]
