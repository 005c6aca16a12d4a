"""A differentiable call, by the cheapest route that whoever is watching allows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.dropout import seeded
from ..core.layout import as_stored
from ..core.params import FwdParams, Outputs
from ..core.torch_compat import has_saved_tensor_hooks, hide_from_dynamo, in_forward_ad, is_batched, is_observed
from . import reference
from .flat_call import BIAS, DEFAULT_NAMES, DIFFERENTIABLE, SINKS, TENSORS, FlatCall, flatten, unflatten
from .forward import forward, with_packed_mask
from .plan import Plan
from .support import Names, backward_objections, refuse
from .torch_ops import backward_op, bias_gradient_op, call_op, forward_op, needs_op, run_backward, run_bias_gradient
from .validation import validate


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiable_gradients(
    dout: Tensor, dlse: Tensor | None, args: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Under `create_graph=True`, go through unfused attention, so that second derivatives exist."""
    # The views keep the inputs apart when they are one tensor.
    inputs = [tensor.view_as(tensor) if needed else tensor for tensor, needed in zip(args, wanted, strict=False)]
    call = FlatCall(*inputs, *args[len(inputs) :])
    params = unflatten(call)
    refuse(backward_objections(params, call.names))
    with torch.autocast(dout.device.type, enabled=False):
        out, lse = reference.attention(params, torch.float32)
        results, incoming = (
            ([out.to(dout.dtype)], [dout]) if dlse is None else ([out.to(dout.dtype), lse], [dout, dlse])
        )
        sources = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed]
        grads = iter(torch.autograd.grad(results, sources, incoming, create_graph=True))
    return [next(grads) if needed else None for needed in wanted]


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    wanted = ctx.needs_input_grad[:DIFFERENTIABLE]
    if (dout is None and dlse is None) or not any(wanted):
        return tuple(grads)
    out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    if torch.is_grad_enabled():
        grads[:DIFFERENTIABLE] = _differentiable_gradients(dout, dlse, (*tensors, *ctx.options), wanted)
        return tuple(grads)
    # A tracer or a mode may be watching only this half.
    as_ops = is_observed(dout, dlse, *tensors) or is_batched(dout) or (dlse is not None and is_batched(dlse))
    args: tuple[Any, ...] = (dout, out, lse, dlse, *tensors, *ctx.options)
    if any(wanted[:BIAS]) or wanted[SINKS]:
        *grads[:BIAS], grads[SINKS], _ = call_op(backward_op, *args) if as_ops else run_backward(*args)
    if wanted[BIAS]:
        grads[BIAS] = call_op(bias_gradient_op, *args) if as_ops else run_bias_gradient(*args)
    grads[:DIFFERENTIABLE] = [grad if needed else None for grad, needed in zip(grads, wanted, strict=False)]
    return tuple(grads)


torch.library.register_autograd(forward_op, _gradients, setup_context=_save)


class GemsAttention(torch.autograd.Function):
    """Costs a fraction of the host time of `forward_op`. It takes a call's differentiable tensors, then all of it."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        call, params = args[DIFFERENTIABLE:]
        out, lse = forward(params)
        _save(ctx, call, (out, lse))
        return out, lse

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        return _gradients(ctx, dout, dlse)


@hide_from_dynamo
def attend_eagerly(
    params: FwdParams,
    deterministic: bool = False,
    names: Names = DEFAULT_NAMES,
    stack: Tensor | None = None,
    plan: Plan | None = None,
) -> Outputs:
    validate(params, names)
    params = seeded(params)
    if params.needs_gradient:
        # The bits are saved, not the mask: the backward reads an eighth, and the caller may reuse the tensor.
        params = with_packed_mask(params)
        call = flatten(params, deterministic, names, stack)
        return Outputs(*GemsAttention.apply(*call[:DIFFERENTIABLE], call, params))
    return forward(params, plan=plan)


def attend_as_op(
    params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES, stack: Tensor | None = None
) -> Outputs:
    mask = params.masking.mask
    if mask is not None and not torch.compiler.is_compiling() and has_saved_tensor_hooks():
        # Hooks turn off autograd's check that what was saved is unchanged, and the caller may reuse the tensor.
        params = params.with_dense_mask(as_stored(mask, mask.shape[3]).clone())
    return Outputs(*call_op(forward_op, *flatten(seeded(params), deterministic, names, stack)))


def attend(
    params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES, stack: Tensor | None = None
) -> Outputs:
    """If q, k and v, or the last two, are the slices of a `stack`, their gradients are written into one tensor."""
    if in_forward_ad():  # a tangent would be dropped without a word
        raise NotImplementedError("gemsattn has no forward-mode derivative (jvp, jacfwd, dual tensors)")
    if needs_op(params) or has_saved_tensor_hooks():
        return attend_as_op(params, deterministic, names, stack)
    return attend_eagerly(params, deterministic, names, stack)
