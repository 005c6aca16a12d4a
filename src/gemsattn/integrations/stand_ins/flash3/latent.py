"""FlashAttention-3's `qv`, as multi-head latent attention.

Its scores `q @ k.T + qv @ v.T` are `[qv | q] @ [v | k].T`, and the values are the first columns of those keys.
"""

import torch
from torch import Tensor

from ....api import checks
from ....core.params import FLOAT8
from ....core.support import MAX_HEAD_DIM, refuse, wrong_rank
from ....core.torch_compat import in_forward_ad, is_observed


def check_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> None:
    """Checks what joining the tensors would hide or trip over. `attention` checks the rest."""
    checks.dense(q=q, k=k, v=v)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() not in (3, 4):
            refuse([wrong_rank(name, tensor)])
    if FLOAT8 in (q.dtype, k.dtype):
        raise NotImplementedError("qv does not go with fp8, as in FlashAttention-3")
    dim, dim_v = q.shape[-1], v.shape[-1]
    checks.matches("qv", qv, (*q.shape[:-1], dim_v), q.dtype, q.device)
    checks.matches("k", k, (*k.shape[:-1], dim), q.dtype, q.device)
    checks.matches("v", v, (*k.shape[:-1], dim_v), q.dtype, q.device)
    if dim + dim_v > MAX_HEAD_DIM:
        raise NotImplementedError(f"q and qv have head dims {dim} and {dim_v}; together they may have {MAX_HEAD_DIM}")


def _concatenated(left: Tensor, right: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(left.device.type):
        return torch.cat((left, right), -1)
    with torch.autocast(left.device.type, enabled=False):  # whose `cat` refuses the other 16-bit dtype
        return torch.cat((left, right), -1)


def lie_side_by_side(v: Tensor, k: Tensor) -> bool:
    """Says whether one view can hold each row of v and then that of k.

    It would be a view of v alone to autograd and to a tracer, so those rule it out.
    """
    if is_observed(k, v) or in_forward_ad() or (torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)):
        return False
    return (
        k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        and k.storage_offset() == v.storage_offset() + v.shape[-1]
        and k.stride(-1) == v.stride(-1) == 1
        and all(size == 1 or one == other for size, one, other in zip(k.shape, k.stride(), v.stride(), strict=True))
        and k.is_neg() == v.is_neg()
    )


def as_latent(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the q, k and v of the same call without `qv`. Their default scale is FlashAttention-3's too."""
    dim_v = v.shape[-1]
    shape = (*k.shape[:-1], dim_v + k.shape[-1])
    keys = v.as_strided(shape, v.stride()) if lie_side_by_side(v, k) else _concatenated(v, k)
    return _concatenated(qv, q), keys, keys[..., :dim_v]


def pages_in_use(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, batch: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Cuts caches that must be copied down to what the batch can reach. Returns them, and the table for them."""
    if table is None:
        return k_cache[:batch], v_cache[:batch], None
    if 2 * table.numel() >= k_cache.shape[0]:  # gathering is a copy of its own
        return k_cache, v_cache, table
    pages = table.clamp(0, k_cache.shape[0] - 1)
    places = torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape)
    k_pages, v_pages = (cache.index_select(0, pages.flatten()) for cache in (k_cache, v_cache))
    return k_pages, v_pages, places.masked_fill(pages != table, -1)  # a page that does not exist still gives NaN
