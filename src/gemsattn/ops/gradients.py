"""Running a backward without autograd: which gradients are allocated, and in what layout."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import TensorRef, empty_like_rows, padded_shape
from ..core.params import BwdParams, Gradients, Outputs
from ..core.support import no_backward_reasons, refuse
from ..runtime.passes import PassBuilder, PreparedPass
from .backward import Destinations, plan_backward
from .binding import Binding, bind, binding_of
from .flat_call import FlatCall, flatten, unflatten
from .flat_mods import MOD
from .plan import new_planner
from .prepared import Tensors, prepared

ROW_GRADIENTS = ("q", "k", "v")
_LATER_NAMES = ("out", "lse", "dout", "dlse", "dq", "dk", "dv")


class PreparedBackward(NamedTuple):
    backward: PreparedPass
    slots: dict[str, int]  # of the gradients, by the names of their tensors, and of "delta"


def needs_row_gradients(wanted: Collection[str]) -> bool:
    """Says whether the pass for dq, dk and dv must run. A bias and captured tensors have passes of their own."""
    return any(name != "bias" and not name.startswith(MOD) for name in wanted)


def empty_gradient(source: Tensor) -> Tensor:
    """Allocates the gradient of q, k or v, or of a stack of them."""
    return empty_like_rows(source, source.shape[3]) if source.dim() == 4 else torch.empty_like(source)


def new_bias_gradient(builder: PassBuilder, bias: Tensor) -> TensorRef:
    """Has each call allocate padded rows, which the kernel writes in whole vectors, and cut the result to the bias."""
    shape = (1,) * (4 - bias.dim()) + tuple(bias.shape)
    padded = builder.result(padded_shape(shape), bias.dtype)
    returned = bias.shape, padded.strides[4 - bias.dim() :]
    builder.finish_with(lambda whole: whole.as_strided_(*returned), padded)
    return padded.narrow(3, 0, shape[3])


def _row_gradients(
    builder: PassBuilder, binding: Binding, call: FlatCall, slots: dict[str, int]
) -> Gradients[TensorRef]:
    """Names dq, dk and dv within the caller's tensors for them, or else within new results."""
    refs = []
    for name, source in zip(ROW_GRADIENTS, call.sources, strict=False):
        if (slot := binding.slots.get(f"d{name}")) is not None:
            refs.append(builder.ref(slot))
        else:
            example = empty_gradient(source)
            slot = builder.add_result(binding.caller_view(name, example))
            refs += [builder.ref(slot, view) for view in (example.unbind() if example.dim() == 5 else [example])]
        slots[name] = slot
    return Gradients(*refs)


def prepare_gradients(tensors: Tensors, binding: Binding, call: FlatCall, wanted: Collection[str]) -> PreparedBackward:
    """Plans a backward, and has each run of it allocate the gradients.

    `wanted` names tensors of the call, and perhaps "delta". The binding also has the outputs and their gradients.
    """
    params = unflatten(call)
    refuse(no_backward_reasons(params, call.names))
    planner = new_planner(tensors, params.q.device)
    builder, slots = planner.builder, dict[str, int]()

    def ref(name: str) -> Any:
        view = binding.view_of(name, tensors)
        return None if view is None else builder.ref(binding.slots[name], view)

    grads = dsinks = dbias = None
    if needs_row_gradients(wanted):
        grads = _row_gradients(builder, binding, call, slots)
    if "sinks" in wanted and call.sinks is not None:
        slots["sinks"] = (dsinks := builder.result(call.sinks.shape, call.sinks.dtype)).slot
    if "bias" in wanted and (bias := tensors[binding.slots["bias"]]) is not None:
        slots["bias"] = (dbias := new_bias_gradient(builder, bias)).slot
    dcaptured: list[TensorRef | None] = []
    for name in call.mods.score_names if call.mods else ():
        tensor = binding.view_of(name, tensors)
        dcaptured.append(result := builder.result(tensor.shape, tensor.dtype) if name in wanted else None)
        if result is not None:
            slots[name] = result.slot
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    outputs, refs = Outputs(ref("out"), ref("lse")), bind(builder, params, binding)
    backward = BwdParams(refs, outputs, ref("dout"), deterministic, call.has_all_keys, ref("dlse"))
    into = Destinations(grads, dsinks, dbias, "delta" in wanted, tuple(dcaptured))
    slots["delta"] = plan_backward(planner, backward, into).delta.slot
    return PreparedBackward(builder.build(), slots)


def _prepare(tensors: Tensors, call: FlatCall, wanted: Collection[str]) -> PreparedBackward:
    return prepare_gradients(tensors, binding_of((*call.tensor_names, *_LATER_NAMES), tensors), call, wanted)


def run_backward(
    call: FlatCall,
    outputs: Outputs,
    dout: Tensor,
    dlse: Tensor | None,
    wanted: tuple[str, ...],
    given: Sequence[Tensor | None] = (None,) * 3,
) -> dict[str, Tensor]:
    """Returns what is `wanted`, where the call has it. dq, dk and dv go into the `given` tensors, if there are any."""
    tensors = (*call.tensors, *outputs, dout, dlse, *given)
    options = call.options, wanted, torch.are_deterministic_algorithms_enabled()
    (backward_pass, slots), addresses = prepared(_prepare, tensors, options, call, wanted)
    results = backward_pass.run(tensors, addresses)
    return {name: results[slots[name]] for name in wanted if name in slots}


def _run(params: BwdParams, wanted: tuple[str, ...], given: Sequence[Tensor | None] = (None,) * 3) -> dict[str, Tensor]:
    call = flatten(params.forward, params.deterministic)._replace(has_all_keys=params.has_all_keys)
    return run_backward(call, params.outputs, params.dout, params.dlse, wanted, given)


def backward(params: BwdParams, given: Sequence[Tensor | None] = (None,) * 3) -> tuple[Gradients, Tensor]:
    """Returns dq, dk and dv, in the `given` tensors where there are any, and `sum(out * dout)` with padded rows."""
    results = _run(params, (*ROW_GRADIENTS, "delta"), given)
    return Gradients(results["q"], results["k"], results["v"]), results["delta"]


def bias_gradient(params: BwdParams) -> Tensor:
    """Returns the gradient of the bias, summed to its shape."""
    return _run(params, ("bias",))["bias"]
