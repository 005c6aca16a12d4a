"""Which path stock PyTorch would send a call to, and keeping what that path promises when we take the call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..api.sdpa import translate
from ..core import torch_compat
from ..core.layout import VECTOR, empty_with_padded_rows, stored_copy, unexpanded
from ..core.params import FwdParams, Outputs
from ..ops.eager import PreparedCall, gradient_key
from ..ops.prepared import Tensors
from ..runtime.device import interpreting

_Copy = Callable[[Tensor], Tensor]
_EFFICIENT_ALIGNMENT = 8  # elements, of each stride of a bias


def has_aten_overrides(query: Tensor) -> bool:
    """Says whether the fused ATen ops are hooked on the query's device."""
    return query.is_cuda or (query.is_cpu and interpreting())


def _backends(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> set[SDPBackend]:
    """Returns the backends that PyTorch might choose.

    It is asked only on devices with ATen overrides: elsewhere it may have no kernel for the question.
    """
    if not has_aten_overrides(args[0]):
        return {SDPBackend.MATH}
    return torch_compat.pytorchs_backends(*args, scale=scale, enable_gqa=enable_gqa)


def goes_to_fused_op(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> bool:
    return SDPBackend.MATH not in _backends(args, scale, enable_gqa)


def is_unfused(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> bool:
    """Says whether PyTorch would take its math path. On Intel's GPUs it has a fused kernel that we do not override."""
    if args[0].is_xpu:
        return SDPBackend.MATH in torch_compat.pytorchs_backends(*args, scale=scale, enable_gqa=enable_gqa)
    return not goes_to_fused_op(args, scale, enable_gqa)


def any_input_needs_gradient(args: tuple[Any, ...]) -> bool:
    return any(gradient_key(args[:4]) or ())


class _Copied(torch.autograd.Function):
    """Passes the gradient through a copy that keeps an expanded tensor expanded."""

    @staticmethod
    def forward(_ctx: Any, tensor: Tensor, copy: _Copy) -> Tensor:
        return copy(tensor)

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _plain_copy(tensor: Tensor) -> Tensor:
    return _Copied.apply(tensor, stored_copy) if 0 in tensor.stride() else tensor.clone()


def _with_padded_rows(bias: Tensor) -> Tensor:
    stored = unexpanded(bias)
    return empty_with_padded_rows(stored, stored.shape).copy_(stored).expand(bias.shape)


def _padded_copy(bias: Tensor) -> Tensor:
    """Copies a bias into padded rows.

    Both passes can read those in place, where each would have copied the original.
    """
    return _Copied.apply(bias, _with_padded_rows) if bias.requires_grad else _with_padded_rows(bias)


def _is_unaligned(bias: Tensor) -> bool:
    return bias.dim() > 0 and (bias.stride(-1) != 1 or any(each % _EFFICIENT_ALIGNMENT for each in bias.stride()[:-1]))


class StockPath(NamedTuple):
    """Says what a program may rely on in stock PyTorch.

    Its math path saves none of a call's own tensors for the backward, and a fused path none that it had to pad. The
    program may change those in place, so our backward must read copies.
    """

    copies: tuple[_Copy | None, ...] = ()  # of q, k, v and the bias; empty if none is needed
    copies_output: bool = False
    contiguous_output: bool = False

    def copied(self, tensors: Tensors) -> list[Any]:
        pairs = zip(tensors, self.copies, strict=False)
        return [each if each is None or copy is None else copy(each) for each, copy in pairs]


def stock_path_of(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> StockPath:
    query, _, value, mask = args[:4]
    if query.numel() == 0 or value.numel() == 0:  # PyTorch answers an empty call before it chooses a backend
        return StockPath()
    backends = _backends(args, scale, enable_gqa)
    is_math = SDPBackend.MATH in backends
    contiguous = is_math and has_aten_overrides(query)
    if not any_input_needs_gradient(args):
        return StockPath(contiguous_output=contiguous)
    has_bias = mask is not None and mask.dtype != torch.bool  # a bool mask is never saved as it is
    if is_math:
        return StockPath((*[_plain_copy] * 3, _plain_copy if has_bias else None), True, contiguous)
    # Among the fused backends only flash attention takes such a head dim, and PyTorch pads it.
    of_rows = _plain_copy if query.shape[-1] * query.itemsize % VECTOR else None
    of_bias = _padded_copy if has_bias and SDPBackend.EFFICIENT_ATTENTION in backends and _is_unaligned(mask) else None
    return StockPath((of_rows, of_rows, of_rows, of_bias) if of_rows or of_bias else ())


def attend_anew(
    run: Callable[[FwdParams], Outputs], tensors: Tensors, options: tuple[Any, ...], path: StockPath
) -> Tensor:
    """Translates the call anew, so that autograd sees its tensors being copied and broadcast."""
    if path.copies:
        tensors = path.copied(tensors)
    batched = translate(*(*tensors, None)[:4], *options)  # type: ignore[arg-type]
    out = batched.shaped(run(batched.params).out)
    if path.contiguous_output and not out.is_contiguous():
        return out.contiguous()
    return out.clone() if path.copies_output else out


def on_copies(run: PreparedCall, path: StockPath) -> PreparedCall:
    """Runs a call that was prepared on copies on new ones each time.

    The layout of a copy follows from its original's, so the key of the call covers it.
    """

    def call(tensors: Tensors, _addresses: list[int]) -> Any:
        copies = path.copied(tensors)
        out = run(copies, [0 if each is None else each.data_ptr() for each in copies])
        return out.clone() if path.copies_output else out

    return call
