"""Which calls stock PyTorch would send to its math path, and keeping what that path promises when we take them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.sdpa import translate
from ..core import torch_compat
from ..core.layout import stored_copy
from ..core.params import FwdParams, Outputs
from ..ops.eager import PreparedCall, gradient_key
from ..ops.prepared import Tensors
from ..runtime.device import interpreting


def has_leaves(query: Tensor) -> bool:
    """Says whether the fused ATen ops are hooked on the query's device."""
    return query.is_cuda or (query.is_cpu and interpreting())


def goes_to_a_leaf(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> bool:
    """PyTorch is asked only where there are leaves: elsewhere it may have no kernel for the question."""
    return has_leaves(args[0]) and not torch_compat.pytorch_chooses_math(*args, scale=scale, enable_gqa=enable_gqa)


def any_input_needs_gradient(args: tuple[Any, ...]) -> bool:
    return any(gradient_key(args[:4]) or ())


class MathPath(NamedTuple):
    """What a program may rely on where stock PyTorch takes its math path."""

    changes_in_place: bool  # to the inputs and the output, before the backward, which in our case reads them
    contiguous_output: bool


def math_path_of(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> MathPath:
    # PyTorch answers an empty call before it chooses a backend.
    may_be_math = args[0].numel() > 0 and args[2].numel() > 0 and not goes_to_a_leaf(args, scale, enable_gqa)
    return MathPath(may_be_math and any_input_needs_gradient(args), may_be_math and has_leaves(args[0]))


class _StoredCopy(torch.autograd.Function):
    """Is `clone`, but an expanded tensor stays expanded."""

    @staticmethod
    def forward(_ctx: Any, tensor: Tensor) -> Tensor:
        return stored_copy(tensor)

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _own_copy(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.dtype == torch.bool:  # a bool mask is never saved as it is
        return tensor
    return _StoredCopy.apply(tensor) if 0 in tensor.stride() else tensor.clone()


def own_copies(tensors: Tensors) -> list[Any]:
    """Copies the tensors that the backward reads, so that the caller may change the originals."""
    return [*map(_own_copy, tensors)]


def attend_anew(
    run: Callable[[FwdParams], Outputs], tensors: Tensors, options: tuple[Any, ...], math: MathPath
) -> Tensor:
    """Translates the call anew, so that autograd sees its tensors being copied and broadcast."""
    if math.changes_in_place:
        tensors = own_copies(tensors)
    batched = translate(*(*tensors, None)[:4], *options)  # type: ignore[arg-type]
    out = batched.shaped(run(batched.params).out)
    if math.contiguous_output and not out.is_contiguous():
        return out.contiguous()
    return out.clone() if math.changes_in_place else out


def on_copies(run: PreparedCall) -> PreparedCall:
    """Runs a call that was prepared on copies on new ones each time, and returns a copy of its output.

    The layout of a copy follows from its original's, so the key of the call covers it.
    """

    def call(tensors: Tensors, _addresses: list[int]) -> Any:
        copies = own_copies(tensors)
        return run(copies, [0 if each is None else each.data_ptr() for each in copies]).clone()

    return call
