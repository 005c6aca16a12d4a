"""Tensor subclasses in direct calls: those that hold their values, and those that only stand for some."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor

import gemsattn
from gemsattn import fmha
from tests.helpers import CAUSAL, DEVICE, TOP_LEFT, assert_counts, assert_right, make_qkv, randn
from tests.sequences import ints

ours = gemsattn.scaled_dot_product_attention


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("make", "masking"), [(causal_upper_left, TOP_LEFT), (causal_lower_right, CAUSAL)])
@pytest.mark.parametrize("lengths", [(5, 19), (19, 5)])
def test_pytorchs_causal_biases_are_causal(portable, make, masking, lengths):
    qkv = make_qkv(*lengths, heads=4, key_heads=2)
    assert_right(ours(*qkv, make(*lengths), enable_gqa=True), qkv, masking)
    assert_counts(portable, forward=1, backward=1)


def test_a_causal_bias_compiles_whole(portable):
    torch.compiler.reset()
    qkv, compiled = make_qkv(5, 19, grad=False), torch.compile(ours, fullgraph=True, backend="eager")
    for make, masking in ((causal_upper_left, TOP_LEFT), (causal_lower_right, CAUSAL)):
        assert_right(compiled(*qkv, make(5, 19)), qkv, masking)
        assert_counts(portable, forward=1)


@pytest.mark.parametrize(
    ("lengths", "is_causal", "message"),
    [((5, 18), False, "attn_mask is causal for 5 queries and 18 keys, but"), ((5, 19), True, "must be None when")],
)
def test_a_causal_bias_that_does_not_fit_is_refused(lengths, is_causal, message):
    with pytest.raises(ValueError, match=message):
        ours(*make_qkv(5, 19), causal_lower_right(*lengths), is_causal=is_causal)
    assert_counts(None)


class Intercepting(torch.Tensor):
    """It may give PyTorch's functions any meaning, whatever its memory holds."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Lazy(torch.Tensor):
    def materialize(self):
        return torch.ones_like(self)


class Tagged(torch.Tensor):
    pass


class Hollow(torch.Tensor):
    """It has a shape and no memory, and passes every op on as it comes."""

    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return super().__torch_dispatch__(func, types, args, kwargs or {})


MATRIX_CALLS = [
    ("attn_mask", lambda t, matrix: ours(t, t, t, matrix)),
    ("mask", lambda t, matrix: gemsattn.attention(t, t, t, mask=matrix)),
    ("bias", lambda t, matrix: gemsattn.attention(t, t, t, bias=matrix)),
    ("attn_bias", lambda t, matrix: fmha.memory_efficient_attention(t[0], t[0], t[0], matrix)),
    ("attn_bias", lambda t, m: gemsattn.jagged_dense_flash_attention(t[0, 0], t[0, :1], t[0, 0], m, ints([0, 4]), 4)),
    ("bias", lambda _, matrix: fmha.attn_bias.LowerTriangularMask().add_bias(matrix)),
    ("bias", lambda _, matrix: fmha.attn_bias.LowerTriangularMask().add_bias(randn(4, 4)).add_bias(matrix)),
]


@pytest.mark.parametrize(("name", "call"), MATRIX_CALLS)
def test_a_matrix_that_may_not_hold_its_values_is_refused(name, call):
    matrices = [randn(1, 4, 4).as_subclass(Intercepting), Hollow(randn(1, 4, 4))]
    for matrix in matrices if name == "attn_mask" else [*matrices, causal_upper_left(4, 4)]:
        with pytest.raises(TypeError, match=f"^{name} is a {type(matrix).__name__}"):
            call(randn(1, 4, 4, 4), matrix)
    assert_counts(None)


@pytest.mark.parametrize("make", [Hollow, lambda tensor: tensor.as_subclass(Lazy)])
@pytest.mark.parametrize(
    "call",
    [
        ours,
        gemsattn.attention,
        gemsattn.flash_attn_func,
        gemsattn.flash_attn_with_kvcache,
        gemsattn.mha_fwd,
        fmha.memory_efficient_attention,
    ],
)
def test_values_without_values_are_refused(call, make):
    t = randn(1, 4, 2, 16)
    with pytest.raises(TypeError, match=r"^v\w* is a (Hollow|Lazy)"):
        call(t, t, make(t))
    assert_counts(None)


@pytest.mark.parametrize("kind", [torch.nn.Parameter, lambda tensor: tensor.as_subclass(Tagged)])
def test_subclasses_with_values_are_read(portable, kind):
    (q, k, v), bias = make_qkv(5, 9, grad=False), randn(5, 9)
    with torch.no_grad():
        outs = ours(q, kind(k), v, kind(bias)), ours(q.as_subclass(Intercepting), k, v, bias)
        torch.compiler.reset()
        outs += (torch.compile(ours, fullgraph=True, backend="eager")(q, k, v, kind(bias)),)
    for out in outs:
        assert_right(out.as_subclass(torch.Tensor), [q, k, v], mask=bias[None, None])
    assert_counts(portable, forward=3)


def test_fake_tensors_give_a_shape():
    with FakeTensorMode():
        q, bias = torch.empty(1, 2, 5, 16, device=DEVICE), torch.empty(5, 5, device=DEVICE)
        assert ours(q, q, q, bias).shape == q.shape
    assert ours(q, q, q, bias).shape == q.shape
    assert_counts(None)


def test_a_wrapper_hands_over_what_it_wraps(portable):
    qkv, biases = make_qkv(5, 9, grad=False), [randn(1, 1, 5, 9) for _ in range(2)]
    out = ours(*qkv, TwoTensor(*biases))
    for part, bias in zip((out.a, out.b), biases, strict=True):
        assert_right(part, qkv, mask=bias)
    assert_counts(portable, forward=2)
