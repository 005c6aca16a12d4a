"""The hooks on PyTorch's fused attention ops.

Compiled graphs, transforms, checkpoints, jagged tensors and `varlen_attn` reach us here.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api import sdpa
from ..core.dropout import seeded
from ..core.params import BwdParams
from ..core.torch_compat import hide_from_dynamo
from ..ops.backward import backward, bias_gradient
from ..ops.forward import forward
from ..ops.support import Objection, objections
from ..ops.validation import validate
from . import fallback
from .adapters.calls import BackwardCall, ForwardCall
from .counters import count
from .pairing import find_mark, leave_mark
from .recomputation import state_for

NAMES = sdpa.NAMES._replace(query_offsets="cum_seq_q", key_offsets="cum_seq_k", max_queries="max_q", max_keys="max_k")


class _Thread(threading.local):
    in_stock = False  # PyTorch's kernel for one leaf may call another, with a call that we have already left to it


_thread = _Thread()


def _run_stock(op: Any, stock: Any, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if stock is None:
        raise NotImplementedError(f"{op.name()} has no kernel for {args[0].device.type} tensors")
    before, _thread.in_stock = _thread.in_stock, True
    try:
        return stock.call_boxed(keyset, *args, **kwargs)
    finally:
        _thread.in_stock = before


def stock_kernel(op: Any, stock: Any) -> Callable[..., Any]:
    """PyTorch's, with every leaf that it calls left to PyTorch too."""

    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        return _run_stock(op, stock, keyset, args, kwargs)

    return kernel


def leaf_objections(call: ForwardCall) -> list[Objection]:
    unknown = [Objection(name, f"{name} is not supported") for name in call.unsupported]
    return objections(call.params, NAMES) + unknown


def forward_kernel(op: Any, adapter: Callable[..., ForwardCall], stock: Any) -> Callable[..., Any]:
    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        call = adapter(*args, **kwargs)
        dropout_p = call.params.dropout.probability if call.params.dropout else 0.0
        enabled, strict = (False, False) if _thread.in_stock else state_for(call.params.q, dropout_p)
        if enabled:
            plan, found = fallback.decide(call.params, leaf_objections(call), strict)
            if not found:
                validate(call.params, NAMES)
                params = seeded(call.params)
                out, lse = forward(params, call.allocate_out(params.q, params.v), plan)
                results = call.package(out, lse, params.dropout and params.dropout.seed)
                leave_mark(results[1], call, ours=True)
                count()
                return results
        results = _run_stock(op, stock, keyset, args, kwargs)
        leave_mark(results[1], call, ours=False)
        if enabled:
            fallback.report(found, strict)
        return results

    return kernel


def _is_well_formed(params: BwdParams) -> bool:
    q, _, v = params.forward[:3]
    return not objections(params.forward, NAMES) and all(
        tensor is not None
        and (tensor.shape, tensor.dtype, tensor.device) == ((*q.shape[:3], v.shape[3]), q.dtype, q.device)
        for tensor in (params.dout, params.outputs.out)
    )


def _with_lse(params: BwdParams) -> BwdParams:
    """Under `vmap` PyTorch cannot see that a gradient is needed, and asks the forward for no log-sum-exp."""
    q, lse = params.forward.q, params.outputs.lse
    whole = lse.dim() == 3 and lse.shape[:2] == q.shape[:2] and lse.shape[2] >= q.shape[2]
    if whole and (lse.dtype, lse.device) == (torch.float32, q.device):
        return params
    return params._replace(outputs=forward(params.forward))


def _gradients(call: BackwardCall, params: BwdParams) -> tuple[Tensor | None, ...]:
    validate(params.forward, NAMES)
    params = _with_lse(params)
    grads, _ = backward(params, [call.allocate(tensor, tensor) for tensor in params.forward[:3]])
    if call.wants_dbias is None:
        return tuple(map(call.package, grads))
    return *grads, bias_gradient(params) if call.wants_dbias else None


def backward_kernel(op: Any, adapter: Callable[..., BackwardCall], stock: Any) -> Callable[..., Any]:
    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.in_stock:
            return _run_stock(op, stock, keyset, args, kwargs)
        call = adapter(*args, **kwargs)
        mark = find_mark(call)
        params = call.params._replace(forward=mark.completed(call.params.forward), has_all_keys=mark.is_original)
        if mark.ours and not call.unsupported and _is_well_formed(params):
            return _gradients(call, params)
        if mark.ours and (params.forward.dropout is not None or mark.has_extras):
            raise NotImplementedError(
                f"gemsattn cannot take this call of {op.name()}, and PyTorch would not know "
                "the dropout pattern, alibi_slopes or seqused_k of its forward"
            )
        return _run_stock(op, stock, keyset, args, kwargs)

    return kernel
