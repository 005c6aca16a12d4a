"""The process-wide switch of `gemsattn.batch_invariant`. Every prepared call is keyed by it.

A checkpoint must recompute a call under the switch of its first run, without moving it for other threads. While one
does, the module has no attribute `is_on`, and `__getattr__` answers for each thread. So other calls pay nothing for it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .torch_compat import in_backward

_Result = TypeVar("_Result")

is_on = False
_process_wide = False
_pins: dict[int, list[bool]] = {}  # by thread, the innermost last
_lock = threading.Lock()


def _of_this_thread() -> bool:
    pins = _pins.get(threading.get_ident())
    return pins[-1] if pins else _process_wide


def __getattr__(name: str) -> bool:
    if name != "is_on":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _of_this_thread()


def _publish() -> None:
    if _pins:
        globals().pop("is_on", None)
    else:
        globals()["is_on"] = _process_wide


def switch(on: bool) -> None:
    global _process_wide
    with _lock:
        _process_wide = on
        _publish()


def _call_pinned(on: bool, function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    thread = threading.get_ident()
    with _lock:
        _pins.setdefault(thread, []).append(on)
        _publish()
    try:
        return function(*args, **kwargs)
    finally:
        with _lock:
            _pins[thread].pop()
            if not _pins[thread]:
                del _pins[thread]
            _publish()


def pinned(on: bool, function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Returns a function during which `is_on` has this value in the calling thread."""
    return function if on == _of_this_thread() else functools.partial(_call_pinned, on, function)


def refuse(reason: str) -> None:
    """Raises for a call that cannot keep the promise. A checkpoint may still repeat one that ran without it."""
    if torch.compiler.is_compiling() or not in_backward():
        raise NotImplementedError(f"gemsattn.batch_invariant is on, and {reason}")
