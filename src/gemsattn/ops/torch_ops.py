"""The passes as `torch.library` ops, for tracers and modes to see. Plain eager calls go around them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import invariance
from ..core.checkpoints import of_first_run
from ..core.layout import empty_with_padded_rows, padded_length
from ..core.params import FwdParams, Outputs
from ..core.torch_compat import DEVICE_KEYS, add_flop_formulas, hide_from_dynamo, is_observed
from ..runtime.counters import handled
from . import flops
from .flat_call import FlatCall, flatten, from_args, schema, unflatten
from .flat_mods import MODS_SCHEMA, mod_names
from .forward import empty_output, run_forward
from .gradients import ROW_GRADIENTS, empty_gradient, run_backward
from .validation import validate_flat


def needs_op(params: FwdParams, *others: Tensor | None) -> bool:
    """Says whether a tracer, mode, transform or subclass needs to see this call as an op."""
    scoring, masking = params.scoring, params.masking
    if (
        params.key_sequences is None
        and scoring.descales is None
        and masking.segment_ids is None
        and not params.has_mods
    ):
        return is_observed(*params.qkv, masking.mask, scoring.bias, scoring.alibi_slopes, scoring.sinks, *others)
    return torch.compiler.is_compiling() or is_observed(*flatten(params).tensors, *others)


def call_op(op: Any, *args: Any) -> Any:
    """Calls one of our ops, and makes sure that a FLOP counter knows its formula."""
    if not torch.compiler.is_compiling():
        add_flop_formulas(_formulas)
    return op(*args)


@hide_from_dynamo
def _forward(*args: Any) -> tuple[Tensor, ...]:
    call = from_args(args)
    validate_flat(call)
    if call.names.hook:
        handled.count += 1
    is_invariant = of_first_run("gemsattn", invariance.is_on, invariance.is_on)
    return tuple(invariance.pinned(is_invariant, run_forward)(call))


def fake_forward(*args: Any) -> tuple[Tensor, ...]:
    """Allocates the output and the log-sum-exp of the call in an op's arguments."""
    params = unflatten(from_args(args))
    return empty_output(params.q, params.v), params.q.new_empty(params.q.shape[:3], dtype=torch.float32)


def _with_placeholders(grads: list[Tensor]) -> list[Tensor]:
    """Pads the gradients to three, since `vmap` can loop over an op only if it returns a fixed number of tensors."""
    return grads + [grads[0].new_empty(0) for _ in range(3 - len(grads))]


@hide_from_dynamo
def _backward(dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    """Returns the gradients of the call's sources and of its sinks, and `sum(out * dout)`."""
    call = from_args(args)
    validate_flat(call)
    results = run_backward(call, Outputs(out, lse), dout, dlse, (*ROW_GRADIENTS, "sinks", "delta"))
    grads = _with_placeholders([results[name] for name in ROW_GRADIENTS if name in results])
    return *grads, results["sinks"] if "sinks" in results else lse.new_empty(0), results["delta"]


def _fake_backward(_dout: Tensor, _out: Tensor, lse: Tensor, _dlse: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    call, (batch, heads, rows) = from_args(args), lse.shape
    offsets = call.query_offsets
    length = padded_length(rows, None if offsets is None else offsets.shape[0] - 1)
    dsinks = lse.new_empty(0) if call.sinks is None else call.sinks.new_empty(heads)
    return *_with_placeholders([*map(empty_gradient, call.sources)]), dsinks, lse.new_empty((batch, heads, length))


@hide_from_dynamo
def _bias_gradient(dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *args: Any) -> Tensor:
    call = from_args(args)
    validate_flat(call)
    return run_backward(call, Outputs(out, lse), dout, dlse, ("bias",))["bias"]


def _fake_bias_gradient(_dout: Tensor, _out: Tensor, _lse: Tensor, _dlse: Tensor | None, *args: Any) -> Tensor:
    bias = from_args(args).bias
    assert bias is not None
    return empty_with_padded_rows(bias, bias.shape)


@hide_from_dynamo
def _captured_gradients(
    places: list[int], dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *args: Any
) -> list[Tensor]:
    """Returns the gradients of the tensors at these places among those that the `score_mod` captures."""
    call, names = from_args(args), mod_names(max(places) + 1)
    validate_flat(call)
    return [*run_backward(call, Outputs(out, lse), dout, dlse, tuple(names[place] for place in places)).values()]


def _fake_captured_gradients(
    places: list[int], _dout: Tensor, _out: Tensor, _lse: Tensor, _dlse: Tensor | None, *args: Any
) -> list[Tensor]:
    mods = from_args(args).mods
    assert mods is not None
    return [mods.tensors[place].new_empty(mods.tensors[place].shape) for place in places]


library = torch.library.Library("gemsattn", "DEF")
_formulas: dict[Any, Callable[..., int]] = {}


def define(
    name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any], work: Callable[..., int]
) -> Any:
    """Defines an op with its kernel, its fake kernel for tracing, and its FLOP formula, `work`."""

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


class PassOps(NamedTuple):
    forward: Any
    backward: Any
    bias_gradient: Any


def forward_flops(*args: Any) -> int:
    """Counts the FLOPs of the forward of the call in an op's arguments."""
    return flops.forward(unflatten(from_args(args)))


_RESULTS = "Tensor dout, Tensor out, Tensor lse, Tensor? dlse"


def _define_passes(suffix: str, call: str) -> PassOps:
    forward = define(f"_forward{suffix}", f"({call}) -> (Tensor, Tensor)", _forward, fake_forward, forward_flops)
    backward = define(
        f"_backward{suffix}",
        f"({_RESULTS}, {call}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        _backward,
        _fake_backward,
        lambda _dout, _out, _lse, _dlse, *args: flops.backward(unflatten(from_args(args))),
    )
    bias_gradient = define(
        f"_bias_gradient{suffix}",
        f"({_RESULTS}, {call}) -> Tensor",
        _bias_gradient,
        _fake_bias_gradient,
        lambda _dout, _out, _lse, _dlse, *args: forward_flops(*args),
    )
    return PassOps(forward, backward, bias_gradient)


_WITH_MODS = f"{schema(FlatCall)}, {MODS_SCHEMA}"
plain_ops, mod_ops = _define_passes("", schema(FlatCall)), _define_passes("_with_mods", _WITH_MODS)
forward_op, backward_op = plain_ops.forward, plain_ops.backward
captured_gradients_op = define(
    "_captured_gradients",
    f"(int[] places, {_RESULTS}, {_WITH_MODS}) -> Tensor[]",
    _captured_gradients,
    _fake_captured_gradients,
    lambda _places, _dout, _out, _lse, _dlse, *args: forward_flops(*args),
)


def ops_for(call: FlatCall) -> PassOps:
    return plain_ops if call.mods is None else mod_ops
