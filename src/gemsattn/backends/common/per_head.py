"""Numbers that a call gives for each sequence and head: ALiBi's slopes, sinks, and the descales of fp8."""

from typing import NamedTuple

import triton
import triton.language as tl


class PerHead(NamedTuple):
    """Points to a number for each sequence and head."""

    base: tl.tensor
    batch_stride: int
    head_stride: int


class Descales(NamedTuple):
    q: PerHead | None = None
    k: PerHead | None = None
    v: PerHead | None = None


@triton.jit
def per_head(values: PerHead, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Returns a head's number as float32, or 1 if there are none."""
    if values is None:
        value = (head * 0 + 1).to(tl.float32)
    else:
        value = tl.load(values.base + batch * values.batch_stride + head * values.head_stride).to(tl.float32)
    return value


@triton.jit
def score_descale(descales: Descales, batch: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    return per_head(descales.q, batch, key_head) * per_head(descales.k, batch, key_head)
