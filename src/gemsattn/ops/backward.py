"""The backward pass of a call that `support` has accepted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .forward import with_readable_inputs
from .layout import deliver, empty_like_rows, readable, writable
from .params import BwdParams, FwdParams, Gradients, Outputs
from .plan import Plan, backward_plan


def empty_gradients(q: Tensor, k: Tensor, v: Tensor, given: Sequence[Tensor | None] = (None,) * 3) -> Gradients:
    pairs = zip((q, k, v), given, strict=True)
    return Gradients(*(empty_like_rows(source, source.shape[3]) if grad is None else grad for source, grad in pairs))


def _group_splits(params: FwdParams, plan: Plan) -> int:
    """A program sums dk and dv over a group's query heads. If that leaves too few programs, groups are split."""
    batch, key_heads, len_k, _ = params.k.shape
    group = params.q.shape[1] // key_heads
    programs = batch * key_heads * -(-len_k // plan.tiles.block_n)
    wanted = plan.tiles.split_below * plan.device.multiprocessors
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= wanted), group)


def backward(params: BwdParams, given: Sequence[Tensor | None] = (None,) * 3) -> tuple[Gradients, Tensor]:
    """The gradients, in the `given` tensors where there are any, and `sum(out * dout)` with padded rows."""
    from .arguments import statistics

    call = params.forward
    grads = empty_gradients(call.q, call.k, call.v, given)
    stats = statistics(call.q)
    if call.is_empty:
        for tensor in (*grads, stats.delta):
            tensor.zero_()
        return grads, stats.delta

    plan = backward_plan(call, params.deterministic)
    outputs = Outputs(readable(params.outputs.out), params.outputs.lse)
    params = BwdParams(with_readable_inputs(call), outputs, readable(params.dout), params.deterministic)
    splits = _group_splits(call, plan)
    dq = writable(grads.dq)
    dk, dv = (
        writable(grad) if splits == 1 else grad.new_empty((grad.shape[0], grad.shape[1] * splits, *grad.shape[2:]))
        for grad in (grads.dk, grads.dv)
    )
    plan.run(plan.family.backward(params, Gradients(dq, dk, dv), stats, plan.tiles, plan.device), call.q.device)
    deliver(dq, grads.dq)
    for written, grad in ((dk, grads.dk), (dv, grads.dv)):
        if splits == 1:
            deliver(written, grad)
        else:
            torch.sum(written.unflatten(1, (-1, splits)), 2, out=grad)
    return grads, stats.delta
