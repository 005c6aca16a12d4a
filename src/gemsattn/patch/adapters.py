"""Each fused ATen op's arguments and results, in our terms.

Inductor asserts the sizes and strides of results, so they match PyTorch's meta kernels exactly. The dispatcher drops
trailing arguments that equal their defaults; a keyword that a later PyTorch adds makes the call fall back.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.broadcast import with_rank
from ..ops.layout import empty_like_rows
from ..ops.params import BwdParams, Dropout, FwdParams, Masking, Outputs, Scoring, Sequences, scale_or_default

Allocator = Callable[[Tensor, Tensor], Tensor]
# PyTorch spells False as -65504 for cuDNN. In bfloat16 that rounds to a number which nobody else fills with; in
# float16 it is `finfo.min`, and keeps its meaning as a finite fill.
_CUDNN_FALSE = {torch.bfloat16: -65536.0}
OUR_OFFSET = -1  # no generator of PyTorch's has it


class ForwardCall(NamedTuple):
    params: FwdParams
    unsupported: Collection[str]
    allocate_out: Allocator
    package: Callable[[Tensor, Tensor, Tensor | None], tuple[Any, ...]]  # from out, lse and seed to the op's results


class BackwardCall(NamedTuple):
    params: BwdParams
    unsupported: Collection[str]
    allocate: Allocator
    offset: Tensor | None = None  # of the generator, with dropout
    wants_dbias: bool | None = None  # None if the op has no such result


class Leaf(NamedTuple):
    name: str
    forward: Callable[..., ForwardCall]
    backward: Callable[..., BackwardCall]


def _in_order_of(rows: Tensor, columns: Tensor) -> Tensor:
    same = rows.shape[3] == columns.shape[3]
    return torch.empty_like(rows) if same else empty_like_rows(rows, columns.shape[3])


def _token_major(rows: Tensor, columns: Tensor) -> Tensor:
    shape = (*rows.shape[:3], columns.shape[3])
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=rows.dtype, device=rows.device)


def _rng_results(
    q: Tensor, seed: Tensor | None, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.int64
) -> tuple[Tensor, Tensor]:
    """The seed and the offset: in a scalar each, or together in the first result."""
    if seed is None:
        return q.new_empty(shape, dtype=dtype), q.new_empty((), dtype=dtype)
    offset = torch.full_like(seed, OUR_OFFSET)
    return torch.stack((seed, offset)).view(dtype) if shape else seed, offset.view(dtype)


def _seed_and_offset(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    return first.view(torch.int64).unbind() if first.dim() else (first, second)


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
    def package(out: Tensor, lse: Tensor, seed: Tensor | None) -> tuple[Any, ...]:
        rng = _rng_results(q, seed) if torch.version.hip else _rng_results(q, seed, (2,), torch.uint64)
        return out, lse, None, None, q.shape[2], k.shape[2], *rng, q.new_empty(0)

    params = _params((q, k, v), None, dropout_p, is_causal, scale, top_left=False)
    return ForwardCall(params, [*unknown, *["return_debug_mask"] * return_debug_mask], _in_order_of, package)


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
    seed, offset = _seed_and_offset(*rng) if dropout_p else (None, None)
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
    def package(out: Tensor, lse: Tensor, seed: Tensor | None) -> tuple[Any, ...]:
        if not compute_log_sumexp:
            lse = lse.new_empty((*q.shape[:2], 0))
        elif q.shape[2] % 32 and not torch.version.hip:
            lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=math.inf)
        return out, lse, *_rng_results(q, seed)

    return ForwardCall(_params((q, k, v), bias, dropout_p, is_causal, scale), unknown, _token_major, package)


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
    _compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    **unknown: Any,
) -> ForwardCall:
    def package(out: Tensor, lse: Tensor, seed: Tensor | None) -> tuple[Any, ...]:
        return out, lse[..., None], None, None, q.shape[2], k.shape[2], *_rng_results(q, seed), None

    params = _params((q, k, v), bias, dropout_p, is_causal, scale, false_value=_CUDNN_FALSE.get(q.dtype))
    return ForwardCall(params, [*unknown, *["return_debug_mask"] * return_debug_mask], _in_order_of, package)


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
    def package(out: Tensor, lse: Tensor, _seed: Tensor | None) -> tuple[Any, ...]:
        return out, torch.empty_permuted(lse.shape, (0, 2, 1), dtype=lse.dtype, device=lse.device).copy_(lse)

    params = _params((q, k, v), attn_mask, dropout_p, is_causal, scale)
    return ForwardCall(params, [*unknown, *["dropout_p"] * bool(dropout_p)], _in_order_of, package)  # it has no seed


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


GPU_LEAVES = (
    Leaf("_scaled_dot_product_flash_attention", _flash_forward, _flash_backward),
    Leaf("_scaled_dot_product_efficient_attention", _efficient_forward, _efficient_backward),
    Leaf("_scaled_dot_product_cudnn_attention", _cudnn_forward, _cudnn_backward),
)
CPU_LEAVES = (Leaf("_scaled_dot_product_flash_attention_for_cpu", _cpu_forward, _cpu_backward),)
