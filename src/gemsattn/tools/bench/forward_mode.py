"""Measuring `torch.func.jvp` through SDPA against PyTorch's math path, which alone has a tangent."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core import reference
from .calls import BoundCall, Inputs, make_inputs, time_passes
from .implementations import SWITCHES, Attention
from .rows import CallRow
from .timing import OURS, STOCK, Result

MATH = "math"


@dataclass(frozen=True)
class JvpRow:
    call: CallRow

    @property
    def name(self) -> str:
        return self.call.name

    def shrunk(self) -> "JvpRow":
        return JvpRow(self.call.shrunk())


JVP_ROW = JvpRow(CallRow("jvp", 2, 16, 16, 4096, 4096, 128, passes=("forward",), token_major=False))


def _jvp(attend: Attention, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and its tangent, given q, k, v and theirs."""
    out, tangent, *_ = torch.func.jvp(attend, tensors[:3], tensors[3:])
    return out, tangent


def _ours(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    with SWITCHES[OURS]():
        return _jvp(torch.nn.functional.scaled_dot_product_attention, *tensors)


def _math(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    with SWITCHES[STOCK](), sdpa_kernel(SDPBackend.MATH):
        return _jvp(torch.nn.functional.scaled_dot_product_attention, *tensors)


def jvp_calls(row: JvpRow, device: torch.device) -> dict[str, BoundCall]:
    qkv, dout, _ = make_inputs(row.call, device)
    inputs = Inputs([*qkv, *map(torch.randn_like, qkv)], dout, None)
    return {MATH: BoundCall(_math, inputs), OURS: BoundCall(_ours, inputs)}


def _unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT * q.shape[3] ** -0.5).softmax(-1) @ v


def _faults(row: JvpRow, attend: Attention, inputs: Inputs) -> list[str]:
    """Returns the errors of the last head of the last sequence against float64."""
    exact, unfused = (
        _jvp(_unfused, *(tensor[-1:, -1:].to(dtype) for tensor in inputs.qkv))
        for dtype in (torch.float64, row.call.dtype)
    )
    return reference.compare([tensor[-1:, -1:] for tensor in attend(*inputs.qkv)], exact, unfused, ("tangent",))


def measure_jvp(row: JvpRow, device: torch.device, rounds: int) -> list[Result]:
    torch.manual_seed(0)
    results = [Result(row.name, "forward", baseline=MATH)]
    return time_passes(results, jvp_calls(row, device), functools.partial(_faults, row), device, rounds)
