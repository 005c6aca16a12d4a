"""The hooks that steer `varlen_attn` from cuDNN, and `varlen_attn_out` from any backend, to our flash op override.

From torch 2.15 their ops take a backend. Before that they choose one inside, so we call the flash op in their place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..core.support import UnsupportedReason
from ..core.torch_compat import hide_from_dynamo, schema_defaults
from ..ops.prepared import Tensors, prepared
from . import fallback, state
from .adapters.varlen import call_of_varlen_attn, flash_arguments
from .aten_passes import aten_reasons
from .pairing import is_under_our_node, leave_mark, read_mark
from .stock import with_stock_ops

_FLASH = SDPBackend.FLASH_ATTENTION.value
_Kernel = Callable[..., Any]
_BACKWARD_ARGUMENTS = ("grad_out", "query", "key", "value", "out", "lse", "cu_seq_q", "cu_seq_k", "max_q", "max_k")


def _by_name(defaults: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _decide(_tensors: Tensors, given: dict[str, Any], strict: bool) -> list[UnsupportedReason]:
    call = call_of_varlen_attn(given)
    return fallback.decide(call.params, aten_reasons(call), strict).reasons


def _unsupported_reasons(given: dict[str, Any], strict: bool) -> list[UnsupportedReason]:
    tensors = [value for value in given.values() if isinstance(value, Tensor)]
    options = repr([... if isinstance(value, Tensor) else value for value in given.values()])
    return prepared(_decide, tensors, (options, strict), given, strict)[0]


def _forward_on_flash(stock: Any, keyset: Any, given: dict[str, Any]) -> Any:
    if "backend" in given:
        return stock.call_boxed(keyset, **given | {"backend": _FLASH})
    positional, options = flash_arguments(given)
    out, lse, *_ = torch.ops.aten._flash_attention_forward.default(*positional, **options)
    return out, lse, lse.new_zeros(2, dtype=torch.uint64)  # the random state, which is always 0


def _backward_on_flash(stock: Any, keyset: Any, given: dict[str, Any]) -> Any:
    if "backend" in given:
        return stock.call_boxed(keyset, **given | {"backend": _FLASH})
    (left, right), rng = given["window_size"] or (-1, -1), given["rng_state"]
    positional = *(given[name] for name in _BACKWARD_ARGUMENTS), 0.0, given["is_causal"], rng, rng
    options = {"scale": given["scale"], "window_size_left": left, "window_size_right": right}
    return torch.ops.aten._flash_attention_backward.default(*positional, **options)


def _forward_kernel(op: Any, stock: Any, run_on_flash: _Kernel) -> _Kernel:
    defaults = schema_defaults(op)

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        enabled, strict, _ = state.current
        if not enabled:
            return stock.call_boxed(keyset, *args, **kwargs)
        given = _by_name(defaults, args, kwargs)
        if found := _unsupported_reasons(given, strict):
            results = with_stock_ops(stock.call_boxed, keyset, args, kwargs)
            if isinstance(results, tuple):
                leave_mark(results[1], ours=False, has_dropout=False)
            fallback.report(found, strict)
            return results
        return run_on_flash(keyset, given)

    return kernel


def _backward_kernel(op: Any, stock: Any) -> _Kernel:
    defaults = schema_defaults(op)

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(defaults, args, kwargs)
        # Either backend's backward is right after our forward, so a copied log-sum-exp may follow the switch.
        mark = read_mark(given["lse"])
        if (state.current.enabled or is_under_our_node()) if mark is None else mark.ours:
            return _backward_on_flash(stock, keyset, given)
        return stock.call_boxed(keyset, *args, **kwargs)

    return kernel


def hook_backend_choice(library: torch.library.Library, key: str) -> None:
    """Hooks the ops of `varlen_attn` in the library's namespace, if they can lead past our ATen override."""
    ops = getattr(torch.ops, library.ns)
    if not hasattr(ops, "_varlen_attn_out"):  # a version without it never chooses cuDNN either
        return
    forward, backward, into = ops._varlen_attn.default, ops._varlen_attn_backward.default, ops._varlen_attn_out.default
    stock = {op: torch.library.get_kernel(op, key) for op in (forward, backward, into)}

    def run(keyset: Any, given: dict[str, Any]) -> Any:
        return _forward_on_flash(stock[forward], keyset, given)

    def run_into(keyset: Any, given: dict[str, Any]) -> Tensor:
        out = given.pop("out")
        result, lse, _ = run(keyset, given)
        if (out.shape, out.dtype) != (result.shape, result.dtype):  # a copy would broadcast and convert
            raise ValueError(f"out must have shape {tuple(result.shape)} and dtype {result.dtype}")
        out.copy_(result)
        return lse

    kernels = {
        forward: _forward_kernel(forward, stock[forward], run),
        into: _forward_kernel(into, stock[into], run_into),
        backward: _backward_kernel(backward, stock[backward]),
    }
    for op, kernel in kernels.items():
        library.impl(op, kernel, key, with_keyset=True, allow_override=True)
