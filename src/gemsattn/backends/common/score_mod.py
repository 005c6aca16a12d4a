"""The score transforms that come before any mask. Each returns its result together with its derivative.

A user's function is in `mods`. A new built-in transform is a function here, a field of `Call`, and a step of
`scores._built_in_mods`: see docs/architecture.md.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .per_head import PerHead, per_head
from .seqlen_info import TileOffset
from .softmax import LOG2_E


class ScoreIndex(NamedTuple):
    """Says where each score of a block lies, as `b, h, q_idx, kv_idx` do for a `score_mod` of FlexAttention.

    The two vectors count from the offset. A backend makes them, since only it knows their layouts. Under PackGQA the
    rows of one query repeat their number, and `offset.head` has a head for each row.
    """

    offset: TileOffset
    down: tl.tensor  # for each row of the block: its query, or its key if the block is BY_KEY
    across: tl.tensor  # likewise for each column


class Alibi(NamedTuple):
    slopes: PerHead
    bottom_right: int  # 1 if distances count from the diagonal that ends there


@triton.jit
def precise_tanh(x: tl.tensor) -> tl.tensor:
    """Computes tanh by its series near 0, where the exponential form cancels and the cap would magnify that."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.1, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def softcap(ratios: tl.tensor, cap: tl.tensor, TANH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns `cap * tanh(score / cap)` and its derivative by the score. The prescale has done the division."""
    tanh = TANH(ratios)
    return tanh * cap, 1.0 - tanh * tanh


@triton.jit
def alibi(scores: tl.tensor, index: ScoreIndex, params: Alibi, BY_KEY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Subtracts each head's slope times the distance from the diagonal. The derivative is 1."""
    offset, across = index.offset, index.across[None, :]
    slope = per_head(params.slopes, offset.seq.batch, offset.head)
    if len(slope.shape) == 1:
        slope = slope[:, None]
    distance = offset.row + (offset.seq.len_k - offset.seq.len_q) * params.bottom_right - offset.col
    # This is `|q_idx - kv_idx|`, arranged to save registers.
    # Bits 1 and 2 of a tensor core's column come from the thread. They join the row, and the rest is a constant.
    start = index.down[:, None] + (-distance if BY_KEY else distance) - (across & 6)
    return scores - slope * tl.abs(start.to(tl.float32) - (across & -7).to(tl.float32)), 1.0
