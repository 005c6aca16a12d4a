"""Pages and fp8 have no backward kernels. Autograd copies them into a cache that has, and takes the gradients back."""

import math

import torch
from torch import Tensor

from ..core import invariance
from ..core.params import FLOAT8, FwdParams, Sequences, needs_gradient, output_dtype


def needs_gathering(params: FwdParams) -> bool:
    is_float8 = params.k.dtype == FLOAT8
    return (is_float8 and params.dropout is not None) or ((is_float8 or params.is_paged) and needs_gradient(params))


def _without_pages(params: FwdParams, keys: Sequences, table: Tensor) -> FwdParams:
    def gather(pool: Tensor) -> Tensor:
        if pool.dtype == FLOAT8 and pool.requires_grad:  # PyTorch cannot sum gradients in fp8
            pool = pool.to(output_dtype(params.q))
        pages = table.clamp(0, pool.shape[0] - 1) if pool.shape[0] else table[:, :0]
        return pool.transpose(1, 2)[pages].flatten(1, 2).transpose(1, 2)

    used = keys.offsets.diff() if keys.used is None and keys.offsets is not None else keys.used
    cache = Sequences(max_length=keys.max_length, used=used, leftpad=keys.leftpad)
    return params._replace(k=gather(params.k), v=gather(params.v), key_sequences=cache)


def _dequantised(tensor: Tensor, descale: Tensor | None, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    if descale is None or descale.numel() == 0:
        return tensor.to(dtype)
    factors = descale.repeat_interleave(tensor.shape[1] // descale.shape[1], 1)
    if offsets is None:
        factors, tensor = factors[..., None, None], tensor[: descale.shape[0]]
    else:
        rows = torch.arange(tensor.shape[2], dtype=offsets.dtype, device=offsets.device)
        factors = factors[torch.searchsorted(offsets[1:-1].contiguous(), rows, right=True)].T[None, ..., None]
    return (tensor.float() * factors).to(dtype)


def _with_nan_for_missing_pages(k: Tensor, table: Tensor, pool: Tensor) -> Tensor:
    """Fills the keys of missing pages with NaN.

    The kernels pass over the rows that no query sees, so only a page that is needed makes its sequence NaN.
    """
    is_missing = ((table < 0) | (table >= pool.shape[0])).repeat_interleave(pool.shape[2], 1)
    return k.masked_fill(is_missing[:, None, : k.shape[2], None], math.nan)


def _without_descales(params: FwdParams) -> FwdParams:
    if (descales := params.scoring.descales) is None:
        return params
    offsets = params.query_offsets, params.key_offsets, params.key_offsets
    sides = zip(params.qkv, descales, offsets, strict=True)
    q, k, v = [_dequantised(*side, output_dtype(params.q)) for side in sides]
    return params._replace(q=q, k=k, v=v, scoring=params.scoring._replace(descales=None))


def gathered_for_forward(params: FwdParams) -> FwdParams:
    """Calls `gathered` for a forward. Gathering pages changes no bit of the result, but dequantising does."""
    if params.k.dtype == FLOAT8 and invariance.is_on:
        invariance.refuse("fp8 keys would be rounded to 16 bits for the derivatives; call under torch.no_grad()")
    return gathered(params)


def gathered(params: FwdParams) -> FwdParams:
    """Returns the same call with 16-bit keys and values, and without pages."""
    keys = params.key_sequences
    if keys is None or keys.block_table is None:
        return _without_descales(params)
    cached = _without_descales(_without_pages(params, keys, keys.block_table))
    return cached._replace(k=_with_nan_for_missing_pages(cached.k, keys.block_table, params.k))
