"""Appending new tokens to a cache."""

from typing import cast

from torch import Tensor

from .. import backends
from ..core.layout import TensorRef, empty_like_rows
from ..core.params import FwdParams, FwdRefs, NewTokens, Outputs, T
from ..runtime.passes import PassBuilder, PreparedPass
from .binding import Binding, bind, binding_of, new_result
from .copies import with_readable_sequences
from .devices import required_device
from .flat_call import TENSOR_NAMES, flatten
from .forward import build_forward, is_latent
from .plan import new_planner
from .prepared import Tensors, prepared

NEW_NAMES = ("new_k", "new_v", "cos", "sin")


def with_appended(params: FwdParams[T], new: NewTokens[T]) -> FwdParams[T]:
    assert params.key_sequences is not None
    return params._replace(key_sequences=params.key_sequences._replace(appended=new.k.shape[2]))


def rotates_per_token(params: FwdParams[T]) -> bool:
    """Says, by FlashAttention's rule, whether RoPE gives each query its own position or all the first one's."""
    return params.masking.left is not None or params.masking.right is not None


def bind_new_tokens(builder: PassBuilder, new: NewTokens, binding: Binding) -> NewTokens[TensorRef]:
    views = zip(NEW_NAMES, (new.k, new.v, new.cos, new.sin), strict=True)
    k, v, cos, sin = (None if view is None else builder.ref(binding.slots[name], view) for name, view in views)
    return NewTokens(cast(TensorRef, k), cast(TensorRef, v), cos, sin, new.interleaved)


def plan_append(
    builder: PassBuilder,
    params: FwdRefs,
    new: NewTokens[TensorRef],
    q_per_token: bool,
    rotated_q: TensorRef | None = None,
) -> FwdRefs:
    """Plans the append to `params.k` and `params.v`, and returns the call that attends to the longer cache."""
    params = with_appended(params, new)
    if 0 in (params.batch, *params.k.shape, params.key_capacity):
        return params
    params = with_readable_sequences(builder, params)
    rotated_q = params.q if new.cos is None else rotated_q or builder.scratch(params.q.shape, params.q.dtype)
    cache = params._replace(is_latent=is_latent(builder, params.k, params.v))
    backends.helpers.append(builder, cache, new, rotated_q, q_per_token)
    builder.count_as("cache append")
    return params._replace(q=rotated_q)


def _prepare(tensors: Tensors, params: FwdParams, new: NewTokens, q_per_token: bool) -> tuple[PreparedPass, int]:
    binding, where = binding_of((*TENSOR_NAMES, *NEW_NAMES), tensors), params.q.device
    builder = PassBuilder(tensors, where, required_device(where))
    rotated_q = (
        None if new.cos is None else new_result(builder, binding, "q", empty_like_rows(params.q, params.q.shape[3]))
    )
    refs, new_refs = bind(builder, params, binding), bind_new_tokens(builder, new, binding)
    slot = plan_append(builder, refs, new_refs, q_per_token, rotated_q).q.slot
    return builder.build(), slot


def append(params: FwdParams, new: NewTokens, q_per_token: bool) -> FwdParams:
    """Writes into `params.k` and `params.v`, and returns the call that attends to the longer cache."""
    call = flatten(params)
    tensors = (*call.tensors, new.k, new.v, new.cos, new.sin)
    options = call.options, new.interleaved, q_per_token
    (appending, q_slot), addresses = prepared(_prepare, tensors, options, params, new, q_per_token)
    q: Tensor = appending.run(tensors, addresses)[q_slot]
    return with_appended(params, new)._replace(q=q)


def _prepare_with_forward(tensors: Tensors, params: FwdParams, new: NewTokens) -> tuple[PreparedPass, int, int]:
    binding, planner = binding_of((*TENSOR_NAMES, *NEW_NAMES, "out"), tensors), new_planner(tensors, params.q.device)
    refs, new_refs = bind(planner.builder, params, binding), bind_new_tokens(planner.builder, new, binding)
    return build_forward(
        planner, binding, params, plan_append(planner.builder, refs, new_refs, rotates_per_token(refs))
    )


def run_with_forward(params: FwdParams, new: NewTokens, out: Tensor | None) -> Outputs:
    """Appends and attends in one pass, so that a forward which cannot be planned leaves the cache as it was."""
    call = flatten(params)
    tensors = (*call.tensors, new.k, new.v, new.cos, new.sin, out)
    options = call.options, new.interleaved
    (both, out_slot, lse_slot), addresses = prepared(_prepare_with_forward, tensors, options, params, new)
    results = both.run(tensors, addresses)
    return Outputs(results[out_slot], results[lse_slot])
