"""Masks for a batch of equally long sequences."""

from dataclasses import dataclass

from torch import Tensor

from ..api import checks
from .description import AttentionBias
from .seqinfo import Device


class LowerTriangularMask(AttentionBias):
    """The mask is causal from the top left: query i sees the keys up to i."""

    _causal = "top_left"

    def __init__(self, device: Device | None = None) -> None:
        """Ignores `device`: the mask holds no tensor, so it works on any device."""

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """The mask is causal from the top left, with `bias` added to the scores."""

    _has_bias = True

    def __init__(self, bias: Tensor) -> None:
        checks.matrix("bias", bias)
        self._bias = bias

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        checks.matrix("bias", bias)
        return LowerTriangularMaskWithTensorBias(self._bias + bias)


class LowerTriangularFromBottomRightMask(AttentionBias):
    """The mask is causal from the bottom right: the last query sees all keys."""

    _causal = True

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass(eq=False)
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """A query sees the `_window_size` keys that end on the bottom-right diagonal."""

    _window = "size"
    _window_size: int


@dataclass(eq=False)
class LocalAttentionFromBottomRightMask(AttentionBias):
    """A query sees the key on the bottom-right diagonal, `window_left` before it and `window_right` after."""

    _window = "sides"
    window_left: int
    window_right: int
