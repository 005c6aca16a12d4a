"""A transformers model on gemsattn: a training step and generation on a padded batch, checked against eager attention.

The model is a tiny Gemma 2 with random weights, so nothing is downloaded. It has grouped heads, a softcap, and a
window in every second layer. A pretrained model takes the same `attn_implementation` in `from_pretrained`.
"""

import os
import sys

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton

import transformers

import gemsattn.integrations

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train_and_generate(attn_implementation: str) -> tuple[float, list[list[int]]]:
    torch.manual_seed(0)
    config = transformers.Gemma2Config(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        sliding_window=4,
        attn_logit_softcapping=2.0,
        initializer_range=0.2,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation).to(DEVICE)
    tokens = torch.randint(3, 100, (2, 10), device=DEVICE)
    real = torch.ones_like(tokens)
    real[0, :3] = 0
    labels = tokens.clone()
    labels[0, :4] = -100  # neither the padding, nor the token that its last position would predict

    loss = model(tokens, attention_mask=real, labels=labels).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    text = model.generate(
        tokens, attention_mask=real, max_new_tokens=3, do_sample=False, cache_implementation="dynamic"
    )
    return loss.item(), text[:, -3:].tolist()


def main() -> None:
    gemsattn.integrations.transformers.register()
    loss, text = train_and_generate("gemsattn")
    eager_loss, eager_text = train_and_generate("eager")
    print(f"gemsattn: loss {loss:.4f}, new tokens {text}")
    print(f"eager:    loss {eager_loss:.4f}, new tokens {eager_text}")

    kernels = gemsattn.stats().kernels
    forward, backward = (sum(n for name, n in kernels.items() if name.endswith(end)) for end in ("forward", "backward"))
    print(f"{forward} forward and {backward} backward passes ran on gemsattn's kernels.")
    if not abs(loss - eager_loss) < 1e-3 or text != eager_text:
        sys.exit("The two differ.")


if __name__ == "__main__":
    main()
