"""What PyTorch would make of an SDPA call on jagged tensors, which never reaches the SDPA override."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .adapters import varlen
from .adapters.calls import ForwardCall


def _are_jagged(qkv: tuple[Any, ...], ragged_dim: int) -> bool:
    return all(getattr(x, "layout", None) == torch.jagged and x._ragged_idx == ragged_dim for x in qkv)


def is_a_dense_batch(*qkv: Tensor) -> bool:
    """Says whether the ragged dimension comes before the heads, so that PyTorch attends on the dense values."""
    return _are_jagged(qkv, ragged_dim=1) and all(tensor.dim() > 3 for tensor in qkv)


def aten_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> ForwardCall | None:
    """Returns the call of the flash op that PyTorch would make, or `None` if it would make none."""
    from torch.nested._internal import sdpa

    if attn_mask is not None or not _are_jagged((query, key, value), ragged_dim=2):
        return None
    qkv = sdpa._autocast(query, key, value, None)[:3]
    if sdpa._select_sdp_backend(*qkv, None, dropout_p, is_causal, enable_gqa) != SDPBackend.FLASH_ATTENTION:
        return None
    *packed, _ = sdpa._sdpa_nested_preprocessing(*qkv)
    return varlen.FLASH.forward(*packed, dropout_p, is_causal, False, scale=scale)
