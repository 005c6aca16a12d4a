"""The Python API of flash-attn 2.8."""

from torch import Tensor

from ..ops.autograd import attend
from ..ops.support import Names
from .flash_args import swap_heads_and_rows, translate

NAMES = Names()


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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Differentiable attention on q `(B, Lq, H, D)` and k, v `(B, Lk, Hk, D)`, where Hk divides H.

    Query i sees the keys from `i + Lk - Lq - window_size[0]` to `i + Lk - Lq + window_size[1]`, both included.
    -1 leaves a side open, and `causal` closes the right one at 0. A query that sees no key gives zeros.

    Returns `out`, or with `return_attn_probs` the triple `(out, softmax_lse, S_dmask)`. The log-sum-exp is float32
    `(B, H, Lq)`, +inf for a query that sees no key, and has no gradient. `S_dmask` is empty.
    """
    params = translate(
        q,
        k,
        v,
        NAMES,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )
    if return_attn_probs and params.dropout is not None:
        raise NotImplementedError("return_attn_probs=True with dropout_p > 0 is not supported yet")
    out, lse = attend(params, bool(deterministic))
    out = swap_heads_and_rows(out)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out
