"""The jobs' models, with random weights, and their batches. Each function here runs with its device as the default."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ... import is_enabled
from .gpt import GPT
from .jobs import JobRow, Size
from .rows import unpadded_lengths
from .steps import Batch, Task, backpropagation, generation, inference, training

_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PATCH, _MEL_BINS = 16, 80
_NO_LABEL, _FLASH = -100, "flash_attention_2"


def _model(head: str, architecture: str, dtype: torch.dtype, **settings: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(architecture, **settings)
    return getattr(transformers, f"AutoModel{head}").from_config(config, dtype=dtype, attn_implementation="sdpa")


def _encoder(size: Size) -> dict[str, Any]:
    return {
        "num_hidden_layers": size.layers,
        "hidden_size": size.width,
        "intermediate_size": size.mlp,
        "num_attention_heads": size.heads,
    }


def _decoder(architecture: str, size: Size, **settings: Any) -> Any:
    settings |= {"num_key_value_heads": size.key_heads, "head_dim": size.head_dim, "vocab_size": size.vocabulary}
    settings |= {"max_position_embeddings": 16384, **_SPECIAL_TOKENS, **_encoder(size)}
    return _model("ForCausalLM", architecture, torch.bfloat16, **settings)


def _tokens(row: JobRow, length: int) -> Tensor:
    return torch.randint(len(_SPECIAL_TOKENS), row.size.vocabulary, (row.batch, length))


def _text(row: JobRow, length: int) -> Batch:
    """Returns token ids, with a mask of padding on the right if the row has any."""
    tokens = _tokens(row, length)
    if not row.padded:
        return {"input_ids": tokens}
    used = unpadded_lengths(row.batch, length, tokens.device)
    return {"input_ids": tokens, "attention_mask": (torch.arange(length) < used[:, None]).long()}


def _labelled_text(row: JobRow, length: int) -> Batch:
    return {**_text(row, length), "labels": _tokens(row, length)}


def _prompts(row: JobRow, length: int) -> Batch:
    """Returns text whose padding is on the left."""
    return {name: tensor.flip(1) for name, tensor in _text(row, length).items()}


def bert_fine_tuning(row: JobRow, device: torch.device) -> Task:
    settings = {"vocab_size": row.size.vocabulary, "num_labels": 16, **_encoder(row.size)}
    model = _model("ForSequenceClassification", "bert", torch.float32, **settings)

    def batch(length: int) -> Batch:
        return {**_text(row, length), "labels": torch.randint(model.num_labels, (row.batch,))}

    return training(model.train(), batch, device)


def gpt_training(row: JobRow, device: torch.device) -> Task:
    return training(GPT(row.size, row.longest), functools.partial(_labelled_text, row), device)


def vit_fine_tuning(row: JobRow, device: torch.device) -> Task:
    """Returns a training step of a ViT. The row's length is the side of an image, in pixels."""
    settings = {"image_size": row.longest, "patch_size": _PATCH, "num_labels": row.size.vocabulary}
    model = _model("ForImageClassification", "vit", torch.float32, **settings, **_encoder(row.size))

    def batch(side: int) -> Batch:
        images = torch.randn(row.batch, 3, side, side)
        return {"pixel_values": images, "labels": torch.randint(row.size.vocabulary, (row.batch,))}

    return training(model.train(), batch, device)


def qwen2_generation(row: JobRow, _device: torch.device) -> Task:
    model = _decoder("qwen2", row.size, tie_word_embeddings=True)
    return generation(model, functools.partial(_prompts, row), row.new_tokens)


def qwen3_lora(row: JobRow, device: torch.device) -> Task:
    import peft

    model = _decoder("qwen3", row.size, tie_word_embeddings=True, use_cache=False)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM")
    return training(peft.get_peft_model(model, adapters).train(), functools.partial(_labelled_text, row), device)


def gpt2_training(row: JobRow, device: torch.device) -> Task:
    """Returns a training step of GPT-2.

    The model stays in evaluation mode, without dropout, so that the graph that is timed is the one checked.
    """
    size = row.size
    settings = {"n_layer": size.layers, "n_embd": size.width, "n_inner": size.mlp, "n_head": size.heads}
    settings |= {"vocab_size": size.vocabulary, "n_positions": row.longest, "use_cache": False, **_SPECIAL_TOKENS}
    model = _model("ForCausalLM", "gpt2", torch.float32, **settings)
    model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks the graph
    return training(model.eval(), functools.partial(_labelled_text, row), device, row.compiled)


def bert_embedding(row: JobRow, _device: torch.device) -> Task:
    model = _model("", "bert", torch.bfloat16, vocab_size=row.size.vocabulary, **_encoder(row.size))
    return inference(model, functools.partial(_text, row))


def whisper_generation(row: JobRow, _device: torch.device) -> Task:
    """Returns a generation step of Whisper.

    The row's length is the encoder's, which has a position for every two frames.
    """
    size = row.size
    stack = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": size.mlp}
    settings: dict[str, Any] = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in stack.items()}
    settings |= {"d_model": size.width, "vocab_size": size.vocabulary, "max_source_positions": row.longest}
    settings |= {"num_mel_bins": _MEL_BINS, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    model = _model("ForSpeechSeq2Seq", "whisper", torch.bfloat16, **settings, **_SPECIAL_TOKENS)

    def batch(length: int) -> Batch:
        return {"input_features": torch.randn(row.batch, _MEL_BINS, 2 * length, dtype=torch.bfloat16)}

    return generation(model, batch, row.new_tokens)


def t5_fine_tuning(row: JobRow, device: torch.device) -> Task:
    """Returns a training step of T5. The row's length is the source's, and the target has a quarter of it."""
    size = row.size
    settings = {"num_layers": size.layers, "d_model": size.width, "d_ff": size.mlp, "num_heads": size.heads}
    settings |= {"d_kv": size.head_dim, "vocab_size": size.vocabulary, "decoder_start_token_id": 0, "use_cache": False}
    model = _model("ForSeq2SeqLM", "t5", torch.float32, **settings)
    return training(model.train(), lambda length: {**_text(row, length), "labels": _tokens(row, length // 4)}, device)


def llama_step(row: JobRow, _device: torch.device) -> Task:
    """Returns the forward and backward of a Llama, or of a Mistral if the row has a window."""
    if row.window:
        model = _decoder("mistral", row.size, use_cache=False, sliding_window=row.window)
    else:
        model = _decoder("llama", row.size, use_cache=False)
    return backpropagation(model, functools.partial(_labelled_text, row))


def _padded_documents(row: JobRow, length: int) -> Batch:
    text = _text(row, length)
    return {**text, "labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, _NO_LABEL)}


def _packed_documents(row: JobRow, length: int) -> Batch:
    """Returns the same documents in one row, with their boundaries, as transformers' collator packs them."""
    import transformers

    text = _text(row, length)
    rows = zip(text["input_ids"], text["attention_mask"].bool(), strict=True)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return dict(collate([{"input_ids": tokens[is_real].tolist()} for tokens, is_real in rows]))


def _use_flash_attn(model: Any, device: torch.device) -> None:
    """Switches a model to the flash_attn package. transformers looks for that only beside a CUDA device."""
    from transformers import modeling_flash_attention_utils as flash

    if device.type == "cuda":
        model.set_attn_implementation(_FLASH)
        return
    with mock.patch.object(flash, "is_flash_attn_2_available", return_value=True):
        flash.lazy_import_flash_attention(_FLASH)
    model.config._attn_implementation = _FLASH


def llama_packed(row: JobRow, device: torch.device) -> Task:
    """Returns the forward and backward of a Llama: on packed documents in our process, and on padded ones in stock's.

    The output is that of the documents' own tokens, in the same order for both.
    """
    model = _decoder("llama", row.size, use_cache=False)
    if is_enabled():
        _use_flash_attn(model, device)
        task = backpropagation(model, functools.partial(_packed_documents, row))
        return task._replace(output=lambda inputs: task.output(inputs)[0])
    task = backpropagation(model, functools.partial(_padded_documents, row))
    return task._replace(output=lambda inputs: task.output(inputs)[inputs["attention_mask"].bool()])


def llama_generation(row: JobRow, _device: torch.device) -> Task:
    return generation(_decoder("llama", row.size), functools.partial(_prompts, row), row.new_tokens)
