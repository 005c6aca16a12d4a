"""Unfused attention in plain PyTorch: the oracle, and the route to second derivatives."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .dropout import rescale, threshold
from .params import Dropout, FwdParams, Outputs

# Against float64, our largest error is at most this many times that of unfused attention in the same dtype.
OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3
_WORD = 2**32 - 1


def visibility(params: FwdParams) -> Tensor:
    masking, len_q, len_k = params.masking, params.q.shape[2], params.k.shape[2]
    keys, queries = (torch.arange(length, device=params.q.device) for length in (len_k, len_q))
    beyond_diagonal = keys - queries[:, None] - (0 if masking.top_left else len_k - len_q)
    visible = torch.ones_like(beyond_diagonal, dtype=torch.bool)
    if masking.left is not None:
        visible &= beyond_diagonal >= -masking.left
    if masking.right is not None:
        visible &= beyond_diagonal <= masking.right
    if (mask := masking.mask) is None:
        return visible
    return visible & (mask if mask.dtype == torch.bool else (mask[..., keys // 32] >> keys % 32) & 1 != 0)


def philox(left: Tensor, right: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Philox-2x32-7 on the low words of int64 tensors."""
    for _ in range(7):
        product = (left & _WORD) * 0xD256D193
        left, right, key = (product >> 32) ^ key ^ right, product, key + 0x9E3779B9
    return left & _WORD, right & _WORD


def kept(params: FwdParams, dropout: Dropout, flat_heads: Tensor | None = None) -> Tensor:
    """The kernels' dropout pattern, `(B, H, Lq, Lk)`. A part of a larger call names its heads' places in that call."""
    batch, heads, len_q, _ = params.q.shape
    numbers, queries, keys = (
        torch.arange(n, device=params.q.device) for n in (batch * heads, len_q, params.k.shape[2])
    )
    seed, queries = cast(Tensor, dropout.seed), queries[:, None]
    first_rows = (numbers if flat_heads is None else flat_heads).view(batch, heads, 1, 1) * len_q
    left, right = philox(first_rows + (queries & ~8), (seed >> 32) + (keys & ~8), seed & _WORD)
    word = torch.where(queries & 8 == 0, left, right)
    return torch.where(keys & 8 == 0, word >> 16, word & 0xFFFF) >= threshold(dropout.probability)


def attention(params: FwdParams, dtype: torch.dtype = torch.float64, keep: Tensor | None = None) -> Outputs:
    """With every step in `dtype`. It knows windows, masks, biases and dropout, whose pattern `keep` may replace."""
    q, k, v = (tensor.to(dtype) for tensor in (params.q, params.k, params.v))
    k, v = (tensor.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1) for tensor in (k, v))
    scores = q @ k.mT * params.scoring.scale
    if (bias := params.scoring.bias) is not None:
        scores = scores + bias  # a float32 bias widens 16-bit scores
        if params.masking.false_value is not None:
            scores = scores.masked_fill(bias == params.masking.false_value, -math.inf)
    scores = scores.masked_fill(~visibility(params), -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0).to(dtype)
    if (dropout := params.dropout) is not None:
        weights = weights * (kept(params, dropout) if keep is None else keep) * rescale(dropout.probability)
    return Outputs(weights @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], params.empty_lse))


def results(params: FwdParams, dout: Tensor | None, dtype: torch.dtype, keep: Tensor | None = None) -> list[Tensor]:
    """The output and, given `dout`, the gradients of q, k and v, and of the bias if it requires one."""
    inputs = [tensor.detach().to(dtype).requires_grad_(dout is not None) for tensor in params[:3]]
    params = FwdParams(inputs[0], inputs[1], inputs[2], *params[3:])
    if (bias := params.scoring.bias) is not None and bias.requires_grad:
        inputs.append(bias.detach().to(torch.promote_types(bias.dtype, dtype)).requires_grad_())
        params = params.with_dense_mask(inputs[3])
    with torch.enable_grad():
        out = attention(params, dtype, keep).out
    return [out.detach(), *(() if dout is None else torch.autograd.grad(out, inputs, dout.to(dtype)))]


def faults(
    got: Sequence[Tensor], params: FwdParams, dout: Tensor | None = None, keep: Tensor | None = None
) -> list[str]:
    """How an output, followed by its gradients if `dout` is given, misses the accuracy that we promise."""
    return compare(got, results(params, dout, torch.float64, keep), results(params, dout, params.q.dtype, keep))


def compare(got: Sequence[Tensor], exact: Sequence[Tensor], unfused: Sequence[Tensor]) -> list[str]:
    dtype = unfused[0].dtype
    found = []
    names = ("out", "dq", "dk", "dv", "dbias")[: len(exact)]
    for name, ours, right, plain in zip(names, got, exact, unfused, strict=True):
        if ours.shape != plain.shape or ours.dtype != plain.dtype:
            found.append(f"{name} is {ours.dtype} {tuple(ours.shape)}, not {plain.dtype} {tuple(plain.shape)}")
        elif right.numel():
            error, plain_error = ((tensor.detach() - right).abs().max().item() for tensor in (ours, plain))
            # Unfused attention is exact in degenerate cases, such as one key; allow for rounding all the same.
            epsilon = torch.finfo(dtype).eps / 2 * right.abs().max().item() + 1e-5
            allowed = (OUTPUT_FACTOR if name == "out" else GRADIENT_FACTOR) * plain_error + epsilon
            if not error <= allowed:
                found.append(f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed")
    return found
