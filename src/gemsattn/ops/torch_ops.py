"""The passes as `torch.library` ops, for tracers and modes to see. Plain eager calls go around them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .backward import backward, bias_gradient, empty_bias_gradient, empty_gradients
from .forward import empty_outputs, forward
from .internals import hide_from_dynamo
from .params import BwdParams, Dropout, FwdParams, Masking, Outputs, Scoring

TENSORS = 5  # the arguments that come first
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, float scale, SymInt? left, SymInt? right, "
    "bool top_left, float dropout_p, float empty_lse, bool deterministic"
)


def flatten(params: FwdParams, deterministic: bool) -> tuple[Any, ...]:
    masking, dropout = params.masking, params.dropout
    seed, dropout_p = (None, 0.0) if dropout is None else (dropout.seed, dropout.probability)
    tensors = (params.q, params.k, params.v, params.dense_mask, seed)
    band = (masking.left, masking.right, masking.top_left)
    return *tensors, params.scoring.scale, *band, dropout_p, params.empty_lse, deterministic


def unflatten(call: Sequence[Any]) -> tuple[FwdParams, bool]:
    q, k, v, mask, seed, scale, left, right, top_left, dropout_p, empty_lse, deterministic = call
    dropout = None if seed is None else Dropout(dropout_p, seed=seed)
    params = FwdParams(q, k, v, Scoring(scale), Masking(left, right, top_left), dropout, empty_lse=empty_lse)
    return params if mask is None else params.with_dense_mask(mask), deterministic


def _backward_params(dout: Tensor, out: Tensor, lse: Tensor, call: Sequence[Any]) -> BwdParams:
    params, deterministic = unflatten(call)
    return BwdParams(params, Outputs(out, lse), dout, deterministic)


@hide_from_dynamo
def _forward(*call: Any) -> tuple[Tensor, ...]:
    return tuple(forward(unflatten(call)[0]))


@hide_from_dynamo
def run_backward(dout: Tensor, out: Tensor, lse: Tensor, *call: Any) -> tuple[Tensor, ...]:
    return tuple(backward(_backward_params(dout, out, lse, call))[0])


@hide_from_dynamo
def run_bias_gradient(dout: Tensor, out: Tensor, lse: Tensor, *call: Any) -> Tensor:
    return bias_gradient(_backward_params(dout, out, lse, call))


_library = torch.library.Library("gemsattn", "DEF")


def _define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + signature)
    for key in ("CPU", "CUDA"):
        _library.impl(name, kernel, key)
    torch.library.register_fake(f"gemsattn::{name}", fake, lib=_library)
    return getattr(torch.ops.gemsattn, name).default


_BACKWARD = f"(Tensor dout, Tensor out, Tensor lse, {_CALL})"
forward_op = _define(
    "_forward", f"({_CALL}) -> (Tensor, Tensor)", _forward, lambda q, _k, v, *_: tuple(empty_outputs(q, v))
)
backward_op = _define(
    "_backward", f"{_BACKWARD} -> (Tensor, Tensor, Tensor)", run_backward, lambda *a: tuple(empty_gradients(*a[3:6]))
)
bias_gradient_op = _define(
    "_bias_gradient", f"{_BACKWARD} -> Tensor", run_bias_gradient, lambda *args: empty_bias_gradient(args[6])
)
