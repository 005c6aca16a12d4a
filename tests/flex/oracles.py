"""What FlexAttention means, twice: by PyTorch's own unfused function, and by calling the mods on whole tensors."""

import math
import warnings
from unittest import mock

import torch
from torch.nn.attention import flex_attention as stock

import gemsattn
from gemsattn.core import reference
from tests.helpers import DEVICE, assert_counts, randn


def by_pytorch(q, k, v, score_mod, block_mask):
    """It reads a block mask's function and not its lists. It has a backward on the CPU too, but refuses to run it."""
    torch.compiler.reset()
    with mock.patch.object(stock, "_validate_device"), warnings.catch_warnings(action="ignore"):
        aux = stock.AuxRequest(lse=True)
        out, (lse, _) = stock.flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_aux=aux)
    return out, lse


def positions(*sizes):
    return [torch.arange(size, device=DEVICE).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes)]


def visible_in(block_mask, sizes):
    """Follows the lists too, as PyTorch's compiled kernels do."""
    b, h, q_idx, kv_idx = positions(*sizes)
    height, width = block_mask.BLOCK_SIZE

    def listed(counts, columns):
        if counts is None:
            return False
        is_used = torch.arange(columns.shape[-1], device=DEVICE) < counts[..., None]
        found = (columns[..., None] == kv_idx // width) & is_used[..., None]
        return found.any(-2)[..., q_idx.flatten() // height, :]

    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(b, h, q_idx, kv_idx)
    return partial | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)


def modified_scores(q, k, score_mod, block_mask):
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * q.shape[3] ** -0.5
    if score_mod is not None:
        scores = score_mod(scores, *positions(*scores.shape)).to(scores.dtype).expand(scores.shape)
    return scores if block_mask is None else scores.masked_fill(~visible_in(block_mask, scores.shape), -math.inf)


def by_broadcasting(q, k, v, score_mod, block_mask):
    scores = modified_scores(q, k, score_mod, block_mask)
    is_empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    p, values = scores.softmax(3).masked_fill(is_empty, 0), v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return p.to(v.dtype) @ values, scores.logsumexp(3).masked_fill(is_empty[..., 0], -math.inf)


def by_gemsattn(q, k, v, score_mod, block_mask):
    return gemsattn.flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_lse=True)


def _results(attend, qkv, make_score_mod, learned, block_mask, incoming):
    """Returns the output, all gradients and the log-sum-exp."""
    leaves = [tensor.detach().requires_grad_() for tensor in (*qkv, *learned)]
    out, lse = attend(*leaves[:3], make_score_mod and make_score_mod(*leaves[3:]), block_mask)
    finite_lse = lse.masked_fill(lse == -math.inf, 1e-3)
    loss = (out * incoming[0].to(out)).sum() + (finite_lse * incoming[1]).sum()
    return [out.detach(), *torch.autograd.grad(loss, leaves, materialize_grads=True), finite_lse.detach()]


def assert_agrees(
    backend, qkv, make_score_mod=None, learned=(), block_mask=None, oracle=by_broadcasting, ours=by_gemsattn
):
    """Holds all results to the promised accuracy. `make_score_mod` makes the function from the `learned` tensors."""
    q, v = qkv[0], qkv[2]
    incoming = randn(*q.shape[:3], v.shape[3], dtype=q.dtype), randn(*q.shape[:3], dtype=torch.float32)
    gemsattn.reset_stats()
    got = _results(ours, qkv, make_score_mod, learned, block_mask, incoming)
    if backend is not None:
        assert_counts(backend, forward=1, backward=1, bias_gradient=int(bool(learned)))
    wide = [[tensor.double() for tensor in tensors] for tensors in (qkv, learned)]
    exact = _results(oracle, wide[0], make_score_mod, wide[1], block_mask, incoming)
    unfused = _results(oracle, qkv, make_score_mod, learned, block_mask, incoming)
    names = ("dq", "dk", "dv", *(f"gradient {number}" for number in range(len(learned))), "lse")
    assert reference.compare(got, exact, unfused, names) == []
