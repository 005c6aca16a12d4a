"""The op below `causal_lower_right` and jagged tensors where flash attention cannot run, as in float32.

Its tensors are `(B, L, H, D)`. Only that and the corner of its diagonal set it apart from SDPA's efficient op.
"""

from typing import Any

import torch
from torch import Tensor

from ...core.params import FwdParams
from . import sdpa
from .calls import BackwardCall, Examples, ForwardCall, FusedOp

_UNMASKED, _TOP_LEFT, _BOTTOM_RIGHT = _MASK_TYPES = range(3)


def _transposed(tensor: Tensor) -> Tensor:
    """Swaps heads and rows. A tensor of the wrong rank stays as it is, for `support` to refuse."""
    return tensor if tensor is None or tensor.dim() != 4 else tensor.transpose(1, 2)


def _allocate(rows: Tensor, _columns: Tensor) -> Tensor:
    return _transposed(torch.empty_like(_transposed(rows)))


def _with_corner(params: FwdParams, mask_type: int) -> FwdParams:
    return params._replace(masking=params.masking._replace(top_left=mask_type != _BOTTOM_RIGHT))


def _unsupported(offsets: tuple[Tensor | None, ...], mask_type: int, options: dict[str, Any]) -> list[str]:
    """Packed calls pad the log-sum-exp of each sequence, and autograd keeps the forward's options from the backward."""
    found = {
        "cu_seqlens_q in efficient attention": any(each is not None for each in offsets),
        "custom_mask_type": mask_type not in _MASK_TYPES,
    }
    return [*(name for name, applies in found.items() if applies), *options]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    _max_q: int | None,
    max_k: int | None,
    dropout_p: float,
    mask_type: int,
    compute_log_sumexp: bool = False,
    *,
    scale: float | None = None,
    **options: Any,
) -> ForwardCall:
    qkv = map(_transposed, (q, k, v))
    call = sdpa.EFFICIENT.forward(*qkv, bias, compute_log_sumexp, dropout_p, mask_type != _UNMASKED, scale=scale)

    def results() -> Examples:
        examples = call.results()
        _, *others = examples.values
        lengths = q.shape[1], k.shape[1] if max_k is None else max_k
        return examples._replace(values=(_transposed(examples.out), *others, *lengths))

    unsupported = _unsupported((cu_seqlens_q, cu_seqlens_k), mask_type, options)
    return ForwardCall(_with_corner(call.params, mask_type), unsupported, results, compute_log_sumexp)


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    lse: Tensor,
    dropout_p: float,
    seed: Tensor,
    offset: Tensor,
    mask_type: int,
    bias_requires_grad: bool,
    *,
    scale: float | None = None,
    **options: Any,
) -> BackwardCall:
    options.pop("num_splits_key", None)  # it only tunes PyTorch's kernel
    tensors = *map(_transposed, (dout, q, k, v)), bias, _transposed(out), lse, seed, offset
    wanted = [True, True, True, bias_requires_grad]
    call = sdpa.EFFICIENT.backward(*tensors, dropout_p, wanted, mask_type != _UNMASKED, scale=scale)
    return call._replace(
        params=call.params._replace(forward=_with_corner(call.params.forward, mask_type)),
        unsupported=_unsupported((cu_seqlens_q, cu_seqlens_k), mask_type, options),
        allocate=_allocate,
        package=_transposed,
    )


EFFICIENT = FusedOp("_efficient_attention_forward", _forward, "_efficient_attention_backward", _backward)
