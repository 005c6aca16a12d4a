"""The backward pass of a call that `support` has accepted."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .forward import with_readable_inputs
from .layout import deliver, empty_like_rows, empty_with_padded_rows, readable, writable
from .params import BwdParams, FwdParams, Gradients, Outputs
from .plan import Plan, backward_plan, bias_gradient_plan


def empty_gradients(q: Tensor, k: Tensor, v: Tensor, given: Sequence[Tensor | None] = (None,) * 3) -> Gradients:
    pairs = zip((q, k, v), given, strict=True)
    return Gradients(*(empty_like_rows(source, source.shape[3]) if grad is None else grad for source, grad in pairs))


def empty_bias_gradient(bias: Tensor) -> Tensor:
    return empty_with_padded_rows(bias, bias.shape)


def _with_readable_inputs(params: BwdParams) -> BwdParams:
    outputs = Outputs(readable(params.outputs.out), params.outputs.lse)
    return params._replace(forward=with_readable_inputs(params.forward), outputs=outputs, dout=readable(params.dout))


def _group_splits(params: FwdParams, plan: Plan) -> int:
    """A program sums dk and dv over a group's query heads. If that leaves too few programs, groups are split."""
    batch, key_heads, len_k, _ = params.k.shape
    group = params.q.shape[1] // key_heads
    programs = batch * key_heads * -(-len_k // plan.tiles.block_n)
    wanted = plan.tiles.split_below * plan.device.multiprocessors
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= wanted), group)


def _clear_unused(params: FwdParams, grads: Gradients, plan: Plan) -> None:
    """The kernels write only rows that belong to a sequence."""
    from .streaming import clear_outside

    if (offsets := params.query_offsets) is not None:
        clear_outside(grads.dq, offsets, plan.device)
    if (keys := params.key_sequences) is not None:
        for grad in (grads.dk, grads.dv):
            if keys.offsets is None or keys.used is not None or keys.leftpad is not None:
                grad.zero_()
            else:
                clear_outside(grad, keys.offsets, plan.device)


def backward(params: BwdParams, given: Sequence[Tensor | None] = (None,) * 3) -> tuple[Gradients, Tensor]:
    """The gradients, in the `given` tensors where there are any, and `sum(out * dout)` with padded rows."""
    from .streaming import statistics

    call = params.forward
    grads = empty_gradients(call.q, call.k, call.v, given)
    stats = statistics(call)
    if call.is_empty:
        for tensor in (*grads, stats.delta):
            tensor.zero_()
        return grads, stats.delta

    plan = backward_plan(call, params.deterministic)
    params = _with_readable_inputs(params)
    splits = _group_splits(call, plan)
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
    if call.k.shape[2] == 1 and params.has_all_keys:
        # The weight is 1 whatever the score, and an optimizer would amplify rounding errors.
        grads.dq.mul_(0)
        grads.dk.mul_(0)
    return grads, stats.delta


def _bias_parts(params: FwdParams, bias: Tensor, plan: Plan) -> int:
    """A program sums over all that share a block of the bias. If that leaves too few programs, the sum is split."""

    def blocks(shape: Sequence[int]) -> int:
        return shape[0] * shape[1] * -(-shape[2] // plan.tiles.block_m)

    programs = blocks(bias.shape) * -(-params.k.shape[2] // plan.tiles.block_n)
    wanted = plan.tiles.split_below * plan.device.multiprocessors
    return max(1, min(wanted // programs, blocks(params.q.shape) // blocks(bias.shape)))


def bias_gradient(params: BwdParams) -> Tensor:
    """Summed to the shape of the bias."""
    from .portable import bias_backward
    from .streaming import statistics

    call = params.forward
    bias = cast(Tensor, call.scoring.bias)
    dbias = empty_bias_gradient(bias)
    if call.is_empty or bias.shape[3] == 1:  # a softmax ignores what all its keys share
        return dbias.zero_()
    plan = bias_gradient_plan(call)
    parts = _bias_parts(call, bias, plan)
    written = dbias if parts == 1 else empty_with_padded_rows(bias, (bias.shape[0] * parts, *bias.shape[1:]))
    launches = bias_backward(_with_readable_inputs(params), written, parts, statistics(call), plan.tiles, plan.device)
    plan.run(launches, call.q.device)
    return dbias if parts == 1 else torch.sum(written.unflatten(0, (-1, parts)), 1, out=dbias)
