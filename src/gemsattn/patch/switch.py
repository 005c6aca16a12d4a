"""`enable()` and `disable()`, and the one-time registration behind them."""

import threading
import warnings

import torch

from ..ops.internals import current_kernel, forget_dispatch
from ..runtime.device import interpreting
from . import state
from .adapters import CPU_LEAVES, GPU_LEAVES
from .leaves import backward_kernel, forward_kernel
from .router import SDPA, router_kernel
from .state import State

_lock = threading.Lock()
_library: torch.library.Library | None = None


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    leaves = [(leaf, "CUDA") for leaf in GPU_LEAVES]
    if interpreting():
        # The GPU's ops go on the CPU too, where their adapters can be tested.
        leaves += [(leaf, "CPU") for leaf in (*CPU_LEAVES, *GPU_LEAVES)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for leaf, key in leaves:
            for name, adapter, wrap in (
                (leaf.name, leaf.forward, forward_kernel),
                (f"{leaf.name}_backward", leaf.backward, backward_kernel),
            ):
                op = getattr(torch.ops.aten, name).default
                kernel = wrap(op, adapter, current_kernel(op, key))
                library.impl(op, kernel, key, with_keyset=True, allow_override=True)
        # A kernel at a backend key would stop tracers from decomposing SDPA, so the composite itself is replaced.
        # `get_kernel` refuses alias keys, but the Meta slot resolves to the composite.
        router = router_kernel(torch.library.get_kernel(SDPA, "Meta"))
        library.impl(SDPA, router, "CompositeImplicitAutograd", with_keyset=True, allow_override=True)
    forget_dispatch(SDPA)
    return library


class Scope:
    """Use it in `with` to restore the state from before the call that returned it."""

    def __init__(self, before: State) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        state.current = self._before

    def __repr__(self) -> str:
        return f"<gemsattn is {'enabled' if is_enabled() else 'disabled'}>"


def _switch(new: State) -> Scope:
    global _library
    with _lock:
        # The hooks stay for good: removing one crashes any thread that is inside it.
        if new.enabled and _library is None:
            _library = _register()
        before, state.current = state.current, new
    return Scope(before)


def enable(*, strict: bool = False) -> Scope:
    """Run PyTorch's `scaled_dot_product_attention` on our kernels, in every thread. Also works in `with`.

    A call that they cannot run goes to PyTorch and is counted in `stats()`. With `strict` it raises
    `NotImplementedError` instead, and the tables' hand-back rules are ignored.
    """
    return _switch(State(enabled=True, strict=bool(strict)))


def disable() -> Scope:
    """Leave every new call to PyTorch. A backward still follows its forward. Also works in `with`."""
    return _switch(State())


def is_enabled() -> bool:
    return state.current.enabled
