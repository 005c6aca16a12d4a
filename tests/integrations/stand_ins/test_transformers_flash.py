"""transformers' own FlashAttention code, on the stand-ins. It was imported before they were installed."""

import copy
import dataclasses
import gc

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.generation import continuous_batching
from transformers.utils import import_utils

import gemsattn
from gemsattn.tools.bench import models as bench_models
from gemsattn.tools.bench import selection
from tests.helpers import DEVICE, ON_GPU
from tests.integrations.batches import assert_generates_as, pad_steps
from tests.integrations.tiny_models import (
    CONFIGS,
    LENGTH,
    TOKENS,
    padding_mask,
    random_tokens,
    since_5_27,
    with_gradients,
)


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
def make_pair(request, _found_missing, stand_ins):
    def make(family):
        config = transformers.AutoConfig.for_model(family, **TOKENS, **CONFIGS[family])
        eager, ours = (
            transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE)
            for name in ("eager", request.param)
        )
        ours.load_state_dict(eager.state_dict())
        assert ours.config._attn_implementation == request.param
        return eager.eval(), ours.eval()

    return make


@pytest.fixture
def models(make_pair):
    return make_pair("gemma2")  # a window and a softcap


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


@since_5_27
def test_continuous_batching_equals_eager(make_pair, monkeypatch):
    """On a GPU transformers itself turns on the block table, CUDA graphs with their padding, and asynchrony."""
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)
    if not ON_GPU:
        monkeypatch.setattr(continuous_batching.initialization, "ensure_block_table_is_available", lambda *_: None)
        pad_steps(monkeypatch)
    prompts = [random_tokens(1, length)[0].tolist() for length in (LENGTH + 1, 2, 2)]
    assert_generates_as(*make_pair("llama"), prompts, max_requests_per_batch=4)
    assert 0 < gemsattn.stats().kernels["cache append"] < runs("forward")


def test_the_benchmarks_packed_step_equals_its_padded_one(stand_ins, monkeypatch):
    monkeypatch.setattr("transformers.modeling_flash_attention_utils._loaded_implementation", None)
    decoder = bench_models._decoder
    # In float32, and with weights this large, a key of another document shows in the loss.
    monkeypatch.setattr(bench_models, "_decoder", lambda *a, **k: decoder(*a, **k, initializer_range=0.5).float())
    (row,) = selection.select(["llama-step-packed"])

    def step():
        torch.manual_seed(0)
        job = dataclasses.replace(row.shrunk(), batch=3).build(DEVICE)
        return job.steady[0]["input_ids"].shape, job.task.step(*job.steady), *job.outputs()

    padded_shape, *expected = step()
    assert gemsattn.stats().kernels == {}
    with gemsattn.enable():
        packed_shape, *got = step()
    assert (padded_shape, packed_shape) == ((3, 16), (1, 16 + 10 + 4))
    assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert (runs("forward"), runs("backward"), gemsattn.stats().handled) == (2, 1, 0)
