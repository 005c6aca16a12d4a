"""The mask classes by themselves: no kernel runs here."""

import numpy as np
import pytest
import torch

from gemsattn.fmha import attn_bias as masks
from tests.fmha import cases
from tests.fmha.cases import CASES, KEYS, PADDING, PAGE_SIZE, QUERIES, STARTS, case, matrix, table
from tests.helpers import DEVICE, HALF, randn

Packed, Padded, Gappy = masks.BlockDiagonalMask, masks.BlockDiagonalPaddedKeysMask, masks.BlockDiagonalGappyKeysMask
PagedPadded, PagedGappy = masks.PagedBlockDiagonalPaddedKeysMask, masks.PagedBlockDiagonalGappyKeysMask


def assert_matrix(mask, expected):
    assert torch.equal(mask.materialize(expected.shape, device=DEVICE), expected)


def assert_is_case(mask, name):
    assert type(mask).__name__ == name
    assert_matrix(mask, case(name)[1])


def test_every_class_has_a_case():
    assert sorted(CASES) == sorted(name for name in masks.__all__ if "Mask" in name)
    assert len(CASES) == 22


@pytest.mark.parametrize("name", CASES)
def test_materialize_gives_the_matrix(name):
    mask, expected = case(name)
    assert_is_case(mask, name)
    assert isinstance(mask, masks.VARLEN_BIASES) == ("Block" in name)
    moved = mask.to("cpu")
    assert type(moved) is type(mask)
    assert torch.equal(moved.materialize((2, 1, *expected.shape)), expected.cpu().expand(2, 1, -1, -1))


def test_materialize_takes_a_dtype():
    assert cases.packed().materialize((5, 7), HALF).dtype == HALF


def test_a_paged_matrix_ends_with_the_last_page_in_the_table():
    pages = torch.tensor([[1, 0], [1, 0]], dtype=torch.int32, device=DEVICE)
    mask = PagedPadded.from_seqlens([1, 1], [1, 3], pages, 2)
    assert torch.equal(mask.materialize((2, 8), device=DEVICE), matrix("..x. x.xx"))


def test_to_moves_every_tensor_of_a_copy():
    mask = cases.paged_gappy()
    moved = mask.to("meta")
    tensors = moved.q_seqinfo.seqstart, moved.k_seqinfo.seqstart, moved.k_seqinfo.seqlen, moved.block_tables
    assert all(tensor.is_meta for tensor in tensors)
    assert mask.k_seqinfo.seqlen.device == DEVICE
    assert Packed.from_seqlens([1], device="meta").k_seqinfo.seqstart.is_meta


def test_the_lengths_are_there_for_programs_to_read():
    mask = Padded.from_seqlens(np.array(QUERIES), PADDING, iter(KEYS))
    queries, keys = mask.q_seqinfo, mask.k_seqinfo
    assert (queries.seqstart_py, queries.min_seqlen, queries.max_seqlen) == ([0, 2, 5], 2, 3)
    assert (keys.seqstart_py, keys.seqlen_py, keys.max_seqlen, keys.padding) == ([0, 5, 10], KEYS, 4, PADDING)
    assert (list(queries.intervals()), list(keys.intervals())) == ([(0, 2), (2, 5)], [(0, 3), (5, 9)])
    assert (keys.seqlen.dtype, keys.seqlen.device, keys.seqlen.tolist()) == (torch.int32, DEVICE, KEYS)


def test_lengths_change_in_place():
    mask = Padded.from_seqlens([3, 1], PADDING, [1, 1])
    tensors = mask.q_seqinfo.seqstart, mask.k_seqinfo.seqlen
    mask.q_seqinfo.from_seqlens_inplace(QUERIES)
    mask.k_seqinfo.from_seqlens_padded_inplace(KEYS)
    assert [tensor.tolist() for tensor in tensors] == [mask.q_seqinfo.seqstart_py, mask.k_seqinfo.seqlen_py]
    assert_is_case(mask, "BlockDiagonalPaddedKeysMask")


def test_biases_add_up():
    mask = masks.LowerTriangularMask(DEVICE).add_bias(matrix("xx .x")).add_bias(matrix(".x xx"))
    assert_matrix(mask, matrix(".. .x"))


def test_split_undoes_from_tensor_list():
    tensors = [randn(2, 2, 4), randn(1, 0, 4), randn(0, 0, 4), randn(1, 1, 4)]
    mask, joined = Packed.from_tensor_list(tensors)
    assert joined.shape == (1, 5, 4)
    assert_matrix(mask, matrix("xx... xx... ..xx. ..xx. ....x"))
    for part, tensor in zip(mask.make_causal().to(DEVICE).split(joined), tensors, strict=True):
        assert torch.equal(part, tensor)
    assert [part.shape for part in Packed.from_seqlens([2, 3]).split(joined)] == [(1, 2, 4), (1, 3, 4)]


def test_queries_and_keys_are_joined_and_split_apart():
    queries, keys, values = ([randn(1, length, 4) for length in lengths] for lengths in (QUERIES, KEYS, KEYS))
    mask, q, k, v = Packed.from_tensor_lists_qkv(queries, keys, values)
    assert_is_case(mask, "BlockDiagonalMask")
    parts = mask.split_queries(q) + mask.split_kv(k) + mask.split_kv(v)
    assert all(torch.equal(part, tensor) for part, tensor in zip(parts, queries + keys + values, strict=True))
    assert Packed.from_tensor_lists_qkv(queries, keys)[3] is None


def test_a_padded_mask_gets_a_window():
    assert_is_case(cases.padded().make_local_attention(0, 1), "BlockDiagonalLocalAttentionPaddedKeysMask")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("BlockDiagonalPaddedKeysMask", "PagedBlockDiagonalPaddedKeysMask"),
        ("BlockDiagonalCausalWithOffsetPaddedKeysMask", "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask"),
        ("BlockDiagonalCausalLocalAttentionPaddedKeysMask", "PagedBlockDiagonalCausalLocalPaddedKeysMask"),
    ],
)
def test_a_padded_mask_moves_into_pages(source, target):
    assert_is_case(case(source)[0].make_paged(table(), PAGE_SIZE, getattr(masks, target)), target)


def test_a_gappy_mask_moves_into_pages():
    mask = Gappy.from_seqlens(QUERIES, [1, 10, 16], KEYS).make_paged(table(), PAGE_SIZE, 8, PagedGappy)
    assert_is_case(mask, "PagedBlockDiagonalGappyKeysMask")
    assert (mask.k_seqinfo.seqstart_py[:2], mask.k_seqinfo.seqlen_py) == ([1, 2], [4, 6])


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Packed.from_seqlens(torch.tensor(QUERIES)), TypeError, "q_seqlen must be a list"),
        (lambda: Packed.from_seqlens(3), TypeError, "q_seqlen must be a list"),
        (lambda: Packed.from_seqlens([1.5]), TypeError, "entry of q_seqlen must be an integer"),
        (lambda: Packed.from_seqlens([1], [-1]), ValueError, "entry of kv_seqlen must be 0 or more"),
        (lambda: Packed.from_seqlens([1], KEYS), ValueError, "kv_seqlen has 2 entries; it must have 1"),
        (lambda: Packed.from_tensor_list([]), ValueError, "tensors is empty"),
        (lambda: Packed.from_tensor_list(ones((1, 2, 3), (1, 2, 4))), ValueError, "tensors has shapes"),
        (lambda: Packed.from_tensor_lists_qkv(ones((1, 2)), ones((2, 2))), ValueError, "tensors_k has batch sizes"),
        (lambda: Packed.from_tensor_lists_qkv(*[ones((1, n)) for n in (1, 2, 3)]), ValueError, "tensors_v has len"),
        (lambda: cases.packed().split(torch.ones(1, 5)), ValueError, "use split_queries or split_kv"),
        (lambda: cases.packed().split_kv(torch.ones(1, 5)), ValueError, r"must be \(1, 7, ...\)"),
        (lambda: cases.packed().make_local_attention(0), ValueError, "window_size must be 1 or more"),
        (lambda: cases.packed().materialize((5, 8)), ValueError, r"the mask has \(5, 7\)"),
        (lambda: cases.packed().materialize((5,)), ValueError, "shape must be"),
        (lambda: cases.packed().q_seqinfo.from_seqlens_inplace([4, 1]), ValueError, "seqlens has the entry 4"),
        (lambda: masks.LocalAttentionFromBottomRightMask(1, -1), ValueError, "window_right must be 0 or more"),
        (lambda: masks.LowerTriangularMask().add_bias(1.0), TypeError, "bias must be a torch.Tensor"),
        (lambda: Padded.from_seqlens(QUERIES, 3, KEYS), ValueError, "kv_seqlen has the entry 4, but there is room"),
        (lambda: Padded.from_seqlens(QUERIES, 5, KEYS, [0, 0]), ValueError, "causal_diagonal must be None"),
        (lambda: cases.padded().k_seqinfo.from_seqlens_padded_inplace([6, 1]), ValueError, "room for 5"),
        (lambda: cases.padded().make_paged(table(), 1, PagedPadded), ValueError, "room for 3"),
        (lambda: cases.padded().make_paged(table(), 2, PagedGappy), TypeError, "paged_type must be"),
        (lambda: cases.padded().make_paged(table(), 2, Padded), TypeError, "paged_type must be"),
        (lambda: cases.padded().make_local_attention(1, 1).make_paged(table(), 2, PagedPadded), TypeError, "window"),
        (lambda: Gappy.from_seqlens(QUERIES, STARTS[:2], KEYS), ValueError, "kv_seqstarts has 2 entries"),
        (lambda: Gappy.from_seqlens(QUERIES, [5, 2, 7], KEYS), ValueError, "kv_seqlen has the entry 8"),
        (lambda: cases.gappy().make_paged(table(), 8, 4, PagedGappy), ValueError, "starts in their pages"),
        (lambda: PagedPadded.from_seqlens([1], [1], table(), 2), ValueError, "block_tables has shape"),
        (lambda: PagedPadded.from_seqlens(QUERIES, KEYS, table(), 0), ValueError, "page_size must be 1 or more"),
        (lambda: PagedGappy.from_seqlens(QUERIES, [0, 3], KEYS, table(), 2), ValueError, "room for 6"),
    ],
)
def test_bad_input_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make()
