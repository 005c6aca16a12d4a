"""Measuring whole transformers models."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .calls import first_line
from .contenders import SWITCHES
from .rows import ModelRow, unpadded_lengths
from .timing import OURS, STOCK, Result, race, wall_seconds

PAD_TOKEN = 0
# Both losses are means over many tokens of the same bfloat16 model.
LOSS_TOLERANCE = 0.02


def _model(row: ModelRow, device: torch.device) -> Any:
    import transformers

    settings = {
        "num_hidden_layers": row.layers,
        "hidden_size": row.width,
        "intermediate_size": row.mlp,
        "num_attention_heads": row.heads,
        "num_key_value_heads": row.key_heads,
        "vocab_size": row.vocabulary,
        "max_position_embeddings": 16384,
    }
    if row.window:
        config = transformers.MistralConfig(**settings, sliding_window=row.window)
    else:
        config = transformers.LlamaConfig(**settings)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")


def _batch(row: ModelRow, length: int, device: torch.device) -> dict[str, Tensor]:
    batch = {"input_ids": torch.randint(PAD_TOKEN + 1, row.vocabulary, (row.batch, length), device=device)}
    if row.padded:
        used = unpadded_lengths(row.batch, length, device)
        batch["attention_mask"] = (torch.arange(length, device=device) < used[:, None]).long()
    return batch


def _loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch, labels=batch["input_ids"], use_cache=False).loss


def measure_model(row: ModelRow, device: torch.device, rounds: int) -> Result:
    result = Result(row.name, "generate" if row.new_tokens else "step")
    torch.manual_seed(0)
    try:
        model = _model(row, device)
    except ImportError as error:
        result.notes[OURS] = f"needs the transformers package: {first_line(error)}"
        return result
    lengths = itertools.count(row.length, (row.new_tokens + 1) * row.fresh_lengths)

    def step(name: str) -> None:
        batch = _batch(row, next(lengths), device)
        with SWITCHES[name]():
            if row.new_tokens:
                model.generate(
                    **batch, min_new_tokens=row.new_tokens, max_new_tokens=row.new_tokens, pad_token_id=PAD_TOKEN
                )
            else:
                model.zero_grad()
                _loss(model, batch).backward()

    calls = {STOCK: functools.partial(step, STOCK)}
    sample = _batch(row, next(lengths), device)
    try:
        with torch.no_grad():
            with SWITCHES[STOCK]():
                expected = _loss(model, sample).item()
            with SWITCHES[OURS]():
                loss = _loss(model, sample).item()
        if abs(loss - expected) <= LOSS_TOLERANCE:
            step(OURS)
            calls[OURS] = functools.partial(step, OURS)
        else:
            result.mark_wrong(OURS, [f"the loss is {loss:.4f}, not {expected:.4f}"])
    except NotImplementedError as error:
        result.notes[OURS] = first_line(error)
    step(STOCK)
    result.seconds = race(calls, wall_seconds, device, rounds)
    return result
