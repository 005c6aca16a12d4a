"""The gradients of a call through the `torch.library` ops, for whoever needs to see the passes as ops."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..core import reference
from ..core.dropout import seeded
from ..core.layout import stored_copy
from ..core.padded_batch import is_cut
from ..core.params import FwdParams, Outputs
from ..core.support import Names, no_backward_reasons, refuse
from ..core.torch_compat import has_saved_tensor_hooks, is_observed, needs_dispatch
from .flat_call import DEFAULT_NAMES, DIFFERENTIABLE_NAMES, OPTION_ARGS, TENSOR_ARGS, FlatCall, flatten, unflatten
from .gradients import ROW_GRADIENTS, run_backward
from .torch_ops import backward_op, bias_gradient_op, call_op, forward_op
from .validation import validate_flat


def _differentiable_gradients(
    call: FlatCall, outputs: Outputs, dout: Tensor, dlse: Tensor | None, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Computes gradients through unfused attention, so that second derivatives exist under `create_graph=True`."""
    # The views keep the inputs apart when they are one tensor.
    sources = {name: (tensor := getattr(call, name)).view_as(tensor) for name in wanted}
    params = unflatten(call._replace(**sources))
    refuse(no_backward_reasons(params, call.names))
    with torch.autocast(dout.device.type, enabled=False):
        out, lse = reference.attention(params, torch.float32)
        out = out.to(dout.dtype)
        results, incoming = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse])
        grads = torch.autograd.grad(results, list(sources.values()), incoming, create_graph=True)
    if params.has_sequences:  # unfused attention clamps a malformed sequence, and cuts one that exceeds its maximum
        is_malformed = outputs.lse.isnan().any() | is_cut(params)
        grads = tuple(grad + torch.where(is_malformed, torch.nan, 0.0).to(grad.dtype) for grad in grads)
    return dict(zip(sources, grads, strict=True))


def gradients(
    call: FlatCall, outputs: Outputs, dout: Tensor | None, dlse: Tensor | None, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Returns the gradients of the tensors that `wanted` names. It is empty if none arrives."""
    if (dout is None and dlse is None) or not wanted:
        return {}
    dout = torch.zeros_like(outputs.out) if dout is None else dout
    if torch.is_grad_enabled():
        return _differentiable_gradients(call, outputs, dout, dlse, wanted)
    # A tracer or a mode may be watching only this half.
    tensors = call.tensors
    if not (is_observed(dout, dlse, *tensors) or needs_dispatch(dout) or needs_dispatch(dlse)):
        validate_flat(call)
        return run_backward(call, outputs, dout, dlse, tuple(wanted))
    grads, args = dict[str, Tensor](), (dout, *outputs, dlse, *call)
    if any(name != "bias" for name in wanted):
        grads.update(zip((*ROW_GRADIENTS, "sinks"), call_op(backward_op, *args), strict=False))
    if "bias" in wanted:
        grads["bias"] = call_op(bias_gradient_op, *args)
    return {name: grads[name] for name in wanted}


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # Autograd refuses to save a tensor that was made in inference mode, such as a cached mask.
    saved = [stored_copy(each) if each is not None and each.is_inference() else each for each in inputs[TENSOR_ARGS]]
    ctx.save_for_backward(*output, *saved)
    ctx.options = inputs[OPTION_ARGS]
    ctx.set_materialize_grads(False)


def _op_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    wanted = [name for name, needed in zip(DIFFERENTIABLE_NAMES, ctx.needs_input_grad, strict=False) if needed]
    out, lse, *tensors = ctx.saved_tensors
    grads = gradients(FlatCall(*tensors, *ctx.options), Outputs(out, lse), dout, dlse, wanted)
    return tuple([grads.get(name) for name in FlatCall._fields[: len(ctx.needs_input_grad)]])


torch.library.register_autograd(forward_op, _op_gradients, setup_context=_save)


def attend_as_op(
    params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES, stack: Tensor | None = None
) -> Outputs:
    """Runs a differentiable call through the forward op."""
    mask = params.masking.mask
    if mask is not None and not torch.compiler.is_compiling() and has_saved_tensor_hooks():
        # Hooks turn off autograd's check that what was saved is unchanged, and the caller may reuse the tensor.
        params = params.with_dense_mask(stored_copy(mask))
    return Outputs(*call_op(forward_op, *flatten(seeded(params), deterministic, names, stack)))
