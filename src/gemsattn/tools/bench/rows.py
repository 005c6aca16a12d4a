"""The rows that are timed on the GPU."""

import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from . import patterns

Pass = Literal["forward", "backward", "train"]


@dataclass(frozen=True)
class CallRow:
    """The row times one SDPA call on the GPU."""

    name: str
    batch: int
    heads: int
    key_heads: int
    len_q: int
    len_k: int
    dim: int
    dim_v: int | None = None
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16
    pattern: patterns.Pattern | None = None  # passed as a dense bool mask
    key_mask: bool = False  # the mask is (B, 1, 1, Lk)
    bias: bool = False
    dropout: float = 0.0
    compiled: bool = False  # the mask then reaches the kernels in its additive form
    passes: tuple[Pass, ...] = ("forward", "train")
    token_major: bool = True  # transposed views of (B, L, H, D), as a model makes them
    group: str | None = None  # rows of a group are summed up by a geometric mean

    def flops(self, timed: Pass) -> float | None:
        """Counts the FLOPs of two matrix products forward and five backward. Returns `None` for a row with a mask."""
        if self.pattern is not None:
            return None
        scores = self.len_q * (self.len_k - self.causal * self.len_q / 2)  # the diagonal ends bottom right
        forward = 2 * self.batch * self.heads * scores * (self.dim + (self.dim_v or self.dim))
        return forward * {"forward": 1, "backward": 2.5, "train": 3.5}[timed]

    def shrunk(self) -> "CallRow":
        """Returns the row at the tiny sizes of `--smoke`."""
        heads = min(self.heads // self.key_heads, 2)
        return replace(self, batch=1, heads=heads, key_heads=1, len_q=min(self.len_q, 32), len_k=32)


@dataclass(frozen=True)
class PackedRow:
    """The row times causal training through PyTorch's `varlen_attn`."""

    name: str
    tokens: int
    shortest: int
    longest: int
    heads: int
    key_heads: int
    dim: int
    giant: int = 0  # the length of one more sequence, in the middle of the batch

    def lengths(self) -> list[int]:
        """Returns lengths that are uniformly drawn, and the same in every run."""
        draw, lengths, left = random.Random(0), [], self.tokens - self.giant
        while left > self.longest:
            lengths.append(draw.randint(self.shortest, min(self.longest, left - self.shortest)))
            left -= lengths[-1]
        if self.giant:
            lengths.insert(len(lengths) // 2, self.giant)
        return [*lengths, left]

    def as_one_sequence(self, length: int) -> CallRow:
        return CallRow(self.name, 1, self.heads, self.key_heads, length, length, self.dim, causal=True)

    def shrunk(self) -> "PackedRow":
        return replace(self, tokens=48, shortest=5, longest=24, heads=2, key_heads=1, giant=min(self.giant, 30))


@dataclass(frozen=True)
class ServingRow:
    """The row times a forward on pages or in fp8. PyTorch has neither, so the baseline is ours, on the same numbers."""

    call: CallRow
    page_size: int | None = None
    float8: Literal["cache", "all"] | None = None
    decodes: int = 0  # more sequences in the same paged call, with one query each

    @property
    def name(self) -> str:
        return self.call.name

    def shrunk(self) -> "ServingRow":
        return replace(
            self, call=replace(self.call.shrunk(), batch=min(self.call.batch, 2)), decodes=min(self.decodes, 2)
        )


@dataclass(frozen=True)
class LayerRow:
    """The row times a model's causal layer through `attention`.

    SDPA has no sinks or softcap, so the baseline is FlexAttention.
    """

    call: CallRow
    sinks: bool = False
    window: int | None = None  # the keys that a query sees, its own included
    softcap: float | None = None

    @property
    def name(self) -> str:
        return self.call.name

    def flops(self, timed: Pass) -> float | None:
        return self.call.flops(timed) if self.window is None else None

    def shrunk(self) -> "LayerRow":
        return replace(self, call=self.call.shrunk(), window=self.window and 8)


@dataclass(frozen=True)
class JaggedRow:
    """The row times `jagged_dense_flash_attention` beside SDPA on the padded samples."""

    name: str
    batch: int
    longest: int
    width: int
    dim: int

    def lengths(self) -> list[int]:
        """Returns lengths that are uniformly drawn, and the same in every run."""
        return random.Random(0).choices(range(1, self.longest + 1), k=self.batch)

    def shrunk(self) -> "JaggedRow":
        return replace(self, batch=2, longest=24)


RegularRow = CallRow | PackedRow | ServingRow | LayerRow | JaggedRow


def grid_row(dim: int, length: int, causal: bool) -> CallRow:
    """Returns a row of 16,384 tokens a batch and 2,048 features a token, as in the FlashAttention papers."""
    name, heads = f"grid-{dim}-{length // 1024}k" + "-causal" * causal, 2048 // dim
    row = CallRow(name, 16384 // length, heads, heads, length, length, dim, causal=causal, token_major=False)
    return replace(row, passes=("forward", "backward"), group=f"grid-{dim}")


_MASK_ROWS = (
    CallRow("mask-padded-causal", 8, 32, 32, 2048, 2048, 128, pattern=patterns.left_padded_causal),
    CallRow("mask-window", 1, 32, 32, 8192, 8192, 128, pattern=partial(patterns.causal_window, 1024)),
    CallRow("mask-packed", 2, 32, 32, 8192, 8192, 128, pattern=partial(patterns.equal_documents, 1000)),
    CallRow("mask-bert", 64, 12, 12, 512, 512, 64, pattern=patterns.right_padded),
)
DECODE_64 = CallRow("decode-64", 64, 32, 8, 1, 4096, 128, passes=("forward",))
_GPT_OSS = CallRow("gpt-oss", 1, 64, 8, 8192, 8192, 64, causal=True)
ROWS: tuple[RegularRow, ...] = (
    *(grid_row(dim, n, causal) for dim in (64, 128, 256) for causal in (False, True) for n in (1024, 4096, 16384)),
    CallRow("llama-train", 4, 32, 8, 4096, 4096, 128, causal=True),
    CallRow("gpt2-train", 16, 12, 12, 1024, 1024, 64, causal=True),
    CallRow("dit", 1, 24, 24, 4608, 4608, 128),
    *_MASK_ROWS,
    *(replace(row, name=f"compiled-{row.name}", compiled=True) for row in _MASK_ROWS),
    *(
        replace(grid_row(dim, 4096, False), name=f"all-true-{dim}", pattern=patterns.everything, group=None)
        for dim in (64, 128)
    ),
    CallRow("bias-t5", 16, 12, 12, 512, 512, 64, bias=True),
    CallRow("gpt2-dropout", 16, 12, 12, 1024, 1024, 64, causal=True, dropout=0.1),
    CallRow("fp32", 8, 16, 16, 1024, 1024, 64, dtype=torch.float32),
    CallRow("fp32-gqa", 2, 32, 8, 2048, 2048, 128, causal=True, dtype=torch.float32),
    CallRow("vae", 2, 1, 1, 16384, 16384, 512),
    CallRow("decode-1", 1, 32, 8, 1, 32768, 128, passes=("forward",)),
    DECODE_64,
    CallRow("decode-static", 16, 32, 32, 1, 8192, 128, pattern=patterns.right_padded, passes=("forward",)),
    CallRow("vit", 128, 12, 12, 197, 197, 64),
    CallRow("unet-cross", 8, 8, 8, 4096, 77, 40, dtype=torch.float16),
    CallRow("gemma", 2, 16, 8, 4096, 4096, 256, causal=True),
    CallRow("mla", 2, 32, 32, 4096, 4096, 192, dim_v=128, causal=True),
    PackedRow("packed-train", 32768, 50, 4000, 32, 8, 128),
    ServingRow(replace(DECODE_64, name="decode-64-fp8"), float8="cache"),
    ServingRow(replace(DECODE_64, name="decode-64-fp8-paged"), page_size=16, float8="cache"),
    ServingRow(CallRow("prefill-paged", 1, 32, 8, 2048, 16384, 128, causal=True), page_size=16),
    ServingRow(CallRow("mixed-paged", 1, 32, 8, 2048, 4096, 128, causal=True), page_size=16, decodes=63),
    ServingRow(CallRow("fp8-8k", 2, 16, 16, 8192, 8192, 128), float8="all"),
    ServingRow(CallRow("fp8-8k-causal", 2, 16, 16, 8192, 8192, 128, causal=True), float8="all"),
    LayerRow(_GPT_OSS, sinks=True),
    LayerRow(replace(_GPT_OSS, name="gpt-oss-window"), sinks=True, window=128),
    LayerRow(CallRow("gemma2", 1, 16, 8, 8192, 8192, 256, causal=True), softcap=50.0),
    JaggedRow("jagged", 1024, 1000, 32, 128),
)


def unpadded_lengths(batch: int, length: int, device: torch.device) -> Tensor:
    """Returns lengths that fall evenly from all of `length` down to a quarter."""
    return torch.linspace(length, length / 4, batch, device=device).round().long()
