"""The hook on the op behind `varlen_attn`.

PyTorch writes that op and its autograd in Python, which take longer than most kernels. This runs a plain eager call
past them. Any other goes on, and meets us again at the leaf `_flash_attention_forward`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.torch_compat import hide_from_dynamo, is_plain_fused_call
from ..ops.binding import binding_of
from ..ops.eager import PreparedCall, Request, gradient_key, prepare_call
from ..ops.plan import NoPlanError
from ..ops.prepared import Tensors, prepared
from ..ops.validation import is_checking
from . import state
from .adapters.calls import NAMES
from .adapters.varlen import FLASH
from .counters import handled
from .leaf_passes import leaf_objections

_TENSORS = ("q", "k", "v", "query_offsets", "key_offsets")
_ARGUMENTS = 10  # later versions of PyTorch add more, which the dispatcher drops while they have their defaults


def _prepare(tensors: Tensors, options: Sequence[Any], window: Sequence[int], strict: bool) -> PreparedCall | bool:
    max_q, max_k, is_causal, scale = options
    if len(window) != 2:
        return False
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    call = FLASH.forward(*tensors, max_q, max_k, 0.0, is_causal, False, scale=scale, **sides)
    if any(tensor is None for tensor in tensors) or leaf_objections(call):
        return False
    request = Request(call.params, NAMES, returns_lse=True, ignores_dlse=True)
    try:
        return prepare_call(tensors, binding_of(_TENSORS, tensors, tokens_first=True), request, not strict)
    except NoPlanError:
        return False


def varlen_kernel(stock: Any) -> Callable[..., Any]:
    pass_on = stock.call_boxed

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        enabled, strict = state.current
        if enabled and len(args) == _ARGUMENTS and not kwargs and is_plain_fused_call(keyset) and not is_checking():
            tensors, options, window = args[:5], args[5:9], tuple(args[9])
            key = options, window, strict, gradient_key(tensors)
            call, addresses = prepared(_prepare, tensors, key, options, window, strict)
            if not isinstance(call, bool):
                out, lse = call(tensors, addresses)
                handled.count += 1
                return out, lse, lse.new_zeros(2, dtype=torch.uint64)  # the random state, which is always 0
        return pass_on(keyset, *args, **kwargs)

    return kernel
