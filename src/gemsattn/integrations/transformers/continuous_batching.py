"""Admits our attention to continuous batching, which knows implementations only by name and has no registry for them.

Three functions are wrapped. Models on other implementations get their results unchanged.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers.generation import continuous_batching

from ...core import invariance
from .paged_cache import CACHED_KEYS, SHIFTED_IN_RING, append, can_read_in_place, gathered_keys
from .paged_probe import passes_keys_unchanged

_MARK = "admits_gemsattn"
_UPDATE_PARAMETERS = ("self", "key_states", "value_states", "layer_idx", "kwargs")

# The configs of the models whose attention can read the pages in place. A config has no hash, so its id is the key.
_in_place: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def admit_to_continuous_batching(implementation: str) -> None:
    """Wraps the functions, once. Where transformers' cache is another than we know, starting a batch raises."""
    manager = getattr(continuous_batching, "ContinuousBatchingManager", None)
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    if manager is None or switch is None or hasattr(switch, _MARK):
        return
    manager.switch_to_cb_friendly_attn = _keeping(switch, implementation)
    if _is_cache_known():
        cache, settings = continuous_batching.PagedAttentionCache, continuous_batching.initialization
        cache.update = torch.compiler.disable(_describing(cache.update, implementation))
        settings.ensure_block_table_is_available = _allowing(settings.ensure_block_table_is_available, implementation)


def _is_cache_known() -> bool:
    update = getattr(getattr(continuous_batching, "PagedAttentionCache", None), "update", None)
    return (
        Version(transformers.__version__).release >= (5, 27)
        and hasattr(getattr(continuous_batching, "initialization", None), "ensure_block_table_is_available")
        and update is not None
        and tuple(inspect.signature(update).parameters) == _UPDATE_PARAMETERS
    )


def _keeping(switch: Callable[..., None], implementation: str) -> Callable[..., None]:
    """Wraps the method that would refuse our attention, or swap it for FlashAttention."""

    @functools.wraps(switch)
    def keep_or_switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        config = model.config.get_text_config()
        if config._attn_implementation != implementation:
            switch(manager, model, *args, **kwargs)
        elif not _is_cache_known():
            raise NotImplementedError(
                f"gemsattn runs continuous batching on the paged cache of transformers 5.27, and that of "
                f'{transformers.__version__} differs. Install 5.27, or use generate() or attn_implementation="sdpa"'
            )
        elif invariance.is_on and "sliding_attention" in continuous_batching.cache.group_layers_by_attn_type(config):
            invariance.refuse(SHIFTED_IN_RING)  # the thread that generates would only log it
        elif passes_keys_unchanged(model):
            _in_place[id(config)] = config

    setattr(keep_or_switch, _MARK, True)
    return keep_or_switch


def _allowing(ensure: Callable[..., None], implementation: str) -> Callable[..., None]:
    """Wraps the function that grants FlashAttention alone a block table, which spares the host a list of all keys."""

    @functools.wraps(ensure)
    def allow_or_ensure(config: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = config._attn_implementation == implementation and id(config) in _in_place
        if not is_ours or set(continuous_batching.cache.group_layers_by_attn_type(config)) != {"full_attention"}:
            ensure(config, *args, **kwargs)

    return allow_or_ensure


def _describing(update: Callable[..., tuple[Tensor, Tensor]], implementation: str) -> Callable[..., Any]:
    """Wraps the method that stores a layer's keys, and would then copy all of each request's out of the cache."""

    def update_and_describe(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        if self.config._attn_implementation == implementation:
            allocator = self.layer_to_allocator[layer_idx]
            if id(self.config) in _in_place and can_read_in_place(allocator, kwargs):
                kwargs[CACHED_KEYS] = append(allocator, layer_idx, key_states, value_states, kwargs)
                return key_states, value_states
            kwargs[CACHED_KEYS] = gathered_keys(allocator, kwargs)
        return update(self, key_states, value_states, layer_idx, kwargs)

    return update_and_describe
