"""Attention to a cache of keys and values, in FlashAttention's Python and C++ forms. Autograd does not see it."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.params import MAX_LENGTH, FwdParams, NewTokens, Sequences
from ..core.support import Names
from ..core.torch_compat import has_own_memory, in_forward_ad, is_observed
from ..ops.eager import Request
from ..ops.kvcache import rotates_per_token
from ..ops.kvcache_op import append_alone
from . import checks
from .destinations import forward_into
from .entry import EntryPoint, slots_of
from .flash_args import Options, Placement, heads_first, translate

NAMES = Names(k="k_cache", v="v_cache", used="cache_seqlens", leftpad="cache_leftpad")
MHA_NAMES = Names(k="kcache", v="vcache", causal="is_causal", used="seqlens_k")


def _new_rows(name: str, rows: Tensor, count: int, cache: Tensor, q: Tensor) -> Tensor:
    dtype = cache.dtype if rows.dtype == cache.dtype else q.dtype
    checks.matches(name, rows, (q.shape[0], count, cache.shape[1], cache.shape[3]), dtype, q.device)
    return heads_first(rows)


def _check_rotary(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> None:
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if not cos.is_floating_point():
        raise TypeError(f"rotary_cos has dtype {cos.dtype}; it must be floating point")
    if cos.dim() != 2 or cos.shape[0] == 0 or not 1 <= cos.shape[1] <= q.shape[3] // 2:
        raise ValueError(f"rotary_cos has shape {tuple(cos.shape)}; it must be (positions, 1 to {q.shape[3] // 2})")
    checks.matches("rotary_cos", cos, cos.shape, cos.dtype, q.device)
    checks.matches("rotary_sin", sin, cos.shape, cos.dtype, q.device)


def _new_tokens(
    params: FwdParams,
    names: Names,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
) -> NewTokens | None:
    if k is None and v is None:
        if cos is not None or sin is not None:
            raise ValueError("rotary_cos and rotary_sin need new tokens, k and v")
        return None
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    checks.dense_if_given(k=k, v=v, rotary_cos=cos, rotary_sin=sin)
    if params.key_sequences is None or params.key_sequences.used is None:
        raise ValueError(f"k and v need {names.used}, which says where to append them")
    if cos is not None or sin is not None:
        _check_rotary(cos, sin, params.q)
    count = k.shape[1] if k.dim() > 1 else 1
    k, v = _new_rows("k", k, count, params.k, params.q), _new_rows("v", v, count, params.v, params.q)
    return NewTokens(k, v, cos, sin, interleaved)


def _check_capacity(params: FwdParams, names: Names, new: NewTokens) -> None:
    """Refuses, as FlashAttention does, the shapes under which lengths on the device could lead too far."""
    capacity = params.key_capacity
    if new.k.shape[2] > capacity:
        raise ValueError(f"k has {new.k.shape[2]} new tokens, but a sequence of {names.k} has room for {capacity}")
    if new.cos is not None and new.cos.shape[0] < capacity:
        rows = new.cos.shape[0]
        raise ValueError(
            f"rotary_cos has {rows} rows; it needs {capacity}, one for each key that a sequence has room for"
        )


def _check_common_length(length: int, params: FwdParams, names: Names, new: NewTokens | None) -> None:
    """Checks a length that all sequences share. The host knows it, so this needs no `GEMSATTN_CHECK`."""
    appended = 0 if new is None else new.k.shape[2]
    if not 0 <= length <= params.key_capacity - appended:
        raise ValueError(f"{names.used} is {length}; it must be from 0 to {params.key_capacity - appended}")
    positions = max(appended, params.q.shape[2] if rotates_per_token(params) else 1)
    if new is not None and new.cos is not None and length + positions > new.cos.shape[0]:
        raise ValueError(f"{names.used} is {length}, which leads beyond the {new.cos.shape[0]} rows of rotary_cos")


def is_first_columns(v: Tensor, k: Tensor) -> bool:
    """Says whether v is a view of k's first columns. A trace has no addresses, and writes k after v."""
    if torch.compiler.is_compiling() or not (k.dim() == v.dim() > 0 and v.shape[-1] < k.shape[-1]):
        return False
    if not (has_own_memory(k) and has_own_memory(v)) or k.data_ptr() != v.data_ptr() or k.shape[:-1] != v.shape[:-1]:
        return False
    return all(size == 1 or one == other for size, one, other in zip(k.shape, k.stride(), v.stride(), strict=True))


def _check_latent_append(names: Names, k: Tensor, v: Tensor | None, cos: Tensor | None) -> None:
    """Raises unless writing k alone leaves v in a latent cache."""
    shared = f"{names.v} is a view of the first columns of {names.k}"
    if cos is not None:
        raise ValueError(f"rotary_cos would rotate the values too, since {shared}; rotate q and k before the call")
    checks.dense_if_given(k=k, v=v)
    if v is None or not is_first_columns(v, k):
        raise ValueError(f"{shared}, so v must be the same view of k")


def check_caches(
    names: Names, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor | None, cos: Tensor | None, is_paged: bool
) -> None:
    """Raises if an append would overwrite what it writes.

    Paged caches may be views of one pool that lie some pages apart, as in transformers. The table then keeps the keys
    and the values apart, and only the device knows it.
    """
    caches = {names.k: k_cache, names.v: v_cache}
    checks.dense(**caches)
    if is_first_columns(v_cache, k_cache) and k_cache.numel():
        _check_latent_append(names, k, v, cos)
        del caches[names.v]
    try:
        checks.writable(**caches)
    except ValueError:
        if not is_paged or min(k_cache.dim(), v_cache.dim()) == 0:
            raise
        for name, cache in caches.items():
            checks.writable(**{name: cache})
        checks.writable(**{name: cache[:1] for name, cache in caches.items()})


def _request(names: Names, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Request:
    k, v, cos, sin, leftpad, table, batch_index, slopes, *descales, used, options, common_length = rest
    softmax_scale, causal, window_size, softcap, num_splits, interleaved, returns_lse = options
    checks.dense_if_given(**{names.used: used, names.leftpad: leftpad}, block_table=table, cache_batch_idx=batch_index)
    keys = Sequences(used=used, leftpad=leftpad, block_table=table, batch_index=batch_index)
    scoring = Options(0.0, softmax_scale, causal, window_size, softcap, slopes, tuple(descales), num_splits)
    params = translate(q, k_cache, v_cache, names, scoring, Placement(keys=keys))
    new = _new_tokens(params, names, k, v, cos, sin, interleaved)
    if common_length is not None:
        _check_common_length(common_length, params, names, new)
    elif new is not None:
        _check_capacity(params, names, new)
    return Request(params, names, returns_lse=returns_lse, is_differentiable=False, new=new)


_SLOTS = slots_of(
    *("q", "k", "v", "new_k", "new_v", "cos", "sin", "leftpad", "block_table", "batch_index", "alibi_slopes"),
    *("q_descale", "k_descale", "v_descale", "used"),
)
_TABLE = _SLOTS["block_table"]
_PYTHON, _CPP = (EntryPoint(functools.partial(_request, names), _SLOTS) for names in (NAMES, MHA_NAMES))


def _attend(
    entry: EntryPoint,
    names: Names,
    tensors: tuple[Any, ...],
    lengths: Tensor | int | None,
    options: tuple[Any, ...],
    out: Tensor | None = None,
) -> Any:
    """Runs a call from either entry point. `tensors` are those of `_SLOTS`, up to the lengths."""
    q, k_cache, v_cache, new_k, new_v, cos, *_ = tensors
    common_length = None
    if lengths is not None and not isinstance(lengths, Tensor):
        checks.dense(q=q)
        common_length = checks.integer(names.used, lengths)
        lengths = q.new_full(q.shape[:1], min(max(common_length, 0), MAX_LENGTH), dtype=torch.int32)
    if new_k is not None:
        check_caches(names, k_cache, v_cache, new_k, new_v, cos, is_paged=tensors[_TABLE] is not None)
    results = entry.attend((*tensors, lengths), (options, common_length)) if out is None else None
    if results is None:
        with torch.no_grad():
            request = _request(names, *tensors, lengths, options, common_length)
            results = forward_into(request.params, names, out, request.new)
        results = results if request.returns_lse else results[0]
    if new_k is not None and not is_observed(k_cache, v_cache):
        torch.autograd.graph.increment_version((k_cache, v_cache))
    return results


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends k and v `(B, n, Hk, D)` to a cache in place, and runs `flash_attn_func` of q `(B, Lq, H, D)` on it.

    The caches are `(entries, L, Hk, D)`, or with a `block_table` `(pages, page size, Hk, D)`. Sequence b is entry
    `cache_batch_idx[b]` of the caches or of the table, and has the rows from `cache_leftpad[b]` to `cache_seqlens[b]`,
    followed by the new ones. All of these are int32, and `cache_seqlens` is left as it is.

    `rotary_cos` and `rotary_sin` are `(positions, R / 2)`, and rotate the first R dims. New key i is at position
    `cache_seqlens[b] + i`. So is query i if the call is causal or has a window; otherwise all are at the first.
    Unless `cache_seqlens` is one integer, they need a position for each key that a sequence has room for.

    If `v_cache` is a view of the first columns of `k_cache`, as in multi-head latent attention, v must be the same view
    of k. Only k is then written, and there is no RoPE, which would rotate the values.

    `num_splits` divides the keys among that many programs: 1 turns that off, and 0 leaves it to the tables.
    Returns `out`, or `(out, softmax_lse)`. Neither has a gradient.
    """
    interleaved = checks.flag("rotary_interleaved", rotary_interleaved)
    returns_lse = checks.flag("return_softmax_lse", return_softmax_lse)
    tokens, places = (k, v, rotary_cos, rotary_sin), (cache_leftpad, block_table, cache_batch_idx)
    tensors = q, k_cache, v_cache, *tokens, *places, alibi_slopes, q_descale, k_descale, v_descale
    options = softmax_scale, causal, window_size, softcap, num_splits, interleaved, returns_lse
    return _attend(_PYTHON, NAMES, tensors, cache_seqlens, options)


@torch.no_grad()
def append_to_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cache_seqlens: Tensor,
    cache_batch_idx: Tensor | None = None,
    block_table: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    rotates_each_query: bool = True,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor:
    """Does the append of `flash_attn_with_kvcache` alone, and returns q with its rotation.

    Without `rotates_each_query` all queries are at the first one's position. A sequence with a negative length appends
    nothing, and several may name one entry of the cache if they write different rows of it.
    """
    if in_forward_ad():  # a tangent would be dropped without a word
        raise NotImplementedError("appending to a cache has no forward-mode derivative (jvp, jacfwd, dual tensors)")
    checks.dense(k=k, v=v)
    check_caches(NAMES, k_cache, v_cache, k, v, rotary_cos, is_paged=block_table is not None)
    tokens, places = (k, v, rotary_cos, rotary_sin), (None, block_table, cache_batch_idx)
    tensors = q, k_cache, v_cache, *tokens, *places, None, None, k_descale, v_descale, cache_seqlens
    options = None, rotates_each_query, (-1, -1), 0.0, 0, checks.flag("rotary_interleaved", rotary_interleaved), False
    request = _request(NAMES, *tensors, options, None)
    assert request.new is not None
    return append_alone(request.params, request.new).transpose(1, 2)


def mha_fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    seqlens_k: Tensor | int | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    is_rotary_interleaved: bool = True,
    num_splits: int = 0,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `flash_attn_with_kvcache`, into `out` if given. Returns `(out, softmax_lse)`."""
    interleaved = checks.flag("is_rotary_interleaved", is_rotary_interleaved)
    tokens, places = (k, v, rotary_cos, rotary_sin), (leftpad_k, block_table, cache_batch_idx)
    tensors = q, kcache, vcache, *tokens, *places, alibi_slopes, q_descale, k_descale, v_descale
    options = softmax_scale, is_causal, (window_size_left, window_size_right), softcap, num_splits, interleaved, True
    return _attend(_CPP, MHA_NAMES, tensors, seqlens_k, options, out)
