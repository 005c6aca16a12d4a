"""Appends a step's keys and values to the cache of continuous batching, and attends to them where they lie."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api.attention import attention
from ...core import invariance

CACHED_KEYS = "gemsattn_cached_keys"
SHIFTED_IN_RING = (
    "continuous batching keeps a sliding layer's keys in a ring, which shifts their positions. "
    "Use generate() with a DynamicCache() without a config, which keeps them all"
)


class CachedKeys(NamedTuple):
    """Says where a layer's keys are. The cache adds it to the keywords that the layer hands to attention."""

    window: int | None
    # The arguments of `attention` that find each request's keys.
    layout: dict[str, Any]
    # The keys and values as `(pages, page size, Hk, D)`, or None if the layer's own tensors hold them all, packed.
    pages: tuple[Tensor, Tensor] | None = None

    @torch.compiler.disable  # the pages are views of one tensor of bytes
    def attend(self, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Attends on `(1, total, H, D)`."""
        if self.window is not None and invariance.is_on:
            invariance.refuse(SHIFTED_IN_RING)
        k, v = (k[0], v[0]) if self.pages is None else self.pages
        window = None if self.window is None else (self.window - 1, 0)
        out: Tensor = attention(q[0], k, v, causal=True, window=window, **self.layout, **arguments)
        return out[None]


class _Step(NamedTuple):
    """Holds what the layers of one kind share in a step."""

    slots: Tensor  # where each new token goes
    page_size: int
    layout: dict[str, Any]


_steps: weakref.WeakKeyDictionary[Any, _Step] = weakref.WeakKeyDictionary()


def gathered_keys(allocator: Any, keywords: dict[str, Any]) -> CachedKeys:
    """Describes the packed keys that transformers' own update returns."""
    kind = allocator.layer_type
    keys = {"cu_seqlens_k": keywords["cu_seq_lens_k"][kind], "max_seqlen_k": keywords["max_length_k"][kind]}
    return CachedKeys(_window(allocator), _query_layout(keywords) | keys)


def can_read_in_place(allocator: Any, keywords: dict[str, Any]) -> bool:
    """Says whether the step has cached keys, and finds them all in the cache once its own are appended."""
    if keywords.get("block_table") is not None:
        return True
    # A sliding layer's cache is a ring, in which a request's second new token overwrites a key that its first needs.
    overwrites = _window(allocator) is not None and keywords["max_length_q"] > 1
    return keywords["read_index"][allocator.index].numel() > 0 and not overwrites


def append(allocator: Any, layer: int, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> CachedKeys:
    """Writes `(1, Hk, total, D)` to the cache, and describes the pages. The layers must come in their order."""
    if layer == allocator.layer_indices[0]:
        has_table = keywords.get("block_table") is not None
        _steps[allocator] = (_step_by_table if has_table else _step_by_indices)(allocator, keywords)
    # No tensor outlives its step, since it may lie in the memory pool of CUDA graphs.
    step = _steps.pop(allocator) if layer == allocator.layer_indices[-1] else _steps[allocator]
    keys, values = (pool.flatten(0, 1) for pool in allocator._kv_page_views[layer])
    keys.index_copy_(0, step.slots, key[0].transpose(0, 1))
    values.index_copy_(0, step.slots, value[0].transpose(0, 1))
    shape = -1, step.page_size
    return CachedKeys(_window(allocator), step.layout, (keys.unflatten(0, shape), values.unflatten(0, shape)))


def _step_by_table(allocator: Any, keywords: dict[str, Any]) -> _Step:
    """Finds the slots of a decoding step, for which transformers gives only a block table."""
    table, page_size = keywords["block_table"][allocator.index], allocator.tokens_per_page
    lengths = keywords["cu_seq_lens_k"][allocator.layer_type].diff()
    last = (lengths.long() - 1).clamp(min=0)
    slots = table.gather(1, last[:, None] // page_size)[:, 0].long() * page_size + last % page_size
    slots = slots.where(lengths > 0, allocator.write_trash_index)  # the requests that pad a step have no pages
    return _Step(slots, page_size, _query_layout(keywords) | {"seqused_k": lengths, "block_table": table})


def _step_by_indices(allocator: Any, keywords: dict[str, Any]) -> _Step:
    """Makes the block table of a step for which transformers gives only the slot of each key."""
    reads, slots = keywords["read_index"][allocator.index], keywords["write_index"][allocator.index]
    starts, longest = keywords["cu_seq_lens_k"][allocator.layer_type], keywords["max_length_k"][allocator.layer_type]
    # A window starts anywhere in its ring, so each of its keys counts as a page.
    is_ring = _window(allocator) is not None
    page_size = 1 if is_ring else allocator.tokens_per_page
    firsts = starts[:-1, None] + torch.arange(0, longest, page_size, device=starts.device)
    table = reads[firsts.clamp(max=len(reads) - 1)] // page_size
    if is_ring:
        table = table.where(table != allocator.sentinel_index, slots[: len(table), None])
    return _Step(slots, page_size, _query_layout(keywords) | {"seqused_k": starts.diff(), "block_table": table.int()})


def _query_layout(keywords: dict[str, Any]) -> dict[str, Any]:
    return {"cu_seqlens_q": keywords["cu_seq_lens_q"], "max_seqlen_q": keywords["max_length_q"]}


def _window(allocator: Any) -> int | None:
    return getattr(allocator, "sliding_window", None)
