"""Gives the towers that attend within windows, images or stretches of sound one packed call a layer.

Their attention takes `cu_seqlens`, and loops over the pieces unless FlashAttention was requested. It is handed one
piece that holds all tokens, and the true boundaries pass through its keywords to our attention function.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.utils.import_utils import is_tracing

WINDOWS = "gemsattn_windows"
_MARK = "is_packed_by_gemsattn"

# A tower hands the same boundaries to all its layers, so they share one read from the device. Each entry holds the
# longest window and the layers that have used it.
_longest_windows = WeakTensorKeyDictionary()


def pack_windows_in(module: ModuleType, implementation: str) -> None:
    """Wraps `forward` in each attention class of the module that loops over windows, once."""
    for layer in vars(module).values():
        forward = vars(layer).get("forward") if inspect.isclass(layer) else None
        if inspect.isfunction(forward) and not hasattr(forward, _MARK) and _loops_over_windows(forward):
            layer.forward = _packing(forward, implementation)


def _loops_over_windows(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters
    names = inspect.unwrap(forward).__code__.co_names
    return {"hidden_states", "cu_seqlens", "kwargs"} <= parameters.keys() and "is_flash_attention_requested" in names


def _packing(forward: Callable[..., Any], implementation: str) -> Callable[..., Any]:
    names = tuple(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def packed_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if self.config._attn_implementation != implementation or not _can_pack(arguments):
            return forward(self, *args, **kwargs)
        starts = arguments["cu_seqlens"]
        longest = arguments.get("max_seqlen")
        if longest is None:
            longest = _longest(starts, self)
        windows = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
        # The layer reads these on the host.
        whole = torch.tensor([0, arguments["hidden_states"].shape[-2]], device="cpu")
        return forward(self, **arguments | {"cu_seqlens": whole, WINDOWS: windows})

    setattr(packed_forward, _MARK, True)
    return packed_forward


def _can_pack(arguments: dict[str, Any]) -> bool:
    """Says whether the tokens form one row. The loop would cut each of several rows, and mask each piece alike."""
    has_one_row = all(size == 1 for size in arguments["hidden_states"].shape[:-2])
    return has_one_row and arguments.get("cu_seqlens") is not None and arguments.get("attention_mask") is None


def _longest(starts: Tensor, layer: torch.nn.Module) -> int | None:
    """Returns the length of the longest window, or None where a trace forbids reading it."""
    if is_tracing(starts):
        return None
    # A layer that comes again begins another pass, for which the caller may have refilled the same tensor.
    if starts not in _longest_windows or id(layer) in _longest_windows[starts][1]:
        _longest_windows[starts] = int(starts.diff().max()), set()
    longest: int
    longest, layers = _longest_windows[starts]
    layers.add(id(layer))
    return longest
