"""The fused ops into which SDPA decomposes. Their tensors are `(B, H, L, D)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api.broadcast import with_rank
from ...core.params import BwdParams, Dropout, FwdParams, Masking, Outputs, Scoring, Sequences, scale_or_default
from ...core.torch_compat import empty_as_meta_kernels_do
from .calls import BackwardCall, Examples, ForwardCall, FusedOp, empty_flash_rng, empty_lse, empty_rng, seed_and_offset

# PyTorch spells False as -65504 for cuDNN. In bfloat16 that rounds to a number which nobody else fills with; in
# float16 it is `finfo.min`, and keeps its meaning as a finite fill.
_CUDNN_FALSE = {torch.bfloat16: -65536.0}


def _in_order_of(rows: Tensor, columns: Tensor) -> Tensor:
    return empty_as_meta_kernels_do(rows, (*rows.shape[:3], columns.shape[3]))


def _token_major(rows: Tensor, columns: Tensor) -> Tensor:
    shape = (*rows.shape[:3], columns.shape[3])
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=rows.dtype, device=rows.device)


def _params(
    qkv: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    top_left: bool = True,
    offsets: Tensor | None = None,
    seed: Tensor | None = None,
    false_value: float | None = None,
) -> FwdParams:
    bias = with_rank(bias, 4) if bias is not None and bias.dim() == 2 else bias
    return FwdParams(
        *qkv,
        Scoring(scale_or_default(scale, qkv[0]), bias=bias),
        Masking(right=0 if is_causal else None, top_left=top_left, false_value=false_value),
        Dropout(dropout_p, seed) if dropout_p else None,
        None if offsets is None else Sequences(offsets),
    )


def _flash_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    **unknown: Any,
) -> ForwardCall:
    def results() -> Examples:
        out, lse = _in_order_of(q, v), empty_lse(q)
        values = out, lse, None, None, q.shape[2], k.shape[2], *empty_flash_rng(q), q.new_empty(0)
        return Examples(values, out, lse, rng=6)

    params = _params((q, k, v), None, dropout_p, is_causal, scale, top_left=False)
    return ForwardCall(params, [*unknown, *["return_debug_mask"] * return_debug_mask], results, q.requires_grad)


def _flash_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    _cum_seq_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    is_causal: bool,
    *rng: Tensor,
    scale: float | None = None,
    **unknown: Any,
) -> BackwardCall:
    seed, offset = seed_and_offset(*rng) if dropout_p else (None, None)
    params = _params((q, k, v), None, dropout_p, is_causal, scale, top_left=False, offsets=cum_seq_q, seed=seed)
    return BackwardCall(BwdParams(params, Outputs(out, lse), dout), unknown, _in_order_of, offset)


def _efficient_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **unknown: Any,
) -> ForwardCall:
    def results() -> Examples:
        out, rows = _token_major(q, v), q.shape[2]
        lse = empty_lse(q, 0 if not compute_log_sumexp else rows if torch.version.hip else rows + -rows % 32)
        return Examples((out, lse, *empty_rng(q)), out, lse[..., :rows] if compute_log_sumexp else None)

    return ForwardCall(_params((q, k, v), bias, dropout_p, is_causal, scale), unknown, results, compute_log_sumexp)


def _efficient_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    grad_input_mask: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **unknown: Any,
) -> BackwardCall:
    params = _params((q, k, v), bias, dropout_p, is_causal, scale, seed=seed)
    wants_dbias = grad_input_mask[3] and bias is not None
    return BackwardCall(BwdParams(params, Outputs(out, lse), dout), unknown, _token_major, offset, wants_dbias)


def _cudnn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    **unknown: Any,
) -> ForwardCall:
    def results() -> Examples:
        out, lse = _in_order_of(q, v), empty_lse(q)
        return Examples((out, lse[..., None], None, None, q.shape[2], k.shape[2], *empty_rng(q), None), out, lse, rng=6)

    params = _params((q, k, v), bias, dropout_p, is_causal, scale, false_value=_CUDNN_FALSE.get(q.dtype))
    return ForwardCall(params, [*unknown, *["return_debug_mask"] * return_debug_mask], results, compute_log_sumexp)


def _cudnn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    cum_seq_q: Tensor | None,
    _cum_seq_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    **unknown: Any,
) -> BackwardCall:
    false = _CUDNN_FALSE.get(q.dtype)
    params = _params((q, k, v), bias, dropout_p, is_causal, scale, offsets=cum_seq_q, seed=seed, false_value=false)
    lse = lse[..., 0] if lse is not None and lse.dim() == 4 else lse
    return BackwardCall(BwdParams(params, Outputs(out, lse), dout), unknown, _in_order_of, offset)


def _cpu_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    **unknown: Any,
) -> ForwardCall:
    def results() -> Examples:
        out = _in_order_of(q, v)
        lse = torch.empty_permuted(q.shape[:3], (0, 2, 1), dtype=torch.float32, device=q.device)
        return Examples((out, lse), out, lse)

    params = _params((q, k, v), attn_mask, dropout_p, is_causal, scale)
    return ForwardCall(params, [*unknown, *["dropout_p"] * bool(dropout_p)], results, q.requires_grad)  # it has no seed


def _cpu_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    **unknown: Any,
) -> BackwardCall:
    params = _params((q, k, v), attn_mask, dropout_p, is_causal, scale)
    return BackwardCall(BwdParams(params, Outputs(out, lse), dout), unknown, _token_major)


def _fused_op(name: str, forward: Callable[..., ForwardCall], backward: Callable[..., BackwardCall]) -> FusedOp:
    return FusedOp(f"_scaled_dot_product_{name}", forward, f"_scaled_dot_product_{name}_backward", backward)


FLASH = _fused_op("flash_attention", _flash_forward, _flash_backward)
EFFICIENT = _fused_op("efficient_attention", _efficient_forward, _efficient_backward)
CUDNN = _fused_op("cudnn_attention", _cudnn_forward, _cudnn_backward)
CPU = _fused_op("flash_attention_for_cpu", _cpu_forward, _cpu_backward)
