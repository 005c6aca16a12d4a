"""Holds any SDPA call under `enable(strict=True)` to PyTorch's math path, which defines ranks and broadcasting."""

import warnings

import torch

import gemsattn
from gemsattn.api.sdpa import translate
from gemsattn.core import reference
from tests.helpers import additive, assert_counts, next_dropout, randn, sdpa


def _math(tensors, dout, dtype, **options):
    """The output and the gradients, with every step in `dtype`."""
    leaves = [
        additive(t, dtype=dtype) if t.dtype == torch.bool else t.detach().to(torch.promote_types(t.dtype, dtype))
        for t in tensors
    ]
    wanted = [leaf.requires_grad_() for leaf, tensor in zip(leaves, tensors, strict=True) if tensor.requires_grad]
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dropout mask should only be used for testing")
            out, _ = torch._scaled_dot_product_attention_math(*leaves, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    return [out.detach(), *torch.autograd.grad(out, wanted, dout.to(dtype))]


def _ideally_fused(tensors, dout, exact, options, dropout):
    """The exact results, but for what every fused backward takes rounded: the output, and a float32 log-sum-exp."""
    leaves = [tensor.detach().double().requires_grad_() if tensor.requires_grad else tensor for tensor in tensors]
    params = translate(*leaves, *[None] * (4 - len(leaves)), **options).params
    out, lse = reference.attention(params._replace(dropout=dropout))
    dout, wanted = dout.reshape(out.shape), [leaf for leaf in leaves if leaf.requires_grad]
    drifts = (dout * (lse - lse.float()).nan_to_num(0)[..., None], ((out - out.to(dout.dtype)) * dout).sum(-1))
    errors = torch.autograd.grad((out, lse), wanted, drifts)
    return [exact[0], *(grad + error for grad, error in zip(exact[1:], errors, strict=True))]


def outcomes(backend, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """The output and the gradients: ours, the exact ones, and those whose error sets the scale for ours."""
    tensors = [q, k, v] if attn_mask is None else [q, k, v, attn_mask]
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    dropout = next_dropout(dropout_p)
    with gemsattn.enable(strict=True):
        out = sdpa(*tensors, **options)
    dout = randn(*out.shape, dtype=out.dtype)
    got = [out, *torch.autograd.grad(out, [tensor for tensor in tensors if tensor.requires_grad], dout)]
    keep = None
    if dropout_p:
        keep = reference.kept(translate(q, k, v, attn_mask, **options).params, dropout).view(*out.shape[:-1], -1)
    exact, unfused = (_math(tensors, dout, dtype, **options, dropout_mask=keep) for dtype in (torch.float64, q.dtype))
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in unfused]
    sums_scores = len(got) == 5 and attn_mask.dim() > 0 and attn_mask.shape[-1] > 1
    assert_counts(backend, forward=1, backward=1, handled=1, bias_gradient=int(sums_scores))
    # Where a softmax is nearly one-hot, unfused attention has next to no error by which to measure ours.
    ideal = _ideally_fused(tensors, dout, exact, options, dropout if dropout_p else None)
    yardstick = [
        max(plain, fused.to(plain.dtype), key=lambda result: (result - right).abs().max())
        for plain, fused, right in zip(unfused, ideal, exact, strict=True)
    ]
    return got, exact, yardstick


def check_call(*args, **kwargs):
    assert reference.compare(*outcomes(*args, **kwargs)) == []
