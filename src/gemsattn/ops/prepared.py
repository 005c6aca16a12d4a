"""The one cache of the host path: from the options and the tensors' layouts of a call to what was prepared for it.

A model makes the same call in every layer. Checking it, choosing its rule and packing its kernels' parameters depend
on nothing but this key, so they happen once, and every later call only brings its addresses.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ..core import invariance
from ..core.layout import VECTOR, ends_in_padding
from ..core.torch_compat import layout_guard
from ..runtime import tables

Tensors = Sequence[Tensor | None]
_Prepared = TypeVar("_Prepared")

# Preparing takes some tens of µs, so forgetting the oldest costs little. Each takes a few KB.
REMEMBERED = 2048
_prepared: OrderedDict[Hashable, Any] = OrderedDict()
# A shortcut to it: by the tensors' sizes alone, what was last found, and a check of all else about their layouts.
_recent: dict[Hashable, tuple[Callable[..., bool], Any]] = {}


class NoLayoutError(RuntimeError):
    """A tensor is sparse, nested or without memory."""


def forget() -> None:
    """Empties the cache."""
    _prepared.clear()
    _recent.clear()


def _layouts(tensors: Sequence[Tensor]) -> tuple[list[Any], bool]:
    """Returns the traits of the layouts, and whether any depends on how a storage ends, which `_recent` cannot see."""
    traits: list[Any] = []
    has_padding = False
    for tensor in tensors:
        shape, misalignment = tensor.shape, tensor.data_ptr() % VECTOR
        if is_padded := shape and shape[-1] % VECTOR and ends_in_padding(tensor):
            has_padding = True
        traits += shape, tensor.stride(), tensor.dtype, tensor.device, misalignment, tensor.is_neg(), is_padded
        traits.append(tensor.is_inference())
    return traits, has_padding


def prepared(
    prepare: Callable[..., _Prepared], tensors: Tensors, options: Hashable, *details: Any
) -> tuple[_Prepared, list[int]]:
    """Returns `prepare(tensors, *details)`, from the cache if it can, and the addresses of the tensors.

    `options` must cover all that `prepare` reads besides the tensors' layouts. What it returns must keep no tensor.
    """
    sizes: list[Any] = [prepare, tables.version, is_invariant := invariance.is_on, options]
    addresses, distinct, last, last_address = [], [], None, -1
    try:
        for tensor in tensors:
            if tensor is None:
                sizes.append(None)
                addresses.append(0)
                continue
            addresses.append(address := tensor.data_ptr())
            if tensor is last:
                sizes.append(-1)
            else:
                # Two neighbours at one address have another key: see `PassBuilder.start_together`.
                sizes.append(tensor.numel() if address != last_address else -2 - tensor.numel())
                distinct.append(last := tensor)
                last_address = address
        is_aligned, recent = math.gcd(VECTOR, *addresses) == VECTOR, _recent.get(key := tuple(sizes))
        if recent is not None and is_aligned and recent[0](*distinct):
            return recent[1], addresses
        traits, has_padding = _layouts(distinct)
    except RuntimeError as error:
        raise NoLayoutError(str(error)) from None
    found = _prepared.get(whole_key := (*sizes, *traits))
    if found is None:
        found = prepare(tensors, *details)
        if invariance.is_on != is_invariant:  # another thread has switched it meanwhile
            return found, addresses
        _prepared[whole_key] = found
        if len(_prepared) > REMEMBERED:
            _prepared.popitem(last=False)
    if is_aligned and not has_padding:
        if len(_recent) >= REMEMBERED:
            _recent.clear()
        _recent[key] = layout_guard(distinct), found
    return found, addresses
