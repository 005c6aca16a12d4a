"""The mask function: it runs once in a forward pass for each kind of layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ...core import invariance
from .alignment import refuse_where
from .documents import Prompt, number_chunks
from .lazy_mask import LazyMask
from .model_call import packed_batch_in_use
from .model_source import needs_tensor_mask
from .patterns import Pattern, recognise
from .visibility import Visibility

_DROPPED_KEYS = (
    "the cache has dropped the keys behind a sliding window, which shifts the positions of the others. "
    "Give the model a DynamicCache() without a config, which keeps them all"
)
_SHIFTED_BY_PADDING = "this model's mask is a matrix, in which left padding shifts the positions; pad on the right"


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: object = None,
    **hints: Any,
) -> LazyMask | Tensor:
    """Returns a `LazyMask`, or eager attention's tensor for a model that tests for one.

    The hints say when SDPA may go without a mask. We always return one, so that it alone decides what a layer sees.
    The offsets are the positions of the first query and key. `attention_mask` is False at padding, from position 0.
    """
    if isinstance(attention_mask, LazyMask):  # generate() has made it beforehand
        return attention_mask

    is_invariant = invariance.is_on
    if is_invariant and kv_offset != 0:
        invariance.refuse(_DROPPED_KEYS)
    device = torch.device(device)
    shape = batch_size, 1, q_length, kv_length
    # use_vmap marks a function of the model's or the user's, whose tables need not be what transformers' own are.
    pattern = None if use_vmap else recognise(mask_function)
    visibility = None if pattern is None else _describe(pattern, shape, q_offset, kv_offset, attention_mask, device)
    if visibility is None:
        if is_invariant and attention_mask is not None and attention_mask.ndim == 2:
            refuse_where(attention_mask[:, :1] == 0, _SHIFTED_BY_PADDING)
        dense = sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            allow_is_bidirectional_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        visibility = Visibility(mask=dense)

    prompt, batch = _prompt(shape, q_offset, kv_offset, attention_mask), packed_batch_in_use()
    if batch is not None and batch.takes_mask(config, shape, pattern) and prompt is not None:
        documents = batch.documents(prompt, device)
        if documents is not None:
            chunk = getattr(config, "attention_chunk_size", None)
            if pattern is None and not use_vmap and chunk is not None and hints.get("local_size") == chunk:
                visibility = _with_chunks_restarting(visibility, number_chunks(documents, prompt.real, chunk), prompt)
            visibility = visibility.within(documents, q_length, kv_length)
        prompt = None  # so that the layers do not look for documents again
    dtype = dtype if dtype.is_floating_point else torch.float32
    mask = LazyMask(visibility, shape, dtype, device, prompt, is_invariant=is_invariant)
    return mask.tensor() if needs_tensor_mask(config) else mask


def _with_chunks_restarting(visibility: Visibility, chunks: Tensor, prompt: Prompt) -> Visibility:
    """Rebuilds a dense mask of chunked attention so that its chunks count from each document's start, not the row's."""
    assert visibility.mask is not None
    len_q, len_k = visibility.mask.shape[2:]
    real = None if prompt.real is None else torch.nn.functional.pad(prompt.real, (0, len_k - len_q))[:, None, None]
    # It stays dense, as a layer that gets the boundaries needs the segment ids for them.
    dense = Visibility("top_left", mask=real).within(chunks, len_q, len_k).dense(len_q, len_k, chunks.device)
    return Visibility(mask=dense if prompt.cached is None else dense.where(prompt.cached == 0, visibility.mask))


def _prompt(
    shape: tuple[int, int, int, int], q_offset: int | Tensor, kv_offset: int, padding: Tensor | None
) -> Prompt | None:
    """Describes the prefill. Returns None where the queries are known not to be the first keys, as in decoding."""
    batch, _, len_q, len_k = shape
    is_counted_on_device = isinstance(q_offset, Tensor)
    if not 1 < len_q <= len_k or kv_offset != 0 or (not is_counted_on_device and q_offset != 0):
        return None
    if padding is not None and (padding.ndim != 2 or padding.shape[0] != batch or padding.shape[1] < len_q):
        return None
    real = None if padding is None else padding[:, :len_q].bool()
    # The cache advances its count in place, before the layer reads it.
    return Prompt(len_q, real, q_offset.clone() if isinstance(q_offset, Tensor) else None)


def _describe(
    pattern: Pattern,
    shape: tuple[int, int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    padding: Tensor | None,
    device: torch.device,
) -> Visibility | None:
    """Returns the pattern as arguments of `attention`, or None if only a dense mask can express it."""
    batch, _, len_q, len_k = shape
    if padding is not None and (padding.ndim != 2 or padding.shape[0] != batch):
        return None
    band = _place_band(pattern, shape, q_offset - kv_offset, device)
    if band is None:
        return None

    mask = segments = None
    if pattern.segments is not None:
        is_cached = isinstance(q_offset, Tensor) or q_offset != 0 or kv_offset != 0 or len_q != len_k
        if is_cached or padding is not None or pattern.segments.shape != (batch, len_q):
            return None
        segments = pattern.segments.to(device, torch.int32)
    elif padding is not None:
        real = padding[:, kv_offset : kv_offset + len_k].bool()
        # A fresh tensor keeps its strides from step to step, where a view would make a compiled step compile again.
        mask = torch.nn.functional.pad(real, (0, len_k - real.shape[1]))[:, None, None]
    return Visibility(band.causal, band.window, band.seqused_k, mask, segments, segments)


def _place_band(
    pattern: Pattern, shape: tuple[int, int, int, int], keys_before: int | Tensor, device: torch.device
) -> Visibility | None:
    """Puts the diagonal where the first query has `keys_before` keys before its own."""
    batch, _, len_q, len_k = shape
    if pattern.left is None and pattern.right is None:
        return Visibility()
    causal = pattern.right == 0
    window = None if causal and pattern.left is None else (pattern.left, pattern.right)
    end = keys_before + len_q

    if isinstance(end, Tensor):  # a static cache counts on the device
        return Visibility(True, window, end.to(torch.int32).expand(batch).contiguous()) if causal else None
    if end == len_k:
        return Visibility(causal, window)
    if not causal or not 0 <= end <= len_k:
        return None
    if keys_before == 0:  # the prompt, at the start of a static cache
        return Visibility("top_left", window)
    # As a tensor, the length does not make a compiled decoding step compile again.
    return Visibility(True, window, torch.full((batch,), end, dtype=torch.int32, device=device))
