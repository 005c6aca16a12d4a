"""Each op alone. With one key the log-sum-exp is the function's value, and its gradient the function's derivative."""

import math

import pytest
import torch
import torch.nn.functional as F

import gemsattn
from tests.helpers import DEVICE, assert_counts

# Kinks and ties are among them, but not those of `clamp`, whose derivative there differs between versions of PyTorch.
SCORES = [-7.25, -3.0, -2.5, -1.0, -0.5, -0.01, 0.0, 1e-4, 0.02, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 6.0]
SMALL = torch.tensor([-128, -3, 0, 1, 2, 7, 100, 127] * 2, device=DEVICE, dtype=torch.int8)
TIMES = 1.7e9 + torch.arange(16, device=DEVICE, dtype=torch.float64)
TENTHS = (torch.arange(16, device=DEVICE) / 10).bfloat16()
FLAGS = torch.tensor([True, False] * 8, device=DEVICE)


def in_place(x, i, w):
    total = x * w
    alias = total
    total += i
    total /= 2
    return alias.mul_(x)


# Each takes the score, an integer from -8 to 7, and a float that is learned.
EXPRESSIONS = {
    "bounds of a distance": lambda x, i, w: (
        x * (1 + sum((i.abs() <= n) + 2 * (i.abs() < n) + 4 * (abs(i) > n) + 8 * (abs(i) >= n) for n in (-2, 0, 3))) + w
    ),
    "arithmetic": lambda x, i, w: (x + w) * (x - i) / (w * w + 1) - (-x) + 3 / (x + 10) + (2 - x) + x.add(w, alpha=2),
    "exponentials": lambda x, i, w: x.exp() * 0.01 + torch.exp2(x * w) + torch.special.expm1(x / 4) + torch.erf(x),
    "logarithms": lambda x, i, w: (x + 8).log() + torch.log2(w + 4) + torch.log10(x + 9) + torch.log1p(x / 8),
    "roots": lambda x, i, w: (x + 8).sqrt() + torch.rsqrt(x + w + 12) + (i + 8).sqrt().floor() + (w + 9).reciprocal(),
    "waves": lambda x, i, w: torch.sin(x) * torch.cos(w * i) + torch.tanh(x) + torch.tanh(w) + x.sigmoid(),
    "activations": lambda x, i, w: F.relu(x) + F.silu(w) + F.softplus(x, 2, 4) + F.logsigmoid(x) + x.abs() + abs(w),
    "powers": lambda x, i, w: x**2 + w**3 + 2**x + (x + 8) ** w + (x / 4) ** 4 + (x + 9) ** -0.5 + x**0 + x.square(),
    "integer powers": lambda x, i, w: 2 ** (i + 8) % 1000 + i**5 % 7 + (-1) ** (i + 8) + i ** (i % 3),
    "extremes": lambda x, i, w: torch.maximum(x, w) + 2 * torch.min(x, w) + 3 * x.max(i) + torch.minimum(i, 2 * i),
    "clamps": lambda x, i, w: (
        x.clamp(-1.2, 2.2) + torch.clamp(x, min=w + 0.3) + 2 * x.clip(max=w - 0.3) + i.clamp_min(-2).clamp_max(3)
    ),
    "rounding": lambda x, i, w: (
        x.floor() + 2 * x.ceil() + 3 * x.round() + 4 * x.trunc() + 5 * x.sign() + i.sign() + i.floor()
    ),
    "integer division": lambda x, i, w: (
        i // 3 + 7 * (i % 3) + i // -3 + 5 * (i % -3) + i.fmod(3) + 9 // (i + 9) + i / 7
    ),
    "truncation": lambda x, i, w: torch.div(i, 3, rounding_mode="trunc") + torch.div(x, 0.75, rounding_mode="trunc"),
    "float division": lambda x, i, w: (
        x.detach() // 0.75 + x % 0.75 + x % (w - 4) + torch.fmod(x, w + 4) + (i * (i + 9) / (i + 9)).floor()
    ),
    "bits": lambda x, i, w: (i & 5) + (i | 9) + (i ^ 3) + ~i + (i << 2) + (i >> 1) + (1 << (i + 8)) % 11 + (i >> 70),
    "comparisons": lambda x, i, w: (
        1 * (x < w) + 2 * (x <= w) + 4 * (i > 0) + 8 * (i >= x) + 16 * (x == w) + 32 * (i != 1)
    ),
    "logic": lambda x, i, w: ((i > 0) & (x < 1) | ~(i > -4) ^ (i == 2)) + 2 * torch.logical_and(i, x) + i.logical_not(),
    "bools": lambda x, i, w: (
        ((i > 0) + (x > 1)).int() + 2 * ((i > 0) * (x > 1)) + 4 * ((i > 0) > (x > 1)) + (FLAGS[i] & True)
    ),
    "selection": lambda x, i, w: (
        torch.where(i > 0, x, w) + x.where(i < 3, 0.5) + x.masked_fill(i == 1, 4) + torch.where(x > 0, 1, 2)
    ),
    "casts": lambda x, i, w: x.to(torch.int32) + (x * 100).long() + i.float() + x.bool() + w.type_as(x) + i.to(w),
    "rounding casts": lambda x, i, w: (x.detach() / 3).bfloat16().float() + (i / 7).to(torch.float16).to(x.dtype),
    "small integers": lambda x, i, w: (
        (SMALL[i] + 1) + SMALL[i] * SMALL[i + 8] + (i * 40).to(torch.uint8) + SMALL[i] // 3
    ),
    "beyond int32": lambda x, i, w: (
        (i * 2**33 + 12345) % 1000 + (i + 8) * 1_000_000_007 % 13 + SMALL[i * 2**32 // 2**32]
    ),
    "new values": lambda x, i, w: x.new_ones(()) + torch.zeros_like(x) + torch.full_like(i, 3) + x.new_full((), 2.5),
    "tests": lambda x, i, w: (
        1 * (1 / x).isinf() + 2 * (x / x).isnan() + 4 * torch.isfinite(x.log()) + x.detach() * x.clone()
    ),
    "exact powers": lambda x, i, w: ((i * i) ** 0.5).long() + (i**2.0).long() + (10.0 ** (i % 4)).long() + i**3.0,
    "float64": lambda x, i, w: (
        (TIMES[i] - 1.7e9 - 0.1) * x.tanh() + (TIMES[i] >= 1.7e9 + 3) + (w.double() + 4).sqrt() / x.exp().add(1)
    ),
    "16-bit numbers": lambda x, i, w: 1 * (TENTHS[i] <= 0.1) + 2 * (TENTHS[i] == 0.3),
    "in place": in_place,
}


@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_op_has_pytorchs_value_and_derivatives(name):
    expression, count = EXPRESSIONS[name], len(SCORES)
    x = torch.tensor(SCORES, device=DEVICE, requires_grad=True)
    w = torch.tensor([-1.0, 0.0, 0.5, 1.0] * 4, device=DEVICE, requires_grad=True)
    one = torch.ones(1, 1, 1, 1, device=DEVICE)
    _, lse = gemsattn.flex_attention(
        x.view(1, 1, count, 1), one, one, lambda score, b, h, q, k: expression(score, q - 8, w[q]), return_lse=True
    )
    # With a graph, the gradients come from the unfused reference.
    unfused = torch.autograd.grad(lse.sum(), (x, w), create_graph=True, materialize_grads=True)
    got = [lse.flatten(), *torch.autograd.grad(lse.sum(), (x, w), materialize_grads=True), *unfused]
    assert gemsattn.stats().kernels["portable backward"] == 1
    value = (expression(x, torch.arange(count, device=DEVICE) - 8, w) + 0 * x + 0 * w).float()
    torch.testing.assert_close(got, [value, *torch.autograd.grad(value.sum(), (x, w)) * 2], rtol=2e-5, atol=2e-5)


def _branching(score, b, h, q_idx, kv_idx):
    return score if q_idx > kv_idx else -score


TABLE = torch.ones(4, 4, device=DEVICE)


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, q, k: torch.atan(s), NotImplementedError, "score_mod uses atan, which gemsattn cannot"),
        (lambda s, b, h, q, k: s.lgamma(), NotImplementedError, "uses lgamma"),
        (lambda s, b, h, q, k: torch.dot(TABLE[q], TABLE[k]), NotImplementedError, "uses dot"),
        (lambda s, b, h, q, k: s + TABLE[q].any(), NotImplementedError, "uses any"),
        (lambda s, b, h, q, k: s + TABLE[q], NotImplementedError, "a whole row of a tensor"),
        (lambda s, b, h, q, k: s + TABLE[q].exp(), NotImplementedError, "exp on a whole row"),
        (lambda s, b, h, q, k: s + TABLE, NotImplementedError, r"all of a tensor of shape \(4, 4\)"),
        (lambda s, b, h, q, k: s + TABLE[:, q], NotImplementedError, "uses a slice"),
        (lambda s, b, h, q, k: s + TABLE[b, q, k], NotImplementedError, "3 indices on a tensor"),
        (lambda s, b, h, q, k: s[0], NotImplementedError, "an index on a single value"),
        (lambda s, b, h, q, k: torch.ops.aten.tanh(s), NotImplementedError, "the registered op tanh"),
        (lambda s, b, h, q, k: s.max(), NotImplementedError, "max as a reduction"),
        (lambda s, b, h, q, k: s.round(decimals=1), NotImplementedError, "round with these arguments"),
        (lambda s, b, h, q, k: s.new_ones((2,)), NotImplementedError, r"a new tensor of size \(2,\)"),
        (lambda s, b, h, q, k: TABLE[0, 0].add_(s), NotImplementedError, "an in-place op on a captured tensor"),
        (lambda s, b, h, q, k: math.tanh(s), NotImplementedError, "a value as a Python number"),
        (_branching, NotImplementedError, "`if`, `and`, `or` or `not` on a value"),
        (lambda s, b, h, q, k: None, NotImplementedError, "uses a NoneType"),
        (lambda s, b, h, q, k: TABLE[s, k], TypeError, "indexes a tensor by something other than int32 or int64"),
        (lambda s, b, h, q, k: torch.where(q, s, 0), TypeError, "a condition of torch.int64"),
        (lambda s, b, h, q, k: s & 1, TypeError, "applies bitwise_and to torch.float32"),
        (lambda s, b, h, q, k: s.to(torch.complex64), TypeError, "converts a value to torch.complex64"),
        (lambda s, b, h, q, k: s + TABLE.cfloat()[q, k], TypeError, "captures a tensor of torch.complex64"),
        (lambda s, b, h, q, k: s + TABLE.to("meta")[q, k], ValueError, "captures a tensor on device meta"),
        (lambda s, b, h, q, k: s + TABLE[:0][q, k], IndexError, "indexes an empty tensor"),
        (lambda s, b, h, q, k: s + q * 2**70, OverflowError, "an integer beyond int64"),
        ("causal", TypeError, "score_mod must be a function, got str"),
    ],
)
def test_what_cannot_be_translated_is_named(score_mod, error, message):
    q = torch.zeros(1, 1, 4, 16, device=DEVICE)
    with pytest.raises(error, match=message):
        gemsattn.flex_attention(q, q, q, score_mod)
    assert_counts("portable")
