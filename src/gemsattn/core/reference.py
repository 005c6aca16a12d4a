"""Unfused attention in plain PyTorch. The kernels are checked against it, and second derivatives go through it."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .dropout import keep_scale, threshold
from .mods.evaluate import evaluate, listed_blocks
from .padded_batch import packed, padded, padded_ids, places
from .params import FLOAT8, Dropout, FwdParams, Outputs, Sequences, output_dtype

# Against float64, our largest error is at most this many times that of unfused attention in the same dtype.
OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3
_GRADIENTS = ("dq", "dk", "dv", "dbias")
_WORD = 2**32 - 1
_LARGEST_FLOAT8_P = 128


def _positions(params: FwdParams) -> tuple[Tensor, Tensor]:
    """Returns the positions of the queries, as a column, and of the keys."""
    queries, keys = (torch.arange(length, device=params.q.device) for length in params.longest)
    return queries[:, None], keys


def _beyond_diagonal(params: FwdParams) -> Tensor:
    """Returns how far each key lies to the right of each query's diagonal."""
    queries, keys = _positions(params)
    if params.masking.top_left:
        return keys - queries
    if not params.has_sequences:
        return keys - queries - (params.k.shape[2] - params.q.shape[2])
    of_queries, of_keys = places(params)
    return keys - queries - (of_keys.lengths - of_queries.lengths)[..., None, None]


def visibility(params: FwdParams) -> Tensor:
    """Returns which keys each query sees. It broadcasts to `(B, H, Lq, Lk)`, with the lengths of `params.longest`."""
    masking, keys = params.masking, _positions(params)[1]
    beyond_diagonal = _beyond_diagonal(params)
    visible = torch.ones_like(beyond_diagonal, dtype=torch.bool)
    if params.has_sequences:
        of_queries, of_keys = places(params)
        visible = of_queries.inside[:, None, :, None] & of_keys.inside[:, None, None]
    if masking.left is not None:
        visible &= beyond_diagonal >= -masking.left
    if masking.right is not None:
        visible &= beyond_diagonal <= masking.right
    if masking.segment_ids is not None:
        sides = zip(masking.segment_ids, (params.query_sequences, params.key_sequences), params.longest, strict=True)
        query_ids, key_ids = (padded_ids(ids, where or Sequences(), params.batch, n) for ids, where, n in sides)
        visible = visible & ((query_ids[..., None] == key_ids[:, None]) & (key_ids[:, None] >= 0))[:, None]
    if masking.mask_mod is not None:
        by_function = evaluate(masking.mask_mod, params, torch.zeros((), device=keys.device))
        if masking.block_lists is not None:
            partial, full = listed_blocks(masking.block_lists, *params.longest)
            by_function = (by_function & partial) | full
        visible = visible & by_function
    if (mask := masking.mask) is None:
        return visible
    return visible & (mask if mask.dtype == torch.bool else (mask[..., keys // 32] >> keys % 32) & 1 != 0)


def philox(left: Tensor, right: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Runs Philox-2x32-7 on the low words of int64 tensors."""
    for _ in range(7):
        product = (left & _WORD) * 0xD256D193
        left, right, key = (product >> 32) ^ key ^ right, product, key + 0x9E3779B9
    return left & _WORD, right & _WORD


def kept(params: FwdParams, dropout: Dropout, flat_heads: Tensor | None = None) -> Tensor:
    """Returns the kernels' dropout pattern, `(B, H, Lq, Lk)`.

    For a part of a larger call, `flat_heads` gives its heads' places in that call.
    """
    batch, heads, rows, _ = params.q.shape
    seed, (queries, keys) = cast(Tensor, dropout.seed), _positions(params)
    numbers = torch.arange(batch * heads, device=params.q.device) if flat_heads is None else flat_heads
    first_rows = numbers.view(batch, heads, 1, 1) * rows
    if (offsets := params.query_offsets) is not None:
        first_rows = first_rows + offsets[:-1, None, None, None]
    left, right = philox(first_rows + (queries & ~8), (seed >> 32) + (keys & ~8), seed & _WORD)
    word = torch.where(queries & 8 == 0, left, right)
    return torch.where(keys & 8 == 0, word >> 16, word & 0xFFFF) >= threshold(dropout.probability)


def _operands(params: FwdParams, dtype: torch.dtype) -> list[Tensor]:
    """Returns q, k and v as a dequantised, padded batch, with a head of each for every query head."""
    operands = [tensor.to(dtype) for tensor in params.qkv]
    if params.has_sequences:
        (of_queries, of_keys), (q, k, v) = places(params), operands
        seen = visibility(params).any(2).any(1)
        operands = [padded(q, of_queries, of_queries.inside), padded(k, of_keys, seen), padded(v, of_keys, seen)]

    def per_query_head(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(params.q.shape[1] // max(tensor.shape[1], 1), 1)

    return [
        tensor if descale is None else (tensor * per_query_head(descale)[..., None, None]).to(dtype)
        for tensor, descale in zip(map(per_query_head, operands), params.scoring.descales or (None,) * 3, strict=True)
    ]


def _softmax(params: FwdParams, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Returns P and the log-sum-exp."""
    scoring = params.scoring
    scores = q @ k.mT * scoring.scale
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if (slopes := scoring.alibi_slopes) is not None:
        slopes = slopes.to(torch.promote_types(slopes.dtype, q.dtype))
        scores = scores - slopes[..., None, None] * _beyond_diagonal(params).abs()
    visible = visibility(params)
    if scoring.score_mod is not None:
        scores = evaluate(scoring.score_mod, params, scores, visible)
    if (bias := scoring.bias) is not None:
        scores = scores + bias  # a float32 bias widens 16-bit scores
        if params.masking.false_value is not None:
            scores = scores.masked_fill(bias == params.masking.false_value, -math.inf)
    scores = scores.masked_fill(~visible, -math.inf)
    keys = scores.shape[3]
    if (sinks := scoring.sinks) is not None:  # as one more key
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    p = scores.softmax(-1)[..., :keys].masked_fill(empty, 0).to(q.dtype)
    return p, scores.logsumexp(-1).masked_fill(empty[..., 0], params.empty_lse)


def _rounded_to_float8(p: Tensor) -> Tensor:
    """Rounds P as any product of P and V in fp8 must."""
    unit = p.float().amax(-1, keepdim=True) / _LARGEST_FLOAT8_P
    return ((p / unit.where(unit > 0, 1)).to(FLOAT8).float() * unit).to(p.dtype)


def attention(params: FwdParams, dtype: torch.dtype = torch.float64, keep: Tensor | None = None) -> Outputs:
    """Computes attention with every step in `dtype`. `keep` may replace dropout's pattern."""
    q, k, v = _operands(params, dtype)
    p, lse = _softmax(params, q, k)
    if params.q.dtype == FLOAT8 and dtype == output_dtype(params.q) and p.numel():
        p = _rounded_to_float8(p)
    if (dropout := params.dropout) is not None:
        p = p * (kept(params, dropout) if keep is None else keep) * keep_scale(dropout.probability)
    if params.query_sequences is None:
        return Outputs(p @ v, lse)
    of_queries, total = places(params)[0], params.q.shape[2]
    return Outputs(packed(p @ v, of_queries, total, 0), packed(lse, of_queries, total, params.empty_lse))


def signed_probabilities(params: FwdParams) -> Tensor:
    """Returns P in float32, padded with 0 to `params.longest`. What dropout drops has its sign bit set."""
    q, k, _ = _operands(params, torch.float32)
    p = _softmax(params, q, k)[0]
    return p if params.dropout is None else p.where(kept(params, params.dropout), -p)


def _learned(params: FwdParams) -> dict[str, Tensor]:
    """Returns what gets a gradient besides q, k and v."""
    given = {"bias": params.scoring.bias, "sinks": params.scoring.sinks}
    return {name: tensor for name, tensor in given.items() if tensor is not None and tensor.requires_grad}


def results(
    params: FwdParams, dout: Tensor | None, dtype: torch.dtype, keep: Tensor | None = None, dlse: Tensor | None = None
) -> list[Tensor]:
    """Returns the output and, given `dout`, the gradients.

    They are those of q, k and v, and of the bias and the sinks if they require one.
    """
    if dout is None:
        with torch.no_grad():
            return [attention(params, dtype, keep).out]
    q, k, v = (tensor.detach().to(dtype).requires_grad_() for tensor in params.qkv)
    learned: dict[str, Any] = {
        name: tensor.detach().to(torch.promote_types(tensor.dtype, dtype)).requires_grad_()
        for name, tensor in _learned(params).items()
    }
    with torch.enable_grad():
        out, lse = attention(params._replace(q=q, k=k, v=v, scoring=params.scoring._replace(**learned)), dtype, keep)
    outputs, incoming = ([out], [dout.to(dtype)]) if dlse is None else ([out, lse], [dout.to(dtype), dlse.to(lse)])
    return [out.detach(), *torch.autograd.grad(outputs, [q, k, v, *learned.values()], incoming)]


def faults(
    got: Sequence[Tensor],
    params: FwdParams,
    dout: Tensor | None = None,
    keep: Tensor | None = None,
    dlse: Tensor | None = None,
) -> list[str]:
    """Says how an output, followed by its gradients if `dout` is given, misses the accuracy that we promise."""
    exact, unfused = (results(params, dout, dtype, keep, dlse) for dtype in (torch.float64, output_dtype(params.q)))
    return compare(got, exact, unfused, [f"d{name}" for name in (*"qkv", *_learned(params))])


def compare(
    got: Sequence[Tensor], exact: Sequence[Tensor], unfused: Sequence[Tensor], gradients: Sequence[str] = _GRADIENTS
) -> list[str]:
    """Describes each result whose error is larger than the error of unfused attention allows."""
    dtype = unfused[0].dtype
    found = []
    names = ("out", *gradients)[: len(exact)]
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
