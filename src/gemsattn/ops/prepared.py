"""The one cache of the host path: from the options and the tensors' layouts of a call to what was prepared for it.

A model makes the same call in every layer. Checking it, choosing its rule and packing its kernels' parameters depend
on nothing but this key, so they happen once, and every later call only brings its addresses.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ..core.layout import ends_in_padding
from ..runtime import tables

Tensors = Sequence[Tensor | None]
_Prepared = TypeVar("_Prepared")

# Preparing takes some tens of µs, so forgetting the oldest costs little. Each takes a few KB.
REMEMBERED = 2048
_prepared: OrderedDict[Hashable, Any] = OrderedDict()


class NoLayoutError(RuntimeError):
    """A tensor is sparse, nested or without memory."""


def forget() -> None:
    _prepared.clear()


def prepared(
    prepare: Callable[..., _Prepared], tensors: Tensors, options: Hashable, *details: Any
) -> tuple[_Prepared, list[int]]:
    """Returns `prepare(tensors, *details)`, from the cache if it can, and the addresses of the tensors.

    `options` must cover all that `prepare` reads besides the tensors' layouts. What it returns must keep no tensor.
    """
    traits: list[Any] = [prepare, tables.version, options]
    addresses = []
    try:
        for tensor in tensors:
            if tensor is None:
                traits.append(None)
                addresses.append(0)
                continue
            shape, address = tensor.shape, tensor.data_ptr()
            is_padded = shape and shape[-1] & 15 and ends_in_padding(tensor)
            traits += shape, tensor.stride(), tensor.dtype, tensor.device, address & 15, tensor.is_neg(), is_padded
            addresses.append(address)
    except RuntimeError as error:
        raise NoLayoutError(str(error)) from None
    found = _prepared.get(key := tuple(traits))
    if found is None:
        found = _prepared[key] = prepare(tensors, *details)
        if len(_prepared) > REMEMBERED:
            _prepared.popitem(last=False)
    return found, addresses
