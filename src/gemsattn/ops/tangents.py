"""Plans and runs the tangent pass of a call whose forward has run."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..backends.interface import Backend, TangentRefs
from ..core.layout import TensorRef
from ..core.params import Outputs
from ..runtime.passes import PassBuilder, PreparedPass
from ..runtime.tables.config import KernelConfig
from .backward import readable_forward
from .binding import bind, binding_of, new_lse, new_result
from .copies import deliver, readable, readable_bias, without_negation, writable
from .flat_call import FlatCall, unflatten
from .forward import empty_output
from .plan import Plan, Planner, new_planner
from .prepared import Tensors, prepared


def _with_readable_inputs(builder: PassBuilder, params: TangentRefs) -> TangentRefs:
    call, outputs = readable_forward(builder, params.forward, params.outputs)
    *of_rows, of_bias, of_sinks = params.tangents
    tangents = [each and readable(builder, each) for each in of_rows]
    tangents += (
        of_bias and readable_bias(builder, of_bias, call.longest[1]),
        of_sinks and without_negation(builder, of_sinks),
    )
    return TangentRefs(call, outputs, tangents)


def _tangent_without_keys(tlse: Tensor, lse: Tensor, of_sinks: Tensor) -> None:
    """Computes it for an empty call, where the log-sum-exp of every sequence is the sink."""
    tlse.copy_(of_sinks[:, None]).masked_fill_(lse.isinf(), 0)


def plan_tangent(planner: Planner, params: TangentRefs, into: Outputs[TensorRef]) -> Plan | None:
    """Plans a tangent pass, and adds all its steps to the planner's builder. An empty call has no plan."""
    builder = planner.builder
    if params.forward.is_empty:
        builder.call(Tensor.zero_, into.out)
        if (of_sinks := params.tangents[-1]) is None:
            builder.call(Tensor.zero_, into.lse)
        else:
            builder.call(_tangent_without_keys, into.lse, params.outputs.lse, of_sinks)
        return None
    params, written = _with_readable_inputs(builder, params), writable(builder, into.out)

    def add_launches(backend: Backend, config: KernelConfig) -> None:
        backend.tangent(builder, params, Outputs(written, into.lse), config)

    plan = planner.choose(params.forward, "tangent", add_launches)
    deliver(builder, written, into.out)
    return plan


def _prepare(tensors: Tensors, call: FlatCall) -> tuple[PreparedPass, int, int]:
    params, binding = unflatten(call), binding_of(call.tensor_names, tensors)
    planner = new_planner(tensors, params.q.device)
    builder, refs = planner.builder, bind(planner.builder, params, binding)
    slots = range(len(call.tensors), len(tensors))
    given: list[Any] = [None if tensors[slot] is None else builder.ref(slot) for slot in slots]
    into = Outputs(
        new_result(builder, binding, "out", empty_output(params.q, params.v)), new_lse(builder, binding, refs)
    )
    plan_tangent(planner, TangentRefs(refs, Outputs(*given[:2]), given[2:]), into)
    return builder.build(), into.out.slot, into.lse.slot


def run_tangent(call: FlatCall, outputs: Outputs, tangents: Sequence[Tensor | None]) -> Outputs:
    """Returns the tangents of the outputs, given those of `DIFFERENTIABLE_NAMES`. The call has no stack."""
    tensors = (*call.tensors, *outputs, *tangents)
    (tangent_pass, out_slot, lse_slot), addresses = prepared(_prepare, tensors, call.options, call)
    results = tangent_pass.run(tensors, addresses)
    return Outputs(results[out_slot], results[lse_slot])
