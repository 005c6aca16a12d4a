"""The kernels under each mask, against the matrices that are written out in `cases`."""

from types import SimpleNamespace

import pytest
import torch

from gemsattn import fmha
from gemsattn.fmha import attn_bias as masks
from tests.fmha import cases
from tests.fmha.cases import CASES, case, matrix
from tests.fmha.plain import assert_like, assert_ran, assert_with_gradients, make_qkv, plain_attention, with_bias
from tests.helpers import DEVICE, randn

ONE_OF_EACH_LAYOUT = [
    "LowerTriangularMask",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
]


def assert_attends_as(mask, expected):
    qkv = make_qkv(*expected.shape)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv, mask)
    assert_like([out], with_bias(expected), qkv)
    torch.testing.assert_close(lse, plain_attention(*(t.double() for t in qkv), expected)[1].float(), atol=1e-3, rtol=0)
    assert_ran(forward=1)


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_see_what_the_matrix_shows(name):
    assert_attends_as(*case(name))


def assert_gradients_as(mask, expected):
    qkv = make_qkv(*expected.shape, grad=True)
    assert_with_gradients(fmha.memory_efficient_attention(*qkv, mask), with_bias(expected), qkv)
    assert_ran(forward=1, backward=1)

    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv, mask)
    dout = randn(*out.shape)
    grads = fmha.memory_efficient_attention_backward(dout, out, lse, *qkv, mask)
    assert not any(tensor.requires_grad for tensor in (out, lse, *grads))
    assert_like([out, *grads], with_bias(expected), qkv, dout)
    assert_ran(forward=1, backward=1)


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT)
def test_gradients_with_and_without_autograd(name):
    assert_gradients_as(*case(name))


def test_gradients_of_a_single_sequence_in_a_cache():
    padded = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2], 4, [3])
    gappy = masks.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([2], [0, 4], [3])
    table = torch.tensor([[1, 0]], dtype=torch.int32, device=DEVICE)
    paged = padded.make_paged(table, 2, masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask)
    for mask, picture in ((padded, "xx.. xxx."), (gappy, "xx.. xxx."), (paged, "..xx x.xx")):
        assert_gradients_as(mask, matrix(picture))


def test_gradients_add_up_in_a_shared_page():
    table = torch.tensor([[1, -1], [1, 0]], dtype=torch.int32, device=DEVICE)
    mask = masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 2], [2, 4], table, 2)
    assert_gradients_as(mask, matrix("..x. ..xx x.xx xxxx"))


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT[1:3])
def test_rows_beyond_the_mask_get_zeros(name):
    mask, expected = case(name)
    expected = torch.nn.functional.pad(expected, (0, 3, 0, 1), value=-torch.inf)
    qkv = make_qkv(*expected.shape)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv, mask)
    dout = randn(*out.shape)
    grads = fmha.memory_efficient_attention_backward(dout, out, lse, *qkv, mask)
    assert_like([out, *grads], with_bias(expected), qkv, dout)


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT[2:4])
def test_keys_may_end_with_the_last_one_in_use(name):
    mask, expected = case(name)
    assert_gradients_as(mask, expected[:, :-1])


def test_padded_keys_may_end_before_an_empty_sequence(monkeypatch):
    monkeypatch.setenv("GEMSATTN_CHECK", "1")
    mask = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 1], 100, [3, 0])
    assert_gradients_as(mask, matrix("xx.. xxx. ...."))


def test_queries_that_see_nothing_give_zeros():
    mask = masks.BlockDiagonalCausalFromBottomRightMask.from_seqlens([3, 1, 0], [2, 0, 1])
    assert_attends_as(mask, matrix("... x.. xx. ..."))


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT[2:5])
def test_a_call_follows_lengths_that_grew_on_the_device(name):
    mask, expected = case(name)
    mask.k_seqinfo.max_seqlen, mask.k_seqinfo.seqlen_py = 1, [1, 1]  # the host's copies, from an earlier step
    assert_attends_as(mask, expected)


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT[1:4])
def test_a_call_compiles_whole(name):
    mask, expected = case(name)
    qkv = make_qkv(*expected.shape, grad=True)
    attend = torch.compile(lambda *args: fmha.memory_efficient_attention(*args), fullgraph=True, backend="aot_eager")
    assert_with_gradients(attend(*qkv, mask), with_bias(expected), qkv)
    assert_ran(forward=1, backward=1)


def test_one_graph_serves_any_number_of_sequences():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    attend = torch.compile(lambda *args: fmha.memory_efficient_attention(*args), backend=backend, fullgraph=True)
    for lengths in ([2, 3], [4, 2, 1], [1, 2, 3, 5], [6, 1, 1, 1, 3]):
        qkv, mask = make_qkv(sum(lengths), sum(lengths)), masks.BlockDiagonalMask.from_seqlens(lengths)
        blocks = torch.block_diag(*(torch.ones(length, length, device=DEVICE) for length in lengths))
        assert_like([attend(*qkv, mask)], with_bias(blocks.log()), qkv)
    assert len(graphs) <= 2  # the first has fixed sizes


def stand_in(name, **attributes):
    """An object that shares nothing with our classes but a name and attributes, as xformers' do."""
    return type(name, (SimpleNamespace,), {})(**attributes)


def rows(starts, lengths=None, **others):
    tensors = {"seqstart": starts} if lengths is None else {"seqstart": starts, "seqlen": lengths}
    tensors = {name: torch.tensor(values, dtype=torch.int32, device=DEVICE) for name, values in tensors.items()}
    return SimpleNamespace(**tensors, seqstart_py=starts, max_seqlen=4, **others)


@pytest.mark.parametrize(
    ("name", "keys", "others"),
    [
        ("BlockDiagonalCausalLocalAttentionMask", lambda: rows([0, 3, 7]), {"_window_size": 2}),
        ("BlockDiagonalCausalWithOffsetPaddedKeysMask", lambda: rows([0, 5, 10], [3, 4], padding=5), {}),
        ("BlockDiagonalGappyKeysMask", lambda: rows([5, 2, 9], [3, 4]), {}),
        ("PagedBlockDiagonalGappyKeysMask", lambda: rows([1, 2, -1], [4, 6]), {"page_size": 2}),  # ends
        ("PagedBlockDiagonalGappyKeysMask", lambda: rows([1, 2], [3, 4]), {"page_size": 2}),  # lengths, formerly
    ],
)
def test_xformers_own_masks_are_taken(name, keys, others):
    mask = stand_in(name, q_seqinfo=rows([0, 2, 5]), k_seqinfo=keys(), block_tables=cases.table(), **others)
    assert_attends_as(mask, case(name)[1])


def test_a_mask_that_is_a_tensor_is_taken_for_the_mask():
    ours, expected = case("LowerTriangularMaskWithTensorBias")
    mask = torch.empty(0).as_subclass(type("LowerTriangularMaskWithTensorBias", (torch.Tensor,), {}))
    mask._subtensor = ours._bias
    assert_attends_as(mask, expected)


class Inverted(masks.LowerTriangularMask):
    """Its `materialize` could mean anything."""


@pytest.mark.parametrize(
    ("make", "len_q", "len_k", "batch", "error", "words"),
    [
        (Inverted, 5, 7, 1, TypeError, "attn_bias must be None, a tensor or one of the masks .* got Inverted"),
        (lambda: stand_in("BlockDiagonalMask"), 5, 7, 1, TypeError, "attn_bias is not laid out as .* 'q_seqinfo'"),
        (cases.packed, 5, 7, 2, ValueError, "query has batch size 2"),
        (cases.packed, 4, 7, 1, ValueError, "query has 4 rows, but attn_bias describes 5"),
        (cases.padded, 5, 8, 1, ValueError, "key has 8 rows, but attn_bias describes 9"),
        (cases.gappy, 5, 7, 1, ValueError, "key has 7 rows, but attn_bias describes 8"),
        (cases.paged, 5, 13, 1, ValueError, "no multiple of attn_bias's page size 2"),
        (lambda: cases.gappy().to("meta"), 5, 9, 1, ValueError, "attn_bias is on device meta"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(make, len_q, len_k, batch, error, words):
    with pytest.raises(error, match=words):
        fmha.memory_efficient_attention(*make_qkv(len_q, len_k, batch=batch), make())
    assert_ran()


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT[1:3])
def test_a_mask_from_inference_mode_serves_in_training(name):
    with torch.inference_mode():
        mask, expected = case(name)
    assert_gradients_as(mask, expected.clone())
