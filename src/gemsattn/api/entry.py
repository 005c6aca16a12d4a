"""The short way through an entry point: a call that comes again on the same layouts is not translated again."""

import marshal
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core.torch_compat import (
    has_autocast,
    has_saved_tensor_hooks,
    hide_from_dynamo,
    in_forward_ad,
    is_observed,
    may_autocast,
)
from ..ops.binding import Binding
from ..ops.eager import PreparedCall, Request, gradient_key, prepare_call
from ..ops.flat_mods import mod_names
from ..ops.prepared import NoLayoutError, Tensors, prepared
from ..ops.validation import is_checking

_WITHOUT_REFERENCES = 2  # the version of `marshal` whose bytes depend on nothing but the values


def _no_result(_tensors: Tensors, _addresses: list[int]) -> None:
    return None


class EntryPoint:
    """Runs an entry point's plain eager calls, and translates and plans each only once for its layouts and options.

    `translate` takes the tensors and then the options. It raises if they are wrong, and returns a `Request`, or `None`
    if its results would not be in the caller's layout. `slots` says which of the tensors each of the request's is made
    from. Those of a `score_mod`, a `mask_mod` and a `BlockMask` follow all others.
    """

    def __init__(
        self, translate: Callable[..., Request | None], slots: Mapping[str, int], tokens_first: bool = True
    ) -> None:
        self.translate, self._slots, self._tokens_first = translate, slots, tokens_first
        self._lengths = [
            slots[name] for name in ("key_offsets", "used", "leftpad", "block_table", "batch_index") if name in slots
        ]

    def _binding(self, tensors: Tensors, request: Request) -> Binding | None:
        """Finds the slots of the request's tensors.

        Returns `None` if translating has computed, cut or expanded a tensor, which every call must then do.
        """
        slots, first = {}, max(self._slots.values()) + 1
        known = {**self._slots, **dict(zip(mod_names(len(tensors)), range(first, len(tensors)), strict=False))}
        for name, view in request.tensors().items():
            source = tensors[slot := known[name]]
            assert source is not None
            is_whole = view.data_ptr() == source.data_ptr() and view.numel() == source.numel() > 0
            if view is not source and not is_whole:
                return None
            slots[name] = slot
        return Binding(slots, self._tokens_first)

    def _prepare(self, tensors: Tensors, options: tuple[Any, ...]) -> PreparedCall:
        request = self.translate(*tensors, *options)
        if request is None or (binding := self._binding(tensors, request)) is None:
            return _no_result
        return prepare_call(tensors, binding, request)

    @hide_from_dynamo
    def _attend(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        if (q := tensors[0]) is None or in_forward_ad() or has_saved_tensor_hooks():
            return None
        for slot in self._lengths:
            if tensors[slot] is not None:
                if is_checking():
                    return None
                break
        try:
            # Unlike a tuple, this tells 1 from 1.0, takes lists, and refuses a tensor, whose value may change.
            option_bytes = marshal.dumps(options, _WITHOUT_REFERENCES)
        except ValueError:
            return None
        casts_to = may_autocast(q) and _autocast_dtype(q.device.type)
        try:
            call, addresses = prepared(self._prepare, tensors, (option_bytes, gradient_key(tensors), casts_to), options)
        except NoLayoutError:
            return None
        return call(tensors, addresses)

    def attend(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        """Runs a plain eager call. For any other it returns `None`, and the caller translates it."""
        return None if is_observed(*tensors) else self._attend(tensors, options)


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = has_autocast(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def slots_of(*names: str) -> dict[str, int]:
    """Numbers the tensors of an entry point. One that plays several parts lists their names, separated by spaces."""
    return {name: slot for slot, parts in enumerate(names) for name in parts.split()}
