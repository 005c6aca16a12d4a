"""The gradients of a call through the `torch.library` ops, for whoever needs to see the passes as ops."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.dropout import seeded
from ..core.layout import stored_copy
from ..core.params import FwdParams, Outputs
from ..core.support import Names, no_backward_reasons, refuse
from ..core.torch_compat import has_saved_tensor_hooks, is_observed, may_have_tangents, needs_dispatch
from .flat_call import CALL_ARGS, DEFAULT_NAMES, LATER_ARGS, FlatCall, flatten, from_args, from_parts, unflatten
from .flat_mods import mod_names
from .gradients import ROW_GRADIENTS, needs_row_gradients, run_backward
from .higher_order import in_float32, malformed_to_nan
from .torch_ops import call_op, captured_gradients_op, mod_ops, ops_for, plain_ops
from .validation import validate_flat


def _differentiable_gradients(
    call: FlatCall, outputs: Outputs, dout: Tensor, dlse: Tensor | None, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Computes gradients through unfused attention, so that second derivatives exist under `create_graph=True`."""
    # The views keep the inputs apart when they are one tensor.
    tensors: dict[str, Any] = dict(zip(call.tensor_names, call.tensors, strict=True))
    sources = {name: tensors[name].view_as(tensors[name]) for name in wanted}
    params = unflatten(call.with_tensors(sources))
    refuse(no_backward_reasons(params, call.names))
    out, lse = in_float32(params)
    with torch.autocast(dout.device.type, enabled=False):
        out = out.to(dout.dtype)
        results, incoming = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse])
        # A `score_mod` may ignore all that is wanted, and autograd refuses a result that depends on nothing.
        zero = next(iter(sources.values())).flatten()[:0].sum()
        results = [result if result.requires_grad else result + zero for result in results]
        grads = torch.autograd.grad(
            results, list(sources.values()), incoming, create_graph=True, materialize_grads=True
        )
    if params.has_sequences:
        nan_or_zero = malformed_to_nan(params, outputs.lse, 0.0)
        grads = tuple(grad + nan_or_zero.to(grad.dtype) for grad in grads)
    return dict(zip(sources, grads, strict=True))


def gradients(
    call: FlatCall, outputs: Outputs, dout: Tensor | None, dlse: Tensor | None, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Returns the gradients of the tensors that `wanted` names. It is empty if none arrives."""
    if (dout is None and dlse is None) or not wanted:
        return {}
    dout = torch.zeros_like(outputs.out) if dout is None else dout
    if torch.is_grad_enabled() or may_have_tangents(dout, dlse):
        with torch.enable_grad():
            return _differentiable_gradients(call, outputs, dout, dlse, wanted)
    # A tracer or a mode may be watching only this half.
    tensors = call.tensors
    if not (is_observed(dout, dlse, *tensors) or needs_dispatch(dout) or needs_dispatch(dlse)):
        validate_flat(call)
        return run_backward(call, outputs, dout, dlse, tuple(wanted))
    grads, args = dict[str, Tensor](), (dout, *outputs, dlse, *call.args)
    if needs_row_gradients(wanted):
        grads.update(zip((*ROW_GRADIENTS, "sinks"), call_op(ops_for(call).backward, *args), strict=False))
    if "bias" in wanted:
        grads["bias"] = call_op(ops_for(call).bias_gradient, *args)
    if captured := {name: n for n, name in enumerate(call.mods.score_names if call.mods else ()) if name in wanted}:
        grads.update(zip(captured, call_op(captured_gradients_op, [*captured.values()], *args), strict=True))
    return {name: grads[name] for name in wanted}


def saveable(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    """Copies the tensors that were made in inference mode, such as a cached mask, which autograd refuses to save."""
    return [stored_copy(each) if each is not None and each.is_inference() else each for each in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = from_args(inputs)
    ctx.save_for_backward(*output, *saveable(call.tensors))
    ctx.options = call.options
    ctx.set_materialize_grads(False)


def _op_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call, needs_grad = from_parts(tensors, ctx.options), from_args(ctx.needs_input_grad)
    needed = dict(zip(call.tensor_names, needs_grad.tensors, strict=True))
    grads = gradients(call, Outputs(out, lse), dout, dlse, [name for name in call.differentiable_names if needed[name]])
    of_call = [grads.get(name) for name in FlatCall._fields[CALL_ARGS]]
    if call.mods is None:
        return tuple(of_call)
    # Autograd wants an entry for each tensor of a list, and takes an empty list of anything for such a list.
    others: list[Any] = [[] if each == [] else None for each in ctx.needs_input_grad[LATER_ARGS][1:]]
    return *of_call, [grads.get(name) for name in mod_names(len(call.mods.tensors))], *others


for _ops in (plain_ops, mod_ops):
    torch.library.register_autograd(_ops.forward, _op_gradients, setup_context=_save)


def flatten_to_save(params: FwdParams, deterministic: bool, names: Names, stack: Tensor | None = None) -> FlatCall:
    """Flattens a call that its backward must repeat: with dropout's seed drawn, and a mask that stays as it is."""
    mask = params.masking.mask
    if mask is not None and not torch.compiler.is_compiling() and has_saved_tensor_hooks():
        # Hooks turn off autograd's check that what was saved is unchanged, and the caller may reuse the tensor.
        params = params.with_dense_mask(stored_copy(mask))
    return flatten(seeded(params), deterministic, names, stack)


def attend_as_op(
    params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES, stack: Tensor | None = None
) -> Outputs:
    """Runs a differentiable call through the forward op."""
    call = flatten_to_save(params, deterministic, names, stack)
    return Outputs(*call_op(ops_for(call).forward, *call.args))
