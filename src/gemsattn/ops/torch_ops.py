"""The passes as `torch.library` ops, for tracers and modes to see. Plain eager calls go around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.padding import padded_length
from . import flops
from .backward import backward, bias_gradient, empty_bias_gradient
from .flat_call import TENSORS, FlatCall, flatten, schema, unflatten, unstacked
from .forward import empty_outputs, forward
from .internals import DEVICE_KEYS, add_flop_formulas, hide_from_dynamo, is_observed
from .layout import empty_like_rows
from .params import BwdParams, FwdParams, Outputs
from .support import backward_objections, refuse
from .validation import validate


def needs_op(params: FwdParams, *others: Tensor | None) -> bool:
    scoring = params.scoring
    if params.key_sequences is None and scoring.alibi_slopes is None and scoring.descales is None:
        return is_observed(params.q, params.k, params.v, params.dense_mask, *others)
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


@hide_from_dynamo
def run_backward(dout: Tensor, out: Tensor, lse: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The gradients of the call's sources, and `sum(out * dout)`. A compiled backward is refused only if it runs."""
    call = FlatCall(*args)
    params = unflatten(call)
    if params.key_sequences is not None or params.scoring.descales is not None:
        refuse(backward_objections(params, call.names))
        validate(params, call.names)
    grads = _empty_gradients(call)
    backward_params = BwdParams(params, Outputs(out, lse), dout, call.deterministic, call.has_all_keys)
    _, delta = backward(backward_params, unstacked(grads))
    return *_with_placeholders(grads), delta


def _fake_backward(_dout: Tensor, _out: Tensor, lse: Tensor, *args: Any) -> tuple[Tensor, ...]:
    call, (batch, heads, rows) = FlatCall(*args), lse.shape
    offsets = call.query_offsets
    length = padded_length(rows, None if offsets is None else offsets.shape[0] - 1)
    return *_with_placeholders(_empty_gradients(call)), lse.new_empty((batch, heads, length))


@hide_from_dynamo
def run_bias_gradient(dout: Tensor, out: Tensor, lse: Tensor, *args: Any) -> Tensor:
    call = FlatCall(*args)
    return bias_gradient(BwdParams(unflatten(call), Outputs(out, lse), dout, call.deterministic))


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


_BACKWARD = f"(Tensor dout, Tensor out, Tensor lse, {schema(FlatCall)})"
forward_op = define(
    "_forward",
    f"({schema(FlatCall)}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    lambda *args: flops.forward(unflatten(FlatCall(*args))),
)
backward_op = define(
    "_backward",
    f"{_BACKWARD} -> (Tensor, Tensor, Tensor, Tensor)",
    run_backward,
    _fake_backward,
    lambda _dout, _out, _lse, *args: flops.backward(unflatten(FlatCall(*args))),
)
bias_gradient_op = define(
    "_bias_gradient",
    f"{_BACKWARD} -> Tensor",
    run_bias_gradient,
    lambda _dout, _out, _lse, *args: empty_bias_gradient(args[FlatCall._fields.index("mask")]),
    lambda _dout, _out, _lse, *args: flops.forward(unflatten(FlatCall(*args))),
)
