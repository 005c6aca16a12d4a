"""Repeating a call's launches on other tensors, without checking, planning or describing it again.

A model makes the same call in every layer, and all that work depends only on its options and on its tensors' layouts.
A call is repeatable if its kernels touched nothing but its arguments and memory marked as `scratch`, and returned the
latter. Anything that PyTorch computed on the way, such as a copy or a seed, is neither.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import tables
from .launch import Batch, Launch, Recording, recording, run

_REMEMBERED = 1024
_PLAIN = frozenset((type(None), bool, int, float))
_TENSORS = frozenset((Tensor, torch.nn.Parameter))

_Binder = Callable[[Sequence[Tensor]], Any]  # from the arguments and the fresh scratch memory to a value


class _Replay(NamedTuple):
    scratch: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    batches: list[tuple[Batch, list[_Binder]]]
    result: _Binder


_replays: dict[Hashable, _Replay | None] = {}


def _describe(values: Sequence[Any]) -> tuple[list[Any], list[Tensor]] | None:
    """All that a call can depend on, and its tensors. `None` for what is not known to be that simple."""
    key: list[Any] = []
    tensors, addresses = [], []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key.append(value)
        elif kind in _TENSORS:
            if (value.requires_grad and torch.is_grad_enabled()) or value.is_neg():
                return None
            shape, address = value.shape, value.data_ptr()
            tensors.append(value)
            addresses.append(address)
            key.append((shape, value.stride(), value.dtype, value.device, address % 16, addresses.index(address)))
            if shape and shape[-1] % 16:  # whether the last row can be read in whole vectors
                key.append(value.untyped_storage().nbytes() - value.storage_offset() * value.itemsize)
        elif kind is tuple and all(type(item) is int for item in value):
            key.append(value)
        else:
            return None
    return key, tensors


def _binder(value: Any, tensors: Sequence[Tensor], slots: Mapping[int, int]) -> _Binder | None:
    """`None` if `value` holds no tensor. Raises `KeyError` at a tensor that has no slot."""
    kind = type(value)
    if kind in _PLAIN:
        return None
    if isinstance(value, Tensor):
        slot, dtype = slots[value.data_ptr()], value.dtype
        return itemgetter(slot) if dtype == tensors[slot].dtype else lambda given: given[slot].view(dtype)
    if isinstance(value, tuple):
        fields = list(value)
    elif isinstance(getattr(value, "base", None), Tensor):  # a descriptor
        fields = list(vars(value).values())
    else:
        return None
    holes = [(i, bind) for i, field in enumerate(fields) if (bind := _binder(field, tensors, slots))]
    for i, _ in holes:
        fields[i] = None  # or the tensors would stay alive
    is_tuple = isinstance(value, tuple)

    def fill(given: Sequence[Tensor]) -> Any:
        filled = fields.copy()
        for i, bind in holes:
            filled[i] = bind(given)
        return tuple.__new__(kind, filled) if is_tuple else kind(*filled)

    return fill if holes else None


def _as_replay(record: Recording, inputs: list[Tensor], result: Any) -> _Replay | None:
    results = result if isinstance(result, tuple) else (result,)
    if not record.batches or not all(isinstance(tensor, Tensor) for tensor in results):
        return None
    scratch = {tensor.data_ptr(): tensor for tensor in record.scratch}
    for tensor in results:  # allocated in the form in which it is returned
        source = scratch.get(tensor.data_ptr())
        if source is None or source.nbytes != tensor.nbytes:
            return None
        scratch[tensor.data_ptr()] = tensor
    tensors = [*inputs, *scratch.values()]
    slots = {tensor.data_ptr(): slot for slot, tensor in enumerate(tensors)}
    batches = []
    try:
        for name, binaries, launches, device in record.batches:
            busy = [i for i, launch in enumerate(launches) if launch.programs]
            binders: list[Any] = [_binder(launches[i].args, tensors, slots) for i in busy]
            blanks = [launches[i]._replace(args=()) for i in busy]
            batches.append((Batch(name, binaries and [binaries[i] for i in busy], blanks, device), binders))
    except KeyError:
        return None
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in scratch.values()]
    return _Replay(layouts, batches, _binder(result, tensors, slots))  # type: ignore[arg-type]


def repeat(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
    """`function(*args, **kwargs)`, which returns a tensor or a tuple of them, and has no effect but its launches."""
    described = _describe((*args, *kwargs.values()) if kwargs else args)
    if described is None:
        return function(*args, **kwargs or {})
    traits, tensors = described
    key = (function, tables.overriding(), tuple(kwargs or ()), *traits)
    replay = _replays.get(key)
    if replay is not None:
        where = tensors[0].device
        for shape, strides, dtype in replay.scratch:
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=where))
        for (name, binaries, blanks, device), binders in replay.batches:
            launches = [Launch(k, n, bind(tensors), o) for (k, n, _, o), bind in zip(blanks, binders, strict=False)]
            run(Batch(name, binaries, launches, device), where)
        return replay.result(tensors)
    if key in _replays:
        return function(*args, **kwargs or {})
    with recording() as record:
        result = function(*args, **kwargs or {})
    if len(_replays) >= _REMEMBERED:
        _replays.clear()
    _replays[key] = _as_replay(record, tensors, result)
    return result
