import importlib

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import DEVICE

ANGLES = torch.arange(12.0, device=DEVICE)[:, None] * 100 ** -(torch.arange(3, device=DEVICE) / 3)
COS, SIN = ANGLES.cos(), ANGLES.sin()


@pytest.fixture
def rotary(stand_ins):
    return importlib.import_module("flash_attn.layers.rotary")


def randn(*shape):
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def tensor(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def rotated(x, positions, interleaved=False, gain=1):
    """Multiplies pairs of the first six dims as complex numbers."""
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    product = torch.complex(x[..., real], x[..., imaginary]) * (gain * (1j * ANGLES).exp())[positions].unsqueeze(-2)
    result = x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def assert_same_with_gradient(got, expected, x):
    assert_close(got, expected)
    dout = torch.randn_like(got)
    assert_close(torch.autograd.grad(got, x, dout), torch.autograd.grad(expected, x, dout))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("shape", "offsets", "cu_seqlens", "positions"),
    [
        ((2, 3), 2, None, [2, 3, 4]),
        ((2, 3), [4, 1], None, [[4, 5, 6], [1, 2, 3]]),
        ((5,), 0, [0, 2, 5], [0, 1, 0, 1, 2]),
        ((6,), [3, 9, 7], [0, 2, 2, 5], [3, 4, 7, 8, 9, 0]),
    ],
)
def test_rotation_and_its_gradient(rotary, shape, offsets, cu_seqlens, positions, inplace, interleaved):
    source = randn(2, *shape, 2, 8)
    x, other = (source * 1).unbind()
    expected = rotated(source[0], tensor(positions), interleaved)
    offsets = offsets if isinstance(offsets, int) else tensor(offsets)
    got = rotary.apply_rotary_emb(x, COS, SIN, interleaved, inplace, offsets, cu_seqlens and tensor(cu_seqlens), 3)
    assert_close(x, expected if inplace else source[0])
    assert_same_with_gradient(got + other, expected + source[1], source)


@pytest.mark.parametrize("scale_base", [None, 8])
@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
def test_the_module_rotates_q_and_k(rotary, form, scale_base):
    module = rotary.RotaryEmbedding(6, 100, scale_base=scale_base, device=DEVICE).eval()
    x, positions, gain = randn(2, 4, 6, 8), torch.arange(8, 12), 1
    if scale_base:
        gain = ((tensor([0, 2, 4]) + 2.4) / 8.4) ** ((torch.arange(12, device=DEVICE)[:, None] - 6) / scale_base)
    q, k, v = x.split([4, 1, 1] if form == "grouped" else 2, 2)
    expected = torch.cat((rotated(q, positions, gain=gain), rotated(k, positions, gain=1 / gain), v), 2)
    with torch.inference_mode():
        module(x.clone(), seqlen_offset=8, num_heads_q=4)  # autograd cannot save these tables
    if form == "kv":
        q, kv = module(x[:, :, :2].clone(), x[:, :, 2:].unflatten(2, (2, 2)).clone(), tensor([8, 8]), 12)
        got = torch.cat((q, kv.flatten(2, 3)), 2)
    else:
        qkv = x.unflatten(2, (3, 2)) if form == "qkv" else x
        got = module(qkv.clone(), seqlen_offset=8, num_heads_q=4).view_as(x)
    assert_same_with_gradient(got, expected, x)


def test_a_compiled_rotation_keeps_its_gradient(rotary):
    x = randn(1, 3, 2, 8)
    got = torch.compile(rotary.apply_rotary_emb, fullgraph=True, backend="aot_eager")(x, COS, SIN)
    assert_same_with_gradient(got, rotated(x, torch.arange(3)), x)


@pytest.mark.parametrize(("name", "shape"), [("emb", (1, 3, 2, 8)), ("emb_kv_", (1, 3, 2, 1, 8))])
def test_offsets_that_advance_before_the_backward_are_loud(rotary, name, shape):
    offsets = tensor([2])
    out = getattr(rotary, f"apply_rotary_{name}")(randn(*shape).clone(), COS, SIN, seqlen_offsets=offsets)
    offsets += 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_module_in_16_bits_keeps_its_angles(rotary):
    module = rotary.RotaryEmbedding(6, 100, device=DEVICE).bfloat16()
    for _ in range(2):
        module(randn(1, 12, 3, 1, 8).detach())
    assert_close(module._cos_cached, COS)


def test_positions_beyond_the_tables_are_loud(stand_ins):
    from flash_attn.ops.triton.rotary import apply_rotary

    x = randn(1, 3, 1, 6)
    assert apply_rotary(x, COS, SIN, tensor([10])).isnan().all(-1).flatten().tolist() == [False, False, True]
    with pytest.raises(ValueError, match="cos has 12 rows"):
        apply_rotary(x, COS, SIN, 10)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("x has shape", lambda rotary, x: rotary.apply_rotary(x[0], COS, SIN)),
        ("cos has shape", lambda rotary, x: rotary.apply_rotary(x, COS[0], SIN[0])),
        ("cos rotates 6 dims", lambda rotary, x: rotary.apply_rotary(x[..., :4], COS, SIN)),
        ("seqlen_offsets has shape", lambda rotary, x: rotary.apply_rotary(x, COS, SIN, tensor([0, 0]))),
        ("cu_seqlens has shape", lambda rotary, x: rotary.apply_rotary(x[0], COS, SIN, 0, tensor([0]))),
        ("kv has shape", lambda rotary, x: rotary.apply_rotary_emb_kv_(x, COS, SIN)),
        ("num_heads_q is 1", lambda rotary, x: rotary.apply_rotary_emb_qkv_(x, COS, SIN, num_heads_q=1)),
        ("needs max_seqlen", lambda rotary, x: rotary.RotaryEmbedding(6)(x, seqlen_offset=tensor([0]))),
    ],
)
def test_bad_input(rotary, message, call):
    with pytest.raises(ValueError, match=message):
        call(rotary, randn(1, 3, 4, 8))
