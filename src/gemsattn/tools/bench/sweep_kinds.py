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


class Dice:
    """Python keeps only `random()` the same from version to version."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def between(self, low: int, high: int) -> int:
        return low + int(self._random() * (high - low + 1))

    def pick(self, choices: Sequence[_Choice]) -> _Choice:
        return choices[self.between(0, len(choices) - 1)]

    def power_of_two(self, low: int, high: int) -> int:
        return low << self.between(0, (high // low).bit_length() - 1)

    def length(self, low: int, high: int) -> int:
        """Any number between two powers of two, with each octave as likely as the next."""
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


Kind = Callable[[Dice], Drawn]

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


def _batch(dice: Dice, length: int, least: int = 1) -> int:
    """Memory bounds the tokens of a batch, not its sequences."""
    return max(least, dice.power_of_two(2048, 32768) // length)


def _language(dice: Dice, batch: int, len_q: int, len_k: int) -> CallRow:
    return _call(dice.pick(_LANGUAGE_MODELS), batch, len_q, len_k, dice.pick(_LARGE_MODEL_DTYPES))


def _small(dice: Dice, heads: Heads, batch: int, len_q: int, len_k: int) -> CallRow:
    return _call(heads, batch, len_q, len_k, dice.pick(_SMALL_MODEL_DTYPES))


def _inference(call: CallRow) -> CallRow:
    return replace(call, passes=("forward",))


def _masked_language(dice: Dice, call: CallRow, pattern: patterns.Pattern, mask: str) -> Drawn:
    """Given a mask, transformers repeats the key heads. Other programs do not."""
    return Drawn(replace(call, pattern=pattern, key_heads=dice.pick((call.heads, call.key_heads))), mask)


def _training(dice: Dice) -> Drawn:
    length = dice.pick((dice.power_of_two(512, 8192), dice.length(128, 8192)))
    return Drawn(replace(_language(dice, _batch(dice, length), length, length), causal=True))


def _prefill(dice: Dice) -> Drawn:
    length = dice.length(16, 8192)
    return Drawn(_inference(replace(_language(dice, dice.pick((1, 1, 2, 8)), length, length), causal=True)))


def _padded(dice: Dice) -> Drawn:
    length = dice.length(64, 4096)
    call = _language(dice, _batch(dice, length, least=2), length, length)
    return _masked_language(dice, call, patterns.left_padded_causal, "causal mask with left padding")


def _window(dice: Dice) -> Drawn:
    size = dice.power_of_two(128, 4096)
    length = dice.between(size + 1, 8192)
    call = _language(dice, _batch(dice, length), length, length)
    return _masked_language(dice, call, partial(patterns.causal_window, size), f"mask of a window of {size}")


def _documents(dice: Dice) -> Drawn:
    length = dice.power_of_two(1024, 8192)
    starts = tuple(sorted({dice.between(1, length - 1) for _ in range(dice.between(1, 12))}))
    call = _language(dice, _batch(dice, length), length, length)
    return _masked_language(dice, call, partial(patterns.documents, starts), f"mask of {len(starts) + 1} documents")


def _chunk(dice: Dice) -> Drawn:
    """New tokens behind a cache. `is_causal` would start the diagonal top left, so these need a mask."""
    len_q = dice.pick((dice.between(2, 8), dice.power_of_two(128, 2048)))
    call = _language(dice, dice.pick((1, 1, 4)), len_q, len_q + dice.length(512, 16384))
    return _masked_language(dice, _inference(call), patterns.causal, "causal mask")


def _decode(dice: Dice) -> Drawn:
    call = _language(dice, dice.pick((1, dice.length(2, 128))), 1, dice.length(128, 32768))
    return Drawn(_inference(replace(call, token_major=False)))  # as a cache lies


def _padded_decode(dice: Dice) -> Drawn:
    call = replace(_decode(dice).call, batch=dice.length(2, 64))
    return _masked_language(dice, call, patterns.left_padded_causal, "mask of left padding")


def _text(dice: Dice) -> Drawn:
    length = dice.pick((dice.power_of_two(128, 512), dice.length(16, 512)))
    return Drawn(_small(dice, dice.pick(_TEXT_ENCODERS), dice.power_of_two(8, 256), length, length))


def _padded_text(dice: Dice) -> Drawn:
    key_mask = dice.pick((False, True))
    call = replace(_text(dice).call, pattern=patterns.right_padded, key_mask=key_mask)
    return Drawn(call, "key " * key_mask + "mask of right padding")


def _t5(dice: Dice) -> Drawn:
    heads, length = dice.pick((8, 12, 16, 32)), dice.pick((512, dice.length(64, 1024)))
    return Drawn(
        replace(_small(dice, Heads(heads, heads, 64), _batch(dice, length), length, length), bias=True), "bias"
    )


def _swin(dice: Dice) -> Drawn:
    """From stage to stage the heads double, and the windows fall to a quarter."""
    stage, length = dice.between(0, 3), dice.pick((49, 49, 64, 144))
    heads, batch = dice.pick((3, 4)) << stage, dice.power_of_two(8, 64) * 4 ** (3 - stage)
    return Drawn(replace(_small(dice, Heads(heads, heads, 32), batch, length, length), bias=True), "bias")


def _vision(dice: Dice) -> Drawn:
    heads, lengths = dice.pick(_VISION_ENCODERS)
    length = dice.pick(lengths)
    return Drawn(_small(dice, heads, dice.pick((1, _batch(dice, length), _batch(dice, length))), length, length))


def _diffusion(models: Sequence[tuple[Heads, Sequence[int]]], prompts: Sequence[int], dice: Dice) -> Drawn:
    """Self-attention, or with `prompts` cross attention to one of these lengths."""
    heads, lengths = dice.pick(models)
    length, dtype = dice.pick(lengths), dice.pick((torch.float16, torch.bfloat16))
    return Drawn(_call(heads, dice.power_of_two(1, 16), length, dice.pick(prompts or (length,)), dtype))


def _cross(dice: Dice) -> Drawn:
    heads, queries, keys = dice.pick(_CROSS_ATTENTION)
    call = _small(dice, heads, dice.power_of_two(1, 32), dice.pick(queries), dice.pick(keys))
    return Drawn(_inference(call) if call.len_q == 1 else call)


# With the number of calls of each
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
