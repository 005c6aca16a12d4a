"""Attention written out, in xformers' layouts."""

import math

import torch

import gemsattn
from gemsattn.core.reference import compare
from tests.helpers import HALF, randn


def make_qkv(len_q, len_k, heads=(2,), batch=1, grad=False):
    return [randn(batch, length, *heads, 64).requires_grad_(grad) for length in (len_q, len_k, len_k)]


def plain_attention(q, k, v, bias=None, scale=None):
    """Returns the output and the log-sum-exp. `bias` broadcasts to `(B, ..., Mq, Mk)`."""
    q, k, v = (tensor.movedim(1, -2) for tensor in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias.to(scores.dtype)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return (weights @ v).movedim(-2, 1), scores.logsumexp(-1)


def assert_like(got, function, inputs, dout=None):
    """Asserts that an output, and with `dout` the gradients after it, match `function` to the promised accuracy."""

    def results(dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        return [out] if dout is None else [out, *torch.autograd.grad(out, leaves, dout.to(dtype))]

    assert compare(got, results(torch.float64), results(HALF)) == []


def assert_with_gradients(out, function, inputs):
    dout = randn(*out.shape)
    assert_like([out, *torch.autograd.grad(out, inputs, dout)], function, inputs, dout)


def with_bias(bias=None, scale=None):
    return lambda q, k, v: plain_attention(q, k, v, bias, scale)[0]


def assert_ran(forward=0, backward=0, bias_gradient=0):
    """Asserts that these passes ran on our kernels, on whichever backend, since the last time this was asked."""
    kernels = gemsattn.stats().kernels
    passes = ("forward", "backward", "bias gradient")
    runs = [sum(count for name, count in kernels.items() if name.endswith(kind)) for kind in passes]
    assert runs == [forward, backward, bias_gradient]
    gemsattn.reset_stats()
