"""Masks that are made, and backwards that are called, inside a compiled function."""

import pytest
import torch

from gemsattn import fmha
from gemsattn.fmha import attn_bias as masks
from tests.fmha import cases
from tests.fmha.plain import assert_like, assert_ran, assert_with_gradients, make_qkv, with_bias
from tests.helpers import DEVICE

MAKERS = {
    "packed": lambda q, k: masks.BlockDiagonalCausalFromBottomRightMask.from_seqlens(q, k, device=DEVICE),
    "padded": lambda q, k: masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(q, 6, k, device=DEVICE),
    "gappy": lambda q, k: masks.BlockDiagonalGappyKeysMask.from_seqlens(q, [5, 2, 12], k, device=DEVICE),
}


@pytest.mark.parametrize("layout", MAKERS)
def test_a_mask_is_made_of_other_lengths_in_each_call(layout):
    def attend(qkv, len_q, len_k):
        return fmha.memory_efficient_attention(*qkv, MAKERS[layout](len_q, len_k))

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    for len_q, len_k, stance in (
        ([2, 3], [3, 4], "default"),
        ([4, 2], [6, 3], "default"),
        ([3, 5], [4, 6], "fail_on_recompile"),
    ):
        shape = sum(len_q), sum(len_k) if layout == "packed" else 12
        qkv, expected = make_qkv(*shape), MAKERS[layout](len_q, len_k).materialize(shape, device=DEVICE)
        with torch.compiler.set_stance(stance):
            assert_like([compiled(qkv, len_q, len_k)], with_bias(expected), qkv)
        assert_ran(forward=1)


def test_the_backward_compiles_inside_an_autograd_function():
    mask, expected = cases.case("BlockDiagonalCausalWithOffsetPaddedKeysMask")

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, mask)
            ctx.save_for_backward(out, lse, q, k, v)
            return out

        @staticmethod
        def backward(ctx, grad):
            return fmha.memory_efficient_attention_backward(grad, *ctx.saved_tensors, mask)

    torch.compiler.reset()
    qkv = make_qkv(*expected.shape, grad=True)
    out = torch.compile(lambda *args: Attention.apply(*args), fullgraph=True, backend="aot_eager")(*qkv)
    assert_with_gradients(out, with_bias(expected), qkv)
    assert_ran(forward=1, backward=1)
