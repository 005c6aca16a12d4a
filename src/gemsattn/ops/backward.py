"""Plans the backward pass of a call that `support` has accepted."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import Backend
from ..core.layout import TensorRef
from ..core.params import BwdParams, BwdRefs, FwdRefs, Gradients, Outputs
from ..core.support import NONDETERMINISTIC_MOD
from ..runtime.launch import Launch
from ..runtime.passes import PassBuilder
from ..runtime.tables.config import KernelConfig
from .copies import deliver, readable, with_readable_inputs, without_negation, writable
from .forward import has_bool_mask, mask_bits, with_listed_blocks
from .plan import FirstRulePlanner, NoPlanError, Plan, Planner
from .row_bias import row_bias_gradient

if TYPE_CHECKING:
    from ..backends.helpers.statistics import Statistics


class Destinations(NamedTuple):
    """Says where the wanted gradients go. That of the sinks needs those of q, k and v to be computed."""

    grads: Gradients[TensorRef] | None = None
    dsinks: TensorRef | None = None
    dbias: TensorRef | None = None  # with padded rows
    keeps_delta: bool = False  # `sum(out * dout)` becomes a result
    dcaptured: tuple[TensorRef | None, ...] = ()  # for each tensor of the `score_mod`; contiguous


class PlannedBackward(NamedTuple):
    plans: list[Plan]
    delta: TensorRef


def readable_forward(
    builder: PassBuilder, call: FwdRefs, outputs: Outputs[TensorRef]
) -> tuple[FwdRefs, Outputs[TensorRef]]:
    """Returns a forward's call and outputs in the forms that the kernels of its derivatives read."""
    call = with_listed_blocks(builder, with_readable_inputs(builder, call))
    if has_bool_mask(call):
        call = call.with_dense_mask(mask_bits(builder, call))
    return call, Outputs(readable(builder, outputs.out), without_negation(builder, outputs.lse))


def _with_readable_inputs(builder: PassBuilder, params: BwdRefs) -> BwdRefs:
    call, outputs = readable_forward(builder, params.forward, params.outputs)
    dout, dlse = readable(builder, params.dout), params.dlse and without_negation(builder, params.dlse)
    return BwdParams(call, outputs, dout, params.deterministic, params.has_all_keys, dlse)


def _zero_unused_keys(builder: PassBuilder, params: FwdRefs, grads: Gradients[TensorRef]) -> None:
    """Zeroes dk and dv where a sequence may not fill its capacity: the kernels write only the rows in use."""
    keys = params.key_sequences
    if keys is not None and (keys.offsets is None or keys.used is not None or keys.leftpad is not None):
        builder.call(Tensor.zero_, grads.dk)
        builder.call(Tensor.zero_, grads.dv)


def _fill_packed_gradients(builder: PassBuilder, params: FwdRefs, grads: Gradients[TensorRef]) -> None:
    """Zeroes the rows outside all sequences, or makes all rows NaN if a sequence is malformed."""
    offsets = params.query_offsets, params.key_offsets, params.key_offsets
    if packed := [(grad, starts) for grad, starts in zip(grads, offsets, strict=True) if starts is not None]:
        backends.helpers.fill_gradients(builder, params, packed)


def _vanish(grad: Tensor) -> None:
    grad.mul_(0)  # which keeps a NaN


def _plan_gradients(planner: Planner, params: BwdRefs, grads: Gradients[TensorRef], stats: "Statistics") -> Plan:
    """Plans dq, dk and dv. Under a GQA split, each split writes a dk and a dv of its own, which are then summed."""
    builder, call = planner.builder, params.forward

    def add_launches(backend: Backend, config: KernelConfig) -> None:
        splits = backends.helpers.gradient_split_count(call, config, builder.device)
        dq, *totals = (writable(builder, grad) for grad in grads)
        dk, dv = (
            total
            if splits == 1
            else builder.scratch((total.shape[0], total.shape[1] * splits, *total.shape[2:]), total.dtype)
            for total in totals
        )
        into = Gradients(dq, dk, dv)
        _zero_unused_keys(builder, call, into)
        backend.backward(builder, params, into, stats, config)
        _fill_packed_gradients(builder, call, into)
        backends.helpers.sum_splits(builder, (dk, dv), totals)
        for written, grad in zip((dq, *totals), grads, strict=True):
            deliver(builder, written, grad)

    plan = planner.choose(call, "backward", add_launches, params.deterministic)
    if call.k.shape[2] == 1 and params.ignores_shared_scores:
        # P is 1 whatever the score, and an optimizer would amplify rounding errors.
        builder.call(_vanish, grads.dq)
        builder.call(_vanish, grads.dk)
    return plan


def _sink_gradient(dsinks: Tensor, sinks: Tensor, lse_log2: Tensor, delta: Tensor, score_base: Tensor | None) -> None:
    """Computes the gradient of the sinks: that of a score whose value is 0, summed over all rows."""
    logits = sinks.float()[:, None] if score_base is None else sinks.float()[:, None] - score_base
    weights = (logits / math.log(2) - lse_log2).clamp_(max=0).exp2_()
    dsinks.copy_(weights.mul_(delta).sum((0, 2)).neg_())


def _sink_gradient_without_keys(dsinks: Tensor, lse: Tensor, dlse: Tensor) -> None:
    """Computes the gradient of the sinks in an empty call, where the log-sum-exp of every sequence is the sink."""
    dsinks.copy_(dlse.masked_fill(lse.isinf(), 0).sum((0, 2)))


def _sum_keys(total: Tensor, by_key: Tensor) -> None:
    torch.sum(by_key, 3, keepdim=True, out=total)


def _plan_bias_gradient(
    planner: Planner, params: BwdRefs, dbias: TensorRef, stats: "Statistics", has_stats: bool
) -> Plan:
    """Plans the gradient of the bias, summed to the shape of `dbias`."""
    builder, call = planner.builder, params.forward
    shape = (*dbias.shape[:3], call.longest[1])
    by_key = dbias if dbias.shape[3] == shape[3] else builder.padded_scratch(shape, dbias.dtype)

    def add_launches(backend: Backend, config: KernelConfig) -> None:
        backend.bias_backward(builder, params, by_key, stats, has_stats, config)

    plan = planner.choose(call, "bias_gradient", add_launches)
    if by_key is not dbias:
        builder.call(_sum_keys, dbias, by_key)
    return plan


def _plan_captured_gradients(
    planner: Planner, params: BwdRefs, grads: Sequence[TensorRef | None], stats: "Statistics", has_stats: bool
) -> Plan:
    """Plans the gradients of the tensors that the `score_mod` captures, which atomics sum in float32."""
    builder = planner.builder
    if params.deterministic:
        raise NoPlanError(NONDETERMINISTIC_MOD)
    sums = [g if g is None or g.dtype == torch.float32 else builder.scratch(g.shape, torch.float32) for g in grads]
    for total in filter(None, sums):
        builder.call(Tensor.zero_, total)

    def add_launches(backend: Backend, config: KernelConfig) -> None:
        backend.captured_backward(builder, params, sums, stats, has_stats, config)

    plan = planner.choose(params.forward, "bias_gradient", add_launches)
    for total, grad in zip(filter(None, sums), filter(None, grads), strict=True):
        deliver(builder, total, grad)
    return plan


def plan_backward(planner: Planner, params: BwdRefs, into: Destinations) -> PlannedBackward:
    """Plans a backward, and adds all its steps to the planner's builder."""
    builder, plans = planner.builder, []
    stats = backends.helpers.reserve_statistics(builder, params.forward, into.keeps_delta)
    if params.forward.is_empty:
        for tensor in filter(None, (*(into.grads or ()), into.dsinks, into.dbias, *into.dcaptured, stats.delta)):
            builder.call(Tensor.zero_, tensor)
        if into.dsinks is not None and params.dlse is not None:
            builder.call(_sink_gradient_without_keys, into.dsinks, params.outputs.lse, params.dlse)
        return PlannedBackward([], stats.delta)

    params = _with_readable_inputs(builder, params)
    if into.grads is not None:
        plans.append(_plan_gradients(planner, params, into.grads, stats))
    if into.dsinks is not None:
        builder.call(
            _sink_gradient, into.dsinks, params.forward.scoring.sinks, stats.lse_log2, stats.delta, stats.score_base
        )
    if into.dbias is not None:
        if into.dbias.shape[3] == 1 and params.ignores_shared_scores:
            builder.call(Tensor.zero_, into.dbias)
        elif into.dbias.shape[3] == 1 and params.has_all_keys:
            call, (out, lse) = params.forward, params.outputs
            gradient = functools.partial(row_bias_gradient, len_q=call.longest[0])
            builder.call(
                gradient, into.dbias, out, params.dout, lse, params.dlse, call.scoring.sinks, call.query_offsets
            )
        else:
            plans.append(_plan_bias_gradient(planner, params, into.dbias, stats, into.grads is not None))
    if any(into.dcaptured):
        plans.append(_plan_captured_gradients(planner, params, into.dcaptured, stats, bool(plans)))
    return PlannedBackward(plans, stats.delta)


def plan_dry_backward(
    planner: Planner, params: FwdRefs, directions: Collection[str], deterministic: bool, learned: Collection[int] = ()
) -> list[Plan]:
    """Plans a dry run of a call's backward on scratch memory, which is enough to choose its rules and compile them.

    `learned` are the places of the captured tensors that get a gradient.
    """
    builder, bias = planner.builder, params.scoring.bias
    out = builder.scratch((*params.q.shape[:3], params.v.shape[3]), params.q.dtype)
    outputs = Outputs(out, builder.scratch(params.q.shape[:3], torch.float32))
    grads = Gradients(*(builder.scratch(each.shape, each.dtype) for each in (params.q, params.k, params.v)))
    dbias = None
    if bias is not None and "bias_gradient" in directions:
        dbias = builder.padded_scratch(bias.shape, bias.dtype)
    captured = enumerate(mod.tensors if (mod := params.scoring.score_mod) else ())
    dcaptured = tuple(builder.scratch(each.shape, each.dtype) if place in learned else None for place, each in captured)
    into = Destinations(grads if "backward" in directions else None, dbias=dbias, dcaptured=dcaptured)
    return plan_backward(planner, BwdParams(params, outputs, out, deterministic), into).plans


def expect_backward(
    planner: Planner,
    params: FwdRefs,
    with_bias: bool = False,
    deterministic: bool = False,
    learned: Collection[int] = (),
) -> None:
    """Has the backward's kernels compiled along with the forward's, if those must be compiled."""
    directions = ("backward", "bias_gradient") if with_bias else ("backward",)
    where, device = planner.builder.where, planner.builder.device

    def launches() -> list[Launch]:
        later = FirstRulePlanner(PassBuilder((), where, device))
        try:
            plan_dry_backward(
                later, params, directions, deterministic or torch.are_deterministic_algorithms_enabled(), learned
            )
        except NoPlanError:  # the backward will say so, if it is ever run
            return []
        return later.builder.launches

    planner.needed_later = launches
