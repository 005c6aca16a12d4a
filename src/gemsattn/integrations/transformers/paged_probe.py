"""Runs two tokens through a model, to see what its layers do between the paged cache and attention.

What cannot run is so refused in the caller's thread. The thread that generates would only log it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from .paged_cache import CACHED_KEYS


class _Layer:
    """Takes the place of `CachedKeys`, and notes whether attention gets the tensors that the cache returned."""

    def __init__(self, index: int, key: Tensor, value: Tensor) -> None:
        self.index, self.stored = index, (key.transpose(1, 2), value.transpose(1, 2))
        self.is_unchanged: list[bool] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> Tensor:
        self.is_unchanged.append(_view_of(k) == _view_of(self.stored[0]) and _view_of(v) == _view_of(self.stored[1]))
        return q.new_zeros(*q.shape[:3], v.shape[3])


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


@torch.no_grad()
def passes_keys_unchanged(model: Any) -> bool:
    """Says whether the layers, in their order, hand attention the keys and values that they store.

    Latent attention, for one, stores something else. Raises if a layer does not call our attention at all.
    """
    layers: list[_Layer] = []

    def update(key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any = None) -> tuple[Tensor, Tensor]:
        layers.append(_Layer(layer_idx, key_states, value_states))
        if kwargs is not None:
            kwargs[CACHED_KEYS] = layers[-1]
        return key_states, value_states

    # Models make no masks for a cache of this class.
    cache = object.__new__(continuous_batching.PagedAttentionCache)
    cache.update = update
    positions = torch.arange(2, device=model.device)[None]
    model.eval()(input_ids=positions, position_ids=positions, cache=cache, read_index=[], use_cache=False)
    if not layers or not all(layer.is_unchanged for layer in layers):
        raise NotImplementedError(
            f"gemsattn cannot run continuous batching on {model.config.model_type}: it has attention code of its own, "
            "or does not use the paged cache. Use generate()"
        )
    is_in_order = [layer.index for layer in layers] == list(range(len(layers)))
    return is_in_order and all(all(layer.is_unchanged) for layer in layers)
