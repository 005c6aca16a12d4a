"""Tiny models train and infer on padded batches, every call on our kernels, and agree with stock PyTorch."""

import copy

import pytest
import torch
import transformers

import gemsattn
from tests.helpers import DEVICE, HALF, ON_GPU, assert_counts, compile_whole, native_backends, randn, size

HEADS, DIM, VOCABULARY, LENGTH = 2, size(16, 64), 50, size(20, 300)
WIDTH = HEADS * DIM
ENCODER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": HEADS}
DECODER = {**ENCODER, "vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": DIM}
CONFIGS = {
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": LENGTH // 3},
    "gemma": DECODER,
    "gpt2": {**ENCODER, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0},
    "bert": {**ENCODER, "vocab_size": VOCABULARY},
    "t5": {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": DIM, "d_ff": WIDTH, "num_layers": 1, "num_heads": HEADS},
    "whisper": {
        **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
        **{f"{half}_attention_heads": HEADS for half in ("encoder", "decoder")},
        **{f"{half}_ffn_dim": WIDTH for half in ("encoder", "decoder")},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
        "vocab_size": VOCABULARY,
        "d_model": WIDTH,
        "num_mel_bins": 8,
        "max_source_positions": LENGTH,
    },
    "vit": {**ENCODER, "image_size": size(16, 56), "patch_size": 4},
    "deepseek_v3": {
        **ENCODER,
        "vocab_size": VOCABULARY,
        "num_key_value_heads": HEADS,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": DIM,
        "qk_rope_head_dim": DIM // 2,
        "v_head_dim": DIM + 8,
    },
}
CALLS = {"t5": 3, "whisper": 3}  # the encoder, the decoder, and from one to the other


class MultiheadAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.attention = torch.nn.MultiheadAttention(WIDTH, HEADS, dropout=0.1)

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids.T)
        return (self.attention(x, x, x, attention_mask == 0, need_weights=False)[0].transpose(0, 1),)


def make_model(name, **changes):
    if name == "multihead":
        return MultiheadAttention().to(DEVICE)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name], **changes)
    return transformers.AutoModel.from_config(config, attn_implementation="sdpa").to(DEVICE)


def make_batch(name):
    """One sequence is padded on the left, and one on the right. Also returns where the output means something."""
    tokens, real = torch.randint(VOCABULARY, (2, LENGTH), device=DEVICE), torch.ones(2, LENGTH, device=DEVICE).long()
    real[0, : LENGTH // 2] = real[1, -LENGTH // 4 :] = 0
    if name == "vit":
        return {"pixel_values": randn(2, 3, *[CONFIGS[name]["image_size"]] * 2).float()}, 1
    batch = {"input_ids": tokens, "attention_mask": real}
    if name == "whisper":
        batch = {"input_features": randn(2, 8, 2 * LENGTH).float()}
    if name in CALLS:
        batch |= {"decoder_input_ids": tokens, "decoder_attention_mask": real}
    return batch, real[..., None]


def run(model, batch, real, dtype):
    """The output in inference, and in training the output and all gradients."""
    with torch.autocast(DEVICE.type, HALF, enabled=dtype == HALF):
        with torch.inference_mode():
            inferred = model(**batch)[0] * real
        out = model(**batch)[0] * real
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    model.zero_grad()
    (out * weights).sum().backward()
    return inferred, out.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_agrees(model, name, prepare=lambda model: model):
    """In float32 under the interpreter. On a GPU in bfloat16, and then as close to float32 as stock is."""
    batch, real = make_batch(name)
    exact, stock = (run(model, batch, real, dtype) for dtype in (torch.float32, size(torch.float32, HALF)))
    with gemsattn.enable(strict=True):
        ours = run(prepare(copy.deepcopy(model)), batch, real, size(torch.float32, HALF))
    for got, plain, right in zip(ours, stock, exact, strict=True):
        assert (got - right).norm() <= 2 * (plain - right).norm() + 1e-5 * right.norm()


@pytest.mark.parametrize("name", [*CONFIGS, "multihead"])
@native_backends
def test_it_agrees_with_stock(backend, name):
    """In `eval()`, because dropout's patterns differ."""
    assert_agrees(make_model(name).eval(), name)
    calls = CALLS.get(name, 1)
    assert_counts(backend, forward=2 * calls, backward=calls, handled=2 * calls, bias_gradient=2 * (name == "t5"))


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "multihead"])
@native_backends
def test_it_learns_with_its_dropout(backend, name):
    model, (batch, real) = make_model(name).train(), make_batch(name)
    optimizer, target = torch.optim.Adam(model.parameters(), 1e-2), randn(WIDTH).float()
    losses, steps = [], size(3, 10)
    with gemsattn.enable(strict=True):
        for _ in range(steps):
            with torch.autocast(DEVICE.type, HALF, enabled=ON_GPU):
                loss = ((model(**batch)[0] - target) * real).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    calls = steps * CALLS.get(name, 1)
    assert_counts(backend, forward=calls, backward=calls, handled=calls, bias_gradient=2 * steps * (name == "t5"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_left_padded_prompts(cache):
    config = transformers.LlamaConfig(**DECODER, pad_token_id=0, eos_token_id=None, attn_implementation="sdpa")
    model, (batch, _) = transformers.LlamaForCausalLM(config).to(DEVICE), make_batch("llama")
    batch["attention_mask"][1] = 1

    def logits():
        options = {"cache_implementation": cache, "disable_compile": True, "output_logits": True}
        return model.generate(**batch, **options, max_new_tokens=3, return_dict_in_generate=True).logits

    stock = logits()
    with gemsattn.enable(strict=True):
        torch.testing.assert_close(logits(), stock)
    assert_counts("portable", forward=3, handled=3)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


@native_backends
def test_llama_checkpointed(backend):
    assert_agrees(make_model("llama", use_cache=False).train(), "llama", checkpointed)
    assert_counts(backend, forward=3, backward=1, handled=3)


@pytest.mark.gpu
def test_llama_compiled(backend):
    torch.compiler.reset()
    assert_agrees(make_model("llama", use_cache=False).train(), "llama", compile_whole)
    assert_counts(backend, forward=2, backward=1, handled=2)
