"""The object that travels through a model in place of its `(B, 1, Lq, Lk)` mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .alignment import Aligned, aligned
from .documents import Prompt, find_documents
from .model_call import packed_batch_in_use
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
        self,
        visibility: Visibility,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        prompt: Prompt | None = None,
        whole: "LazyMask | None" = None,
        *,
        is_invariant: bool = False,
    ) -> None:
        """Describes a mask. If it is a slice, `whole` is the mask whose last rows it holds.

        `is_invariant` is what `batch_invariant` said when the mask was made, which a recomputed layer must follow too.
        """
        self.visibility, self.shape, self.dtype, self.device = visibility, shape, dtype, device
        self.prompt, self.whole, self.is_invariant = prompt, whole, is_invariant
        self._aligned: Aligned | None = None
        self.materialized: Tensor | None = None
        self._separated: tuple[object, LazyMask | None] = None, None
        self._arguments = visibility.arguments()
        self._arguments_beside_bias: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"LazyMask(shape={self.shape}, described_by={list(self._arguments)})"

    def fits(self, len_q: int, len_k: int) -> bool:
        """Says whether the mask is still lazy and applies to these lengths.

        One that masks nothing fits any: transformers' own is then None, so models do not care to get the lengths right.
        """
        if self._is_tensor():
            return False
        return (self.shape[2] == len_q and self.shape[3] == len_k) or not self._arguments

    def arguments(self, beside_bias: bool) -> dict[str, Any]:
        """Returns the mask as arguments of `gemsattn.attention`. All layers share the dict."""
        if not beside_bias:
            return self._arguments
        if self._arguments_beside_bias is not None:
            return self._arguments_beside_bias
        arguments = self.visibility.with_padding_as_segments(self.shape[2]).arguments()
        if not torch.compiler.is_compiling():  # a compiled checkpoint allows no side effects
            self._arguments_beside_bias = arguments
        return arguments

    def aligned(self) -> Aligned:
        """Returns the mask in the form that `batch_invariant` needs. All layers share it."""
        found = self._aligned or aligned(self.visibility, self.shape)
        if not torch.compiler.is_compiling():
            self._aligned = found
        return found

    def separated_at(self, position_ids: object) -> "LazyMask":
        """Returns the mask that also separates documents where the position ids restart. All layers share it."""
        if self.prompt is None or self.visibility.q_segment_ids is not None:
            return self
        seen, separated = self._separated
        if seen is not position_ids:
            batch, _, len_q, len_k = self.shape
            documents, separated = find_documents(position_ids, self.prompt, batch, self.device), None
            if documents is not None:
                visibility = self.visibility.within(documents, len_q, len_k)
                separated = LazyMask(visibility, self.shape, self.dtype, self.device, is_invariant=self.is_invariant)
            if not torch.compiler.is_compiling():
                self._separated = position_ids, separated
        return self if separated is None else separated

    def _is_tensor(self) -> bool:
        return self.materialized is not None or (self.whole is not None and self.whole._is_tensor())

    def tensor(self) -> Tensor:
        """Returns the additive mask of eager attention, which is built at the first use."""
        if self.whole is not None:  # a slice is a view: what is written to either shows in both
            return self.whole.tensor()[:, :, -self.shape[2] :]
        if self.materialized is None:
            visible = self.visibility.dense(self.shape[2], self.shape[3], self.device)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.materialized = zeros.masked_fill_(~visible, torch.finfo(self.dtype).min)
            if (batch := packed_batch_in_use()) is not None:
                batch.has_tensor_mask = True
        return self.materialized

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def contiguous(self) -> "LazyMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self._is_tensor() or not target.is_floating_point():
            return self.tensor().to(*args, **kwargs)
        if target.device == self.device and target.dtype == self.dtype:
            return self
        prompt = None if self.prompt is None else self.prompt.to(target.device)
        visibility = self.visibility.to(target.device)
        return LazyMask(visibility, self.shape, target.dtype, target.device, prompt, is_invariant=self.is_invariant)

    def __getitem__(self, index: Any) -> "LazyMask | Tensor":
        """Stays lazy where the index keeps all keys and the last queries, or all of them."""
        first = None if self._is_tensor() else _first_query(index, self.shape)
        if first is None:
            return self.tensor()[index]
        if first == 0:
            return self
        batch, heads, len_q, len_k = self.shape
        visibility = self.visibility.from_query(first, self.shape, self.device)
        shape = batch, heads, len_q - first, len_k
        return LazyMask(visibility, shape, self.dtype, self.device, self.prompt, self, is_invariant=self.is_invariant)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe their arguments with hasattr, which must not cost a matrix.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"gemsattn's attention mask has no attribute {name!r}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_as_tensors(args), **{name: _as_tensors(value) for name, value in (kwargs or {}).items()})

    # Python looks operators up on the class, past __getattr__.
    __setitem__ = _on_tensor("__setitem__")
    __add__, __radd__ = _on_tensor("__add__"), _on_tensor("__radd__")
    __sub__, __rsub__ = _on_tensor("__sub__"), _on_tensor("__rsub__")
    __mul__, __rmul__ = _on_tensor("__mul__"), _on_tensor("__rmul__")
    __truediv__, __neg__ = _on_tensor("__truediv__"), _on_tensor("__neg__")
    __eq__, __ne__ = _on_tensor("__eq__"), _on_tensor("__ne__")
    __lt__, __le__ = _on_tensor("__lt__"), _on_tensor("__le__")
    __gt__, __ge__ = _on_tensor("__gt__"), _on_tensor("__ge__")
    __hash__ = object.__hash__


def _first_query(index: Any, shape: tuple[int, ...]) -> int | None:
    """Returns the first query that the index keeps, or None unless it drops nothing but those before it."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and parts[0] is Ellipsis:
        parts = [slice(None)] * (len(shape) + 1 - len(parts)) + parts[1:]
    if len(parts) > len(shape):
        return None
    first = 0
    for axis, part in enumerate(parts):
        if not isinstance(part, slice) or part.step is not None:
            return None
        start, stop, size = 0 if part.start is None else part.start, part.stop, shape[axis]
        if not isinstance(start, int) or not (stop is None or (isinstance(stop, int) and stop >= size)):
            return None
        if axis == 2 and start < size:
            first = max(start + size, 0) if start < 0 else start
        elif start != 0:
            return None
    return first


def _as_tensors(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return value.tensor()
    if type(value) in (list, tuple):
        return type(value)([_as_tensors(item) for item in value])
    return value
