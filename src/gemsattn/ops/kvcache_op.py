"""Appending to a cache and attending to it: eagerly, and as ops of which Inductor copies or misplaces nothing.

Caches often are views of a pool. If an op writes two tensors of one storage, Inductor (torch 2.11) copies the second;
and it misplaces a written view whose offset is symbolic or whose base has one. So an op in a graph writes one cache,
and takes its base and where in that it lies.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.layout import empty_like_rows
from ..core.params import FwdParams, NewTokens, Outputs
from ..core.support import Names
from ..core.torch_compat import functionalized_base, hide_from_dynamo
from .flat_call import CALL_ARGS, LATER_ARGS, FlatCall, flatten, schema, unflatten
from .kvcache import append, rotates_per_token, run_with_forward, with_appended
from .torch_ops import call_op, define, forward_op, library, needs_op
from .validation import validate


@hide_from_dynamo
def append_and_forward(params: FwdParams, names: Names, new: NewTokens, out: Tensor | None) -> Outputs:
    params = with_appended(params, new)
    validate(params, names, new.cos, rotates_per_token(params))
    return run_with_forward(params, new, out)


def _append_as_ops(params: FwdParams, call: FlatCall, new: NewTokens) -> Tensor:
    """Appends to both caches, and returns q, rotated if `new` has RoPE."""
    args = *call._replace(k=None, v=None).args, *new
    call_op(append_op, params.v, False, *args)
    rotated_q: Tensor = call_op(append_op, params.k, True, *args)
    return params.q if new.cos is None else rotated_q


def append_and_forward_as_ops(params: FwdParams, names: Names, new: NewTokens) -> Outputs:
    call = flatten(with_appended(params, new), names=names)
    call = call._replace(q=_append_as_ops(params, call, new))
    return Outputs(*call_op(forward_op, *call.args))


@hide_from_dynamo
def _append_eagerly(params: FwdParams, new: NewTokens) -> Tensor:
    torch.autograd.graph.increment_version((params.k, params.v))
    return append(params, new, rotates_per_token(params)).q


def append_alone(params: FwdParams, new: NewTokens) -> Tensor:
    """Appends without attending, and returns q, rotated if `new` has RoPE.

    A token that has no place is left out. `GEMSATTN_CHECK` leaves the lengths to the call that attends to the cache.
    """
    if needs_op(params, new.k, new.v, new.cos, new.sin):
        return _append_as_ops(params, flatten(params), new)
    return _append_eagerly(params, new)


@hide_from_dynamo
def _decompose(cache: Tensor, *args: Any) -> Tensor:
    """Rewrites an append to a cache as one to the cache's base."""
    base = functionalized_base(cache)
    offset = cache.storage_offset() - base.storage_offset() * base.element_size() // cache.element_size()
    return _append_in_base(base, cache.shape, cache.stride(), int(offset), cache.dtype, *args)


@hide_from_dynamo
def _append(
    base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, is_k: bool, *args: Any
) -> Tensor:
    """Appends to one cache. The kernel writes both, so what it has for the other goes to a single row."""
    call, new, typed = FlatCall(*args[CALL_ARGS]), NewTokens(*args[LATER_ARGS]), base.view(dtype)
    cache = typed.as_strided(shape, strides, typed.storage_offset() + offset)
    other = cache.new_empty(shape[1], 1, (new.v if is_k else new.k).shape[3]).expand(*shape[:3], -1)
    params = unflatten(call._replace(k=cache, v=other) if is_k else call._replace(k=other, v=cache))
    if call.appended:  # which the call of `append_alone` leaves at 0
        validate(params, call.names, new.cos, rotates_per_token(params))
    torch.autograd.graph.increment_version(base)
    q = append(params, new if is_k else NewTokens(new.k, new.v), rotates_per_token(params)).q
    return _empty_q(is_k, *args) if q is call.q else q


def _empty_q(is_k: bool, *args: Any) -> Tensor:
    """Allocates the rotated q. Without RoPE it has no elements, since an op cannot return its argument."""
    q, is_rotated = FlatCall(*args[CALL_ARGS]).q, is_k and NewTokens(*args[LATER_ARGS]).cos is not None
    return empty_like_rows(q, q.shape[3]) if is_rotated else q.new_empty(0)


_REST = f"bool is_k, {schema(FlatCall)}, {schema(NewTokens, 'new_')}) -> Tensor"
_append_in_base = define(
    "_append_in_base",
    f"(Tensor(a!) base, SymInt[] shape, SymInt[] strides, int offset, ScalarType dtype, {_REST}",
    _append,
    lambda _base, _shape, _strides, _offset, _dtype, *args: _empty_q(*args),
    lambda *_: 0,
)
library.define(f"_append(Tensor(a!) cache, {_REST}")
library.impl("_append", _decompose, "CompositeImplicitAutograd")
append_op = torch.ops.gemsattn._append.default
