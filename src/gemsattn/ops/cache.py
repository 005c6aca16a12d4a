"""Appending new tokens to a cache."""

from typing import TYPE_CHECKING, cast

from torch import Tensor

from ..core.layout import empty_like_rows
from ..core.params import FwdParams, NewTokens, Sequences
from ..runtime.launch import Launch, run_alone, scratch
from ..runtime.query import variant
from .forward import with_readable_sequences
from .plan import required_device

if TYPE_CHECKING:
    from ..backends.helpers.cache import Strided

_ELEMENTS = 1024  # of a program


def _strided(tensor: Tensor) -> "Strided":
    from ..backends.helpers.cache import Strided

    return Strided(tensor, *(0,) * (4 - tensor.dim()), *tensor.stride())


def appending(params: FwdParams, new: NewTokens, turned_q: Tensor, q_per_token: bool) -> Launch:
    from ..backends.helpers.arguments import descales, extents, sizes
    from ..backends.helpers.cache import Rotary, append_tokens
    from ..backends.helpers.tiles import padded

    (batch, heads, len_q, dim), (_, key_heads, tokens, dim_v) = params.q.shape, new.v.shape
    chunk = _ELEMENTS // padded(max(dim, dim_v))
    rotary, chunks = None, -(-key_heads // chunk)
    if new.cos is not None and new.sin is not None:
        positions, half = new.cos.shape
        rotary = Rotary(_strided(new.cos), _strided(new.sin), positions, half, int(new.interleaved), int(q_per_token))
        tokens, chunks = max(tokens, len_q), chunks + -(-heads // chunk)
    tensors = map(_strided, (new.k, new.v, params.k, params.v, params.q, turned_q))
    args = (*tensors, rotary, descales(params), tokens, sizes(params), extents(params), dim, dim_v, chunk)
    return Launch(append_tokens, batch * tokens * chunks, args, {})


def with_appended(params: FwdParams, new: NewTokens) -> FwdParams:
    return params._replace(key_sequences=cast(Sequences, params.key_sequences)._replace(appended=new.k.shape[2]))


def append(params: FwdParams, new: NewTokens, q_per_token: bool) -> FwdParams:
    """Writes into `params.k` and `params.v`, and returns the call that attends to the longer cache."""
    params = with_readable_sequences(with_appended(params, new))
    if 0 in (params.batch, params.k.numel(), params.key_room):
        return params
    turned_q = params.q if new.cos is None else scratch(empty_like_rows(params.q, params.q.shape[3]))
    kind = (variant(params), *(None if tensor is None else tensor.dtype for tensor in (params.q, params.k, *new[:4])))
    where = params.q.device
    run_alone(appending(params, new, turned_q, q_per_token), required_device(where), where, kind, "cache append")
    return params._replace(q=turned_q)
