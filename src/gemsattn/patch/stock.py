"""Running PyTorch's own kernels from inside a hook."""

import threading
from collections.abc import Callable
from typing import Any

from .state import State


class _Thread(threading.local):
    in_stock = False  # a hook has left a call to PyTorch, so the leaves that it meets on its way must do the same
    routed_under: State | None = None  # binds the leaves of a checkpoint's call that the router has passed on
    leaf_calls = 0  # that a leaf has taken or counted as fallbacks


this_thread = _Thread()


def with_stock_leaves(kernel: Callable[..., Any], keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    before, this_thread.in_stock = this_thread.in_stock, True
    try:
        return kernel(keyset, *args, **kwargs)
    finally:
        this_thread.in_stock = before
