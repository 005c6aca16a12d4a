"""The ATen overrides: our kernels for PyTorch's fused attention ops.

Compiled graphs, transforms, checkpoints, jagged tensors and `varlen_attn` reach us here.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..core import invariance
from ..core.support import UnsupportedReason
from ..core.torch_compat import has_saved_tensor_hooks, hide_from_dynamo
from ..ops.binding import binding_of
from ..ops.prepared import Tensors, prepared
from ..ops.validation import is_checking, validate
from . import fallback, state
from .adapters.calls import NAMES, BackwardCall, ForwardCall
from .aten_passes import AtenPass, prepare_backward, prepare_forward
from .counters import handled
from .pairing import Mark, guess_mark, leave_mark, read_mark
from .recomputation import state_for, state_of_first_run
from .schema import Schema
from .stock import this_thread, with_stock_ops


def _call_boxed(op: Any, stock: Any) -> Callable[..., Any]:
    def refuse(_keyset: Any, *args: Any, **_: Any) -> None:
        raise NotImplementedError(f"{op.name()} has no kernel for {args[0].device.type} tensors")

    return refuse if stock is None else stock.call_boxed


def stock_kernel(op: Any, stock: Any) -> Callable[..., Any]:
    """Returns a kernel that runs PyTorch's, and leaves every fused op that it calls to PyTorch too."""
    run_stock = _call_boxed(op, stock)

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        return with_stock_ops(run_stock, keyset, args, kwargs)

    return kernel


def forward_kernel(op: Any, adapter: Callable[..., ForwardCall], stock: Any) -> Callable[..., Any]:
    """Returns the override of a fused forward op. It falls back to `stock`, and marks which of the two ran."""
    schema, run_stock = Schema(op), _call_boxed(op, stock)
    dropout_place = schema.places["dropout_p"]

    def prepare(tensors: Tensors, args: Any, kwargs: Any, strict: bool) -> AtenPass | list[UnsupportedReason]:
        return prepare_forward(tensors, binding_of(schema.names, tensors), adapter(*args, **kwargs), strict)

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        dropout_p = args[dropout_place] if len(args) > dropout_place else 0.0
        if this_thread.in_stock:
            enabled = strict = invariant = False
        elif (bound := this_thread.first_run_state) is not None:
            enabled, strict, invariant = bound
        else:
            switch = state_for(args[0], dropout_p) if dropout_p else state.current
            enabled, strict, invariant = state_of_first_run(op, switch) if has_saved_tensor_hooks() else switch
        slopes, used = (kwargs.get("alibi_slopes"), kwargs.get("seqused_k")) if kwargs else (None, None)
        if enabled:
            this_thread.aten_calls += 1
            tensors, options = schema.split(args, kwargs)
            find = prepared if invariant is invariance.is_on else invariance.pinned(invariant, prepared)
            found, addresses = find(prepare, tensors, (options, strict), args, kwargs, strict)
            if not isinstance(found, list):
                if found.has_sequences and is_checking():
                    validate(adapter(*args, **kwargs).params, NAMES)
                results = found.run(tensors, addresses)
                leave_mark(results[1], True, bool(dropout_p), slopes, used)
                handled.count += 1
                return results
        results = with_stock_ops(run_stock, keyset, args, kwargs)
        leave_mark(results[1], False, bool(dropout_p), slopes, used)
        if enabled:
            fallback.report(found, strict)  # type: ignore[arg-type]
        return results

    return kernel


def backward_kernel(op: Any, adapter: Callable[..., BackwardCall], stock: Any) -> Callable[..., Any]:
    """Returns the override of a fused backward op, which follows the mark of its forward."""
    schema, run_stock = Schema(op), _call_boxed(op, stock)
    names = (*schema.names, "alibi_slopes", "used")
    lse_place, dropout_place = schema.places["logsumexp"], schema.places["dropout_p"]

    def adapt(args: Any, kwargs: Any, mark: Mark) -> BackwardCall:
        call = adapter(*args, **kwargs)
        params = call.params._replace(forward=mark.completed(call.params.forward), has_all_keys=mark.is_original)
        return call._replace(params=params)

    def prepare(tensors: Tensors, args: Any, kwargs: Any, mark: Mark) -> AtenPass | bool:
        return prepare_backward(tensors, binding_of(names, tensors), adapt(args, kwargs, mark)) or False

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if this_thread.in_stock:
            return run_stock(keyset, *args, **kwargs)
        mark = read_mark(args[lse_place]) or guess_mark(adapter(*args, **kwargs))
        if mark.ours:
            tensors, options = schema.split(args, kwargs)
            tensors = (*tensors, mark.alibi_slopes, mark.used_keys)
            options = options, mark.is_original, torch.are_deterministic_algorithms_enabled()
            found, addresses = prepared(prepare, tensors, options, args, kwargs, mark)
            if not isinstance(found, bool):
                if found.has_sequences and is_checking():
                    validate(adapt(args, kwargs, mark).params.forward, NAMES)
                return found.run(tensors, addresses)
            if args[dropout_place] or mark.has_extras:
                raise NotImplementedError(
                    f"gemsattn cannot take this call of {op.name()}, and PyTorch would not know "
                    "the dropout pattern, alibi_slopes or seqused_k of its forward"
                )
        return with_stock_ops(run_stock, keyset, args, kwargs)

    return kernel
