"""Both passes as `torch.library` ops, for tracers and modes to see. Plain eager calls go around them."""

import torch
from torch import Tensor

from .backward import backward, empty_gradients
from .forward import empty_outputs, forward
from .internals import hide_from_dynamo
from .params import BwdParams, FwdParams, Masking, Outputs, Scoring

Options = tuple[float, int | None, int | None, bool, float, bool]
_OPTIONS = "float scale, SymInt? left, SymInt? right, bool top_left, float empty_lse, bool deterministic"


def to_options(params: FwdParams, deterministic: bool) -> Options:
    masking = params.masking
    return params.scoring.scale, masking.left, masking.right, masking.top_left, params.empty_lse, deterministic


def from_options(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[FwdParams, bool]:
    scale, left, right, top_left, empty_lse, deterministic = options
    return FwdParams(q, k, v, Scoring(scale), Masking(left, right, top_left), empty_lse=empty_lse), deterministic


@hide_from_dynamo
def _forward(q: Tensor, k: Tensor, v: Tensor, *options: object) -> tuple[Tensor, ...]:
    return tuple(forward(from_options(q, k, v, options)[0]))  # type: ignore[arg-type]


@hide_from_dynamo
def run_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *options: object
) -> tuple[Tensor, ...]:
    params, deterministic = from_options(q, k, v, options)  # type: ignore[arg-type]
    return tuple(backward(BwdParams(params, Outputs(out, lse), dout, deterministic))[0])


_library = torch.library.Library("gemsattn", "DEF")
_library.define(f"_forward(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    f"_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)"
)
for _key in ("CPU", "CUDA"):
    _library.impl("_forward", _forward, _key)
    _library.impl("_backward", run_backward, _key)
torch.library.register_fake("gemsattn::_forward", lambda q, _k, v, *_: tuple(empty_outputs(q, v)), lib=_library)
torch.library.register_fake(
    "gemsattn::_backward", lambda _dout, q, k, v, *_: tuple(empty_gradients(q, k, v)), lib=_library
)

forward_op = torch.ops.gemsattn._forward.default
backward_op = torch.ops.gemsattn._backward.default
