"""The backward pass of a call that `support` has accepted."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from ..backends.helpers.splitting import bias_parts, gradient_parts
from ..core.layout import deliver, empty_like_rows, empty_with_padded_rows, readable, writable
from ..core.params import BwdParams, FwdParams, Gradients, Outputs
from .forward import with_readable_inputs
from .plan import Plan, backward_plan, bias_gradient_plan

if TYPE_CHECKING:
    from ..backends.helpers.statistics import Statistics


def empty_gradients(q: Tensor, k: Tensor, v: Tensor, given: Sequence[Tensor | None] = (None,) * 3) -> Gradients:
    pairs = zip((q, k, v), given, strict=True)
    return Gradients(*(empty_like_rows(source, source.shape[3]) if grad is None else grad for source, grad in pairs))


def empty_bias_gradient(bias: Tensor) -> Tensor:
    return empty_with_padded_rows(bias, bias.shape)


def _with_readable_inputs(params: BwdParams) -> BwdParams:
    outputs = Outputs(readable(params.outputs.out), params.outputs.lse)
    call, dlse = with_readable_inputs(params.forward), None if params.dlse is None else params.dlse.resolve_neg()
    return params._replace(forward=call, outputs=outputs, dout=readable(params.dout), dlse=dlse)


def _clear_unused(params: FwdParams, grads: Gradients, plan: Plan) -> None:
    """The kernels write only rows that belong to a sequence."""
    from ..backends.helpers.launch import clear_outside

    if (offsets := params.query_offsets) is not None:
        clear_outside(grads.dq, offsets, plan.device)
    if (keys := params.key_sequences) is not None:
        for grad in (grads.dk, grads.dv):
            if keys.offsets is None or keys.used is not None or keys.leftpad is not None:
                grad.zero_()
            else:
                clear_outside(grad, keys.offsets, plan.device)


def backward(params: BwdParams, given: Sequence[Tensor | None] = (None,) * 3) -> tuple[Gradients, "Statistics"]:
    """The gradients, in the `given` tensors where there are any, and what was found out about each row."""
    from ..backends.helpers.launch import statistics

    call = params.forward
    grads = empty_gradients(call.q, call.k, call.v, given)
    stats = statistics(call)
    if call.is_empty:
        for tensor in (*grads, stats.delta):
            tensor.zero_()
        return grads, stats

    if torch.are_deterministic_algorithms_enabled():
        params = params._replace(deterministic=True)
    plan = backward_plan(call, params.deterministic)
    params = _with_readable_inputs(params)
    splits = gradient_parts(call, plan.tiles, plan.device)
    dq = writable(grads.dq)
    dk, dv = (
        writable(grad) if splits == 1 else grad.new_empty((grad.shape[0], grad.shape[1] * splits, *grad.shape[2:]))
        for grad in (grads.dk, grads.dv)
    )
    _clear_unused(params.forward, Gradients(dq, dk, dv), plan)
    plan.run(plan.family.backward(params, Gradients(dq, dk, dv), stats, plan.tiles, plan.device), call.q.device)
    deliver(dq, grads.dq)
    for written, grad in ((dk, grads.dk), (dv, grads.dv)):
        if splits == 1:
            deliver(written, grad)
        else:
            torch.sum(written.unflatten(1, (-1, splits)), 2, out=grad)
    if call.k.shape[2] == 1 and params.ignores_shared_scores:
        # The weight is 1 whatever the score, and an optimizer would amplify rounding errors.
        grads.dq.mul_(0)
        grads.dk.mul_(0)
    return grads, stats


def sink_gradient(params: BwdParams, stats: "Statistics") -> Tensor:
    """That of a score whose value is 0, summed over all rows."""
    sinks = cast(Tensor, params.forward.scoring.sinks)
    if params.forward.is_empty:  # the log-sum-exp is the sink, in all sequences
        if params.dlse is None:
            return torch.zeros_like(sinks)
        return params.dlse.masked_fill(params.outputs.lse.isinf(), 0).sum((0, 2)).to(sinks.dtype)
    logits = sinks.float()[:, None] if stats.origin is None else sinks.float()[:, None] - stats.origin
    weights = (logits / math.log(2) - stats.shift).clamp_(max=0).exp2_()
    return weights.mul_(stats.delta).sum((0, 2)).neg_().to(sinks.dtype)


def bias_gradient(params: BwdParams) -> Tensor:
    """Summed to the shape of the bias."""
    from ..backends.helpers.launch import statistics
    from ..backends.portable.launch import bias_backward

    call = params.forward
    bias = cast(Tensor, call.scoring.bias)
    dbias = empty_bias_gradient(bias)
    if call.is_empty or (bias.shape[3] == 1 and params.ignores_shared_scores):
        return dbias.zero_()
    if bias.shape[3] < (len_k := call.longest[1]):
        by_key = bias_gradient(params._replace(forward=call.with_dense_mask(bias.expand(-1, -1, -1, len_k))))
        return torch.sum(by_key, 3, keepdim=True, out=dbias)
    plan = bias_gradient_plan(call)
    parts = bias_parts(call, bias, plan.tiles, plan.device)
    written = dbias if parts == 1 else empty_with_padded_rows(bias, (bias.shape[0] * parts, *bias.shape[1:]))
    launches = bias_backward(_with_readable_inputs(params), written, parts, statistics(call), plan.tiles, plan.device)
    plan.run(launches, call.q.device)
    return dbias if parts == 1 else torch.sum(written.unflatten(0, (-1, parts)), 1, out=dbias)
