"""The hook on the op behind `varlen_attn`.

PyTorch writes that op and its autograd in Python, which take longer than most kernels. This runs a plain eager call
past them. Any other goes on, and meets us again at the ATen override of `_flash_attention_forward`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.torch_compat import hide_from_dynamo, is_plain_fused_call, schema_defaults
from ..ops.binding import binding_of
from ..ops.eager import PreparedCall, Request, gradient_key, prepare_call
from ..ops.plan import NoPlanError
from ..ops.prepared import Tensors, prepared
from ..ops.validation import is_checking
from . import state
from .adapters.calls import NAMES
from .adapters.varlen import call_of_varlen_attn
from .aten_passes import aten_reasons
from .counters import handled

_TENSORS = ("q", "k", "v", "query_offsets", "key_offsets")
_WINDOW = 9  # its place among the arguments; later versions of PyTorch add more after it


def _prepare(tensors: Tensors, names: Sequence[str], args: Sequence[Any], strict: bool) -> PreparedCall | bool:
    given = dict(zip(names, args, strict=False))
    call = call_of_varlen_attn(given)
    if any(tensor is None for tensor in tensors) or aten_reasons(call):
        return False
    # A version of PyTorch without `return_lse` drops the log-sum-exp's gradient.
    request = Request(call.params, NAMES, returns_lse=True, ignores_dlse=not given.get("return_lse"))
    try:
        return prepare_call(tensors, binding_of(_TENSORS, tensors, tokens_first=True), request, not strict)
    except NoPlanError:
        return False


def _has_only_packed_tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Says whether a call comes as `varlen_attn` makes it, with no tensor after its window, such as a block table."""
    return len(args) > _WINDOW and not kwargs and torch.Tensor not in map(type, args[_WINDOW + 1 :])


def varlen_kernel(op: Any, stock: Any) -> Callable[..., Any]:
    pass_on, names = stock.call_boxed, tuple(schema_defaults(op))

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        enabled, strict, _ = state.current
        if enabled and _has_only_packed_tensors(args, kwargs) and is_plain_fused_call(keyset) and not is_checking():
            tensors = args[:5]
            key = args[5:_WINDOW], tuple(args[_WINDOW] or ()), args[_WINDOW + 1 :], strict, gradient_key(tensors)
            call, addresses = prepared(_prepare, tensors, key, names, args, strict)
            if not isinstance(call, bool):
                out, lse = call(tensors, addresses)
                handled.count += 1
                return out, lse, lse.new_zeros(2, dtype=torch.uint64)  # the random state, which is always 0
        return pass_on(keyset, *args, **kwargs)

    return kernel
