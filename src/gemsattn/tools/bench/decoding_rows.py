"""The rows that time a step of decoding on a paged cache."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from .rows import DECODE_64, CallRow

# The batch goes to a plain call, to a CUDA graph, to SDPA with a padding mask, or to one packed call with a prefill.
Form = Literal["cache", "graph", "mask", "mixed"]
_PREFILL_SHARE = 8  # a mixed batch's prefill has a query for every so many of its keys


@dataclass(frozen=True)
class DecodingRow:
    """The row times decoding on shuffled pages, in a batch of even or of skewed lengths."""

    call: CallRow  # with even lengths
    page_size: int
    skewed: tuple[int, ...] = ()  # lengths in place of the even ones
    form: Form = "cache"
    is_latent: bool = False  # v is a view of k's first columns

    @property
    def name(self) -> str:
        return self.call.name

    def even_lengths(self) -> list[int]:
        return [self.call.len_k] * self.call.batch

    def parts(self) -> list[tuple[int, list[int]]]:
        """Returns the query count and the key lengths of the decodings, and then those of the prefill, if any."""
        decodings = self.call.len_q, list(self.skewed) or self.even_lengths()
        prefill = self.call.len_k // _PREFILL_SHARE, [self.call.len_k]
        return [decodings, prefill] if self.form == "mixed" else [decodings]

    def flops(self) -> float:
        calls = (replace(self.call, batch=1, len_q=len_q, len_k=n) for len_q, lengths in self.parts() for n in lengths)
        return sum(call.flops("forward") or 0 for call in calls)

    def shrunk(self) -> "DecodingRow":
        return replace(self, call=replace(self.call.shrunk(), batch=2), skewed=self.skewed and (43, 5))


def _skewed(name: str, form: Form) -> DecodingRow:
    lengths = 65536, 32768, *random.Random(0).choices(range(256, 1841), k=DECODE_64.batch - 2)
    return DecodingRow(replace(DECODE_64, name=name, causal=form == "mixed"), 16, lengths, form)


def _latent(name: str, heads: int, len_q: int) -> DecodingRow:
    call = CallRow(name, 128, heads, 1, len_q, 4096, 576, dim_v=512, causal=len_q > 1)
    return DecodingRow(call, 64, is_latent=True)


DECODING_ROWS = (
    DecodingRow(replace(DECODE_64, name="decode-64-paged"), 16),
    _skewed("decode-skewed", "cache"),
    _skewed("decode-skewed-graph", "graph"),
    _skewed("decode-skewed-mask", "mask"),
    _skewed("decode-skewed-mixed", "mixed"),
    _latent("decode-mla-16", 16, 1),
    _latent("decode-mla-128", 128, 1),
    _latent("decode-mla-128-q2", 128, 2),
)
