"""A call in forward mode or under `torch.func`: passes that each know their derivatives and their `vmap` rule.

    the forward ── jvp ──────▶ the tangent pass ─┐
        └───────── backward ─▶ the backward ─────┴─ any further derivative ─▶ `higher_order`

The forward and the tangent pass are ops, since SDPA's override and a `jvp` rule call them from inside the dispatcher.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.params import FLOAT8, FwdParams, Outputs
from ..core.support import Names
from ..core.torch_compat import (
    apply_at_one_level,
    hide_from_dynamo,
    in_forward_ad,
    in_nested_jvp,
    may_have_tangents,
    requires_grad_below,
)
from . import flops
from .autograd import flatten_to_save, gradients, saveable
from .batching import Operands, over_samples
from .flat_call import DEFAULT_NAMES, DIFFERENTIABLE_NAMES, FlatCall, flatten, from_args, from_parts, schema, unflatten
from .flat_mods import MOD, MODS_SCHEMA
from .forward import run_forward
from .gathering import gathered_for_forward
from .higher_order import second_order, unfused, unfused_gradients
from .prepared import Tensors
from .tangents import run_tangent
from .torch_ops import call_op, define, fake_forward, forward_flops, library, mod_ops, plain_ops
from .validation import validate_flat

# The tensors that come before the call's
_OF_TANGENT = ("out", "lse", *DIFFERENTIABLE_NAMES)  # the outputs, and the inputs' tangents
_OF_BACKWARD = ("out", "lse", "out", "lse")  # the outputs, and their gradients


def _save(ctx: Any, operands: Operands, tensors: Tensors) -> None:
    if any(ctx.needs_input_grad):
        ctx.save_for_backward(*saveable(tensors))
    ctx.operands = operands
    ctx.set_materialize_grads(False)


def _in_order(call: FlatCall, grads: dict[str, Tensor]) -> list[Tensor | None]:
    return [grads.get(name) for name in call.tensor_names]


class GemsBackward(torch.autograd.Function):
    """Runs the backward kernels, also under `create_graph=True`, with which `torch.func.grad` calls every backward."""

    @staticmethod
    def forward(operands: Operands, wanted: str, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        (out, lse, dout, dlse), call = operands.split(tensors)
        grads = gradients(call, Outputs(out, lse), dout, dlse, names := wanted.split())
        return tuple([grads[name] for name in names])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _output: Any) -> None:
        operands, ctx.wanted, _out, _lse, *tensors = inputs
        _save(ctx, operands, (None, None, *tensors))

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        (_, _, dout, dlse), call = ctx.operands.split(ctx.saved_tensors)
        found = second_order(call, dout, dlse, dict(zip(ctx.wanted.split(), directions, strict=True)))
        of_dout = None if dout is None else found.of_incoming.out
        of_dlse = None if dlse is None else found.of_incoming.lse
        return None, None, None, None, of_dout, of_dlse, *_in_order(call, found.of_inputs)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], operands: Operands, wanted: str, *tensors: Tensor | None) -> Any:
        def run(given: Tensors) -> Any:
            return GemsBackward.apply(operands, wanted, *given)

        return over_samples(run, operands, tensors, dims[2:], info.batch_size, wanted.split())


class GemsTangent:
    """Holds autograd's rules for the tangent op, for `apply_at_one_level`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], operands: Operands, *tensors: Tensor | None) -> Any:
        own, call = operands.split(tensors)
        _save(ctx, operands, (None, None, *tensors[2:]))
        return run(*own, *call.args)

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        if dout is None and dlse is None:
            return (None,) * len(ctx.needs_input_grad)
        (_, _, *tangents), call = ctx.operands.split(ctx.saved_tensors)
        # The tangents enter linearly, so their gradients are those that the inputs would get from the outputs.
        directions = dict(zip(DIFFERENTIABLE_NAMES, tangents, strict=True))
        found = second_order(call, dout, dlse, directions)
        of_tangents = [None if tangent is None else found.gradients[name] for name, tangent in directions.items()]
        return None, None, None, None, *of_tangents, *_in_order(call, found.of_inputs)


class GemsForward:
    """Holds autograd's rules for the forward op, for `apply_at_one_level`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], options: tuple[Any, ...], *tensors: Tensor | None) -> Any:
        outputs = run(*from_parts(tensors, options).args)
        _save(ctx, Operands(("out", "lse"), options), (*outputs, *tensors))
        ctx.save_for_forward(*outputs, *tensors)
        return outputs

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        (out, lse), call = ctx.operands.split(ctx.saved_tensors)
        needed = dict(zip(call.tensor_names, ctx.needs_input_grad[2:], strict=True))
        wanted = [name for name in call.differentiable_names if needed[name]]
        if (dout is None and dlse is None) or not wanted:
            grads = {}
        elif may_have_tangents(dout, dlse, *call.tensors):  # the gradients then have tangents too
            grads = unfused_gradients(call, dout, dlse)
        else:
            tensors = out.detach(), lse.detach(), dout, dlse, *call.tensors
            found = GemsBackward.apply(Operands(_OF_BACKWARD, call.options), " ".join(wanted), *tensors)
            grads = dict(zip(wanted, found, strict=True))
        return None, None, *_in_order(call, grads)

    @staticmethod
    def jvp(ctx: Any, _run: None, _options: None, *tangents: Tensor | None) -> Any:
        (out, lse), call = ctx.operands.split(ctx.saved_tensors)
        given = {name: each for name, each in zip(call.tensor_names, tangents, strict=True) if each is not None}
        if others := [name for name in given if name not in DIFFERENTIABLE_NAMES]:
            name = "a tensor that score_mod or mask_mod captures" if others[0].startswith(MOD) else others[0]
            raise NotImplementedError(f"{name} has a tangent, which only q, k, v, a bias and sinks may have; detach it")
        # A tangent need not have its primal's dtype.
        cast = [given[name].to(getattr(call, name).dtype) if name in given else None for name in DIFFERENTIABLE_NAMES]
        return call_op(_ops_for(call).tangent, out.detach(), lse.detach(), *cast, *call.args)


def _tangent_args(args: Sequence[Any]) -> tuple[Any, FlatCall]:
    return args[: len(_OF_TANGENT)], from_args(args[len(_OF_TANGENT) :])


@hide_from_dynamo
def _forward(*args: Any) -> tuple[Tensor, ...]:
    validate_flat(call := from_args(args))
    return tuple(run_forward(call))


@hide_from_dynamo
def _tangent(*args: Any) -> tuple[Tensor, ...]:
    (out, lse, *tangents), call = _tangent_args(args)
    return tuple(run_tangent(call, Outputs(out, lse), tangents))


def _tangent_flops(*args: Any) -> int:
    (_, _, *tangents), call = _tangent_args(args)
    has_q, has_k, has_v, has_bias, _ = [each is not None for each in tangents]
    return flops.tangent(unflatten(call), has_q, has_k, has_v, has_bias)


@hide_from_dynamo
def _record_forward(keyset: Any, *args: Any) -> Any:
    call = from_args(args)
    if in_nested_jvp():  # a `jvp` rule runs with forward mode off, so the outer one would see no tangent
        return tuple(unfused(call))
    return apply_at_one_level(GemsForward, _ops_for(call).forward, keyset, call.options, *call.tensors)


@hide_from_dynamo
def _record_tangent(keyset: Any, *args: Any) -> Any:
    own, call = _tangent_args(args)
    operands = Operands(_OF_TANGENT, call.options)
    return apply_at_one_level(GemsTangent, _ops_for(call).tangent, keyset, operands, *own, *call.tensors)


def _register_vmap(op: Any, names: Sequence[str] = ()) -> None:
    """Gives a rule to an op that takes the tensors of these names, and then a call."""

    def rule(info: Any, dims: tuple[Any, ...], *args: Any) -> Any:
        count = len(names)
        call, call_dims = from_args(args[count:]), from_args(dims[count:])
        operands = Operands(names, call.options)

        def run(tensors: Tensors) -> Any:
            own, each = operands.split(tensors)
            return op(*own, *each.args)

        places: Any = (*dims[:count], *call_dims.tensors)
        return over_samples(run, operands, (*args[:count], *call.tensors), places, info.batch_size)

    torch.library.register_vmap(op, rule, lib=library)


class _Ops(NamedTuple):
    forward: Any
    tangent: Any


def _define_ops(suffix: str, call: str) -> _Ops:
    forward = define(
        f"_transformed_forward{suffix}",
        f"({call}) -> (Tensor, Tensor)",
        _forward,
        fake_forward,
        forward_flops,
    )
    tangents = ", ".join(f"Tensor? tangent_{name}" for name in DIFFERENTIABLE_NAMES)
    tangent = define(
        f"_tangent{suffix}",
        f"(Tensor out, Tensor lse, {tangents}, {call}) -> (Tensor, Tensor)",
        _tangent,
        lambda *args: fake_forward(*args[len(_OF_TANGENT) :]),
        _tangent_flops,
    )
    for op, record, names in ((forward, _record_forward, ()), (tangent, _record_tangent, _OF_TANGENT)):
        library.impl(op, record, "Autograd", with_keyset=True)
        _register_vmap(op, names)
    return _Ops(forward, tangent)


_plain_ops = _define_ops("", schema(FlatCall))
_mod_ops = _define_ops("_with_mods", f"{schema(FlatCall)}, {MODS_SCHEMA}")
_register_vmap(plain_ops.forward)  # for the calls without a backward
_register_vmap(mod_ops.forward)


def _ops_for(call: FlatCall) -> _Ops:
    return _plain_ops if call.mods is None else _mod_ops


def _needs_gathering(params: FwdParams) -> bool:
    """Says whether pages or fp8 may get a derivative that the entry point could not see through the wrappers."""
    if not params.is_paged and params.k.dtype != FLOAT8:
        return False
    if in_forward_ad():
        return True
    tensors = [tensor for tensor in flatten(params).tensors if tensor is not None]
    return torch.is_grad_enabled() and (torch.compiler.is_compiling() or any(map(requires_grad_below, tensors)))


def attend_transformed(params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES) -> Outputs:
    """Runs a call that has tangents, or is under a transform of `torch.func`."""
    if _needs_gathering(params):
        params = gathered_for_forward(params)
    call = flatten_to_save(params, deterministic, names)
    return Outputs(*call_op(_ops_for(call).forward, *call.args))
