"""The rows whose patterns are FlexAttention's functions. PyTorch and we get the same functions."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ...api.mods import MaskFunction, ScoreFunction
from .host import HostRow
from .host_rows import PREFILL, TRAIN
from .rows import CallRow
from .timing import FLEX

OUR_SDPA = "our causal SDPA"
_NEIGHBOURS = 6  # on each side of a pixel
_REACH = 128  # of the table, on each side of a query
_SOFTCAP = 30.0


@dataclass(frozen=True)
class FlexRow:
    """The row times a direct call of `flex_attention`, with its block mask built beforehand."""

    call: CallRow
    mask: Literal["causal", "window", "documents", "neighbours"] = "causal"
    span: int = 1  # of the window, of a document, or of a line of the image
    score: Literal["alibi", "softcap", "table"] | None = None
    baseline: str = FLEX

    @property
    def name(self) -> str:
        return self.call.name

    def mask_mod(self, device: torch.device) -> MaskFunction:
        span, ids = self.span, torch.arange(self.call.len_k, device=device) // self.span

        def neighbours(_b: Tensor, _h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return ((q // span - k // span).abs() <= _NEIGHBOURS) & ((q % span - k % span).abs() <= _NEIGHBOURS)

        functions: dict[str, MaskFunction] = {
            "causal": lambda _b, _h, q, k: k <= q,
            "window": lambda _b, _h, q, k: (k <= q) & (q - k < span),
            "documents": lambda _b, _h, q, k: (k <= q) & (ids[q] == ids[k]),
            "neighbours": neighbours,
        }
        return functions[self.mask]

    def weights(self, device: torch.device) -> Tensor:
        """Returns what the `score_mod` may index by head: the learned table, or else ALiBi's slopes."""
        heads = self.call.heads
        if self.score == "table":
            return torch.randn(heads, 2 * _REACH + 1, device=device)
        # The last head is the one that is checked, so it gets the steepest slope.
        return torch.exp2(torch.arange(heads, 0, -1, device=device) / -2)

    def score_mod(self, weights: Tensor) -> ScoreFunction | None:
        match self.score:
            case "alibi":
                return lambda score, _b, h, q, k: score + weights[h] * (k - q)
            case "softcap":
                return lambda score, _b, _h, _q, _k: _SOFTCAP * torch.tanh(score / _SOFTCAP)
            case "table":
                return lambda score, _b, h, q, k: score + weights[h, (q - k).clamp(-_REACH, _REACH) + _REACH]
        return None

    def shrunk(self) -> "FlexRow":
        return replace(self, call=replace(self.call.shrunk(), heads=2, key_heads=2, dim=16), span=min(self.span, 10))


@dataclass(frozen=True)
class FlexHostRow:
    """The row times the host's part of causal ALiBi through `flex_attention`, beside a host row of our SDPA."""

    host: HostRow

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def flex(self) -> FlexRow:
        return FlexRow(self.host.call, score="alibi", baseline=OUR_SDPA)

    def shrunk(self) -> "FlexHostRow":
        return FlexHostRow(self.host.shrunk())


@dataclass(frozen=True)
class BlockMaskRow:
    """The row times `create_block_mask` on causal documents, beside PyTorch's uncompiled one."""

    name: str
    tokens: int
    document: int

    def mask_mod(self, device: torch.device) -> MaskFunction:
        call = CallRow(self.name, 1, 1, 1, self.tokens, self.tokens, 1)
        return FlexRow(call, "documents", self.document).mask_mod(device)

    def shrunk(self) -> "BlockMaskRow":
        return replace(self, tokens=384, document=300)


def _call(name: str, group: str | None = "flex") -> CallRow:
    return CallRow(f"flex-{name}", 2, 16, 16, 8192, 8192, 128, token_major=False, group=group)


FLEX_ROWS: tuple[FlexRow | FlexHostRow | BlockMaskRow, ...] = (
    FlexRow(_call("causal")),
    FlexRow(_call("window"), "window", 1024),
    FlexRow(_call("documents"), "documents", 1000),
    FlexRow(_call("alibi"), score="alibi"),
    FlexRow(_call("softcap"), score="softcap"),
    FlexRow(_call("neighbours"), "neighbours", 128),
    *(FlexHostRow(HostRow(replace(call, name=f"flex-{call.name}"), rounds=20)) for call in (PREFILL, TRAIN)),
    BlockMaskRow("flex-block-mask", 32768, 1000),
    FlexRow(_call("table", None), score="table"),
    FlexRow(replace(_call("table-cost", None), causal=True, passes=("train",)), score="table", baseline=OUR_SDPA),
)
