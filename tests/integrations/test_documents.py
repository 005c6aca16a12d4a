"""Documents are separated where position ids restart, and nowhere else."""

import types

import pytest
import torch
import transformers
from transformers import masking_utils as masks

import gemsattn
from gemsattn.integrations.transformers.documents import Prompt, find_documents
from gemsattn.integrations.transformers.layer import attend_in_layer
from gemsattn.integrations.transformers.mask_maker import make_mask
from tests.helpers import DEVICE, make_qkv
from tests.integrations.test_training import PIECES, Shapes, packed_batch, run_apart
from tests.integrations.tiny_models import (
    DIM,
    LENGTH,
    agrees,
    assert_all_agree,
    assert_linear,
    assert_ran,
    make_pair,
    random_tokens,
    run,
)


def on_device(values):
    return None if values is None else torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    ("positions", "real", "expected"),
    [
        ([[0, 1, 2, 0, 1]], None, [[0, 0, 0, 1, 1]] * 2),
        ([[5, 6, 2, 2, 3], [0, 1, 2, 3, 4]], None, [[0, 0, 1, 2, 2], [0] * 5]),
        ([[0, 1, 7, 8, 9]], None, None),
        ([[0, 1, 1, 1, 2]], None, None),
        ([[0, 0, 0, 1, 2], [0, 1, 0, 2, 0]], [[0, 0, 1, 1, 1], [1, 1, 0, 1, 0]], [[0] * 5] * 2),
        ([[-1, 0, 1, 0, 1], [0, 1, 0, 1, 1]], [[0, 1, 1, 1, 1], [1, 1, 1, 1, 0]], [[0, 0, 0, 1, 1], [0, 0, 1, 1, 1]]),
        ([[0, 1, 2, 3, 4]], [[1] * 5] * 2, None),
        ([[[0, 1, 0, 1, 2]] * 2] * 3, None, None),
        ([[0, 1, 0]], None, None),
    ],
    ids=["shared", "cut off", "gap", "repeat", "padding", "padded packs", "the model's count", "axes", "other tokens"],
)
def test_where_documents_start(positions, real, expected):
    prompt = Prompt(5, None if real is None else on_device(real).bool())
    documents = find_documents(on_device(positions), prompt, 2, DEVICE)
    assert (None if documents is None else documents.tolist()) == expected


def test_gradients_under_the_default_cache(calls):
    (eager, ours), batch = make_pair("mistral"), packed_batch(1)
    assert_all_agree(run(ours, batch), run_apart(eager, batch["input_ids"]))
    assert_ran(1, 1)
    assert_linear(calls)


@pytest.mark.parametrize("beside", ["ones", "padding", "static cache"])
@torch.no_grad()
def test_the_layer_separates_what_the_mask_has_not(beside, calls):
    (eager, ours), batch = make_pair("llama"), packed_batch(1)
    expected = torch.cat([eager(piece).logits for piece in batch["input_ids"].split(PIECES, 1)], 1)
    if beside == "static cache":
        batch["past_key_values"] = transformers.StaticCache(config=ours.config, max_cache_len=LENGTH + 3)
    else:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if beside == "padding":
        batch = {name: torch.nn.functional.pad(tensor, (2, 0)) for name, tensor in batch.items()}
    assert agrees(ours(**batch).logits[:, -LENGTH:], expected)
    assert_ran(1)
    assert_linear(calls)


@pytest.mark.parametrize(("cached", "expected"), [(0, [[0, 0, 1, 1]]), (2, None)])
def test_a_cache_that_counts_on_the_device_is_separated_only_if_empty(cached, expected):
    filled = on_device(cached)
    mask = make_mask(1, 4, 8, q_offset=filled, device=DEVICE)
    filled += 4
    ids = mask.separated_at(on_device([[0, 1, 0, 1]])).visibility.q_segment_ids
    assert (None if ids is None else ids.tolist()) == expected


@torch.no_grad()
def test_plain_text_gets_no_segments_and_a_decoding_step_reads_nothing(calls):
    _, ours = make_pair("llama")
    cache = transformers.DynamicCache(config=ours.config)
    ours(random_tokens(1), past_key_values=cache)
    with Shapes() as shapes:
        ours(random_tokens(1, 1), past_key_values=cache)
    assert "host read" not in shapes.seen
    assert [call.keys() - {"q", "k", "v", "scale"} for call in calls] == [{"causal"}] * 2
    assert_ran(2)


@torch.no_grad()
def test_it_compiles_whole_under_the_default_cache():
    torch.compiler.reset()
    (eager, ours), batch = make_pair("llama"), packed_batch(1)
    expected = torch.cat([eager(piece).logits for piece in batch["input_ids"].split(PIECES, 1)], 1)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert agrees(compiled(**batch).logits, expected)
    assert agrees(compiled(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits, expected)
    assert_ran(2)


@torch.no_grad()
def test_other_implementations_are_left_as_they_are():
    wrapped = masks._preprocess_mask_arguments
    gemsattn.integrations.transformers.register()
    assert masks._preprocess_mask_arguments is wrapped
    (eager, _), batch = make_pair("llama"), packed_batch(1)
    unparted = eager(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits
    assert agrees(eager(**batch).logits, unparted)


@pytest.mark.parametrize("masked", ["not", "lazily", "beside padding and a bias"])
@pytest.mark.parametrize("is_cross", [False, True])
def test_cross_attention_is_not_separated_even_if_square(masked, is_cross):
    q, k, v = make_qkv(4, 4, batch=1, dim=DIM, dtype=torch.float32, grad=False)
    keywords, visible = {"position_ids": on_device([[0, 1, 0, 1]])}, torch.ones(4, 4, dtype=torch.bool, device=DEVICE)
    real = on_device([[True, True, True, False]]) if "padding" in masked else None
    mask = make_mask(1, 4, 4, mask_function=masks.bidirectional_mask_function, attention_mask=real, device=DEVICE)
    if real is not None:
        keywords["position_bias"], visible = torch.zeros(1, 1, 4, 4, device=DEVICE), visible & real
    if not is_cross:
        visible = visible & torch.block_diag(*torch.ones(2, 2, 2, dtype=torch.bool, device=DEVICE))
    module = types.SimpleNamespace(is_decoder=is_cross)
    out, _ = attend_in_layer(module, q, k, v, None if masked == "not" else mask, **keywords)
    weights = (q @ k.mT * DIM**-0.5).masked_fill(~visible, -torch.inf).softmax(-1)
    assert agrees(out, (weights @ v).transpose(1, 2))
    assert_ran(1)
