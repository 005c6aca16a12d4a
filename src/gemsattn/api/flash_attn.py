"""The differentiable functions of flash-attn 2.8's Python API."""

from typing import Any

from torch import Tensor

from ..core.dropout import seeded
from ..core.support import Names
from ..ops.attend import attend
from ..ops.eager import Request
from ..ops.prepared import Tensors
from . import checks
from .entry import EntryPoint, slots_of
from .flash_args import DENSE, Options, Placement, packed, probabilities, rows_first, translate, without_batch

NAMES = Names()
KV_NAMES = Names(k="kv", v="kv")
QKV_NAMES = Names(
    "qkv",
    "qkv",
    "qkv",
    query_offsets="cu_seqlens",
    key_offsets="cu_seqlens",
    max_queries="max_seqlen",
    max_keys="max_seqlen",
)
_NO_DESCALES = (None, None, None)
Result = Tensor | tuple[Tensor, Tensor, Tensor]


def _slices(name: str, stack: Tensor, leading: tuple[str, ...], count: int) -> tuple[Tensor, ...]:
    checks.dense(**{name: stack})
    if stack.dim() != len(leading) + 3 or stack.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(stack.shape)}; it must be ({', '.join(leading)}, {count}, H, D)")
    return stack.unbind(-3)


def _request(
    qkv: tuple[Tensor, ...],
    names: Names,
    placement: Placement,
    alibi_slopes: Tensor | None,
    descales: tuple[Tensor | None, ...],
    options: tuple[Any, ...],
    stack: Tensor | None = None,
) -> Request:
    dropout_p, softmax_scale, causal, window_size, softcap, deterministic = options
    scoring = Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, descales)
    params = translate(qkv[0], qkv[1], qkv[2], names, scoring, placement)
    if stack is not None:
        stack = (stack.unsqueeze(0) if stack.dim() == 4 else stack).permute(2, 0, 3, 1, 4)
    return Request(params, names, checks.flag("deterministic", deterministic), stack=stack)


def _dense(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, *rest: Any) -> Request:
    q_descale, k_descale, v_descale, options = rest
    return _request((q, k, v), NAMES, DENSE, slopes, (q_descale, k_descale, v_descale), options)


def _dense_kv(q: Tensor, kv: Tensor, slopes: Tensor | None, options: tuple[Any, ...]) -> Request:
    return _request((q, *_slices("kv", kv, ("B", "L"), 2)), KV_NAMES, DENSE, slopes, _NO_DESCALES, options, kv)


def _dense_qkv(qkv: Tensor, slopes: Tensor | None, options: tuple[Any, ...]) -> Request:
    return _request(_slices("qkv", qkv, ("B", "L"), 3), QKV_NAMES, DENSE, slopes, _NO_DESCALES, options, qkv)


def _varlen(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, *rest: Any) -> Request:
    q_descale, k_descale, v_descale, of_queries, of_keys, used, leftpad, table, max_q, max_k, options = rest
    placement = packed(NAMES, of_queries, of_keys, max_q, max_k, used, leftpad, table)
    return _request((q, k, v), NAMES, placement, slopes, (q_descale, k_descale, v_descale), options)


def _varlen_kv(q: Tensor, kv: Tensor, slopes: Tensor | None, *rest: Any) -> Request:
    of_queries, of_keys, max_q, max_k, options = rest
    qkv = (q, *_slices("kv", kv, ("total",), 2))
    placement = packed(KV_NAMES, of_queries, of_keys, max_q, max_k)
    return _request(qkv, KV_NAMES, placement, slopes, _NO_DESCALES, options, kv)


def _varlen_qkv(qkv: Tensor, slopes: Tensor | None, offsets: Tensor, longest: int, options: tuple[Any, ...]) -> Request:
    slices = _slices("qkv", qkv, ("total",), 3)
    placement = packed(QKV_NAMES, offsets, offsets, longest, longest)
    return _request(slices, QKV_NAMES, placement, slopes, _NO_DESCALES, options, qkv)


_FIRST = ("q", "k", "v", "alibi_slopes", "q_descale", "k_descale", "v_descale")
_DENSE = EntryPoint(_dense, slots_of(*_FIRST))
_DENSE_KV = EntryPoint(_dense_kv, slots_of("q", "k", "alibi_slopes"))
_DENSE_QKV = EntryPoint(_dense_qkv, slots_of("q", "alibi_slopes"))
_VARLEN = EntryPoint(_varlen, slots_of(*_FIRST, "query_offsets", "key_offsets", "used", "leftpad", "block_table"))
_VARLEN_KV = EntryPoint(_varlen_kv, slots_of("q", "k", "alibi_slopes", "query_offsets", "key_offsets"))
_VARLEN_QKV = EntryPoint(_varlen_qkv, slots_of("q", "alibi_slopes", "query_offsets key_offsets"))


def _attend(entry: EntryPoint, tensors: Tensors, options: tuple[Any, ...], return_attn_probs: bool) -> Result:
    if return_attn_probs is False and (out := entry.attend(tensors, options)) is not None:
        return out
    request = entry.translate(*tensors, *options)
    assert request is not None
    params = request.params
    if return_attn_probs := checks.flag("return_attn_probs", return_attn_probs):
        params = seeded(params)
    out, lse = attend(params, request.deterministic, request.names, request.stack)
    out = rows_first(out, params)
    return (out, without_batch(lse, params).detach(), probabilities(params)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """Computes differentiable attention on q `(B, Lq, H, D)` and k, v `(B, Lk, Hk, D)`, where Hk divides H.

    Query i sees the keys from `i + Lk - Lq - window_size[0]` to `i + Lk - Lq + window_size[1]`, both included.
    -1 leaves a side open, and `causal` closes the right one at 0. A query that sees no key gives zeros.
    A positive `softcap` turns each score s into `softcap * tanh(s / softcap)`. Then `alibi_slopes`, float32 `(H,)` or
    `(B, H)`, subtract `slope * |i + Lk - Lq - j|` from that of key j; they get no gradient.

    k and v may be float8_e4m3fn, under a q of that dtype (the output is then bfloat16) or of 16 bits. Each is
    multiplied by its descale, float32 `(B, Hk)`. Such a call has no dropout and no backward.

    Returns `out`, or with `return_attn_probs` the triple `(out, softmax_lse, S_dmask)`. The log-sum-exp is float32
    `(B, H, Lq)`, +inf for a query that sees no key, and has no gradient. `S_dmask` is empty without dropout. With it,
    it holds the softmax, negated where dropped, as `(B, H, Lq, Lk)` with both lengths rounded up to 128.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, deterministic
    return _attend(_DENSE, (q, k, v, alibi_slopes, q_descale, k_descale, v_descale), (options,), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Runs `flash_attn_func` on kv `(B, Lk, 2, Hk, D)`, whose gradient is written as one tensor."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, deterministic
    return _attend(_DENSE_KV, (q, kv, alibi_slopes), (options,), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Runs `flash_attn_func` on qkv `(B, L, 3, H, D)`, whose gradient is written as one tensor."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, deterministic
    return _attend(_DENSE_QKV, (qkv, alibi_slopes), (options,), return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """Runs `flash_attn_func` on sequences that lie end to end in q `(total_q, H, D)` and k, v `(total_k, Hk, D)`.

    Sequence b has the rows from `cu_seqlens[b]` to `cu_seqlens[b + 1]`, and none is longer than `max_seqlen`. Of its
    keys, only those from `leftpad_k[b]` to `seqused_k[b]` count. With a `block_table` `(B, pages a sequence)`, k and v
    are pages `(pages, page size, Hk, D)`, and there is no backward; with `seqused_k` too, `cu_seqlens_k` may be
    `None`. All of these are int32.

    The log-sum-exp is `(H, total_q)`. `S_dmask` has the shape that it would have if all sequences were the longest.
    """
    sequences = cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table
    tensors = q, k, v, alibi_slopes, q_descale, k_descale, v_descale, *sequences
    options = dropout_p, softmax_scale, causal, window_size, softcap, deterministic
    return _attend(_VARLEN, tensors, (max_seqlen_q, max_seqlen_k, options), return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Runs `flash_attn_varlen_func` on kv `(total_k, 2, Hk, D)`, whose gradient is written as one tensor."""
    tensors = q, kv, alibi_slopes, cu_seqlens_q, cu_seqlens_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, deterministic
    return _attend(_VARLEN_KV, tensors, (max_seqlen_q, max_seqlen_k, options), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Runs `flash_attn_varlen_func` on qkv `(total, 3, H, D)`, whose gradient is written as one tensor."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, deterministic
    return _attend(_VARLEN_QKV, (qkv, alibi_slopes, cu_seqlens), (max_seqlen, options), return_attn_probs)
