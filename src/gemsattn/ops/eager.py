"""A plain eager call with autograd, prepared for its layout. Autograd keeps it, and asks it for the backward."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..core.layout import stored_copy
from ..core.params import FwdParams, NewTokens, Outputs, learned_places, needs_gradient
from ..core.support import Names, no_backward_reasons
from ..core.torch_compat import (
    bare_apply,
    hide_from_dynamo,
    in_forward_ad,
    is_observed,
    may_have_tangents,
    needs_dispatch,
)
from ..runtime.passes import NULL, PreparedPass
from .autograd import gradients
from .backward import expect_backward
from .binding import Binding, bind, binding_of, new_lse, new_result
from .flat_call import DEFAULT_NAMES, FlatCall, flatten
from .forward import empty_output, has_bool_mask, mask_bits, plan_forward, with_new_seed
from .gradients import ROW_GRADIENTS, prepare_gradients
from .kvcache import NEW_NAMES, bind_new_tokens, plan_append, rotates_per_token
from .plan import new_planner
from .prepared import Tensors, prepared
from .validation import is_checking, validate

# Takes a call's tensors and their addresses. Returns the output, or the output and the log-sum-exp.
PreparedCall = Callable[[Tensors, list[int]], Any]
_Pick = Callable[[Sequence[Any]], tuple[Any, ...]]


class Request(NamedTuple):
    """Holds what an entry point makes of its arguments."""

    params: FwdParams
    names: Names = DEFAULT_NAMES
    deterministic: bool = False
    returns_lse: bool = False
    stack: Tensor | None = None  # of which q, k and v, or the last two, are the slices; it gets one gradient
    is_differentiable: bool = True
    new: NewTokens | None = None  # to append to the cache first
    ignores_dlse: bool = False  # as PyTorch's `varlen_attn` does
    contiguous_output: bool = False  # otherwise it has the query's order of dimensions

    def flat(self) -> FlatCall:
        return flatten(self.params, self.deterministic, self.names, self.stack)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the call's tensors that are present, by name."""
        new = () if self.new is None else (self.new.k, self.new.v, self.new.cos, self.new.sin)
        flat = self.flat()
        named = zip((*flat.tensor_names, *NEW_NAMES), (*flat.tensors, *new), strict=False)
        return {name: tensor for name, tensor in named if isinstance(tensor, Tensor)}


class _DifferentiableCall:
    """Runs a prepared forward under autograd, and prepares and runs its backward.

    It saves the tensors of the forward's slots, in their order, up to the workspace.
    """

    def __init__(
        self, forward: PreparedPass, binding: Binding, request: Request, tensors: Tensors, unsaved: int | None
    ) -> None:
        # Autograd refuses to save a tensor that was made in inference mode, such as a cached mask.
        self._copied = [
            slot for slot, each in enumerate(tensors) if slot != unsaved and each is not None and each.is_inference()
        ]
        self._forward, self._unsaved, self._returns_lse = forward, unsaved, request.returns_lse
        self._out, self._lse, self._saved = binding.slots["out"], binding.slots["lse"], max(binding.slots.values()) + 1
        self._binding = binding.with_slots(dout=self._saved, dlse=self._saved + 1)
        flat = request.flat()
        self._options, self._learned = flat.options, flat.differentiable_names
        self._has_sequences = request.params.has_sequences
        self._ignores_dlse = request.ignores_dlse

    def __call__(self, tensors: Tensors, addresses: list[int]) -> Any:
        return _apply(self, addresses, *tensors)

    def forward(self, ctx: Any, tensors: Tensors, addresses: list[int]) -> Any:
        results = self._forward.run(tensors, addresses)
        if self._unsaved is not None:
            results[self._unsaved] = None
        for slot in self._copied:
            results[slot] = stored_copy(results[slot])
        ctx.save_for_backward(*results[: self._saved])
        ctx.call = self
        ctx.set_materialize_grads(False)
        return (results[self._out], results[self._lse]) if self._returns_lse else results[self._out]

    def _wanted(self, needs_grad: Sequence[bool]) -> dict[str, int]:
        slots = self._binding.slots
        return {name: slots[name] for name in self._learned if name in slots and needs_grad[slots[name]]}

    def _prepare_backward(self, tensors: Tensors, needs_grad: Sequence[bool]) -> tuple[PreparedPass, _Pick]:
        """Returns the pass, and what picks the gradient of each argument of `GemsAttention` from its tensors."""
        wanted, call = self._wanted(needs_grad[2:]), self._binding.flat_call(tensors, self._options)
        backward = prepare_gradients(tensors, self._binding, call, wanted)
        places = {slot: backward.slots[name] for name, slot in wanted.items()}
        return backward.backward, itemgetter(*[places.get(slot, NULL) for slot in range(-2, len(needs_grad) - 2)])

    def _gradients_by_ops(self, tensors: Tensors, needs_grad: Sequence[bool]) -> list[Tensor | None]:
        """Serves a backward that is itself differentiated, traced, batched or checked."""
        binding, wanted = self._binding, self._wanted(needs_grad)
        out, lse, dout, dlse = (binding.view_of(name, tensors) for name in ("out", "lse", "dout", "dlse"))
        found = gradients(binding.flat_call(tensors, self._options), Outputs(out, lse), dout, dlse, wanted)
        grads: list[Tensor | None] = [None] * len(needs_grad)
        for name, grad in found.items():
            source = tensors[slot := wanted[name]]
            assert source is not None
            grads[slot] = binding.caller_view(name, grad) if name in ROW_GRADIENTS else grad.reshape(source.shape)
        return grads

    def backward(self, ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        saved, needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        if self._ignores_dlse:
            dout, dlse = torch.zeros_like(saved[self._out]) if dout is None else dout, None
        tensors = (*saved, dout, dlse)
        if (
            dout is None
            or torch.is_grad_enabled()
            or is_observed(dout, dlse)
            or needs_dispatch(dout)
            or needs_dispatch(dlse)
            or (in_forward_ad() and may_have_tangents(dout, dlse))
            or (self._has_sequences and is_checking())
        ):
            return None, None, *self._gradients_by_ops(tensors, needs_grad[2:])
        options = needs_grad, torch.are_deterministic_algorithms_enabled()
        (backward, pick), addresses = prepared(self._prepare_backward, tensors, options, needs_grad)
        return pick(backward.run(tensors, addresses))


class GemsAttention(torch.autograd.Function):
    """Takes a prepared call, the addresses of its tensors, and the tensors."""

    @staticmethod
    def forward(ctx: Any, call: _DifferentiableCall, addresses: list[int], *tensors: Tensor | None) -> Any:
        return call.forward(ctx, tensors, addresses)

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
        return ctx.call.backward(ctx, dout, dlse)


_apply = bare_apply(GemsAttention)


def _without_autograd(forward: PreparedPass, out: int, lse: int | None) -> PreparedCall:
    if lse is None:
        return lambda tensors, addresses: forward.run(tensors, addresses)[out]

    def call(tensors: Tensors, addresses: list[int]) -> tuple[Tensor, Tensor]:
        results = forward.run(tensors, addresses)
        return results[out], results[lse]

    return call


def _with_constants_detached(call: PreparedCall, tensors: Tensors, binding: Binding, request: Request) -> PreparedCall:
    """Detaches the tensors that get no gradient, such as ALiBi's slopes.

    Autograd would otherwise walk the graph behind them, and so free it.
    """
    learned = {binding.slots.get(name) for name in request.flat().differentiable_names}
    slots = [
        slot for slot, each in enumerate(tensors) if each is not None and each.requires_grad and slot not in learned
    ]
    if not slots:
        return call

    def detaching(given: Any, addresses: list[int]) -> Any:
        return call([each.detach() if slot in slots else each for slot, each in enumerate(given)], addresses)

    return detaching


def prepare_call(tensors: Tensors, binding: Binding, request: Request, may_hand_back: bool = False) -> PreparedCall:
    """Plans a call, and returns the function that runs it on any tensors of the same layouts.

    The request's tensors must be views of those in the binding's slots. The cache key must cover which of them need a
    gradient.
    """
    params = request.params
    planner = new_planner(tensors, params.q.device, may_hand_back)
    builder = planner.builder
    refs = with_new_seed(builder, bind(builder, params, binding))
    if request.new is not None:
        refs = plan_append(builder, refs, bind_new_tokens(builder, request.new, binding), rotates_per_token(refs))
    example = empty_output(params.q, params.v)
    out = new_result(
        builder, binding, "out", example.new_empty(example.shape) if request.contiguous_output else example
    )
    if not (request.is_differentiable and needs_gradient(params)):
        lse = new_lse(builder, binding, refs) if request.returns_lse else None
        plan_forward(planner, refs, out, lse)
        return _without_autograd(builder.build(), out.slot, None if lse is None else lse.slot)

    lse, bits, unsaved = new_lse(builder, binding, refs), None, None
    saved = {"out": out.slot, "lse": lse.slot}
    if refs.dropout is not None and refs.dropout.seed is not None:
        saved["seed"] = refs.dropout.seed.slot
    if has_bool_mask(refs) and not refs.is_empty:
        # The bits are saved, not the mask: the backward reads an eighth, and the caller may reuse the tensor.
        bits = mask_bits(builder, refs, is_result=True)
        saved["mask"], unsaved = bits.slot, binding.slots["mask"]
    if not no_backward_reasons(params, request.names):
        bias, learned = params.scoring.bias, learned_places(params)
        expect_backward(planner, refs, bias is not None and bias.requires_grad, request.deterministic, learned)
    plan_forward(planner, refs, out, lse, bits)
    call = _DifferentiableCall(builder.build(), binding.with_slots(**saved), request, tensors, unsaved)
    return _with_constants_detached(call, tensors, binding, request)


def _prepare_flat(tensors: Tensors, request: Request) -> PreparedCall:
    return prepare_call(tensors, binding_of(request.flat().tensor_names, tensors), request)


def gradient_key(tensors: Tensors) -> tuple[bool, ...] | Literal[False]:
    """Says, for the key of a prepared call, which of its tensors need a gradient."""
    return torch.is_grad_enabled() and tuple([tensor is not None and tensor.requires_grad for tensor in tensors])


@hide_from_dynamo
def attend_eagerly(request: Request) -> Outputs:
    """Serves a call whose tensors are not the caller's own arguments, but were computed from them."""
    validate(request.params, request.names)
    flat = request.flat()
    tensors = flat.tensors
    options = flat.options, gradient_key(tensors)
    call, addresses = prepared(_prepare_flat, tensors, options, request)
    return Outputs(*call(tensors, addresses))
