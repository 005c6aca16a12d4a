"""The stand-in for xformers, called as its clients call it."""

import importlib
import importlib.metadata
import math

import pytest
import torch
from torch.nn.functional import linear, silu

import gemsattn.fmha
from tests.fmha.plain import assert_like, assert_ran, assert_with_gradients, make_qkv, plain_attention, with_bias
from tests.helpers import DEVICE, HALF, randn


@pytest.fixture
def ops(stand_ins):
    return importlib.import_module("xformers.ops")


@pytest.fixture
def training(stand_ins):
    return importlib.import_module("xformers.ops.fmha.merge_training")


def test_comfyui_finds_it_and_passes_a_mask_cut_from_a_wider_one(ops):
    import xformers

    assert xformers._has_cpp_library
    assert xformers.version.__version__ == xformers.__version__ == importlib.metadata.version("xformers")
    qkv = make_qkv(5, 7, batch=2)
    mask = randn(2, 1, 5, 8)[..., :7].expand(2, 2, -1, -1)
    assert_like([xformers.ops.memory_efficient_attention(*qkv, attn_bias=mask)], with_bias(mask), qkv)
    assert_ran(forward=1)


def test_the_masks_are_ours(stand_ins):
    masks = importlib.import_module("xformers.ops.fmha.attn_bias")
    assert all(
        getattr(masks, name) is getattr(gemsattn.fmha.attn_bias, name) for name in gemsattn.fmha.attn_bias.__all__
    )


@pytest.mark.parametrize("name", ["Ck", "Cutlass", "CutlassFwdFlashBw", "FlashAttention", "SplitKCk"])
def test_each_pair_of_ops_trains(ops, name):
    pair, qkv = getattr(ops, f"MemoryEfficientAttention{name}Op"), make_qkv(5, 7, (1,), grad=True)
    assert all(op.is_available() and op.supports(ops.fmha.Inputs(*qkv)) for op in pair)
    assert_with_gradients(ops.memory_efficient_attention(*qkv, op=pair), with_bias(), qkv)
    assert_ran(forward=1, backward=1)


@pytest.mark.parametrize(
    ("module", "name"), [("flash3", "FwOp"), ("ck_splitk", "FwOp_S2"), ("triton_splitk", "FwOp_S8")]
)
def test_the_other_forward_ops_run(ops, module, name):
    op, qkv = getattr(importlib.import_module(f"xformers.ops.fmha.{module}"), name), make_qkv(1, 7, (1,))
    assert_like([ops.memory_efficient_attention_forward(*qkv, op=op)], with_bias(), qkv)
    assert_ran(forward=1)


def test_the_switch_for_flash_attention_3_can_be_read_back(ops):
    assert ops.fmha._get_use_fa3()
    ops.fmha._set_use_fa3(False)
    assert not ops.fmha.dispatch._get_use_fa3()


def test_what_is_not_offered_says_so(stand_ins):
    """DINOv2 tries this import, which released versions of xformers refuse too, and has a loss of its own."""
    with pytest.raises(ImportError, match=r"does not offer xformers\.ops\.cross_entropy"):
        from xformers.ops import cross_entropy  # noqa: F401


def parts_of(k, v):
    return zip(k.split(4, 1), v.split(4, 1), strict=True)


def test_merged_parts_train_in_the_querys_dtype(ops):
    q, k, v = qkv = make_qkv(5, 7, grad=True)
    parts = [ops.fmha.memory_efficient_attention_partial(q, *kv, _allow_backward=True) for kv in parts_of(k, v)]
    out, lse = ops.fmha.merge_attentions(*zip(*parts, strict=True))
    assert {(part.dtype, part_lse.dtype) for part, part_lse in [*parts, (out, lse)]} == {(HALF, torch.float32)}
    assert_with_gradients(out, with_bias(), qkv)
    assert_ran(forward=2, backward=2)


def test_a_part_is_float32_on_request_or_from_the_split_k_op(ops):
    qkv, split_k = make_qkv(1, 7, (1,)), ops.fmha.triton_splitk.FwOp
    for options in ({"output_dtype": torch.float32}, {"op": split_k}, {"op": (split_k, None)}):
        out, _ = ops.fmha.memory_efficient_attention_partial(*qkv, **options)
        assert out.dtype == torch.float32
        assert_like([out.to(HALF)], with_bias(), qkv)
    assert_ran(forward=3)


def test_a_part_of_no_tensor_is_refused(ops):
    with pytest.raises(TypeError, match="query"):
        ops.fmha.memory_efficient_attention_partial(None, *make_qkv(5, 7)[1:])


@pytest.mark.parametrize("heads", [(2,), (2, 1)], ids=["BMHK", "BMGHK"])
def test_parts_that_are_sliced_padded_and_rearranged_train(training, heads):
    q, k, v = qkv = make_qkv(5, 7, heads, grad=True)
    first, second = parts_of(k, v)
    flipped = training.memory_efficient_attention_partial_autograd(q.flip(1), *first)
    middle = training.memory_efficient_attention_partial_autograd(q, *second).do_slice(1, 3)
    assert middle.is_bmghk() == (len(heads) == 2)
    out = training.merge_attentions_autograd(flipped.apply(lambda rows: rows.flip(1)), middle.pad(1, 2))
    bias = torch.zeros(5, 7, device=DEVICE)
    bias[[0, 3, 4], 4:] = -math.inf
    assert_with_gradients(out, with_bias(bias), qkv)
    assert_ran(forward=2, backward=2)


def test_merging_no_parts_is_refused(training):
    with pytest.raises(ValueError, match="partials is empty"):
        training.merge_attentions_autograd()


def test_crops_of_two_sizes_train_with_stochastic_depth_as_in_dinov2(ops):
    kept = [torch.tensor(rows, device=DEVICE) for rows in ([2, 0], [1])]

    def packed(large, small, gamma):
        crops = [large.clone(), small.clone()]
        mask = ops.fmha.BlockDiagonalMask.from_seqlens([5, 5, 3])
        mask._batch_sizes = [2, 1]
        rows = ops.index_select_cat([crop.flatten(1) for crop in crops], kept).view(1, -1, 1, 1, 64)
        q, k, v = ops.unbind(rows.repeat(1, 1, 3, 1, 1), 2)
        residuals = mask.split(ops.memory_efficient_attention(q, k, v, attn_bias=mask).flatten(2))
        for crop, index, residual in zip(crops, kept, residuals, strict=True):
            assert ops.scaled_index_add(crop, index, residual, scaling=gamma, alpha=1.5) is crop
        return torch.cat([crop.flatten() for crop in crops])

    def plain(large, small, gamma):
        crops = [
            crop.index_put((index,), crop[index] + 1.5 * gamma * plain_attention(*[crop[index]] * 3)[0])
            for crop, index in zip((large, small), kept, strict=True)
        ]
        return torch.cat([crop.flatten() for crop in crops])

    inputs = [randn(*shape).requires_grad_() for shape in [(3, 5, 64), (2, 3, 64), (64,)]]
    assert_with_gradients(packed(*inputs), plain, inputs)
    assert_ran(forward=1, backward=1)


@pytest.mark.parametrize(("scaling", "added"), [(None, 1), (torch.tensor([2.0, 2.0]), 2)], ids=["none", "float32"])
def test_scaled_index_add_keeps_the_inputs_dtype(ops, scaling, added):
    rows = torch.zeros(2, 1, 2, dtype=HALF)
    ops.scaled_index_add(rows, torch.tensor([1]), torch.ones(1, 1, 2, dtype=HALF), scaling)
    assert rows.tolist() == [[[0, 0]], [[added, added]]]


def test_each_source_needs_its_indices(ops):
    with pytest.raises(ValueError, match="sources has 2 tensors and indices 1"):
        ops.index_select_cat([torch.ones(2, 2)] * 2, [torch.tensor([0])])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_swiglu_loads_xformers_checkpoints(ops, packed, bias):
    shapes = {"w1": (6, 4), "w2": (6, 4), "w3": (3, 6)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    biases = {name: torch.randn(shape[0]) for name, shape in shapes.items() if bias}
    x = torch.randn(2, 5, 4)
    gate, up = (linear(x, weights[name], biases.get(name)) for name in ("w1", "w2"))
    expected = linear(silu(gate) * up, weights["w3"], biases.get("w3"))
    checkpoint = {}
    for kind, tensors in (("weight", weights), ("bias", biases)):
        if packed and tensors:
            tensors["w12"] = torch.cat([tensors.pop("w1"), tensors.pop("w2")])
        checkpoint.update({f"{name}.{kind}": tensor for name, tensor in tensors.items()})
    layer = ops.SwiGLU(in_features=4, hidden_features=6, out_features=3, bias=bias, _pack_weights=packed)
    layer.load_state_dict(checkpoint)
    torch.testing.assert_close(layer(x), expected)
