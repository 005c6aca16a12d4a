"""Finds the documents of a packed row from position ids that restart, or from their boundaries."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


class Prompt(NamedTuple):
    """Describes a prefill: several queries whose own keys are the first of all keys.

    Only a prefill can be separated into documents, because a cache keeps no position ids.
    """

    length: int
    # (B, length), False at padding.
    real: Tensor | None = None
    # A static cache counts on the device, so the host cannot know whether it is empty.
    cached: Tensor | None = None

    def to(self, device: torch.device) -> "Prompt":
        real, cached = (None if tensor is None else tensor.to(device) for tensor in (self.real, self.cached))
        return Prompt(self.length, real, cached)


def find_documents(position_ids: object, prompt: Prompt, batch: int, device: torch.device) -> Tensor | None:
    """Numbers each token's document, as int32 `(B, L)`. Returns None where each row is known to hold one.

    As with FlashAttention, a document starts at each lowest position id, so gaps and repeats start none.
    """
    # Ids with several axes are coordinates in an image, and restart within one sample.
    if not isinstance(position_ids, Tensor) or position_ids.ndim != 2 or position_ids.is_floating_point():
        return None
    # One row of ids for a whole padded batch is the model's own count.
    rows = (batch,) if prompt.real is not None else (1, batch)
    if position_ids.shape[0] not in rows or position_ids.shape[1] != prompt.length:
        return None

    positions = position_ids.to(device)
    if prompt.real is None:
        starts = positions == positions.amin(1, keepdim=True)
        starts = torch.nn.functional.pad(starts[:, 1:], (1, 0))
    else:
        lowest = positions.masked_fill(~prompt.real, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
        starts = (positions == lowest) & prompt.real & (prompt.real.cumsum(1) > 1)
    if prompt.cached is not None:
        starts = starts & (prompt.cached == 0)

    # One read in each forward pass keeps a plain batch on the kernels without masks. A padded one has a mask anyway.
    if prompt.real is None and not is_tracing(starts) and not starts.any():
        return None
    return starts.cumsum(1, dtype=torch.int32).expand(batch, -1)


def number_by_boundaries(starts: Tensor, shape: tuple[int, int], real: Tensor | None) -> Tensor:
    """Numbers each token's document. Boundaries that end early leave out the padding, as FlashAttention's do."""
    count = shape[0] * shape[1]
    indices = torch.arange(count, dtype=torch.int32, device=starts.device)
    if real is not None:
        indices = indices.where(starts[-1] >= count, real.flatten().cumsum(0, dtype=torch.int32) - 1)
    return torch.searchsorted(starts, indices.view(shape), right=True, out_int32=True)


def number_chunks(documents: Tensor, real: Tensor | None, size: int) -> Tensor:
    """Numbers the chunks of `size` tokens, which count from each document's first token that is no padding."""
    indices = torch.arange(documents.shape[1], device=documents.device)
    starts = torch.nn.functional.pad(documents.diff() != 0, (1, 0))
    if real is not None:
        starts = starts | (real & (real.cumsum(1) == 1))
    within = indices - (indices * starts).cummax(1).values
    return (within % size == 0).cumsum(1, dtype=torch.int32)
