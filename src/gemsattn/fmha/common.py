"""The inputs of a call, under the module name that they have in xformers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..api import checks
from .description import AttentionBias

Bias = Tensor | AttentionBias | None
Dequantize = Callable[[Tensor, Tensor], Tensor]


@dataclass(eq=False)
class Inputs:
    """Holds the arguments of `memory_efficient_attention`, as an op's `supports` takes them."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Bias = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False
    deterministic: bool = False


class ScaledTensor(Tensor):
    """Holds fp8 data that stands for `data * scale`. Any operation on it returns a plain tensor, without the scale.

    The kernels multiply by `scale` themselves; `dequant_func` and `original_dtype` serve `dequantize`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _plain: Tensor  # the same memory: a compiled graph cannot take the subclass itself
    scale: Tensor
    dequant_func: Dequantize
    original_dtype: torch.dtype

    def __new__(
        cls,
        data: Tensor,
        scale: Tensor,
        dequant_func: Dequantize,
        original_dtype: torch.dtype,
        require_grad: bool = False,
    ) -> "ScaledTensor":
        checks.dense(data=data, scale=scale)
        scaled = data.detach().as_subclass(cls)
        scaled.requires_grad_(require_grad)
        scaled._plain = data.detach()
        scaled.scale, scaled.dequant_func, scaled.original_dtype = scale, dequant_func, original_dtype
        return scaled

    def unpack(self) -> tuple[Tensor, Tensor]:
        return self.view(self.shape) if self.requires_grad else self._plain, self.scale

    def dequantize(self) -> Tensor:
        return self.dequant_func(self.float(), self.scale).to(self.original_dtype)


def _scaled_by_head(data: Tensor, scale: Tensor) -> Tensor:
    scale = torch.atleast_2d(scale)
    return data * scale.view(scale.shape[0], 1, scale.shape[1], *[1] * (data.dim() - 3))


def pack_fp8_tensorwise_per_head(x: Tensor, scale: Tensor | float, original_dtype: torch.dtype) -> ScaledTensor:
    """Wraps fp8 data in a `ScaledTensor`.

    `scale` is a number, or float32 that broadcasts to `(sequences, key heads)`.
    """
    checks.dense(x=x)
    if not isinstance(scale, Tensor):
        scale = torch.full((1,), checks.number("scale", scale), dtype=torch.float32, device=x.device)
    return ScaledTensor(x, scale, _scaled_by_head, original_dtype)
