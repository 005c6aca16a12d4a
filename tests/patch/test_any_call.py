"""Ranks, broadcasting, strides, masks and flags: by name, and as hypothesis draws them."""

import pytest
import torch
from hypothesis import strategies as st

import gemsattn
from tests.drawing import dtype_and_dims, for_each_draw
from tests.helpers import DEVICE, HALF, ON_GPU, assert_counts, in_form, randn, sdpa, size
from tests.patch.against_math import check_call


def inputs(*leading):
    return [randn(*shape, length, 64).requires_grad_() for shape, length in zip(leading, (9, 20, 20), strict=True)]


@pytest.mark.parametrize(
    ("leading", "mask_shape", "enable_gqa"),
    [
        (((), (), ()), (), False),
        (((2,), (2,), (2,)), (2, 9, 20), False),
        (((2, 1, 2), (1, 2, 2), (2, 2, 1)), (2, 1, 1, 9, 20), False),
        (((2, 2), (1, 2), (1, 2)), (20,), False),
        (((1, 1), (2, 2), (2, 2)), (2, 1, 20), False),
        (((), (2,), (2, 1)), (9, 20), False),
        (((6,), (2,), (3,)), (6, 1, 20), True),
    ],
)
def test_ranks_and_broadcasting(backend, leading, mask_shape, enable_gqa):
    check_call(backend, *inputs(*leading), randn(mask_shape).requires_grad_(), enable_gqa=enable_gqa)


def test_one_visible_key_under_dropout(backend):
    check_call(backend, *inputs((2,), (2,), (2,)), torch.eye(9, 20, dtype=torch.bool, device=DEVICE), 0.1)


@pytest.mark.parametrize(
    ("leading", "mask_shape"),
    [(((2,), (3,), (3,)), ()), (((), (), (2,)), (2, 9, 20)), (((1,), (1,), (1,)), (2, 9, 20))],
)
def test_what_does_not_broadcast_gets_pytorchs_error(leading, mask_shape):
    with gemsattn.enable(strict=True), pytest.raises(RuntimeError, match=r"must match|doesn't match"):
        sdpa(*inputs(*leading), randn(mask_shape))
    assert_counts(None)


def stored_anyhow(draw, tensor):
    """In any order of dimensions, with gaps, and at any offset."""
    gaps = [draw(st.sampled_from([0, 0, 1, 8])) if axis >= tensor.dim() - 2 else 0 for axis in range(tensor.dim())]
    order = draw(st.one_of(st.just(range(tensor.dim())), st.permutations(range(tensor.dim()))))
    padded = [length + gap for length, gap in zip(tensor.shape, gaps, strict=True)]
    buffer = torch.empty_permuted(padded, tuple(order), dtype=tensor.dtype, device=DEVICE).fill_(torch.nan)
    starts = [gap * draw(st.booleans()) for gap in gaps]
    return buffer[tuple(slice(i, i + n) for i, n in zip(starts, tensor.shape, strict=True))].copy_(tensor)


def broadcast_anyhow(draw, shape):
    return [1 if draw(st.integers(0, 3)) == 3 else length for length in shape]


def draw_mask(draw, form, scores, dtype):
    """A band with padding at both ends, and perhaps holes."""
    shape = broadcast_anyhow(draw, scores[draw(st.integers(0, len(scores) - 2)) :])
    queries, keys = (torch.arange(length, device=DEVICE) for length in shape[-2:])
    left, right, first, last = (draw(st.integers(0, 2 * max(scores[-2:]))) for _ in range(4))
    distance = keys - queries[:, None]
    visible = (distance.neg() <= left) & (distance <= right) & (keys >= first // 4) & (keys < len(keys) - last // 4)
    visible = visible & (randn(*shape) > draw(st.sampled_from([-9.0, -2.0, 1.0])))
    return stored_anyhow(draw, in_form(form, visible, dtype)).requires_grad_(form == "bias")


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("form", [None, "bool", "additive", "bias"])
@pytest.mark.parametrize("dim", size([None], [64, 128]))
def test_drawn_calls(backend, dim, form, dropout):
    def check(draw):
        # Each choice that changes a binary costs seconds on a GPU, where the cases share them out.
        dtype, dim_qk, dim_v = (HALF, dim, dim) if ON_GPU else draw(dtype_and_dims(backend, 70))
        len_q, len_k = (draw(st.integers(1, size(70, 700))) for _ in range(2))
        leading = draw(st.lists(st.integers(1, size(2, 4)), max_size=3))
        group = draw(st.integers(1, size(2, 3))) if leading else 1
        q_leading = [*leading[:-1], *(heads * group for heads in leading[-1:])]
        shapes = (
            (*q_leading, len_q, dim_qk),
            (*broadcast_anyhow(draw, leading), len_k, dim_qk),
            (*broadcast_anyhow(draw, leading), len_k, dim_v),
        )
        check_call(
            backend,
            *(stored_anyhow(draw, randn(*shape, dtype=dtype)).requires_grad_() for shape in shapes),
            attn_mask=form and draw_mask(draw, form, (*q_leading, len_q, len_k), dtype),
            dropout_p=draw(st.sampled_from([0.1, 0.5])) if dropout else 0.0,
            is_causal=not form and draw(st.booleans()),
            scale=draw(st.sampled_from([None, 0.05, 0.2])),
            enable_gqa=group > 1,
        )

    for_each_draw(check, size(5, 40), f"{dim} {form} {dropout}")
