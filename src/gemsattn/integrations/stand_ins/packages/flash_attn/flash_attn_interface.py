"""Stands in for `flash_attn.flash_attn_interface`: the public functions, and the passes that ring attention calls.

Clients read the passes' argument names and defaults from their signatures. Autograd does not see the passes.
"""

import torch
from torch import Tensor

from gemsattn.api import checks
from gemsattn.api.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from gemsattn.api.kvcache import flash_attn_with_kvcache
from gemsattn.api.mha import FourTensors, mha_bwd, mha_fwd, mha_varlen_bwd, mha_varlen_fwd

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> FourTensors:
    """Runs `mha_fwd`. Returns `(out, softmax_lse, S_dmask, rng_state)`."""
    options = causal, window_size_left, window_size_right, softcap, return_softmax
    return mha_fwd(q, k, v, None, alibi_slopes, dropout_p, softmax_scale, *options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> FourTensors:
    """Runs `mha_varlen_fwd`. Returns `(out, softmax_lse, S_dmask, rng_state)`."""
    tensors = q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes
    window = window_size_left, window_size_right
    options = dropout_p, softmax_scale, zero_tensors, causal, *window, softcap, return_softmax
    return mha_varlen_fwd(*tensors, max_seqlen_q, max_seqlen_k, *options)


def _refuse_float32(q: Tensor) -> None:
    """Raises as the original does, since ring-flash-attn relies on it.

    That starts its sums with `dq.to(torch.float32)`, which in float32 is the buffer that the next pass overwrites.
    """
    checks.dense(q=q)
    if q.dtype == torch.float32:
        raise TypeError(
            "q has dtype torch.float32; flash-attn's backward passes take only float16 and bfloat16, and callers such "
            "as ring-flash-attn get wrong gradients otherwise. Cast q, k and v, or call gemsattn.mha_bwd or "
            "gemsattn.mha_varlen_bwd, which take float32"
        )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Runs `mha_bwd` into `dq`, `dk` and `dv`, in 16 bits only. Returns `softmax_d`."""
    _refuse_float32(q)
    options = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, deterministic
    return mha_bwd(dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, *options, rng_state=rng_state)[3]


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """Runs `mha_varlen_bwd` into `dq`, `dk` and `dv`, in 16 bits only. Returns `softmax_d`."""
    _refuse_float32(q)
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes
    options = dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap
    return mha_varlen_bwd(*tensors, max_seqlen_q, max_seqlen_k, *options, deterministic, rng_state=rng_state)[3]


# The original wraps its passes in custom ops for torch.compile, which traces ours as they are.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
