"""The hooks on PyTorch's fused attention ops, where compiled graphs, transforms and checkpoints reach us.

Forward and backward are separate ops. The backward follows a mark on the storage of the log-sum-exp. If offloading has
copied that tensor, it follows the switch; but with dropout a mixed pair would be wrong, and it reads the offset.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api.sdpa import NAMES
from ..ops.backward import backward, bias_gradient
from ..ops.dropout import seeded
from ..ops.forward import forward
from ..ops.internals import hide_from_dynamo, is_capturing
from ..ops.params import BwdParams
from ..ops.support import Objection, objections
from . import fallback, state
from .adapters import OUR_OFFSET, BackwardCall, ForwardCall
from .counters import count
from .recomputation import state_for

_MARK = "_gemsattn_ran_forward"
_dropout_was_ours: set[bool] = set()


def _mark(lse: Tensor | None, dropout_p: float, ours: bool) -> None:
    if lse is not None:
        setattr(lse.untyped_storage(), _MARK, ours)
    if dropout_p:
        _dropout_was_ours.add(ours)


def _forward_was_ours(call: BackwardCall) -> bool:
    lse = call.params.outputs.lse
    mark = lse is not None and getattr(lse.untyped_storage(), _MARK, None)
    if mark is not None:
        return mark
    if call.params.forward.dropout is None:
        return state.current.enabled
    if call.offset is None or True not in _dropout_was_ours:
        return False
    if not is_capturing(call.offset):
        return call.offset.item() == OUR_OFFSET
    if False in _dropout_was_ours:
        raise NotImplementedError(
            "in a CUDA graph, gemsattn cannot tell if it drew this dropout pattern or PyTorch did"
        )
    return True


def _run_stock(op: Any, stock: Any, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if stock is None:
        raise NotImplementedError(f"{op.name()} has no kernel for {args[0].device.type} tensors")
    return stock.call_boxed(keyset, *args, **kwargs)


def _objections(call: ForwardCall) -> list[Objection]:
    unknown = [Objection(name, f"{name} is not supported") for name in call.unsupported]
    return objections(call.params, NAMES) + unknown


def forward_kernel(op: Any, adapter: Callable[..., ForwardCall], stock: Any) -> Callable[..., Any]:
    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        call = adapter(*args, **kwargs)
        dropout_p = call.params.dropout.probability if call.params.dropout else 0.0
        enabled, strict = state_for(call.params.q, dropout_p)
        if enabled:
            plan, found = fallback.decide(call.params, _objections(call), strict)
            if not found:
                params = seeded(call.params)
                out, lse = forward(params, call.allocate_out(params.q, params.v), plan)
                results = call.package(out, lse, params.dropout and params.dropout.seed)
                _mark(results[1], dropout_p, ours=True)
                count()
                return results
        results = _run_stock(op, stock, keyset, args, kwargs)
        _mark(results[1], dropout_p, ours=False)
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


def _gradients(call: BackwardCall) -> tuple[Tensor | None, ...]:
    params = _with_lse(call.params)
    grads, _ = backward(params, [call.allocate(tensor, tensor) for tensor in params.forward[:3]])
    if call.wants_dbias is None:
        return tuple(grads)
    return *grads, bias_gradient(params) if call.wants_dbias else None


def backward_kernel(op: Any, adapter: Callable[..., BackwardCall], stock: Any) -> Callable[..., Any]:
    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        call = adapter(*args, **kwargs)
        ours = _forward_was_ours(call)
        if ours and not call.unsupported and _is_well_formed(call.params):
            return _gradients(call)
        if ours and call.params.forward.dropout is not None:
            raise NotImplementedError(f"gemsattn drew this dropout pattern, but cannot take this call of {op.name()}")
        return _run_stock(op, stock, keyset, args, kwargs)

    return kernel
