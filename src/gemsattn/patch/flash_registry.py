"""Sharing the fused ops with the implementations in PyTorch's registry, such as FA3 and FA4."""

from collections.abc import Sequence
from typing import Any

from torch.nn import attention

from ..core.torch_compat import active_flash_impl, current_kernel

NAME = "gemsattn"


class _WhileActive:
    """An implementation's kernel dies when that is deactivated, and PyTorch's own takes its place."""

    def __init__(self, its_kernel: Any, pytorchs: Any) -> None:
        self._activation, self._its_kernel, self._pytorchs = active_flash_impl(), its_kernel, pytorchs

    def call_boxed(self, *args: Any, **kwargs: Any) -> Any:
        kernel = self._its_kernel if active_flash_impl() is self._activation else self._pytorchs
        return kernel.call_boxed(*args, **kwargs)


def stock_kernels(slots: Sequence[tuple[Any, str]]) -> dict[tuple[Any, str], Any]:
    """Returns what each op runs at a backend key without our hooks, or `None` if it has no kernel there."""
    if (name := attention.current_flash_attention_impl()) is None:
        return {slot: current_kernel(*slot) for slot in slots}
    attention.restore_flash_attention_impl()
    pytorchs = stock_kernels(slots)
    attention.activate_flash_attention_impl(name)
    return {slot: own and _WhileActive(current_kernel(*slot), own) for slot, own in pytorchs.items()}
