"""The passes as `torch.library` ops, for tracers and modes to see. Plain eager calls go around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.common.padding import padded_length
from ..core.layout import empty_like_rows
from ..core.params import BwdParams, FwdParams, Outputs
from ..core.torch_compat import DEVICE_KEYS, add_flop_formulas, hide_from_dynamo, is_observed
from . import flops
from .backward import backward, bias_gradient, empty_bias_gradient, sink_gradient
from .flat_call import BIAS, TENSORS, FlatCall, flatten, schema, unflatten, unstacked
from .forward import empty_outputs, forward
from .support import backward_objections, refuse
from .validation import validate


def needs_op(params: FwdParams, *others: Tensor | None) -> bool:
    scoring, masking = params.scoring, params.masking
    if params.key_sequences is None and scoring.descales is None and masking.segment_ids is None:
        return is_observed(*params[:3], masking.mask, scoring.bias, scoring.alibi_slopes, scoring.sinks, *others)
    return torch.compiler.is_compiling() or is_observed(*flatten(params)[:TENSORS], *others)  # type: ignore[arg-type]


def call_op(op: Any, *args: Any) -> Any:
    if not torch.compiler.is_compiling():
        add_flop_formulas(_formulas)
    return op(*args)


@hide_from_dynamo
def _forward(*args: Any) -> tuple[Tensor, ...]:
    call = FlatCall(*args)
    params = unflatten(call)
    validate(params, call.names)
    return tuple(forward(params))


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    params = unflatten(FlatCall(*args))
    return tuple(empty_outputs(params.q, params.v))


def _empty_gradients(call: FlatCall) -> list[Tensor]:
    """One for each of the call's sources."""
    return [empty_like_rows(t, t.shape[3]) if t.dim() == 4 else torch.empty_like(t) for t in call.sources]


def _with_placeholders(grads: list[Tensor]) -> list[Tensor]:
    """`vmap` can loop over an op only if it returns a fixed number of tensors."""
    return grads + [grads[0].new_empty(0) for _ in range(3 - len(grads))]


def _backward_params(call: FlatCall, dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None) -> BwdParams:
    """A compiled backward is refused only if it runs."""
    params = unflatten(call)
    if params.key_sequences is not None or params.scoring.descales is not None:
        refuse(backward_objections(params, call.names))
        validate(params, call.names)
    return BwdParams(params, Outputs(out, lse), dout, call.deterministic, call.has_all_keys, dlse)


@hide_from_dynamo
def run_backward(dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    """The gradients of the call's sources and of its sinks, and `sum(out * dout)`."""
    call = FlatCall(*args)
    params, grads = _backward_params(call, dout, out, lse, dlse), _empty_gradients(call)
    _, stats = backward(params, unstacked(grads))
    dsinks = lse.new_empty(0) if call.sinks is None else sink_gradient(params, stats)
    return *_with_placeholders(grads), dsinks, stats.delta


def _fake_backward(_dout: Tensor, _out: Tensor, lse: Tensor, _dlse: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    call, (batch, heads, rows) = FlatCall(*args), lse.shape
    offsets = call.query_offsets
    length = padded_length(rows, None if offsets is None else offsets.shape[0] - 1)
    dsinks = lse.new_empty(0) if call.sinks is None else call.sinks.new_empty(heads)
    return *_with_placeholders(_empty_gradients(call)), dsinks, lse.new_empty((batch, heads, length))


@hide_from_dynamo
def run_bias_gradient(dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *args: Any) -> Tensor:
    return bias_gradient(_backward_params(FlatCall(*args), dout, out, lse, dlse))


library = torch.library.Library("gemsattn", "DEF")
_formulas: dict[Any, Callable[..., int]] = {}


def define(
    name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any], work: Callable[..., int]
) -> Any:
    def traced(*args: Any) -> Any:
        add_flop_formulas(_formulas)  # the compiler weighs what to recompute by them
        return fake(*args)

    library.define(name + signature)
    for key in DEVICE_KEYS:
        library.impl(name, kernel, key)
    torch.library.register_fake(f"gemsattn::{name}", traced, lib=library)
    packet = getattr(torch.ops.gemsattn, name)
    _formulas[packet] = lambda *args, out_val=None: work(*args)
    add_flop_formulas(_formulas)
    return packet.default


_BACKWARD = f"(Tensor dout, Tensor out, Tensor lse, Tensor? dlse, {schema(FlatCall)})"
forward_op = define(
    "_forward",
    f"({schema(FlatCall)}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    lambda *args: flops.forward(unflatten(FlatCall(*args))),
)
backward_op = define(
    "_backward",
    f"{_BACKWARD} -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run_backward,
    _fake_backward,
    lambda _dout, _out, _lse, _dlse, *args: flops.backward(unflatten(FlatCall(*args))),
)
bias_gradient_op = define(
    "_bias_gradient",
    f"{_BACKWARD} -> Tensor",
    run_bias_gradient,
    lambda _dout, _out, _lse, _dlse, *args: empty_bias_gradient(args[BIAS]),
    lambda _dout, _out, _lse, _dlse, *args: flops.forward(unflatten(FlatCall(*args))),
)
