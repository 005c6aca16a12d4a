"""Whole models learn and speak as they do on stock PyTorch."""

import pytest
import torch
import transformers

import gemsattn
from gemsattn.tools.transformer import Transformer, counting_tokens
from tests.helpers import DEVICE, HALF, ON_GPU, assert_counts, compile_whole, native_backends, size

STEPS, VOCABULARY = 50, 64
BATCH, LENGTH, LAYERS = size((1, 24, 1), (4, 700, 2))


def loss_curve(make_model, loss_of):
    """In float32 under the interpreter, and under bfloat16 autocast on a GPU."""
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), size(3e-3, 1e-4))
    losses = []
    for _ in range(STEPS):
        with torch.autocast(DEVICE.type, HALF, enabled=ON_GPU):
            loss = loss_of(model, counting_tokens(BATCH, LENGTH, VOCABULARY, DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def check_training(backend, make_model, loss_of):
    stock = loss_curve(make_model, loss_of)
    with gemsattn.enable(strict=True):
        ours = loss_curve(make_model, loss_of)
    assert stock[-1] < 0.8 * stock[0]
    assert ours == pytest.approx(stock, abs=size(1e-3, 1e-2))
    assert_counts(backend, forward=STEPS * LAYERS, backward=STEPS * LAYERS, handled=STEPS * LAYERS)


@native_backends
def test_llama_follows_the_stock_loss_curve(backend):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=size(64, 512),
        intermediate_size=size(64, 1024),
        num_hidden_layers=LAYERS,
        num_attention_heads=size(2, 4),
        num_key_value_heads=size(1, 2),
        attn_implementation="sdpa",
    )
    check_training(
        backend,
        lambda: transformers.LlamaForCausalLM(config).to(DEVICE),
        lambda model, tokens: model(tokens, labels=tokens).loss,
    )


@native_backends
def test_a_compiled_transformer_follows_the_stock_loss_curve(backend):
    def make_model():
        model = Transformer(VOCABULARY, LENGTH, width=size(64, 512), heads=size(2, 8), layers=LAYERS)
        return compile_whole(model.to(DEVICE))

    torch.compiler.reset()
    check_training(backend, make_model, lambda model, tokens: model(tokens))


@pytest.mark.no_gpu
def test_pretrained_distilgpt2_gives_the_same_greedy_tokens():
    name, new_tokens = "distilbert/distilgpt2", 8
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa")
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The best way to learn a language is", return_tensors="pt"
    )

    def generate():
        return model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False, pad_token_id=50256)[0].tolist()

    stock = generate()
    with gemsattn.enable(strict=True):
        assert generate() == stock
    calls = new_tokens * model.config.n_layer
    assert_counts("portable", forward=calls, handled=calls)
