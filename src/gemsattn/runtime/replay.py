"""Repeating a call's launches on other tensors, without checking, planning or describing it again.

A model makes the same call in every layer, and all that work depends only on its options and on its tensors' layouts.
A call is repeatable if its kernels touched nothing but its arguments and memory marked as `scratch`, and it returned
the latter. Anything that PyTorch computed on the way, such as a copy or a seed, is neither.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from . import tables
from .launch import Batch, Recording, recording, run_with

_REMEMBERED = 1024
_PLAIN = frozenset((type(None), bool, int, float, str))
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
# PyTorch's quick test for autocast, which keeps direct calls from being replayed, overlooks these device types.
_HIDDEN_AUTOCAST = ("maia", "mps", "mtia")


class _NotRepeatableError(Exception):
    pass


class _Replay:
    """A pool of values starts with the tensors and their addresses. Each step builds one more from earlier ones."""

    def __init__(self, record: Recording, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._direct = record.batches[0].device.launches_directly
        fresh = {(tensor.data_ptr(), tensor.nbytes): tensor for tensor in record.scratch}
        for result in results:  # allocated in the form in which it is returned
            if fresh.pop((result.data_ptr(), result.nbytes), None) is None:
                raise _NotRepeatableError
        unwanted = {tensor.data_ptr() for tensor in record.optional if self._direct}
        allocated = [*results, *(tensor for (address, _), tensor in fresh.items() if address not in unwanted)]
        tensors = [*inputs, *allocated]
        self._layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in allocated]
        self._slots = {tensor.data_ptr(): (slot, tensor.dtype) for slot, tensor in enumerate(tensors)}
        self._nulls, self._first_address = unwanted - self._slots.keys(), len(tensors)
        self._pool: list[Any] = [None] * (2 * len(tensors))
        self._steps: list[tuple[int, Callable[[list[Any]], Any]]] = []
        self._batches = [self._without_tensors(batch) for batch in record.batches]

    def _constant(self, value: Any) -> int:
        self._pool.append(value)
        return len(self._pool) - 1

    def _step(self, build: Callable[[list[Any]], Any]) -> int:
        self._steps.append((self._constant(None), build))
        return len(self._pool) - 1

    def _slot(self, tensor: Tensor) -> tuple[int, torch.dtype]:
        if tensor.data_ptr() not in self._slots:
            raise _NotRepeatableError
        return self._slots[tensor.data_ptr()]

    def _place_pointer(self, tensor: Tensor) -> int:
        """An address spares a direct launch a call to the driver. The interpreter and other back ends get tensors."""
        if tensor.data_ptr() in self._nulls:
            return self._constant(0)
        (slot, dtype), viewed_as = self._slot(tensor), tensor.dtype
        if self._direct:
            return self._first_address + slot
        return slot if dtype == viewed_as else self._step(lambda pool: pool[slot].view(viewed_as))

    def _place(self, value: Any) -> int | None:
        """Where in the pool a kernel's argument will be; `None` if it holds no tensor."""
        kind = type(value)
        if isinstance(value, Tensor):
            return self._place_pointer(value)
        if isinstance(value, tuple):
            places = [None if type(field) in _PLAIN else self._place(field) for field in value]
            if places.count(None) == len(places):
                return None
            pick = itemgetter(*(self._constant(f) if at is None else at for f, at in zip(value, places, strict=True)))
            if len(value) == 1:
                return self._step(lambda pool: tuple.__new__(kind, (pick(pool),)))
            return self._step(pick if self._direct else lambda pool: tuple.__new__(kind, pick(pool)))
        if isinstance(getattr(value, "base", None), Tensor):
            base, *rest = vars(value).values()  # of a descriptor
            slot, _ = self._slot(base)
            return self._step(lambda pool: kind(pool[slot], *rest))
        return None

    def _without_tensors(self, batch: Batch) -> tuple[Batch, list[Any]]:
        busy = [i for i, launch in enumerate(batch.launches) if launch.programs]
        binaries = batch.binaries and [batch.binaries[i] for i in busy]
        blanks = [batch.launches[i]._replace(args=()) for i in busy]
        return Batch(batch.name, binaries, blanks, batch.device), [self._place(batch.launches[i].args) for i in busy]

    def run(self, tensors: list[Tensor], addresses: list[int]) -> None:
        """Appends the results to `tensors`, and then the other scratch memory."""
        where = tensors[0].device
        for shape, strides, dtype in self._layouts:
            tensors.append(fresh := torch.empty_strided(shape, strides, dtype=dtype, device=where))
            addresses.append(fresh.data_ptr())
        pool = self._pool.copy()
        pool[: 2 * self._first_address] = tensors + addresses
        for place, build in self._steps:
            pool[place] = build(pool)
        for batch, places in self._batches:
            run_with(batch, map(pool.__getitem__, places), where)


# With the number of results, or 0 for a tensor that is no tuple. `None` marks a call that is not repeatable.
_replays: dict[Hashable, tuple[_Replay, int] | None] = {}


def forget() -> None:
    _replays.clear()


def _describe(values: Sequence[Any], traits: list[Any], tensors: list[Tensor], addresses: list[int]) -> bool:
    """Collects all that a call can depend on. False for what is not known to be that simple."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            traits.append(value)
        elif kind in _TENSORS:
            if (value.requires_grad and torch.is_grad_enabled()) or value.is_neg():
                return False
            try:
                shape, strides, address = value.shape, value.stride(), value.data_ptr()
            except RuntimeError:  # sparse, nested, or without memory
                return False
            if not shape:  # it may stand for a number, which the host reads
                return False
            tensors.append(value)
            addresses.append(address)
            traits.append((shape, strides, value.dtype, value.device, address % 16, addresses.index(address)))
            if shape[-1] % 16:  # whether the last row can be read in whole vectors
                traits.append(value.untyped_storage().nbytes() - value.storage_offset() * value.itemsize)
        elif isinstance(value, (tuple, list)):
            traits.append((len(value),))
            if not _describe(value, traits, tensors, addresses):
                return False
        else:
            return False
    return True


def _record(key: Hashable, call: Callable[[], Any], inputs: list[Tensor]) -> Any:
    with recording() as record:
        result = call()
    if len(_replays) >= _REMEMBERED:
        forget()
    _replays[key] = None
    if record.batches and inputs[0].device.type not in _HIDDEN_AUTOCAST:
        results, count = (result, len(result)) if isinstance(result, tuple) else ((result,), 0)
        with contextlib.suppress(_NotRepeatableError):
            _replays[key] = _Replay(record, inputs, results), count
    return result


def repeat(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function whose only effect is its launches. If it has any, it returns a tensor or a tuple of them."""
    traits: list[Any] = [function, tables.overriding(), *kwargs]
    tensors: list[Tensor] = []
    addresses: list[int] = []
    if _describe((*args, *kwargs.values()) if kwargs else args, traits, tensors, addresses):
        key = tuple(traits)
        if (found := _replays.get(key)) is not None:
            (replay, count), first = found, len(tensors)
            replay.run(tensors, addresses)
            return tuple(tensors[first : first + count]) if count else tensors[first]
        if key not in _replays:
            return _record(key, functools.partial(function, *args, **kwargs), tensors)
    return function(*args, **kwargs)
