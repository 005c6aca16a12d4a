"""The passes of flash-attn 2.8, held to the public functions, which tests/api holds to the reference."""

import pytest
import torch

import gemsattn
from tests.helpers import DEVICE, assert_counts, randn

pytestmark = pytest.mark.usefixtures("stand_ins", "portable")


@pytest.mark.parametrize("kind", ["", "varlen_"])
def test_the_passes_equal_the_public_function(kind):
    from flash_attn import flash_attn_interface as interface

    q, k, v, dout = (randn(*(() if kind else (1,)), 9, 2, 16) for _ in range(4))
    offsets = torch.tensor([0, 3, 9], dtype=torch.int32, device=DEVICE)
    sequences = (offsets, offsets, 6, 6) if kind else ()
    slopes = torch.tensor([0.1, 0.3], device=DEVICE)
    options = 0.25, 0.4, False, 2, 1, 3.0, slopes

    torch.manual_seed(1)
    forward = getattr(interface, f"_wrapped_flash_attn_{kind}forward")
    out, lse, probabilities, rng_state = forward(q, k, v, *sequences, *options, True)
    grads = [torch.empty_like(q) for _ in range(3)]
    backward = getattr(interface, f"_wrapped_flash_attn_{kind}backward")
    softmax_d = backward(dout, q, k, v, out, lse, *grads, *sequences, *options, True, rng_state)
    assert_counts("portable", forward=1, backward=1)

    torch.manual_seed(1)
    qkv = [tensor.requires_grad_() for tensor in (q, k, v)]
    function = getattr(gemsattn, f"flash_attn_{kind}func")
    expected = function(*qkv, *sequences, 0.25, 0.4, False, (2, 1), 3.0, slopes, True, True)
    torch.testing.assert_close((out, lse, probabilities), expected, rtol=0, atol=0)
    torch.testing.assert_close(grads, torch.autograd.grad(expected[0], qkv, dout), rtol=0, atol=0)
    torch.testing.assert_close(softmax_d[..., :3], (out.float() * dout).sum(-1).mT[..., :3])


@pytest.mark.parametrize("kind", ["", "varlen_"])
def test_the_backward_passes_refuse_float32(kind):
    from flash_attn import flash_attn_interface as interface

    q = randn(*(() if kind else (1,)), 3, 2, 16, dtype=torch.float32)
    offsets = torch.tensor([0, 3], dtype=torch.int32, device=DEVICE)
    sequences = (offsets, offsets, 3, 3) if kind else ()
    lse, grads = torch.zeros_like(q[..., 0].mT), [torch.empty_like(q) for _ in range(3)]
    backward = getattr(interface, f"_flash_attn_{kind}backward")
    with pytest.raises(TypeError, match="only float16 and bfloat16"):
        backward(q, q, q, q, q, lse, *grads, *sequences, 0.0, None, False, -1, -1, 0.0, None, False)
    assert_counts("portable")


def test_the_varlen_forward_takes_pages():
    from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

    q, k, v = randn(2, 2, 16), randn(2, 4, 2, 16), randn(2, 4, 2, 16)
    offsets, table, leftpad, used = (
        torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in ([0, 2], [[1, 0]], [1], [6])
    )
    places = {"block_table": table, "leftpad_k": leftpad, "seqused_k": used}
    out, *_ = _flash_attn_varlen_forward(q, k, v, offsets, offsets * 4, 2, 8, 0.0, None, True, **places)
    keys = (pages.flip(0).flatten(0, 1)[None, 1:6] for pages in (k, v))
    torch.testing.assert_close(out, gemsattn.flash_attn_func(q[None], *keys, causal=True)[0])


def test_bert_padding_also_has_what_the_original_imports():
    einops = pytest.importorskip("einops")
    from flash_attn.bert_padding import rearrange, unpad_input

    assert (rearrange, unpad_input) == (einops.rearrange, gemsattn.bert_padding.unpad_input)
