"""transformers' own FlashAttention code, on the stand-ins. It was imported before they were installed."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.utils import import_utils

import gemsattn
from tests.helpers import DEVICE, ON_GPU
from tests.integrations.tiny_models import CONFIGS, LENGTH, TOKENS, padding_mask, random_tokens, with_gradients


@pytest.fixture
def _found_missing(no_stand_ins, monkeypatch):
    """Lets transformers see a GPU, without which it refuses FlashAttention, and remember that it has no package."""
    if not ON_GPU:
        monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    found = import_utils.is_flash_attn_2_available(), import_utils.is_flash_attn_3_available()
    if any(found):
        pytest.skip("an original is installed")
    # transformers keeps the functions of the last implementation that it loaded.
    monkeypatch.setattr("transformers.modeling_flash_attention_utils._loaded_implementation", None)


@pytest.fixture(params=["flash_attention_2", "flash_attention_3"])
def models(request, _found_missing, stand_ins):
    config = transformers.AutoConfig.for_model("gemma2", **TOKENS, **CONFIGS["gemma2"])  # a window and a softcap
    eager, ours = (
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE).eval()
        for name in ("eager", request.param)
    )
    ours.load_state_dict(eager.state_dict())
    assert ours.config._attn_implementation == request.param
    return eager, ours


def runs(direction):
    return sum(count for name, count in gemsattn.stats().kernels.items() if name.endswith(direction))


def assert_same_step(got, expected):
    for name, tensor in expected.items():
        assert (got[name] - tensor).abs().max() <= 2e-5 * tensor.abs().max(), name
    assert (runs("forward"), runs("backward")) == (2, 2)


def test_a_padded_step_equals_eager(models):
    tokens, real = random_tokens(), padding_mask("right")
    expected, got = (with_gradients(m, m(tokens, attention_mask=real).logits * real[..., None]) for m in models)
    assert_same_step(got, expected)


def test_a_packed_step_equals_eager_on_each_document(models):
    eager, ours = models
    tokens, lengths = random_tokens(1), [LENGTH // 3, LENGTH - LENGTH // 3]
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
    expected = with_gradients(eager, torch.cat([eager(part).logits for part in tokens.split(lengths, 1)], 1))
    assert_same_step(with_gradients(ours, ours(tokens, position_ids=positions, use_cache=False).logits), expected)


@pytest.mark.parametrize("side", [None, "left"])
def test_generation_equals_eager(models, side):
    tokens = random_tokens()
    real = padding_mask(side) if side else torch.ones_like(tokens)
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, got = (model.generate(tokens, attention_mask=real, **options) for model in models)
    assert_close((got.sequences, got.logits), (expected.sequences, expected.logits))
    assert runs("forward") == 4
