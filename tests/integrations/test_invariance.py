"""Under `batch_invariant` each text starts at the first key of its sequence, or the model raises."""

import pytest
import torch
import transformers

import gemsattn
from gemsattn.integrations.transformers.layer import attend_in_layer
from gemsattn.integrations.transformers.mask_maker import make_mask
from tests.helpers import DEVICE, randn, size
from tests.integrations.tiny_models import (
    DIM,
    HEADS,
    KEY_HEADS,
    LENGTH,
    WINDOW,
    agrees,
    assert_all_agree,
    make_pair,
    padding_mask,
    random_tokens,
    with_gradients,
)


@pytest.mark.parametrize("after", [0, 3], ids=["left", "both sides"])
def test_padding_changes_no_bit(after, exact_products):
    """It calls the layer's function, since a model's other layers make no such promise."""
    length, before = size(70, 300), 5
    qkv = [
        randn(1, heads, before + length + after, DIM, dtype=torch.float32) for heads in (HEADS, KEY_HEADS, KEY_HEADS)
    ]

    def attend(first, stop, padding):
        mask = make_mask(1, stop - first, stop - first, attention_mask=padding, device=DEVICE)
        return attend_in_layer(torch.nn.Module(), *(each[:, :, first:stop] for each in qkv), mask)[0]

    real = torch.nn.functional.pad(torch.ones(1, length, dtype=torch.bool, device=DEVICE), (before, after))
    with gemsattn.batch_invariant():
        padded, alone = attend(0, real.shape[1], real), attend(before, before + length, None)
    assert torch.equal(padded[:, before : before + length], alone)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_skips_left_padding(cache, calls):
    (eager, ours), batch = make_pair("llama"), {"input_ids": random_tokens(), "attention_mask": padding_mask("left")}
    batch |= {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    with gemsattn.batch_invariant():
        got = ours.generate(**batch, cache_implementation=cache)
    assert agrees(torch.stack(got.logits), torch.stack(eager.generate(**batch).logits))
    assert [call["leftpad_k"].tolist() for call in calls] == [[LENGTH // 3, 0]] * 2
    assert not any("mask" in call or "q_segment_ids" in call for call in calls)


def test_documents_become_packed_sequences_also_when_recomputed_later(calls):
    (eager, ours), tokens = make_pair("llama"), random_tokens(1)
    positions = torch.cat([torch.arange(5), torch.arange(LENGTH - 5)])[None].to(DEVICE)
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    with gemsattn.batch_invariant():
        logits = ours(tokens, position_ids=positions).logits
    apart = torch.cat([eager(part).logits for part in tokens.split([5, LENGTH - 5], 1)], 1)
    assert_all_agree(with_gradients(ours, logits), with_gradients(eager, apart))
    assert [call["cu_seqlens_k"].tolist() for call in calls] == [[0, 5, LENGTH]] * 2


@torch.no_grad()
def test_documents_beside_padding_raise():
    positions = (torch.arange(LENGTH, device=DEVICE) % 5).expand(2, -1)
    with gemsattn.batch_invariant(), pytest.raises(NotImplementedError, match=r"batch_invariant.*packed documents"):
        make_pair("llama")[1](random_tokens(), attention_mask=padding_mask("right"), position_ids=positions)


@torch.no_grad()
def test_a_mask_that_is_a_matrix_needs_its_padding_on_the_right():
    (eager, ours), tokens, real = make_pair("llama4_text"), random_tokens(), padding_mask("right")
    with gemsattn.batch_invariant():
        with pytest.raises(NotImplementedError, match=r"batch_invariant.*pad on the right"):
            ours(tokens, attention_mask=padding_mask("left"))
        got = ours(tokens, attention_mask=real).logits
    assert agrees(got[real.bool()], eager(tokens, attention_mask=real).logits[real.bool()])


def test_a_sliding_window_needs_a_cache_that_keeps_all_keys():
    (eager, ours), options = make_pair("mistral"), {"input_ids": random_tokens(1, WINDOW + 1), "max_new_tokens": 2}
    with gemsattn.batch_invariant():
        with pytest.raises(NotImplementedError, match=r"batch_invariant.*DynamicCache\(\)"):
            ours.generate(**options)
        got = ours.generate(**options, past_key_values=transformers.DynamicCache())
    assert got.tolist() == eager.generate(**options).tolist()
