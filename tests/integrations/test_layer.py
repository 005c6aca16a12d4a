"""The attention function, called as a layer calls it."""

import types

import pytest
import torch
import transformers
from transformers import masking_utils as masks

from gemsattn.integrations.transformers.layer import attend_in_layer
from gemsattn.integrations.transformers.mask_maker import make_mask
from tests.helpers import DEVICE, make_qkv
from tests.integrations.tiny_models import DIM, LENGTH, agrees, assert_ran

CAUSAL_LAYER, PLAIN_LAYER = types.SimpleNamespace(is_causal=True), types.SimpleNamespace()
STARTS = torch.tensor([0, 3, LENGTH], device=DEVICE)


def qkv(len_q=LENGTH):
    return make_qkv(len_q, LENGTH, batch=1, key_heads=1, dim=DIM, dtype=torch.float32, grad=False)


def band(left, right):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(-left).tril(right)


def plain(q, k, v, visible, bias=0):
    scores = (q @ k.mT * DIM**-0.5 + bias).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


@pytest.mark.parametrize(
    ("module", "keywords", "left", "right"),
    [
        (CAUSAL_LAYER, {}, LENGTH, 0),
        (CAUSAL_LAYER, {"is_causal": False}, LENGTH, LENGTH),
        (PLAIN_LAYER, {}, LENGTH, LENGTH),
        (PLAIN_LAYER, {"is_causal": True, "sliding_window": 4}, 3, 0),
        (PLAIN_LAYER, {"sliding_window": 4}, 3, 3),
        (PLAIN_LAYER, {"sliding_window": (1, 2)}, 1, 2),
        # DiffusionGemma's decoder states a window that only FlashAttention heeds.
        (types.SimpleNamespace(config=transformers.MistralConfig()), {"sliding_window": 4}, LENGTH, LENGTH),
    ],
)
def test_without_a_mask_the_layer_decides(module, keywords, left, right):
    q, k, v = qkv()
    out, weights = attend_in_layer(module, q.contiguous(), k, v, None, **keywords)
    assert agrees(out, plain(q, k, v, band(left, right)))
    assert out.is_contiguous()
    assert weights is None
    assert_ran(1)


def test_a_mask_overrules_the_layer_and_need_not_fit_if_it_hides_nothing():
    tensors, mask = qkv(), make_mask(1, 2, 2, mask_function=masks.bidirectional_mask_function, device=DEVICE)
    out, _ = attend_in_layer(CAUSAL_LAYER, *tensors, mask, sliding_window=2)
    assert agrees(out, plain(*tensors, band(LENGTH, LENGTH)))


def test_a_mask_for_other_lengths_is_refused():
    with pytest.raises(ValueError, match="broadcast"):
        attend_in_layer(CAUSAL_LAYER, *qkv(), make_mask(1, 2, 2, device=DEVICE))


def test_layers_share_their_segment_ids(calls):
    tensors, real = qkv(), torch.arange(LENGTH, device=DEVICE)[None] != 2
    mask = make_mask(1, LENGTH, LENGTH, attention_mask=real, device=DEVICE)
    bias = torch.randn(1, 2, LENGTH, LENGTH, device=DEVICE).half()
    for _ in range(2):
        out, _ = attend_in_layer(CAUSAL_LAYER, *tensors, mask, position_bias=bias)
        assert agrees(out, plain(*tensors, band(LENGTH, 0) & real, bias))
    assert calls[0]["kv_segment_ids"] is calls[1]["kv_segment_ids"]


def test_boundaries_combine_with_a_bias():
    tensors, bias = qkv(), torch.randn(1, 2, LENGTH, LENGTH, device=DEVICE)
    is_first = torch.arange(LENGTH, device=DEVICE) < 3
    out, _ = attend_in_layer(PLAIN_LAYER, *tensors, position_bias=bias, cu_seq_lens_q=STARTS, cu_seq_lens_k=STARTS)
    assert agrees(out, plain(*tensors, is_first[:, None] == is_first, bias))


def test_boundaries_over_other_keys_are_refused_by_name():
    module = types.SimpleNamespace(config=transformers.MistralConfig())
    with pytest.raises(NotImplementedError, match=r"documents of mistral .* 1 queries and"):
        attend_in_layer(module, *qkv(1), cu_seq_lens_q=STARTS, cu_seq_lens_k=STARTS)


def test_deterministic_is_passed_on(calls):
    attend_in_layer(CAUSAL_LAYER, *qkv(), deterministic=True)
    assert calls[0]["deterministic"] is True


def test_asking_for_the_weights_warns():
    with pytest.warns(UserWarning, match="output_attentions"):
        attend_in_layer(CAUSAL_LAYER, *qkv(), output_attentions=True)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        *(({name: STARTS}, NotImplementedError, name) for name in ("sinks", "indices", "block_indices")),
        *(({name: STARTS}, NotImplementedError, name) for name in ("block_table", "read_index")),
        ({"attention_mask": torch.ones(1, 1, 1, LENGTH, dtype=torch.long)}, TypeError, "not torch.int64"),
        ({"attention_mask": {}}, TypeError, "not dict"),
        ({"cu_seq_lens_k": STARTS}, TypeError, "not NoneType and Tensor"),
        ({"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS}, NotImplementedError, "cannot describe a cache"),
    ],
)
def test_what_it_cannot_do_is_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        attend_in_layer(CAUSAL_LAYER, *qkv(1), **keywords)
    assert_ran(0)
