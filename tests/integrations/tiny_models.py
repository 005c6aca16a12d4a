"""Pairs of tiny models with the same weights, one on eager attention and one on ours."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version

import gemsattn
from tests.helpers import DEVICE, size

HEADS, KEY_HEADS, DIM, VOCABULARY = 2, 1, size(16, 64), 50
LENGTH, WINDOW, WIDTH = size(12, 150), size(5, 40), 32
NEW_TOKENS = 3
since_5_27 = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="older versions lack the family, or write it otherwise"
)

# Weights this large give scores of several units, so that a cap, a sink or a stray key shows.
ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "initializer_range": 0.2,
}
DECODER = {**ENCODER, "num_key_value_heads": KEY_HEADS, "head_dim": DIM}
ALTERNATING = {**DECODER, "num_hidden_layers": 2, "sliding_window": WINDOW}
CONFIGS = {
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": WINDOW},
    "gemma2": {**ALTERNATING, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 2 * DIM},
    "gpt_oss": {**ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "t5": {"d_model": WIDTH, "d_kv": DIM, "d_ff": WIDTH, "num_layers": 1, "num_heads": HEADS, "dropout_rate": 0.0},
    "bert": {**ENCODER, "hidden_size": HEADS * DIM, "hidden_dropout_prob": 0.0},
    "bloom": {"hidden_size": WIDTH, "n_layer": 1, "n_head": HEADS, "initializer_range": 0.2},
    "llama4_text": {**DECODER, "attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": WIDTH},
}
CALLS = {"gemma2": 2, "gpt_oss": 2, "t5": 3}  # in a forward pass
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
KINDS = {"t5": transformers.AutoModelForSeq2SeqLM, "bert": transformers.AutoModelForMaskedLM}


def make_pair(name, **changes):
    settings = {**TOKENS, **CONFIGS[name], **changes} | ({"decoder_start_token_id": 1} if name == "t5" else {})
    experts = {key: settings.pop(key) for key in ["experts_implementation"] if key in settings}
    config = transformers.AutoConfig.for_model(name, **settings)
    kind = KINDS.get(name, transformers.AutoModelForCausalLM)
    eager, ours = (
        kind.from_config(copy.deepcopy(config), attn_implementation=implementation, **experts).to(DEVICE).eval()
        for implementation in ("eager", "gemsattn")
    )
    for label, parameter in eager.named_parameters():
        if "sinks" in label or "relative_attention_bias" in label:
            torch.nn.init.normal_(parameter, 1.0, 2.0)
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def random_tokens(batch=2, length=LENGTH):
    return torch.randint(2, VOCABULARY, (batch, length), device=DEVICE)


def padding_mask(side):
    """The first sequence is short, and the second is whole."""
    real = torch.ones(2, LENGTH, dtype=torch.long, device=DEVICE)
    real[0, slice(LENGTH // 3) if side == "left" else slice(-(LENGTH // 4), None)] = 0
    return real


def make_batch(name, side):
    """Also returns where the output means something."""
    real = padding_mask(side) if side else None
    batch = {"input_ids": random_tokens(), "attention_mask": real}
    if name == "t5":  # shorter, so that attention from one half to the other is not square
        real = None if real is None else real[:, 1:-1]
        batch |= {"decoder_input_ids": random_tokens(length=LENGTH - 2), "decoder_attention_mask": real}
    return batch, 1 if real is None else real[..., None]


def with_gradients(model, logits):
    """Returns the logits, and the gradient of each parameter for a fixed random loss."""
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
    model.zero_grad()
    (logits * weights).sum().backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


def run(model, batch, real=1):
    return with_gradients(model, model(**batch).logits * real)


def agrees(got, expected):
    return bool((got - expected).norm() <= 1e-4 * expected.norm())


def assert_all_agree(got, expected):
    assert got.keys() == expected.keys()
    # A key's bias shifts all scores of a row alike, so its gradient is nothing but rounding.
    wrong = [name for name in got if not name.endswith("key.bias") and not agrees(got[name], expected[name])]
    assert not wrong, wrong


def assert_ran(forward, backward=0):
    """Asserts that so many passes ran, on any backend, since the last time this was asked."""
    kernels = gemsattn.stats().kernels
    counts = [sum(runs for name, runs in kernels.items() if name.endswith(end)) for end in ("forward", "backward")]
    assert counts == [forward, backward], kernels
    gemsattn.reset_stats()


def assert_linear(calls):
    """No call got a mask with a row for each query. Only T5 has a bias, and its padding comes as segment ids."""
    assert calls
    for call in calls:
        assert "mask" not in call or call["mask"].shape[1:3] == (1, 1)
        is_t5 = call["scale"] == 1
        assert ("bias" in call) == is_t5
        assert not (is_t5 and "mask" in call)
