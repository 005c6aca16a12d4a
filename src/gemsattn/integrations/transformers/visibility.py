"""Which keys each query sees, in the terms of `gemsattn.attention`."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor


class Visibility(NamedTuple):
    """Holds the masking arguments of `attention`, each under its name there. `mask` is `(B, 1, 1, Lk)` for padding."""

    causal: bool | Literal["top_left"] = False
    window: tuple[int | None, int | None] | None = None
    seqused_k: Tensor | None = None
    mask: Tensor | None = None
    q_segment_ids: Tensor | None = None
    kv_segment_ids: Tensor | None = None

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments of `attention` that differ from its defaults."""
        named = zip(self._fields, self, strict=True)
        return {name: value for name, value in named if value is not None and value is not False}

    def to(self, device: torch.device) -> "Visibility":
        fields: list[Any] = [field.to(device) if isinstance(field, Tensor) else field for field in self]
        return Visibility(*fields)

    def with_padding_as_segments(self, len_q: int) -> "Visibility":
        """Rewrites a padding mask as segment ids. Beside a bias, segment ids run on faster kernels than a mask."""
        if self.mask is None or self.mask.shape[1:3] != (1, 1):
            return self
        real = self.mask[:, 0, 0]
        if self.kv_segment_ids is not None:
            q_ids, kv_ids = self.q_segment_ids, self.kv_segment_ids.masked_fill(~real, -1)
        else:
            kv_ids = real.int() - 1
            q_ids = kv_ids.new_zeros(kv_ids.shape[0], len_q)
        return Visibility(self.causal, self.window, self.seqused_k, None, q_ids, kv_ids)

    def within(self, documents: Tensor, len_q: int, len_k: int) -> "Visibility":
        """Keeps the queries to their documents. These number the first keys, of which the queries are the last."""
        length = documents.shape[1]
        q_ids, kv_ids = documents[:, length - len_q :], torch.nn.functional.pad(documents, (0, len_k - length))
        return Visibility(self.causal, self.window, self.seqused_k, self.mask, q_ids, kv_ids)

    def from_query(self, first: int, shape: tuple[int, ...], device: torch.device) -> "Visibility":
        """Drops the queries before `first` from a mask of this shape."""
        causal, seqused_k, mask = self.causal, self.seqused_k, self.mask
        if causal == "top_left":  # the diagonal no longer starts at the first key, but still ends where it did
            causal, seqused_k = True, torch.full(shape[:1], shape[2], dtype=torch.int32, device=device)
        if mask is not None and mask.shape[2] > 1:
            mask = mask[:, :, first:]
        q_ids = None if self.q_segment_ids is None else self.q_segment_ids[:, first:]
        return Visibility(causal, self.window, seqused_k, mask, q_ids, self.kv_segment_ids)

    def dense(self, len_q: int, len_k: int, device: torch.device) -> Tensor:
        """Returns the bool mask, which broadcasts to `(B, 1, Lq, Lk)`."""
        end = len_k if self.seqused_k is None else self.seqused_k.view(-1, 1, 1, 1)
        diagonal = torch.arange(len_q, device=device)[:, None] + (0 if self.causal == "top_left" else end - len_q)
        keys = torch.arange(len_k, device=device)
        left, right = self.window or (None, None)
        visible = keys < end
        if self.causal:
            visible = visible & (keys <= diagonal)
        if left is not None:
            visible = visible & (keys >= diagonal - left)
        if right is not None:
            visible = visible & (keys <= diagonal + right)
        if self.q_segment_ids is not None and self.kv_segment_ids is not None:
            visible = visible & (self.q_segment_ids[:, None, :, None] == self.kv_segment_ids[:, None, None, :])
        return visible if self.mask is None else visible & self.mask
