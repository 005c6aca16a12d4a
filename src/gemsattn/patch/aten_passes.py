"""Preparing the passes of a fused ATen op, with its results in the forms that PyTorch's meta kernels give them."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..core import invariance
from ..core.dropout import draw_seed_into
from ..core.layout import TensorRef
from ..core.params import BwdParams, Dropout, FwdRefs, Gradients, Outputs
from ..core.support import UnsupportedReason
from ..ops.backward import Destinations, expect_backward, plan_backward
from ..ops.binding import Binding, bind
from ..ops.devices import unsupported_reasons
from ..ops.forward import plan_forward
from ..ops.gradients import new_bias_gradient
from ..ops.plan import NoPlanError, new_planner
from ..ops.prepared import Tensors
from ..runtime.passes import PassBuilder
from .adapters.calls import NAMES, OUR_OFFSET, BackwardCall, ForwardCall


class _Slot(int):
    """Stands for a tensor among an op's results."""


class AtenPass:
    """Runs a prepared pass, and returns its results as the ATen op does."""

    def __init__(self, builder: PassBuilder, results: Sequence[Any], has_sequences: bool) -> None:
        """Takes the op's results, with a `_Slot` for each tensor."""
        self._pass, self.has_sequences = builder.build(), has_sequences
        self._constants = list(results)
        count = len(results)
        self._pick = itemgetter(*(count + each if isinstance(each, _Slot) else i for i, each in enumerate(results)))

    def run(self, tensors: Tensors, addresses: list[int]) -> tuple[Any, ...]:
        return self._pick(self._constants + self._pass.run(tensors, addresses))


def aten_reasons(call: ForwardCall) -> list[UnsupportedReason]:
    unknown = [UnsupportedReason(name, f"{name} is not supported") for name in call.unsupported]
    return unsupported_reasons(call.params, NAMES) + unknown


def _draw_seed_and_offset(first: Tensor, second: Tensor) -> None:
    """Draws the seed, and marks the offset as ours. They lie in a scalar each, or together in the first tensor."""
    (first if first.dim() else second).fill_(OUR_OFFSET)
    draw_seed_into(first[0] if first.dim() else first)


def _with_seed_in(builder: PassBuilder, params: FwdRefs, slots: Sequence[int]) -> FwdRefs:
    if params.dropout is None:
        return params
    first, second = (builder.ref(slot).as_dtype(torch.int64) for slot in slots)
    builder.call(_draw_seed_and_offset, first, second)
    return params._replace(dropout=Dropout(params.dropout.probability, first))


def _fills(view: Tensor, whole: Tensor) -> bool:
    return view.is_contiguous() and view.numel() == whole.numel()


def _copy_padded(whole: Tensor, rows: Tensor, lse: Tensor) -> None:
    if rows.numel() < whole.numel():
        whole.fill_(math.inf)
    rows.copy_(lse)


def prepare_forward(
    tensors: Tensors, binding: Binding, call: ForwardCall, strict: bool
) -> AtenPass | list[UnsupportedReason]:
    """Plans a forward op. Returns the reasons instead if the call falls back."""
    if found := aten_reasons(call):
        return found
    planner, examples = new_planner(tensors, call.params.q.device, may_hand_back=not strict), call.results()
    builder = planner.builder
    results = [_Slot(builder.add_result(each)) if isinstance(each, Tensor) else each for each in examples.values]
    params = _with_seed_in(builder, bind(builder, call.params, binding), results[examples.rng : examples.rng + 2])
    written = None if examples.lse is None else builder.ref(results[1], examples.lse)
    if examples.lse is not None and not _fills(examples.lse, examples.values[1]):
        written = builder.scratch(examples.lse.shape, torch.float32)
        builder.finish_with(_copy_padded, builder.ref(results[1]), builder.ref(results[1], examples.lse), written)
    if call.expects_backward:
        bias = call.params.scoring.bias
        expect_backward(planner, params, with_bias=bias is not None and bias.requires_grad)
    try:
        plan_forward(planner, params, builder.ref(results[0], examples.out), written)
    except NoPlanError as error:
        return [error.reason]
    return AtenPass(builder, results, params.has_sequences)


def _is_well_formed(params: BwdParams) -> bool:
    q, v = params.forward.q, params.forward.v
    return not unsupported_reasons(params.forward, NAMES) and all(
        tensor is not None
        and (tensor.shape, tensor.dtype, tensor.device) == ((*q.shape[:3], v.shape[3]), q.dtype, q.device)
        for tensor in (params.dout, params.outputs.out)
    )


def _has_lse(params: BwdParams) -> bool:
    """Says whether the backward was given a whole log-sum-exp.

    Under `vmap` PyTorch cannot see that a gradient is needed, and asks the forward for no log-sum-exp.
    """
    q, lse = params.forward.q, params.outputs.lse
    whole = lse.dim() == 3 and lse.shape[:2] == q.shape[:2] and lse.shape[2] >= q.shape[2]
    return whole and (lse.dtype, lse.device) == (torch.float32, q.device)


def prepare_backward(tensors: Tensors, binding: Binding, call: BackwardCall) -> AtenPass | None:
    """Plans a backward op. Returns `None` for a call that our kernels cannot take."""
    given, slots = call.params, binding.slots
    if call.unsupported or not _is_well_formed(given):
        return None
    planner = new_planner(tensors, given.forward.q.device)
    builder, params = planner.builder, bind(planner.builder, given.forward, binding)
    if _has_lse(given):
        outputs = Outputs(builder.ref(slots["out"], given.outputs.out), builder.ref(slots["lse"], given.outputs.lse))
    else:
        out = builder.scratch(given.outputs.out.shape, params.q.dtype)
        outputs = Outputs(out, builder.scratch(params.q.shape[:3], torch.float32))
        # Only the gradients see these results, and the forward may have had what `batch_invariant` refuses.
        invariance.pinned(False, plan_forward)(planner, params, outputs.out, outputs.lse)

    results: list[_Slot | None] = []
    grads: list[TensorRef] = []
    for source in (given.forward.q, given.forward.k, given.forward.v):
        example = call.allocate(source, source)
        results.append(slot := _Slot(builder.add_result(call.package(example))))
        grads.append(builder.ref(slot, example))
    bias = given.forward.scoring.bias
    dbias = new_bias_gradient(builder, bias) if call.wants_dbias and bias is not None else None
    if call.wants_dbias is not None:
        results.append(None if dbias is None else _Slot(dbias.slot))
    dout, deterministic = builder.ref(slots["dout"], given.dout), torch.are_deterministic_algorithms_enabled()
    backward = BwdParams(params, outputs, dout, deterministic, given.has_all_keys)
    plan_backward(planner, backward, Destinations(Gradients(*grads), dbias=dbias))
    return AtenPass(builder, results, params.has_sequences)
