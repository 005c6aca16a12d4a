"""Running PyTorch's own kernels from inside a hook."""

import threading
from collections.abc import Callable
from typing import Any

from .state import State


class _Thread(threading.local):
    in_stock = False  # a hook has left a call to PyTorch, so the ATen overrides on its way must do the same
    first_run_state: State | None = None  # for the ATen overrides, in a checkpoint's call that SDPA has passed on
    aten_calls = 0  # that an ATen override has taken or counted as fallbacks


this_thread = _Thread()


def with_stock_ops(kernel: Callable[..., Any], keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a kernel of PyTorch's, during which the ATen overrides pass every call on."""
    before, this_thread.in_stock = this_thread.in_stock, True
    try:
        return kernel(keyset, *args, **kwargs)
    finally:
        this_thread.in_stock = before
