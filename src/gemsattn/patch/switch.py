"""`enable()`, `disable()` and `batch_invariant()`, and the one-time registration behind them."""

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.attention import register_flash_attention_impl

from ..core import invariance
from ..core.checkpoints import leave_running_checkpoint_unbound
from ..core.torch_compat import allow_later_overrides, cudnn_op, current_kernel, forget_dispatch, varlen_op
from ..ops import prepared
from ..ops.devices import NO_TRITON, has_triton
from ..runtime import tables
from ..runtime.compile import forget_failures
from ..runtime.device import interpreting
from . import state
from .adapters import CPU_OPS, GPU_OPS, sdpa
from .aten_overrides import backward_kernel, forward_kernel, stock_kernel
from .cudnn import cudnn_kernel
from .flash_registry import NAME, Slot, hook_every_implementation
from .flex_override import hook_flex_attention
from .multi_head import MULTI_HEAD, multi_head_kernel
from .sdpa_override import SDPA, sdpa_override_kernel, vmap_kernel
from .state import State
from .varlen_backend import hook_backend_choice
from .varlen_override import varlen_kernel

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []
_numbers = itertools.count(1)


def _backend_keys() -> tuple[str, ...]:
    return ("CUDA", "CPU") if interpreting() else ("CUDA",)


def _override(kernels: Mapping[Slot, Callable[..., Any]]) -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (op, key), kernel in kernels.items():
            library.impl(op, kernel, key, with_keyset=True, allow_override=True)
    allow_later_overrides(library)


def _hook_fused_ops() -> None:
    fused_ops = [(op, "CUDA") for op in GPU_OPS]
    if interpreting():
        # The GPU's ops go on the CPU too, where their adapters can be tested.
        fused_ops += [(op, "CPU") for op in (*CPU_OPS, *GPU_OPS)]
    hooks: dict[Slot, Callable[[Any], Any]] = {}  # each still needs the stock kernel
    for op, key in fused_ops:
        forward, backward = (getattr(torch.ops.aten, name).default for name in (op.forward_op, op.backward_op))
        hooks[forward, key] = functools.partial(forward_kernel, forward, op.forward)
        hooks[backward, key] = functools.partial(backward_kernel, backward, op.backward)
    hook_every_implementation(hooks, lambda stock: _override({slot: hooks[slot](stock[slot]) for slot in stock}))


def _hook_aten() -> None:
    _hook_fused_ops()
    kernels: dict[Slot, Callable[..., Any]] = {}
    # Strided nested tensors stay with PyTorch, and the SDPA override counts them.
    # PyTorch's kernels for them would bring them to an ATen override.
    for fused in (sdpa.FLASH, sdpa.EFFICIENT):
        op, nested = getattr(torch.ops.aten, fused.forward_op).default, "NestedTensorCUDA"
        kernels[op, nested] = stock_kernel(op, current_kernel(op, nested))
    for key in _backend_keys():
        if (native := current_kernel(MULTI_HEAD, key)) is not None:  # a build for the CPU has none for CUDA
            kernels[MULTI_HEAD, key] = multi_head_kernel(native)
        slot = cudnn_op(), f"Autograd{key}"
        kernels[slot] = cudnn_kernel(torch.library.get_kernel(*slot))
    # A kernel at a backend key would stop tracers from decomposing SDPA, so the composite itself is replaced.
    # `get_kernel` refuses alias keys, but the Meta slot resolves to the composite.
    kernels[SDPA, "CompositeImplicitAutograd"] = sdpa_override_kernel(torch.library.get_kernel(SDPA, "Meta"))
    kernels[SDPA, "FuncTorchVmapMode"] = vmap_kernel(torch.library.get_kernel(SDPA, "FuncTorchVmapMode"))
    _override(kernels)
    forget_dispatch(SDPA)


def _hook_varlen_attn() -> None:
    op = varlen_op()
    _libraries.append(library := torch.library.Library(op.namespace, "IMPL"))
    for key in _backend_keys():
        kernel = varlen_kernel(op, torch.library.get_kernel(op, f"Autograd{key}"))
        library.impl(op, kernel, f"Autograd{key}", with_keyset=True, allow_override=True)
        hook_backend_choice(library, key)
    forget_dispatch(op)


@functools.cache
def _hook_once() -> None:
    """Registers the hooks for good: removing one crashes any thread that is inside it."""
    _hook_aten()
    _hook_varlen_attn()
    hook_flex_attention()
    leave_running_checkpoint_unbound()


class _Request(NamedTuple):
    on: bool = False
    strict: bool = False
    number: int = 0  # in the order of the calls


class _Setting:
    """Holds what the latest call asked for: of `enable()` and `disable()`, or of `batch_invariant()`."""

    def __init__(self) -> None:
        self.request = _Request()
        self.scopes: weakref.WeakKeyDictionary[Scope, None] = weakref.WeakKeyDictionary()  # open ones, oldest first


_hooks, _invariance = _Setting(), _Setting()


def _publish() -> None:
    """Sets the switches that calls read. Of `batch_invariant()` and `disable()`, the later one decides on the hooks."""
    hooks, invariant = _hooks.request, _invariance.request
    enabled = hooks.on or (invariant.on and invariant.number > hooks.number)
    invariance.switch(invariant.on)
    state.current = State(True, hooks.strict or invariant.on, invariant.on) if enabled else State()


class Scope:
    """Restores, at the end of a `with` block, the state from before the call that returned it.

    Blocks in several threads may overlap without nesting. The last one to end restores the state from before the first.
    """

    def __init__(self, setting: _Setting) -> None:
        self._setting, self._before = setting, setting.request
        self._thread, self._is_entered = threading.get_ident(), False
        setting.scopes[self] = None

    def __enter__(self) -> None:
        if self._is_entered:  # the call has switched, not the block, so a second block would switch nothing
            raise RuntimeError("call enable(), disable() or batch_invariant() anew for each `with` block")
        self._is_entered = True

    def __exit__(self, *_: object) -> None:
        with _lock:
            scopes = list(self._setting.scopes)
            later = scopes[scopes.index(self) + 1 :] if self in scopes else []
            self._setting.scopes.pop(self, None)
            # Another thread may be between its call and its block.
            if heir := next((each for each in later if each._is_entered or each._thread != self._thread), None):
                heir._before = self._before
            else:
                self._setting.request = self._before
                _publish()

    def __repr__(self) -> str:
        suffix = " and batch-invariant" if _invariance.request.on else ""
        return f"<gemsattn is {'enabled' if is_enabled() else 'disabled'}{suffix}>"


def _switch(setting: _Setting, on: bool, strict: bool = False) -> Scope:
    if on:
        if not has_triton():
            raise NO_TRITON.error(NO_TRITON.message)
        tables.refresh()
        if forget_failures():
            prepared.forget()
    with _lock:
        if on:
            _hook_once()
        scope = Scope(setting)
        setting.request = _Request(on, strict, next(_numbers))
        _publish()
        return scope


def enable(*, strict: bool = False) -> Scope:
    """Runs PyTorch's `scaled_dot_product_attention`, `varlen_attn` and `flex_attention` on our kernels, in all threads.

    It also works in `with`.

    A call that they cannot run goes to PyTorch and is counted in `stats()`. With `strict` it raises
    `NotImplementedError` instead, and nothing is handed back for speed: neither by a table's rule, nor on a GPU that
    `gemsattn tune` has yet to measure.

    It reads the user's tile tables if they have changed. A broken one raises `ValueError`, and the switch stays.
    """
    return _switch(_hooks, True, bool(strict))


def disable() -> Scope:
    """Leaves every new call to PyTorch. A backward still follows its forward. Also works in `with`."""
    return _switch(_hooks, False)


def batch_invariant(on: bool = True) -> Scope:
    """Gives a token's output and log-sum-exp the same bits in any batch, in all threads. It also works in `with`.

    They then depend neither on the packing, the paging or the chunking of a prompt, nor on whether the call is a
    training forward, a prefill or a decoding step. A call that cannot keep this promise raises `NotImplementedError`.

    PyTorch's kernels make no such promise, so its attention functions run as under `enable(strict=True)`, until this is
    switched off or `disable()` is called.
    """
    return _switch(_invariance, bool(on))


def is_enabled() -> bool:
    return state.current.enabled


class _Activation:
    """Lets PyTorch's registry switch us on and back."""

    def __init__(self) -> None:
        self._scope = enable()

    def remove(self) -> None:
        self._scope.__exit__()


register_flash_attention_impl(NAME, register_fn=_Activation)
