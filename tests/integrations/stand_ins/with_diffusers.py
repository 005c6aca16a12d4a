"""Tiny random models of diffusers on the stand-ins. `test_diffusers.py` runs these cases."""

import copy
import functools

import pytest
import torch

import gemsattn
from gemsattn.core.reference import compare
from tests.fmha.plain import assert_ran
from tests.helpers import DEVICE, HALF, ON_GPU, randn

gemsattn.stand_in()

import diffusers  # noqa: E402
import xformers.ops  # noqa: E402
from diffusers.models import attention_dispatch  # noqa: E402
from diffusers.models.attention_processor import Attention, XFormersAttnProcessor  # noqa: E402

torch.backends.cudnn.allow_tf32 = False  # Wan has a convolution, and its gradient is compared in float32
if not ON_GPU:
    # diffusers wraps FlashAttention-3 in an operator that it registers for CUDA alone.
    attention_dispatch._wrapped_flash_attn_3.register_kernel("cpu")(attention_dispatch._wrapped_flash_attn_3._init_fn)


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": randn(2, 6, 4),
        "encoder_hidden_states": randn(2, 3, 8),
        "pooled_projections": randn(2, 8),
        "timestep": torch.tensor([0.25, 0.5], device=DEVICE),
        "img_ids": torch.randint(4, (6, 3), device=DEVICE),
        "txt_ids": torch.zeros(3, 3, dtype=torch.long, device=DEVICE),
    }


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=8,
        ffn_dim=16,
        num_layers=1,
        rope_max_seq_len=8,
    )
    return model, {
        "hidden_states": randn(2, 4, 2, 4, 4),
        "encoder_hidden_states": randn(2, 3, 8),
        "timestep": torch.tensor([1, 2], device=DEVICE),
    }


def results(model, inputs, backend, dtype, trains=False):
    """Returns the output, and if it trains the gradients of the image and the text."""
    model = copy.deepcopy(model).to(DEVICE, dtype)
    model.set_attention_backend(backend)
    leaves = {name: tensor.to(dtype).detach() for name, tensor in inputs.items() if tensor.dtype == HALF}
    image, text = (leaves[name].requires_grad_() for name in ("hidden_states", "encoder_hidden_states"))
    with torch.set_grad_enabled(trains):
        out = model(**{**inputs, **leaves}).sample
    return [out, *torch.autograd.grad(out.square().sum(), (image, text))] if trains else [out]


@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_3", "xformers"])
@pytest.mark.parametrize("make", [flux, wan])
def test_a_transformer_equals_native(make, backend):
    run = functools.partial(results, *make())
    assert compare(run(backend, HALF), run("native", torch.float32), run("native", HALF)) == []
    assert_ran(forward=2)
    # In float32 the other layers' rounding hides nothing. diffusers gives its `_flash_3` operator no backward.
    trains = backend != "_flash_3"
    torch.testing.assert_close(run(backend, torch.float32, trains), run("native", torch.float32, trains))
    assert_ran(forward=2, backward=2 * trains)


PADDING = torch.arange(7, device=DEVICE) < torch.tensor([[7], [4]], device=DEVICE)


@pytest.mark.parametrize(
    ("backend", "key_heads", "options"),
    [
        ("xformers", 2, {"attn_mask": PADDING}),
        ("xformers", 2, {"is_causal": True}),
        ("xformers", 1, {"enable_gqa": True}),
        ("flash_varlen", 2, {"attn_mask": PADDING}),
    ],
)
def test_masks_and_shared_heads_equal_native(backend, key_heads, options):
    qkv = [randn(2, length, heads, 16) for length, heads in [(5, 2), (7, key_heads), (7, key_heads)]]

    def attend(backend, dtype):
        with attention_dispatch.attention_backend(backend):
            return [attention_dispatch.dispatch_attention_fn(*(tensor.to(dtype) for tensor in qkv), **options)]

    assert compare(attend(backend, HALF), attend("native", torch.float64), attend("native", HALF)) == []
    assert_ran(forward=1)


@pytest.mark.parametrize("op", [None, xformers.ops.MemoryEfficientAttentionFlashAttentionOp])
def test_the_older_xformers_processor_equals_the_default_one(op):
    layer = Attention(query_dim=8, cross_attention_dim=4, heads=2, dim_head=16).to(DEVICE)
    inputs = randn(2, 5, 8).float(), randn(2, 7, 4).float(), torch.where(PADDING, 0.0, -10000.0).unsqueeze(1)
    expected = layer(*inputs)
    if ON_GPU:
        layer.set_use_memory_efficient_attention_xformers(True, op)
        assert_ran(forward=1)  # its trial call
    else:
        layer.set_processor(XFormersAttnProcessor(op))
    torch.testing.assert_close(layer(*inputs), expected)
    assert_ran(forward=1)
