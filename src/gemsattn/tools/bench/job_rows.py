"""The rows that time whole models."""

from dataclasses import replace

from . import models
from .jobs import JobRow, Size

_BERT_BASE = Size(12, 768, 3072, 12, 12, 64, 30522)
_SMALL_GPT = Size(6, 384, 1536, 6, 6, 64, 256)
_VIT_S = Size(12, 384, 1536, 6, 6, 64, 1000)
_HALF_OF_QWEN2_5 = Size(12, 896, 4864, 14, 2, 64, 151936)  # 0.5B
_HALF_OF_QWEN3 = Size(14, 1024, 3072, 16, 8, 128, 151936)  # 0.6B
_THIRD_OF_GPT2 = Size(4, 768, 3072, 12, 12, 64, 50257)
_MINILM = Size(6, 384, 1536, 12, 12, 32, 30522)
_WHISPER_TINY = Size(4, 384, 1536, 6, 6, 64, 51865)
_T5_SMALL = Size(6, 512, 2048, 8, 8, 64, 32128)
_LLAMA = Size(8, 2048, 5632, 16, 4, 128, 8000)

_AVERAGED = (
    JobRow("job-bert", models.bert_fine_tuning, _BERT_BASE, 32, 32, 128, padded=True),
    JobRow("job-gpt", models.gpt_training, _SMALL_GPT, 16, 64, 256, packages=()),
    JobRow("job-vit", models.vit_fine_tuning, _VIT_S, 32, 224, 224),
    JobRow("job-generate", models.qwen2_generation, _HALF_OF_QWEN2_5, 8, 40, 300, padded=True, new_tokens=20),
    JobRow("job-lora", models.qwen3_lora, _HALF_OF_QWEN3, 4, 128, 768, padded=True, packages=("transformers", "peft")),
    JobRow("job-compiled", models.gpt2_training, _THIRD_OF_GPT2, 8, 1024, 1024, compiled=True),
)
JOB_ROWS = (
    *(replace(row, group="job") for row in _AVERAGED),
    JobRow("job-embedding", models.bert_embedding, _MINILM, 32, 16, 256, padded=True),
    JobRow("job-speech", models.whisper_generation, _WHISPER_TINY, 4, 1500, 1500, new_tokens=20, steady_steps=2),
    JobRow("job-t5", models.t5_fine_tuning, _T5_SMALL, 16, 64, 256, padded=True),
)
LLAMA_ROWS = (
    JobRow("llama-step", models.llama_step, _LLAMA, 2, 8192, 8192, steady_steps=1),
    JobRow("llama-step-padded", models.llama_step, _LLAMA, 4, 4096, 4096, padded=True, steady_steps=1),
    JobRow("llama-step-ragged", models.llama_step, _LLAMA, 4, 1950, 2050, padded=True, steady_steps=1),
    JobRow("llama-step-packed", models.llama_packed, _LLAMA, 4, 4096, 4096, padded=True, packed=True, steady_steps=1),
    JobRow("mistral-step", models.llama_step, _LLAMA, 2, 8192, 8192, window=1024, steady_steps=1),
    JobRow("llama-generate", models.llama_generation, _LLAMA, 1, 432, 592, new_tokens=32, steady_steps=1),
)
