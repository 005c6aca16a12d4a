"""Sharing the fused ops with the implementations in PyTorch's registry, such as FA3 and FA4.

Activating one registers its kernels over our hooks. We then register ours over those, and pass on to them what we
would have left to PyTorch.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch.nn import attention

from ..core.torch_compat import current_kernel, wrap_flash_impls

NAME = "gemsattn"
Slot = tuple[Any, str]  # an op and a backend key
_Kernels = Mapping[Slot, Any]  # `None` where an op has no kernel


class _Handle(NamedTuple):
    """Deactivates an implementation, whose kernels then die."""

    its_handle: Any
    hook_pytorchs: Callable[[], None]

    def remove(self) -> None:
        self.hook_pytorchs()
        self.its_handle.remove()


def _kernels(slots: Collection[Slot]) -> _Kernels:
    return {slot: current_kernel(*slot) for slot in slots}


def hook_every_implementation(slots: Collection[Slot], hook: Callable[[_Kernels], None]) -> None:
    """Has `hook` register ours over the kernels in these slots, now and whenever the registry replaces any."""
    if (active := attention.current_flash_attention_impl()) is not None:
        attention.restore_flash_attention_impl()
    hook(pytorchs := _kernels(slots))

    def activate(register: Callable[[], Any]) -> _Handle | None:
        before, handle = _kernels(slots), register()
        # A kernel prints as the place where it was registered.
        its_own = {slot: kernel for slot, kernel in _kernels(slots).items() if repr(kernel) != repr(before[slot])}
        hook(its_own)
        return None if handle is None else _Handle(handle, lambda: hook({slot: pytorchs[slot] for slot in its_own}))

    wrap_flash_impls(lambda register: functools.partial(activate, register))
    if active is not None:
        attention.activate_flash_attention_impl(active)
