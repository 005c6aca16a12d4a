"""Finds q, k and v in the one tensor that holds all three."""

from torch import Tensor

from ...api import checks


def qkv_indices(qkv: Tensor, num_heads_q: int | None) -> tuple[int | slice, ...]:
    """Returns the indices of q, k and v in the third dim of `(B, L, 3, H, D)` or `(B, L, num_heads_q + 2 * Hk, D)`."""
    checks.dense(qkv=qkv)
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        return 0, 1, 2
    if qkv.dim() == 4 and num_heads_q is not None:
        key_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if num_heads_q > 0 and key_heads > 0 and not odd:
            return slice(num_heads_q), slice(num_heads_q, -key_heads), slice(-key_heads, None)
    raise ValueError(
        f"qkv has shape {tuple(qkv.shape)}, and num_heads_q is {num_heads_q}; "
        "it must be (B, L, 3, H, D) or (B, L, num_heads_q + 2 * Hk, D)"
    )
