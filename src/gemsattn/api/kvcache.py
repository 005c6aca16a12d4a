"""Attention to a cache of keys and values, in FlashAttention's Python and C++ forms. Autograd does not see it."""

import torch
from torch import Tensor

from ..core.params import MAX_LENGTH, FwdParams, NewTokens, Sequences
from ..core.torch_compat import is_observed
from ..ops.support import Names
from . import checks
from .destinations import forward_into
from .flash_args import Options, Placement, heads_first, translate
from .repetition import repeatable

NAMES = Names(k="k_cache", v="v_cache", used="cache_seqlens", leftpad="cache_leftpad")
MHA_NAMES = Names(k="kcache", v="vcache", causal="is_causal", used="seqlens_k")
_Tokens = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, bool]  # k, v, cos, sin, interleaved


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


def _check_common_length(length: int, params: FwdParams, names: Names, new: NewTokens | None) -> None:
    """A length that the host knows needs no `GEMSATTN_CHECK`."""
    appended = 0 if new is None else new.k.shape[2]
    if not 0 <= length <= params.key_room - appended:
        raise ValueError(f"{names.used} is {length}; it must be from 0 to {params.key_room - appended}")
    if new is not None and new.cos is not None and length + appended > new.cos.shape[0]:
        raise ValueError(f"{names.used} is {length}, which leads beyond the {new.cos.shape[0]} rows of rotary_cos")


@repeatable
def _translate_and_run(
    qkv: tuple[Tensor, Tensor, Tensor],
    names: Names,
    options: Options,
    common_length: int | None,
    keys: Sequences,
    tokens: _Tokens,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    checks.dense_if_given(
        **{names.used: keys.used, names.leftpad: keys.leftpad},
        block_table=keys.block_table,
        cache_batch_idx=keys.batch_index,
    )
    with torch.no_grad():
        params = translate(*qkv, names, options, Placement(keys=keys))
        new = _new_tokens(params, names, *tokens)
        if common_length is not None:
            _check_common_length(common_length, params, names, new)
        return forward_into(params, names, out, new)


def _attend(
    qkv: tuple[Tensor, Tensor, Tensor],
    names: Names,
    options: Options,
    lengths: Tensor | int | None,
    keys: Sequences,
    tokens: _Tokens,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Does all that a replay must not skip."""
    common_length = None
    if lengths is not None and not isinstance(lengths, Tensor):
        checks.dense(q=qkv[0])
        common_length = checks.integer(names.used, lengths)
        lengths = qkv[0].new_full(qkv[0].shape[:1], min(max(common_length, 0), MAX_LENGTH), dtype=torch.int32)
    appends, caches = tokens[0] is not None, {names.k: qkv[1], names.v: qkv[2]}
    if appends:
        checks.dense(**caches)
        checks.writable(**caches)
    results = _translate_and_run(qkv, names, options, common_length, keys._replace(used=lengths), tokens, out)
    if appends and not is_observed(*qkv[1:]):
        torch.autograd.graph.increment_version(qkv[1:])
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
    """`flash_attn_func` of q `(B, Lq, H, D)` on a cache, to which k and v `(B, n, Hk, D)` are first appended in place.

    The caches are `(entries, L, Hk, D)`, or with a `block_table` `(pages, page size, Hk, D)`. Sequence b is entry
    `cache_batch_idx[b]` of the caches or of the table, and has the rows from `cache_leftpad[b]` to `cache_seqlens[b]`,
    followed by the new ones. All of these are int32, and `cache_seqlens` is left as it is.

    `rotary_cos` and `rotary_sin` are `(positions, R / 2)`, and turn the first R dims. New key i is at position
    `cache_seqlens[b] + i`. So is query i if the call is causal or has a window; otherwise all are at the first.

    `num_splits` divides the keys among that many programs: 1 turns that off, and 0 leaves it to the tables.
    Returns `out`, or `(out, softmax_lse)`. Neither has a gradient.
    """
    descales = (q_descale, k_descale, v_descale)
    options = Options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, descales, num_splits)
    keys = Sequences(leftpad=cache_leftpad, block_table=block_table, batch_index=cache_batch_idx)
    tokens = (k, v, rotary_cos, rotary_sin, checks.flag("rotary_interleaved", rotary_interleaved))
    return_softmax_lse = checks.flag("return_softmax_lse", return_softmax_lse)
    out, lse = _attend((q, k_cache, v_cache), NAMES, options, cache_seqlens, keys, tokens)
    return (out, lse) if return_softmax_lse else out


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
    """`flash_attn_with_kvcache`, into `out` if given. Returns `(out, softmax_lse)`."""
    window_size, descales = (window_size_left, window_size_right), (q_descale, k_descale, v_descale)
    options = Options(0.0, softmax_scale, is_causal, window_size, softcap, alibi_slopes, descales, num_splits)
    keys = Sequences(leftpad=leftpad_k, block_table=block_table, batch_index=cache_batch_idx)
    tokens = (k, v, rotary_cos, rotary_sin, checks.flag("is_rotary_interleaved", is_rotary_interleaved))
    return _attend((q, kcache, vcache), MHA_NAMES, options, seqlens_k, keys, tokens, out)
