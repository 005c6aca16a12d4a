"""The passes without autograd, into tensors that the caller may have given. A tracer sees an op and a copy."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..core.params import BwdParams, FwdParams, NewTokens, Outputs, output_dtype
from ..core.support import Names
from ..core.torch_compat import hide_from_dynamo, in_forward_ad
from ..ops.flat_call import flatten
from ..ops.forward import forward
from ..ops.gradients import backward
from ..ops.kvcache_op import append_and_forward, append_and_forward_as_ops
from ..ops.torch_ops import backward_op, call_op, forward_op, needs_op
from ..ops.validation import validate
from . import checks
from .flash_args import heads_first, without_batch


def _check_rows(name: str, tensor: Tensor, like: Tensor, dim: int, is_packed: bool) -> None:
    """Checks that a caller's tensor has the rows and heads of `like`, and the output's dtype."""
    batch, heads, rows, _ = like.shape
    shape = (rows, heads, dim) if is_packed else (batch, rows, heads, dim)
    checks.matches(name, tensor, shape, output_dtype(like), like.device)


def _target(given: Tensor | None, inputs: Iterable[Tensor]) -> Tensor | None:
    """Returns the kernels' view of a destination, or `None` if they might still be reading its memory."""
    if given is None or given.untyped_storage().data_ptr() in {t.untyped_storage().data_ptr() for t in inputs}:
        return None
    return heads_first(given)


def _result(written: Tensor, given: Tensor | None, target: Tensor | None, is_packed: bool) -> Tensor:
    """Returns a result in the caller's layout, and copies it to `given` if the kernels wrote it elsewhere."""
    if target is None or given is None:
        rows = written.transpose(1, 2).squeeze(0) if is_packed else written.transpose(1, 2)
        # A view made without gradients could not be changed in place.
        return rows.detach() if given is None else given.copy_(rows)
    torch.autograd.graph.increment_version(given)
    return given


@hide_from_dynamo
def _forward_eagerly(params: FwdParams, names: Names, target: Tensor | None, new: NewTokens | None) -> Outputs:
    if new is not None:
        return append_and_forward(params, names, new, target)
    validate(params, names)
    return forward(params, target)


def _refuse_tangents(params: FwdParams, names: Names, new: NewTokens | None) -> None:
    tensors = (*flatten(params).tensors, *(() if new is None else (new.k, new.v, new.cos, new.sin)))
    if any(tensor is not None and unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(
            f"{names.q}, {names.k}, {names.v} or another argument has a tangent, but this function has no derivative; "
            "detach it, or call gemsattn.attention"
        )


def forward_into(
    params: FwdParams, names: Names, out: Tensor | None, new: NewTokens | None = None
) -> tuple[Tensor, Tensor]:
    """Appends `new`, runs the forward, and returns the output and the log-sum-exp in the caller's layout."""
    if in_forward_ad():
        _refuse_tangents(params, names, new)
    is_packed = params.query_sequences is not None
    if out is not None:
        _check_rows("out", out, params.q, params.v.shape[3], is_packed)
        checks.destinations(out=out)
    target = None
    if not needs_op(params, out, *(() if new is None else (new.k, new.v, new.cos, new.sin))):
        target = _target(out, params.qkv)
        written, lse = _forward_eagerly(params, names, target, new)
    elif new is None:
        written, lse = call_op(forward_op, *flatten(params, names=names).args)
    else:
        written, lse = append_and_forward_as_ops(params, names, new)
    return _result(written, out, target, is_packed), without_batch(lse, params)


@hide_from_dynamo
def _backward_eagerly(params: BwdParams, names: Names, targets: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    validate(params.forward, names)
    grads, delta = backward(params, targets)
    return *grads, delta


def backward_into(
    params: FwdParams,
    names: Names,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    given: tuple[Tensor | None, Tensor | None, Tensor | None],
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns dq, dk and dv in the caller's layout, and `sum(out * dout)` in the kernels'."""
    q, is_packed = params.q, params.query_sequences is not None
    deterministic = checks.flag("deterministic", deterministic)
    packings = is_packed, *[is_packed and not params.has_cache] * 2
    for name, tensor in (("dout", dout), ("out", out)):
        _check_rows(name, tensor, q, params.v.shape[3], is_packed)
    checks.matches("softmax_lse", lse, q.shape[1 if is_packed else 0 : 3], torch.float32, q.device)
    for name, grad, source, packing in zip(("dq", "dk", "dv"), given, params.qkv, packings, strict=True):
        if grad is not None:
            _check_rows(name, grad, source, source.shape[3], packing)
    checks.destinations(dq=given[0], dk=given[1], dv=given[2])

    dout, outputs = heads_first(dout), Outputs(heads_first(out), lse.unsqueeze(0) if is_packed else lse)
    targets: list[Tensor | None] = [None, None, None]
    if needs_op(params, dout, *outputs, *given, params.dropout and params.dropout.seed):
        flat = flatten(params, deterministic, names)._replace(has_all_keys=False)
        *grads, _, delta = call_op(backward_op, dout, *outputs, None, *flat.args)
    else:
        targets = [_target(grad, (dout, *outputs, *params.qkv)) for grad in given]
        call = BwdParams(params, outputs, dout, deterministic, has_all_keys=False)
        *grads, delta = _backward_eagerly(call, names, targets)
    dq, dk, dv = [_result(*result) for result in zip(grads, given, targets, packings, strict=True)]
    return dq, dk, dv, delta
