"""Unfused attention in plain PyTorch: the oracle, and the route to second derivatives."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .params import FwdParams, Outputs

# Against float64, our largest error is at most this many times that of unfused attention in the same dtype.
OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3


def visibility(params: FwdParams) -> Tensor:
    masking, len_q, len_k = params.masking, params.q.shape[2], params.k.shape[2]
    keys, queries = (torch.arange(length, device=params.q.device) for length in (len_k, len_q))
    beyond_diagonal = keys - queries[:, None] - (0 if masking.top_left else len_k - len_q)
    visible = torch.ones_like(beyond_diagonal, dtype=torch.bool)
    if masking.left is not None:
        visible &= beyond_diagonal >= -masking.left
    if masking.right is not None:
        visible &= beyond_diagonal <= masking.right
    return visible if masking.mask is None else visible & masking.mask


def attention(params: FwdParams, dtype: torch.dtype = torch.float64) -> Outputs:
    """With every step in `dtype`. Of the optional features it knows windows, masks and biases."""
    q, k, v = (tensor.to(dtype) for tensor in (params.q, params.k, params.v))
    k, v = (tensor.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1) for tensor in (k, v))
    scores = q @ k.mT * params.scoring.scale
    if params.scoring.bias is not None:
        scores = scores + params.scoring.bias.to(dtype)
    scores = scores.masked_fill(~visibility(params), -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = scores.softmax(-1).masked_fill(empty, 0) @ v
    return Outputs(out, scores.logsumexp(-1).masked_fill(empty[..., 0], params.empty_lse))


def results(params: FwdParams, dout: Tensor | None, dtype: torch.dtype) -> list[Tensor]:
    """The output and, given `dout`, the gradients of q, k and v."""
    q, k, v = (tensor.detach().to(dtype).requires_grad_(dout is not None) for tensor in params[:3])
    with torch.enable_grad():
        out = attention(params._replace(q=q, k=k, v=v), dtype).out
    return [out.detach(), *(() if dout is None else torch.autograd.grad(out, (q, k, v), dout.to(dtype)))]


def faults(got: Sequence[Tensor], params: FwdParams, dout: Tensor | None = None) -> list[str]:
    """How an output, followed by its gradients if `dout` is given, misses the accuracy that we promise."""
    dtype = params.q.dtype
    exact, unfused = results(params, dout, torch.float64), results(params, dout, dtype)
    found = []
    for name, ours, right, plain in zip(("out", "dq", "dk", "dv")[: len(exact)], got, exact, unfused, strict=True):
        if ours.shape != right.shape or ours.dtype != dtype:
            found.append(f"{name} is {ours.dtype} {tuple(ours.shape)}, not {dtype} {tuple(right.shape)}")
        elif right.numel():
            error, plain_error = ((tensor.detach() - right).abs().max().item() for tensor in (ours, plain))
            # Unfused attention is exact in degenerate cases, such as one key; allow for rounding all the same.
            epsilon = torch.finfo(dtype).eps / 2 * right.abs().max().item() + 1e-5
            allowed = (OUTPUT_FACTOR if name == "out" else GRADIENT_FACTOR) * plain_error + epsilon
            if not error <= allowed:
                found.append(f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed")
    return found
