"""The kinds of call in the sweep. Each takes its heads from a real model, and its sizes from how that is used."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from . import patterns
from .rows import CallRow

_Choice = TypeVar("_Choice")


class Sampler:
    """Draws numbers from `random()` alone, the one method that Python keeps the same from version to version."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def between(self, low: int, high: int) -> int:
        return low + int(self._random() * (high - low + 1))

    def pick(self, choices: Sequence[_Choice]) -> _Choice:
        return choices[self.between(0, len(choices) - 1)]

    def power_of_two(self, low: int, high: int) -> int:
        return low << self.between(0, (high // low).bit_length() - 1)

    def length(self, low: int, high: int) -> int:
        """Draws any number between two powers of two, with each octave as likely as the next."""
        octave = self.power_of_two(low, high // 2)
        return self.between(octave, 2 * octave)


class Heads(NamedTuple):
    queries: int
    keys: int
    dim: int
    dim_v: int | None = None


class Drawn(NamedTuple):
    call: CallRow
    mask: str = ""


Kind = Callable[[Sampler], Drawn]

_LANGUAGE_MODELS = (
    Heads(12, 12, 64),  # GPT-2
    Heads(32, 8, 64),  # Llama 3.2 1B
    Heads(14, 2, 64),  # Qwen2 0.5B
    Heads(32, 32, 80),  # Phi-2
    Heads(32, 32, 96),  # Phi-3 mini
    Heads(32, 32, 128),  # Llama 2 7B
    Heads(32, 8, 128),  # Llama 3 8B, Mistral 7B
    Heads(28, 4, 128),  # Qwen2 7B
    Heads(8, 1, 128),  # Llama 3 70B on eight GPUs
    Heads(32, 8, 160),  # StableLM 2 12B
    Heads(16, 16, 192, 128),  # DeepSeek-V2 Lite
    Heads(8, 1, 256),  # Gemma 2B
    Heads(16, 8, 256),  # Gemma 2 9B
)
_TEXT_ENCODERS = (Heads(12, 12, 32), Heads(12, 12, 64), Heads(16, 16, 64))  # MiniLM, BERT base and large
_VISION_ENCODERS = (  # with their numbers of tokens
    (Heads(12, 12, 64), (50, 197, 577)),  # ViT-B
    (Heads(16, 16, 64), (257, 577, 1370)),  # CLIP and DINOv2 ViT-L
    (Heads(16, 16, 72), (256, 729, 1024)),  # SigLIP
    (Heads(16, 16, 80), (257, 1024, 4096)),  # ViT-H
    (Heads(16, 16, 32), (197,)),  # MAE's decoder
)
_UNET_LEVELS = (
    (Heads(8, 8, 40), (4096, 6144, 9216)),  # Stable Diffusion 1.5
    (Heads(8, 8, 80), (1024, 1536, 2304)),
    (Heads(8, 8, 160), (64, 256, 576)),
    (Heads(10, 10, 64), (3952, 4096)),  # SDXL
    (Heads(20, 20, 64), (988, 1024)),
)
_DIFFUSION_TRANSFORMERS = (
    (Heads(16, 16, 72), (256, 1024, 4096)),  # DiT-XL, PixArt
    (Heads(24, 24, 64), (1178, 4250)),  # Stable Diffusion 3
    (Heads(24, 24, 128), (1536, 4608)),  # Flux
    (Heads(24, 8, 96), (1024, 4096)),  # Lumina
)
_CROSS_ATTENTION = (  # with their numbers of queries and of keys
    (Heads(20, 20, 64), (1, 37, 448), (1500,)),  # Whisper
    (Heads(8, 8, 32), (100, 300), (850, 1050)),  # DETR
    (Heads(8, 8, 64), (64,), (321, 2120, 16448)),  # a Perceiver resampler
    (Heads(12, 12, 128), (8190, 32760), (512,)),  # a video model's prompt
)
_LARGE_MODEL_DTYPES = (*[torch.bfloat16] * 22, *[torch.float16] * 7, torch.float32)
_SMALL_MODEL_DTYPES = (*[torch.bfloat16] * 3, *[torch.float16] * 3, torch.float32)


def _call(heads: Heads, batch: int, len_q: int, len_k: int, dtype: torch.dtype) -> CallRow:
    return CallRow("", batch, heads.queries, heads.keys, len_q, len_k, heads.dim, heads.dim_v, dtype=dtype)


def _batch(sampler: Sampler, length: int, least: int = 1) -> int:
    """Draws a batch size. Memory bounds the tokens of a batch, not its sequences."""
    return max(least, sampler.power_of_two(2048, 32768) // length)


def _language(sampler: Sampler, batch: int, len_q: int, len_k: int) -> CallRow:
    return _call(sampler.pick(_LANGUAGE_MODELS), batch, len_q, len_k, sampler.pick(_LARGE_MODEL_DTYPES))


def _small(sampler: Sampler, heads: Heads, batch: int, len_q: int, len_k: int) -> CallRow:
    return _call(heads, batch, len_q, len_k, sampler.pick(_SMALL_MODEL_DTYPES))


def _inference(call: CallRow) -> CallRow:
    return replace(call, passes=("forward",))


def _masked_language(sampler: Sampler, call: CallRow, pattern: patterns.Pattern, mask: str) -> Drawn:
    """Adds the mask, and may repeat the key heads: given a mask, transformers does, and other programs do not."""
    return Drawn(replace(call, pattern=pattern, key_heads=sampler.pick((call.heads, call.key_heads))), mask)


def _training(sampler: Sampler) -> Drawn:
    length = sampler.pick((sampler.power_of_two(512, 8192), sampler.length(128, 8192)))
    return Drawn(replace(_language(sampler, _batch(sampler, length), length, length), causal=True))


def _prefill(sampler: Sampler) -> Drawn:
    length = sampler.length(16, 8192)
    return Drawn(_inference(replace(_language(sampler, sampler.pick((1, 1, 2, 8)), length, length), causal=True)))


def _padded(sampler: Sampler) -> Drawn:
    length = sampler.length(64, 4096)
    call = _language(sampler, _batch(sampler, length, least=2), length, length)
    return _masked_language(sampler, call, patterns.left_padded_causal, "causal mask with left padding")


def _window(sampler: Sampler) -> Drawn:
    size = sampler.power_of_two(128, 4096)
    length = sampler.between(size + 1, 8192)
    call = _language(sampler, _batch(sampler, length), length, length)
    return _masked_language(sampler, call, partial(patterns.causal_window, size), f"mask of a window of {size}")


def _documents(sampler: Sampler) -> Drawn:
    length = sampler.power_of_two(1024, 8192)
    starts = tuple(sorted({sampler.between(1, length - 1) for _ in range(sampler.between(1, 12))}))
    call = _language(sampler, _batch(sampler, length), length, length)
    return _masked_language(sampler, call, partial(patterns.documents, starts), f"mask of {len(starts) + 1} documents")


def _chunk(sampler: Sampler) -> Drawn:
    """Draws new tokens behind a cache. `is_causal` would start the diagonal top left, so these need a mask."""
    len_q = sampler.pick((sampler.between(2, 8), sampler.power_of_two(128, 2048)))
    call = _language(sampler, sampler.pick((1, 1, 4)), len_q, len_q + sampler.length(512, 16384))
    return _masked_language(sampler, _inference(call), patterns.causal, "causal mask")


def _decode(sampler: Sampler) -> Drawn:
    call = _language(sampler, sampler.pick((1, sampler.length(2, 128))), 1, sampler.length(128, 32768))
    return Drawn(_inference(replace(call, token_major=False)))  # the layout of a cache


def _padded_decode(sampler: Sampler) -> Drawn:
    call = replace(_decode(sampler).call, batch=sampler.length(2, 64))
    return _masked_language(sampler, call, patterns.left_padded_causal, "mask of left padding")


def _text(sampler: Sampler) -> Drawn:
    length = sampler.pick((sampler.power_of_two(128, 512), sampler.length(16, 512)))
    return Drawn(_small(sampler, sampler.pick(_TEXT_ENCODERS), sampler.power_of_two(8, 256), length, length))


def _padded_text(sampler: Sampler) -> Drawn:
    key_mask = sampler.pick((False, True))
    call = replace(_text(sampler).call, pattern=patterns.right_padded, key_mask=key_mask)
    return Drawn(call, "key " * key_mask + "mask of right padding")


def _t5(sampler: Sampler) -> Drawn:
    heads, length = sampler.pick((8, 12, 16, 32)), sampler.pick((512, sampler.length(64, 1024)))
    return Drawn(
        replace(_small(sampler, Heads(heads, heads, 64), _batch(sampler, length), length, length), bias=True), "bias"
    )


def _swin(sampler: Sampler) -> Drawn:
    """Draws a Swin layer. From stage to stage the heads double, and the windows fall to a quarter."""
    stage, length = sampler.between(0, 3), sampler.pick((49, 49, 64, 144))
    heads, batch = sampler.pick((3, 4)) << stage, sampler.power_of_two(8, 64) * 4 ** (3 - stage)
    return Drawn(replace(_small(sampler, Heads(heads, heads, 32), batch, length, length), bias=True), "bias")


def _vision(sampler: Sampler) -> Drawn:
    heads, lengths = sampler.pick(_VISION_ENCODERS)
    length = sampler.pick(lengths)
    return Drawn(
        _small(sampler, heads, sampler.pick((1, _batch(sampler, length), _batch(sampler, length))), length, length)
    )


def _diffusion(models: Sequence[tuple[Heads, Sequence[int]]], prompts: Sequence[int], sampler: Sampler) -> Drawn:
    """Draws self-attention, or with `prompts` cross attention to one of these lengths."""
    heads, lengths = sampler.pick(models)
    length, dtype = sampler.pick(lengths), sampler.pick((torch.float16, torch.bfloat16))
    return Drawn(_call(heads, sampler.power_of_two(1, 16), length, sampler.pick(prompts or (length,)), dtype))


def _cross(sampler: Sampler) -> Drawn:
    heads, queries, keys = sampler.pick(_CROSS_ATTENTION)
    call = _small(sampler, heads, sampler.power_of_two(1, 32), sampler.pick(queries), sampler.pick(keys))
    return Drawn(_inference(call) if call.len_q == 1 else call)


# Each kind, with its number of calls in the sweep
KINDS: dict[str, tuple[Kind, int]] = {
    "train": (_training, 14),
    "prefill": (_prefill, 9),
    "padded": (_padded, 6),
    "window": (_window, 4),
    "documents": (_documents, 4),
    "chunk": (_chunk, 4),
    "decode": (_decode, 9),
    "padded-decode": (_padded_decode, 5),
    "text": (_text, 4),
    "padded-text": (_padded_text, 6),
    "t5": (_t5, 3),
    "swin": (_swin, 3),
    "vision": (_vision, 10),
    "unet": (partial(_diffusion, _UNET_LEVELS, ()), 5),
    "unet-cross": (partial(_diffusion, _UNET_LEVELS, (77, 77, 154)), 4),
    "dit": (partial(_diffusion, _DIFFUSION_TRANSFORMERS, ()), 5),
    "cross": (_cross, 5),
}
