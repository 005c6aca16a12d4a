"""What happens to `q @ k.T` before any mask: fp8's descales, the scale, the softcap and ALiBi."""

from typing import NamedTuple

import triton
import triton.language as tl

from .seqlen_info import TileOffset
from .softmax import LOG2_E, Scaling


class PerHead(NamedTuple):
    """A number for each sequence and head."""

    base: tl.tensor
    batch_stride: int
    head_stride: int


class Alibi(NamedTuple):
    slopes: PerHead
    bottom_right: int  # 1 if distances count from the diagonal that ends there


class Descales(NamedTuple):
    q: PerHead | None = None
    k: PerHead | None = None
    v: PerHead | None = None


@triton.jit
def per_head(values: PerHead, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """1 if there are none."""
    if values is None:
        value = (head * 0 + 1).to(tl.float32)
    else:
        value = tl.load(values.base + batch * values.batch_stride + head * values.head_stride).to(tl.float32)
    return value


@triton.jit
def score_descale(descales: Descales, batch: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    return per_head(descales.q, batch, key_head) * per_head(descales.k, batch, key_head)


@triton.jit
def precise_tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential's form cancels, and the cap would magnify that. There the series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.1, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def prescaled(qk: tl.tensor, scaling: Scaling, TANH: tl.constexpr) -> tl.tensor:
    if scaling.prescale is not None:
        qk = qk * scaling.prescale
    if scaling.cap is not None:
        qk = TANH(qk) * scaling.cap
    return qk


@triton.jit
def through_cap(gradient: tl.tensor, qk: tl.tensor, scaling: Scaling, TANH: tl.constexpr) -> tl.tensor:
    """The compiler reuses the tanh of `prescaled`."""
    if scaling.cap is not None:
        squashed = TANH(qk * scaling.prescale)
        gradient = gradient * (1.0 - squashed * squashed)
    return gradient


@triton.jit
def with_alibi(
    scores: tl.tensor,
    slope: tl.tensor,
    alibi: Alibi,
    offset: TileOffset,
    down: tl.tensor,
    across: tl.tensor,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """`down` and `across` count from the corner. The bits of a column that come from the thread join the row."""
    beyond = offset.row + (offset.seq.len_k - offset.seq.len_q) * alibi.bottom_right - offset.col
    start = down + (-beyond if BY_KEY else beyond) - (across & 6)
    return scores - slope * tl.abs(start.to(tl.float32) - (across & -7).to(tl.float32))
