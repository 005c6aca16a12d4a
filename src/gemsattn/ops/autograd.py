"""A differentiable call, by the cheapest route that whoever is watching allows."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from .forward import forward
from .internals import hide_from_dynamo, in_forward_ad, is_batched, is_observed
from .params import FwdParams, Outputs
from .plan import Plan
from .torch_ops import Options, backward_op, forward_op, from_options, run_backward, to_options


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiable_gradients(dout: Tensor, inputs: list[Tensor], options: Options) -> tuple[Tensor | None, ...]:
    """Under `create_graph=True`, go through unfused attention, so that second derivatives exist."""
    q, k, v = (tensor.view_as(tensor) for tensor in inputs)  # keeps the three apart when they are one tensor
    with torch.autocast(q.device.type, enabled=False):
        out = reference.attention(from_options(q, k, v, options)[0], torch.float32).out.to(q.dtype)
        wanted = [tensor for tensor in (q, k, v) if tensor.requires_grad]
        grads = iter(torch.autograd.grad(out, wanted, dout, create_graph=True))
    return tuple(next(grads) if tensor.requires_grad else None for tensor in (q, k, v))


def _gradients(ctx: Any, dout: Tensor | None, _dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    grads: tuple[Tensor | None, ...] = (None, None, None)
    if dout is not None:
        *inputs, out, lse = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = _differentiable_gradients(dout, inputs, ctx.options)
        else:
            # A tracer or a mode may be watching only this half.
            route = backward_op if is_observed(dout, *inputs) or is_batched(dout) else run_backward
            grads = route(dout, *inputs, out, lse, *ctx.options)
    return *grads, *(None,) * len(ctx.options)


torch.library.register_autograd(forward_op, _gradients, setup_context=_save)


class GemsAttention(torch.autograd.Function):
    """Costs a fraction of the host time of `forward_op`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        out, lse = forward(from_options(q, k, v, options)[0])
        _save(ctx, (q, k, v, *options), (out, lse))
        return out, lse

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        return _gradients(ctx, dout, dlse)


@hide_from_dynamo
def attend_eagerly(params: FwdParams, deterministic: bool = False, plan: Plan | None = None) -> Outputs:
    q, k, v = params[:3]
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return Outputs(*GemsAttention.apply(q, k, v, *to_options(params, deterministic)))
    return forward(params, plan=plan)


def attend(params: FwdParams, deterministic: bool = False) -> Outputs:
    q, k, v = params[:3]
    if in_forward_ad():  # a tangent would be dropped without a word
        raise NotImplementedError("gemsattn has no forward-mode derivative (jvp, jacfwd, dual tensors)")
    if is_observed(q, k, v):
        return Outputs(*forward_op(q, k, v, *to_options(params, deterministic)))
    return attend_eagerly(params, deterministic)
