"""The derivatives of a gradient or a tangent. They go through unfused attention, and so take quadratic memory."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import reference
from ..core.padded_batch import is_cut
from ..core.params import FwdParams, Outputs, output_dtype
from ..core.torch_compat import without_saved_tensor_hooks
from .flat_call import FlatCall, from_parts, unflatten
from .torch_ops import call_op, ops_for

ByName = dict[str, Tensor]  # for each tensor of a call that may get a gradient


class SecondOrder(NamedTuple):
    """Holds unfused gradients, and the gradients of their inner product with some directions."""

    gradients: ByName
    of_inputs: ByName
    of_incoming: Outputs  # of `dout` and `dlse`


def in_float32(params: FwdParams) -> Outputs:
    """Computes attention by PyTorch's own ops, which have derivatives of any order."""
    with torch.autocast(params.q.device.type, enabled=False):
        return Outputs(*reference.attention(params, torch.float32))


def malformed_to_nan(params: FwdParams, lse_of_kernels: Tensor, otherwise: float) -> Tensor:
    """Returns NaN if a sequence is malformed or too long, which unfused attention silently clamps or cuts."""
    return torch.where(lse_of_kernels.isnan().any() | is_cut(params), torch.nan, otherwise)


def unfused(call: FlatCall) -> Outputs:
    """Computes what the forward op does, in unfused attention."""
    out, lse = in_float32(params := unflatten(call))
    if params.has_sequences:
        constants = from_parts([None if each is None else each.detach() for each in call.tensors], call.options)
        lse_of_kernels = call_op(ops_for(call).forward, *constants.args)[1]
        factor = malformed_to_nan(params, lse_of_kernels, 1.0)
        out, lse = out * factor, lse * factor
    return Outputs(out.to(output_dtype(params.q)), lse)


def _inputs(call: FlatCall) -> ByName:
    named = zip(call.tensor_names, call.tensors, strict=True)
    return {
        name: x for name, x in named if name in call.differentiable_names and x is not None and x.is_floating_point()
    }


def _incoming(call: FlatCall, dout: Tensor | None, dlse: Tensor | None) -> Outputs:
    params = unflatten(call)
    q, rows = params.q, params.q.shape[:3]
    return Outputs(
        q.new_zeros(*rows, params.v.shape[3]) if dout is None else dout,
        q.new_zeros(rows, dtype=torch.float32) if dlse is None else dlse,
    )


@without_saved_tensor_hooks()
def unfused_gradients(call: FlatCall, dout: Tensor | None, dlse: Tensor | None) -> ByName:
    pull_back = torch.func.vjp(lambda inputs: unfused(call.with_tensors(inputs)), _inputs(call))[1]
    gradients: ByName = pull_back(_incoming(call, dout, dlse))[0]
    return gradients


@without_saved_tensor_hooks()
def second_order(
    call: FlatCall, dout: Tensor | None, dlse: Tensor | None, directions: Mapping[str, Tensor | None]
) -> SecondOrder:
    """Differentiates the gradients along `directions`, of which a missing one is zero."""
    inputs, incoming = _inputs(call), _incoming(call, dout, dlse)
    gradients, pull_back, *_ = torch.func.vjp(
        lambda x, d: unfused_gradients(call.with_tensors(x), *d), inputs, incoming
    )
    along = {
        name: torch.zeros_like(x) if (given := directions.get(name)) is None else given for name, x in inputs.items()
    }
    return SecondOrder(gradients, *pull_back(along))
