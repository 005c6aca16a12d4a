"""generate() and hand-driven caches agree with eager attention."""

import pytest
import torch
import transformers

from tests.helpers import ON_GPU
from tests.integrations.tiny_models import (
    CALLS,
    LENGTH,
    NEW_TOKENS,
    WINDOW,
    agrees,
    assert_linear,
    assert_ran,
    make_pair,
    padding_mask,
    random_tokens,
)

CACHES = ["dynamic", "static"]


def generate(model, batch, cache, new_tokens=NEW_TOKENS, **options):
    options = {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True, **options}
    return model.generate(**batch, **options, cache_implementation=cache, max_new_tokens=new_tokens, do_sample=False)


def assert_same_text(got, expected):
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert agrees(torch.stack(got.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "t5"])
def test_it_generates_what_eager_does(name, side, cache, calls):
    (eager, ours), batch = make_pair(name), {"input_ids": random_tokens(), "attention_mask": padding_mask(side)}
    assert_same_text(generate(ours, batch, cache), generate(eager, batch, cache))
    assert_ran(1 + 2 * NEW_TOKENS if name == "t5" else NEW_TOKENS * CALLS.get(name, 1))
    assert_linear(calls)


@pytest.mark.parametrize("cache", CACHES)
def test_the_text_outgrows_the_window(cache, calls):
    (eager, ours), batch = make_pair("mistral"), {"input_ids": random_tokens(1, WINDOW - 2)}
    assert_same_text(generate(ours, batch, cache, 5), generate(eager, batch, cache, 5))
    assert_ran(5)
    assert_linear(calls)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("side", [None, "left"])
@torch.no_grad()
def test_several_new_tokens_on_a_filled_cache(side, cache, calls):
    """The steps stay within the window, cross it, and start beyond it."""
    (eager, ours), tokens = make_pair("gemma2"), random_tokens()
    real = padding_mask(side) if side else torch.ones_like(tokens)
    if cache == "static":
        past = transformers.StaticCache(config=ours.config, max_cache_len=LENGTH + 3)
    else:
        past = transformers.DynamicCache(config=ours.config)

    ends, logits = [2, WINDOW - 1, WINDOW + 2, LENGTH], []
    for start, end in zip([0, *ends], ends, strict=False):
        mask = real[:, :end] if side else None
        logits.append(ours(tokens[:, start:end], attention_mask=mask, past_key_values=past).logits)
    expected = eager(tokens, attention_mask=real).logits
    assert agrees(torch.cat(logits, 1) * real[..., None], expected * real[..., None])
    assert_ran(2 * len(ends))
    assert_linear(calls)


def test_a_compiled_step_serves_every_length():
    """On a GPU with transformers' own settings, which are Inductor and CUDA graphs."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    settings = transformers.CompileConfig(fullgraph=True, **({} if ON_GPU else {"backend": "aot_eager", "mode": None}))
    settings._compile_all_devices = True
    (eager, ours), batch = make_pair("llama"), {"input_ids": random_tokens(), "attention_mask": padding_mask("left")}
    got = generate(ours, batch, "static", 5, disable_compile=False, compile_config=settings)
    assert_same_text(got, generate(eager, batch, "static", 5))
    assert counters["stats"]["unique_graphs"] == 1
    if not ON_GPU:  # replays of a CUDA graph are not counted
        assert_ran(5)


@pytest.mark.no_gpu
def test_pretrained_smollm2_says_what_it_says_on_eager():
    name, new_tokens = "HuggingFaceTB/SmolLM2-135M-Instruct", 2
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="gemsattn", dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    got = generate(model, prompt, "dynamic", new_tokens)
    assert_ran(new_tokens * model.config.num_hidden_layers)
    model.set_attn_implementation("eager")
    assert_same_text(got, generate(model, prompt, "dynamic", new_tokens))
    assert_ran(0)
