"""The functions of FlashAttention-3's `flash_attn_interface`.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and `num_splits` only tune the original's kernels. They are accepted, and
our tables decide instead; only `flash_attn_with_kvcache` passes `num_splits` on.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ....api import checks, kvcache
from ....api.merging import merge_attentions
from ..rotary import apply_rotary
from ..stacked import qkv_indices
from .translation import attend, attend_used_queries, window_of

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

Result = Tensor | tuple[Tensor, Tensor]


def _refuse(**arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"gemsattn's stand-in for FlashAttention-3 does not take {name}")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """Computes differentiable attention on q `(B, Lq, H, D)` and k, v `(B, Lk, Hk, D)`, as in flash-attn 2.

    With an `attention_chunk`, query i sees only the keys j for which `j // chunk == (i + Lk - Lq) // chunk`.
    Returns `out`, or with `return_attn_probs` `(out, softmax_lse)`, which is -inf for a query that sees no key.
    """
    _refuse(qv=qv)
    options = window_size, attention_chunk, softcap, return_attn_probs, deterministic
    descales: dict[str, Any] = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    return attend(q, k, v, *options, scale=softmax_scale, causal=causal, **descales)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """Runs `flash_attn_func` on qkv `(B, L, 3, H, D)` or `(B, L, num_heads_q + 2 * Hk, D)`."""
    q, k, v = (qkv[:, :, index] for index in qkv_indices(qkv, num_heads_q))
    options = window_size, attention_chunk, softcap, return_attn_probs, deterministic
    descales: dict[str, Any] = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    return attend(q, k, v, *options, scale=softmax_scale, causal=causal, **descales)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """Runs `flash_attn_func` on packed sequences `(total, H, D)`. The log-sum-exp is `(H, total_q)`.

    Only the first `seqused_q[b]` queries and `seqused_k[b]` keys of sequence b count, also for its diagonal.
    """
    _refuse(qv=qv)
    arguments: dict[str, Any] = {
        "k": k,
        "v": v,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": None if cu_seqlens_q is None else max_seqlen_q,
        "max_seqlen_k": None if cu_seqlens_k is None else max_seqlen_k,
        "seqused_k": seqused_k,
        "scale": softmax_scale,
        "causal": causal,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "window_size": window_size,
        "attention_chunk": attention_chunk,
        "softcap": softcap,
        "deterministic": deterministic,
        "return_lse": return_attn_probs,
    }
    return attend(q, **arguments) if seqused_q is None else attend_used_queries(q, seqused_q, **arguments)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Runs flash-attn 2's function of this name, whose `block_table` is `page_table` here. There is no gradient.

    It also takes `attention_chunk`, and packed queries with `cu_seqlens_q` if nothing is appended.
    """
    _refuse(qv=qv, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens)
    descales: dict[str, Any] = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    new = k, v, rotary_cos, rotary_sin
    cached = q, k_cache, v_cache, *new, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, softmax_scale, causal
    if cu_seqlens_q is None and not attention_chunk:
        options = window_size, softcap, rotary_interleaved, None, num_splits, return_softmax_lse
        result = kvcache.flash_attn_with_kvcache(*cached, *options, **descales)
        if isinstance(result, Tensor):
            return result
        return result[0], result[1].masked_fill(result[1] == math.inf, -math.inf)

    checks.dense(q=q, k_cache=k_cache)
    checks.dense_if_given(cu_seqlens_q=cu_seqlens_q, cache_batch_idx=cache_batch_idx, page_table=page_table)
    table = page_table
    if cache_batch_idx is not None:  # without a table, each entry of the cache is one page
        table = cache_batch_idx[:, None] if page_table is None else page_table.index_select(0, cache_batch_idx)
    lengths = cache_seqlens
    if not isinstance(lengths, Tensor):
        room = k_cache.shape[1] * (1 if table is None else table.shape[1])
        batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        common = room if lengths is None else checks.integer("cache_seqlens", lengths)
        lengths = q.new_full((batch,), common, dtype=torch.int32)
    if any(tensor is not None for tensor in new):
        if cu_seqlens_q is not None:
            raise NotImplementedError(
                "cu_seqlens_q does not combine with k, v or rotary_cos; append to the cache first"
            )
        window_of(window_size, attention_chunk)  # for its errors, before the cache is written
        # This call is for its append. Its attention knows no chunks, so it gets the cheapest window and is dropped.
        kvcache.flash_attn_with_kvcache(*cached, (0, 0), softcap, rotary_interleaved, **descales)
        if rotary_cos is not None and rotary_sin is not None:
            q = apply_rotary(q, rotary_cos, rotary_sin, lengths, interleaved=rotary_interleaved)
        lengths = lengths + (0 if k is None else k.shape[1])
    with torch.no_grad():
        return attend(
            q,
            k_cache,
            v_cache,
            window_size,
            attention_chunk,
            softcap,
            return_softmax_lse,
            scale=softmax_scale,
            causal=causal,
            cu_seqlens_q=cu_seqlens_q,
            max_seqlen_q=None if cu_seqlens_q is None else max_seqlen_q,
            seqused_k=lengths,
            leftpad_k=cache_leftpad,
            block_table=table,
            **descales,
        )


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges the outputs `(parts, B, L, H, D)` over disjoint keys by their log-sum-exps `(parts, B, L, H)`.

    Returns `(out, softmax_lse)`, shaped as one part.
    """
    checks.dense(out_partial=out_partial, lse_partial=lse_partial)
    merged, lse = merge_attentions(out_partial, lse_partial.transpose(-1, -2))
    merged = merged.to(out_dtype or out_partial.dtype)
    if out is not None:
        checks.matches("out", out, merged.shape, merged.dtype, merged.device)
        merged = out.copy_(merged)
    return merged, lse.transpose(-1, -2)
