"""transformers has Inductor compile its block mask, which takes long, so this runs with the compile tests."""

import pytest
import torch

import gemsattn
from tests.helpers import DEVICE, assert_counts
from tests.integrations.tiny_models import CALLS, LENGTH, VOCABULARY, make_pair


@pytest.mark.parametrize("name", ["llama", "gemma2", pytest.param("gpt_oss", marks=pytest.mark.gpu)])
def test_a_transformers_model_on_flex_attention_agrees_with_eager(portable, name):
    eager, ours = make_pair(name)
    ours.set_attn_implementation("flex_attention")
    tokens = torch.randint(2, VOCABULARY, (2, LENGTH), device=DEVICE)
    attention_mask = torch.ones_like(tokens)
    attention_mask[1, :3] = 0
    results = []
    for model in (eager, ours):
        with gemsattn.enable(strict=True):
            logits = model(tokens, attention_mask=attention_mask, use_cache=False).logits[attention_mask.bool()]
        results.append([logits, *torch.autograd.grad(logits.square().mean(), [*model.parameters()])])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    calls = CALLS.get(name, 1)
    assert_counts("portable", forward=calls, backward=calls, handled=calls)
