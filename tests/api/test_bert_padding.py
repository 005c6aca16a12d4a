import pytest
import torch

import gemsattn as flash_attn
from gemsattn.bert_padding import (
    index_first_axis,
    index_first_axis_residual,
    index_put_first_axis,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from gemsattn.core.params import Masking
from tests.helpers import DEVICE, assert_counts, assert_right, make_qkv, randn, size
from tests.sequences import ints

MASK = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_unpadding_and_padding(dtype):
    hidden, mask = randn(3, 4, 2, 5), ints(MASK).to(dtype)
    tokens, indices, cu_seqlens, max_seqlen, used = unpad_input(hidden, mask)
    assert (indices.tolist(), cu_seqlens.tolist(), used.tolist()) == ([0, 1, 9, 10, 11], [0, 2, 2, 5], [2, 0, 3])
    assert (indices.dtype, cu_seqlens.dtype, used.dtype) == (torch.int64, torch.int32, torch.int32)
    assert (type(max_seqlen), max_seqlen) == (int, 3)
    assert torch.equal(tokens, hidden[mask.bool()])
    assert torch.equal(pad_input(tokens, indices, 3, 4), hidden * mask[..., None, None])


def test_unused_tokens_are_packed_but_not_counted():
    unused = ints([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, indices, cu_seqlens, _, used = unpad_input(randn(3, 4), ints(MASK), unused)
    assert (indices.tolist(), cu_seqlens.tolist(), used.tolist()) == ([0, 1, 2, 4, 9, 10, 11], [0, 3, 4, 7], [2, 0, 3])


def test_an_empty_batch():
    tokens, indices, cu_seqlens, max_seqlen, _ = unpad_input(randn(0, 4, 2), ints(MASK)[:0])
    assert (cu_seqlens.tolist(), max_seqlen, pad_input(tokens, indices, 0, 4).shape) == ([0], 0, (0, 4, 2))


def test_concatenated_sequences():
    hidden = randn(2, 6, 3)
    tokens, indices, cu_seqlens, max_seqlen = unpad_input_for_concatenated_sequences(
        hidden, ints([[2, 3, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]])
    )
    assert (indices.tolist(), cu_seqlens.tolist(), max_seqlen) == ([0, 1, 2, 3, 4, 6, 7, 8, 9], [0, 2, 5, 9], 4)
    assert torch.equal(tokens, torch.cat([hidden[0, :5], hidden[1, :4]]))


def test_indexing_and_its_gradients():
    rows, indices = randn(4, 3, dtype=torch.float64).requires_grad_(), ints([3, 0]).long()
    picked, residual = index_first_axis_residual(rows, indices)
    torch.testing.assert_close((picked, residual), (rows[indices], rows))
    assert torch.autograd.gradcheck(lambda x: index_first_axis_residual(x, indices), rows)
    assert torch.autograd.gradcheck(lambda x: index_put_first_axis(index_first_axis(x, indices), indices, 5), rows)


def test_a_padded_batch_goes_through_packed_attention(backend):
    qkv = make_qkv(length := size(12, 333), batch=2, heads=4, key_heads=2)
    mask = torch.arange(length, device=DEVICE) >= ints([[5], [0]])
    (q, indices, cu_seqlens, longest, _), (k, *_), (v, *_) = (unpad_input(x.transpose(1, 2), mask) for x in qkv)
    tokens = flash_attn.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, longest, longest, causal=True)
    out = flash_attn.bert_padding.pad_input(tokens, indices, 2, length)
    assert_right(out.transpose(1, 2), qkv, Masking(right=0), mask=mask[:, None, None])
    assert_counts(backend, forward=1, backward=1)


def test_shapes_that_do_not_match_are_named():
    with pytest.raises(ValueError, match=r"attention_mask has shape \(3, 4\), and hidden_states \(3, 5, 2\)"):
        unpad_input(randn(3, 5, 2), ints(MASK))
    with pytest.raises(ValueError, match=r"indices has shape \(2,\); it must be \(1,\)"):
        pad_input(randn(1, 2), ints([0, 1]), 1, 2)
