"""What PyTorch would make of an SDPA call on jagged tensors, which never reaches the SDPA override."""

from typing import Any

from torch import Tensor

from ..core.torch_compat import is_jagged, jagged_flash_arguments
from .adapters import varlen
from .adapters.calls import ForwardCall


def _are_jagged(qkv: tuple[Any, ...], ragged_dim: int) -> bool:
    return all(is_jagged(tensor, ragged_dim) for tensor in qkv)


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
    if attn_mask is not None or not _are_jagged((query, key, value), ragged_dim=2):
        return None
    packed = jagged_flash_arguments(query, key, value, dropout_p, is_causal, enable_gqa)
    return None if packed is None else varlen.FLASH.forward(*packed, dropout_p, is_causal, False, scale=scale)
