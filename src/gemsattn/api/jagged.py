"""FBGEMM's attention of a dense tensor over a jagged one, as recommendation models use it.

Its softmax runs over a sample's rows. So its k holds our queries, its q our packed keys, and its bias is transposed.
"""

import math

import torch
from torch import Tensor

from ..core.layout import empty_with_padded_rows
from ..core.params import FwdParams, Scoring, Sequences
from ..core.support import Names, refuse, wrong_rank
from ..ops.attend import attend
from ..ops.devices import unsupported_reasons
from . import checks
from .casting import autocast
from .flash_args import heads_first, maximum

NAMES = Names(q="k", k="q", bias="attn_bias", key_offsets="offsets", max_keys="max_seq_len")


def _check(q: Tensor, k: Tensor, v: Tensor, attn_bias: Tensor, offsets: Tensor) -> None:
    checks.dense(q=q, k=k, v=v, attn_bias=attn_bias, offsets=offsets)
    checks.matrix("attn_bias", attn_bias)
    ranks = ("q", q, 2), ("k", k, 3), ("v", v, 2), ("attn_bias", attn_bias, 3), ("offsets", offsets, 1)
    refuse([wrong_rank(name, tensor, rank) for name, tensor, rank in ranks if tensor.dim() != rank])
    batch, _, width = k.shape
    dtype = torch.int32 if offsets.dtype == torch.int32 else torch.int64
    checks.matches("offsets", offsets, (batch + 1,), dtype, k.device)
    if attn_bias.shape[0] != batch or attn_bias.shape[2] != width:
        raise ValueError(f"attn_bias has shape {tuple(attn_bias.shape)}; it must be ({batch}, max N, {width})")


def jagged_dense_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_bias: Tensor, offsets: Tensor, max_seq_len: int, allow_tf32: bool = True
) -> Tensor:
    """Returns `(B, T, D)`: for each sample `softmax(q_b @ k[b] + attn_bias[b, :N_b], dim=0).T @ v_b`.

    An empty sample gives zeros.

    q and v are `(sum N, D)`, k is `(B, D, T)` and `attn_bias` is `(B, max N, T)`; all get gradients. Sample b has the
    rows from `offsets[b]` to `offsets[b + 1]`, cut to `max_seq_len` and to the rows of `attn_bias`. float32 is
    computed to float32's accuracy, whether or not TF32 is allowed.
    """
    _check(q, k, v, attn_bias, offsets)
    checks.flag("allow_tf32", allow_tf32)
    if (longest := maximum("max_seq_len", max_seq_len)) < 0:
        raise ValueError(f"max_seq_len must be 0 or more, got {longest}")
    q, k, v, attn_bias = autocast(q), autocast(k), autocast(v), autocast(attn_bias)
    (batch, dim, width), offsets = k.shape, offsets.int()
    longest = min(longest, attn_bias.shape[1], q.shape[0])
    # One copy with aligned rows, which each of the three passes would otherwise make for itself.
    # Detached, it is no view, and so its gradient passes through without a copy.
    bias = attn_bias[:, None, :longest, : batch * width].mT
    bias = empty_with_padded_rows(bias, bias.shape).detach().copy_(bias)
    params = FwdParams(
        heads_first(k.mT.reshape(batch * width, 1, dim)),
        heads_first(q[:, None]),
        heads_first(v[:, None]),
        Scoring(1.0, bias=bias),
        query_sequences=Sequences(torch.arange(batch + 1, dtype=torch.int32, device=k.device) * width, width),
        key_sequences=Sequences(offsets, longest, offsets.diff().clamp(max=longest)),
        empty_lse=-math.inf,
    )
    refuse(unsupported_reasons(params, NAMES))
    return attend(params, names=NAMES).out.view(batch, width, v.shape[1])
