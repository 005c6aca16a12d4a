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
from ..stacked import qkv_indices
from .cache import Appended, attend_to_cache
from .latent import as_latent, check_qv
from .translation import attend, attend_used_queries

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

Result = Tensor | tuple[Tensor, Tensor]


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
    `qv` `(B, Lq, H, Dv)` adds `qv @ v.T` to the scores, and makes the default scale `1 / sqrt(D + Dv)`.
    Returns `out`, or with `return_attn_probs` `(out, softmax_lse)`, which is -inf for a query that sees no key.
    """
    if qv is not None:
        check_qv(q, k, v, qv)
        q, k, v = as_latent(q, k, v, qv)
    return attend(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )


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
    return attend(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )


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
    if qv is not None:
        check_qv(q, k, v, qv)
        q, k, v = as_latent(q, k, v, qv)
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

    It also takes `attention_chunk`, packed queries with `cu_seqlens_q`, and packed new tokens with `cu_seqlens_k_new`.
    RoPE starts at position `rotary_seqlens[b]`, if that is given, in place of `cache_seqlens[b]`. It leaves `qv` as it
    is. With `qv` the caches are copied, unless each row of `k_cache` directly follows that of `v_cache` in memory.
    """
    shared: dict[str, Any] = {
        "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "causal": causal,
        "window_size": window_size,
        "softcap": softcap,
        "rotary_interleaved": rotary_interleaved,
    }
    if attention_chunk or any(each is not None for each in (qv, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens)):
        return attend_to_cache(
            q,
            k_cache,
            v_cache,
            Appended(k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens),
            qv=qv,
            leftpad_k=cache_leftpad,
            page_table=page_table,
            cu_seqlens_q=cu_seqlens_q,
            max_seqlen_q=None if cu_seqlens_q is None else max_seqlen_q,
            scale=softmax_scale,
            attention_chunk=attention_chunk,
            return_lse=return_softmax_lse,
            **shared,
        )
    result = kvcache.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_leftpad=cache_leftpad,
        block_table=page_table,
        softmax_scale=softmax_scale,
        num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
        **shared,
    )
    if isinstance(result, Tensor):
        return result
    return result[0], result[1].masked_fill(result[1] == math.inf, -math.inf)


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
