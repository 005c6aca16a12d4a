"""The differentiable functions of flash-attn 2.8's Python API."""

from torch import Tensor

from ..core.dropout import seeded
from ..core.params import FwdParams
from ..ops.autograd import attend
from ..ops.support import Names
from . import checks
from .flash_args import Options, packed, probabilities, rows_first, translate, without_batch
from .repetition import repeatable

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
Result = Tensor | tuple[Tensor, Tensor, Tensor]


def _slices(name: str, stack: Tensor, leading: tuple[str, ...], count: int) -> tuple[Tensor, ...]:
    checks.dense(**{name: stack})
    if stack.dim() != len(leading) + 3 or stack.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(stack.shape)}; it must be ({', '.join(leading)}, {count}, H, D)")
    return stack.unbind(-3)


def _attend(
    params: FwdParams, names: Names, deterministic: bool, return_attn_probs: bool, stack: Tensor | None = None
) -> Result:
    deterministic = checks.flag("deterministic", deterministic)
    if return_attn_probs := checks.flag("return_attn_probs", return_attn_probs):
        params = seeded(params)
    if stack is not None:
        stack = (stack.unsqueeze(0) if stack.dim() == 4 else stack).permute(2, 0, 3, 1, 4)
    out, lse = attend(params, deterministic, names, stack)
    out = rows_first(out, params)
    return (out, without_batch(lse, params).detach(), probabilities(params)) if return_attn_probs else out


@repeatable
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
    """Differentiable attention on q `(B, Lq, H, D)` and k, v `(B, Lk, Hk, D)`, where Hk divides H.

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
    descales = (q_descale, k_descale, v_descale)
    options = Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, descales)
    return _attend(translate(q, k, v, NAMES, options), NAMES, deterministic, return_attn_probs)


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
    """`flash_attn_func` on kv `(B, Lk, 2, Hk, D)`, whose gradient is written as one tensor."""
    k, v = _slices("kv", kv, ("B", "L"), 2)
    options = Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(translate(q, k, v, KV_NAMES, options), KV_NAMES, deterministic, return_attn_probs, kv)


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
    """`flash_attn_func` on qkv `(B, L, 3, H, D)`, whose gradient is written as one tensor."""
    q, k, v = _slices("qkv", qkv, ("B", "L"), 3)
    options = Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(translate(q, k, v, QKV_NAMES, options), QKV_NAMES, deterministic, return_attn_probs, qkv)


@repeatable
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """`flash_attn_func` on sequences that lie end to end in q `(total_q, H, D)` and k, v `(total_k, Hk, D)`.

    Sequence b has the rows from `cu_seqlens[b]` to `cu_seqlens[b + 1]`, and none is longer than `max_seqlen`. Of its
    keys, only those from `leftpad_k[b]` to `seqused_k[b]` count. With a `block_table` `(B, pages a sequence)`, k and v
    are pages `(pages, page size, Hk, D)`, and there is no backward. All of these are int32.

    The log-sum-exp is `(H, total_q)`. `S_dmask` has the shape that it would have if all sequences were the longest.
    """
    placement = packed(NAMES, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k, leftpad_k, block_table)
    descales = (q_descale, k_descale, v_descale)
    options = Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, descales)
    return _attend(translate(q, k, v, NAMES, options, placement), NAMES, deterministic, return_attn_probs)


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
    """`flash_attn_varlen_func` on kv `(total_k, 2, Hk, D)`, whose gradient is written as one tensor."""
    k, v = _slices("kv", kv, ("total",), 2)
    placement = packed(KV_NAMES, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(translate(q, k, v, KV_NAMES, options, placement), KV_NAMES, deterministic, return_attn_probs, kv)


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
    """`flash_attn_varlen_func` on qkv `(total, 3, H, D)`, whose gradient is written as one tensor."""
    q, k, v = _slices("qkv", qkv, ("total",), 3)
    placement = packed(QKV_NAMES, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(translate(q, k, v, QKV_NAMES, options, placement), QKV_NAMES, deterministic, return_attn_probs, qkv)
