"""What travels through a model in place of its `(B, 1, Lq, Lk)` mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .visibility import Visibility


def _on_tensor(name: str) -> Callable[..., Any]:
    def method(self: "LazyMask", *args: Any) -> Any:
        return getattr(self.tensor(), name)(*args)

    return method


class LazyMask:
    """Has the shape of the mask and moves between devices like it, but holds only a `Visibility`.

    Model code that computes with it gets the additive mask of eager attention, the one form that all models understand.
    From then on that tensor is the mask, because the model may have written to it.
    """

    ndim = 4

    def __init__(
        self, visibility: Visibility, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.visibility, self.shape, self.dtype, self.device = visibility, shape, dtype, device
        self.materialized: Tensor | None = None
        self._arguments = visibility.arguments()
        self._arguments_beside_bias: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"LazyMask(shape={self.shape}, described_by={list(self._arguments)})"

    def fits(self, len_q: int, len_k: int) -> bool:
        """Where nothing is hidden, transformers' own masks are None, so models do not care to get the lengths right."""
        if self.materialized is not None:
            return False
        return (self.shape[2] == len_q and self.shape[3] == len_k) or not self._arguments

    def arguments(self, beside_bias: bool) -> dict[str, Any]:
        """For `gemsattn.attention`. All layers share the dict."""
        if not beside_bias:
            return self._arguments
        if self._arguments_beside_bias is not None:
            return self._arguments_beside_bias
        arguments = self.visibility.with_padding_as_segments(self.shape[2]).arguments()
        if not torch.compiler.is_compiling():  # a compiled checkpoint allows no side effects
            self._arguments_beside_bias = arguments
        return arguments

    def tensor(self) -> Tensor:
        if self.materialized is None:
            visible = self.visibility.dense(self.shape[2], self.shape[3], self.device)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.materialized = zeros.masked_fill_(~visible, torch.finfo(self.dtype).min)
        return self.materialized

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def contiguous(self) -> "LazyMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.materialized is not None or not target.is_floating_point():
            return self.tensor().to(*args, **kwargs)
        if target.device == self.device and target.dtype == self.dtype:
            return self
        return LazyMask(self.visibility.to(target.device), self.shape, target.dtype, target.device)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe their arguments with hasattr, which must not cost a matrix.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"gemsattn's attention mask has no attribute {name!r}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_as_tensors(args), **{name: _as_tensors(value) for name, value in (kwargs or {}).items()})

    # Python looks operators up on the class, past __getattr__.
    __getitem__, __setitem__ = _on_tensor("__getitem__"), _on_tensor("__setitem__")
    __add__, __radd__ = _on_tensor("__add__"), _on_tensor("__radd__")
    __sub__, __rsub__ = _on_tensor("__sub__"), _on_tensor("__rsub__")
    __mul__, __rmul__ = _on_tensor("__mul__"), _on_tensor("__rmul__")
    __truediv__, __neg__ = _on_tensor("__truediv__"), _on_tensor("__neg__")
    __eq__, __ne__ = _on_tensor("__eq__"), _on_tensor("__ne__")
    __lt__, __le__ = _on_tensor("__lt__"), _on_tensor("__le__")
    __gt__, __ge__ = _on_tensor("__gt__"), _on_tensor("__ge__")
    __hash__ = object.__hash__


def _as_tensors(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return value.tensor()
    if type(value) in (list, tuple):
        return type(value)([_as_tensors(item) for item in value])
    return value
