"""A differentiable call, by the cheapest route that whoever is watching allows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from .dropout import seeded
from .forward import forward, with_packed_mask
from .internals import has_saved_tensor_hooks, hide_from_dynamo, in_forward_ad, is_batched, is_observed
from .layout import as_stored
from .params import FwdParams, Outputs
from .plan import Plan
from .torch_ops import (
    TENSORS,
    backward_op,
    bias_gradient_op,
    flatten,
    forward_op,
    run_backward,
    run_bias_gradient,
    unflatten,
)

_DIFFERENTIABLE = 4  # q, k, v and the mask


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiable_gradients(dout: Tensor, call: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Under `create_graph=True`, go through unfused attention, so that second derivatives exist."""
    # The views keep the inputs apart when they are one tensor.
    inputs = [tensor.view_as(tensor) if needed else tensor for tensor, needed in zip(call, wanted, strict=False)]
    with torch.autocast(dout.device.type, enabled=False):
        params, _ = unflatten([*inputs, *call[len(inputs) :]])
        out = reference.attention(params, torch.float32).out.to(dout.dtype)
        sources = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed]
        grads = iter(torch.autograd.grad(out, sources, dout, create_graph=True))
    return [next(grads) if needed else None for needed in wanted]


def _gradients(ctx: Any, dout: Tensor | None, _dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * _DIFFERENTIABLE
    if dout is not None:
        out, lse, *tensors = ctx.saved_tensors
        call, wanted = (*tensors, *ctx.options), ctx.needs_input_grad[:_DIFFERENTIABLE]
        if torch.is_grad_enabled():
            grads = _differentiable_gradients(dout, call, wanted)
        else:
            # A tracer or a mode may be watching only this half.
            as_ops = is_observed(dout, *tensors) or is_batched(dout)
            if any(wanted[:3]):
                grads[:3] = (backward_op if as_ops else run_backward)(dout, out, lse, *call)
            if wanted[3]:
                grads[3] = (bias_gradient_op if as_ops else run_bias_gradient)(dout, out, lse, *call)
    return *grads, *(None,) * (TENSORS + len(ctx.options) - _DIFFERENTIABLE)


torch.library.register_autograd(forward_op, _gradients, setup_context=_save)


class GemsAttention(torch.autograd.Function):
    """Costs a fraction of the host time of `forward_op`."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        out, lse = forward(unflatten(call)[0])
        _save(ctx, call, (out, lse))
        return out, lse

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        return _gradients(ctx, dout, dlse)


@hide_from_dynamo
def attend_eagerly(params: FwdParams, deterministic: bool = False, plan: Plan | None = None) -> Outputs:
    params = seeded(params)
    if params.needs_gradient:
        # The bits are saved, not the mask: the backward reads an eighth, and the caller may reuse the tensor.
        return Outputs(*GemsAttention.apply(*flatten(with_packed_mask(params), deterministic)))
    return forward(params, plan=plan)


def attend_as_op(params: FwdParams, deterministic: bool = False) -> Outputs:
    mask = params.masking.mask
    if mask is not None and not torch.compiler.is_compiling() and has_saved_tensor_hooks():
        # Hooks turn off autograd's check that what was saved is unchanged, and the caller may reuse the tensor.
        params = params.with_dense_mask(as_stored(mask, mask.shape[3]).clone())
    return Outputs(*forward_op(*flatten(seeded(params), deterministic)))


def attend(params: FwdParams, deterministic: bool = False) -> Outputs:
    if in_forward_ad():  # a tangent would be dropped without a word
        raise NotImplementedError("gemsattn has no forward-mode derivative (jvp, jacfwd, dual tensors)")
    if is_observed(params.q, params.k, params.v, params.dense_mask) or has_saved_tensor_hooks():
        return attend_as_op(params, deterministic)
    return attend_eagerly(params, deterministic)
