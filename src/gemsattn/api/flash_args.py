"""What FlashAttention's C++ and Python APIs share: `(B, L, H, D)` or `(total, H, D)`, and a bottom-right diagonal."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import reference
from ..core.params import (
    FLOAT8,
    MAX_LENGTH,
    Dropout,
    FwdParams,
    Masking,
    Scoring,
    Sequences,
    output_dtype,
    scale_or_default,
)
from ..core.support import DESCALES, Names, refuse, wrong_rank
from ..ops.devices import unsupported_reasons
from . import checks

ROUNDING = 128  # of the lengths in FlashAttention's own buffers


class Options(NamedTuple):
    """Holds FlashAttention's options as the caller gave them."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None
    descales: tuple[Tensor | None, ...] | None = (None, None, None)  # None where fp8 is not taken
    num_splits: int = 0


class Placement(NamedTuple):
    """Says where the sequences of the queries and of the keys lie. `None` is a dense batch."""

    queries: Sequences | None = None
    keys: Sequences | None = None


DENSE = Placement()


def heads_first(tensor: Tensor) -> Tensor:
    """Returns the `(B, H, L, D)` view of a caller's tensor."""
    return (tensor.unsqueeze(0) if tensor.dim() == 3 else tensor).transpose(1, 2)


def rows_first(tensor: Tensor, params: FwdParams) -> Tensor:
    """Returns the caller's view of an output or a gradient."""
    return without_batch(tensor.transpose(1, 2), params)


def without_batch(tensor: Tensor, params: FwdParams) -> Tensor:
    return tensor if params.query_sequences is None else tensor.squeeze(0)


def maximum(name: str, value: int | None) -> int:
    """Checks and returns a maximum length, such as `max_seqlen_q`."""
    length = checks.integer(name, value)
    if torch.compiler.is_compiling():  # which cannot branch on a number that the graph computes
        torch._check(length >= 0)
    return length


def packed(
    names: Names,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Placement:
    checks.dense(**{names.query_offsets: cu_seqlens_q})
    if cu_seqlens_k is not None or seqused_k is None or block_table is None:  # these two say all about paged keys
        checks.dense(**{names.key_offsets: cu_seqlens_k})
    checks.dense_if_given(seqused_k=seqused_k, leftpad_k=leftpad_k, block_table=block_table)
    return Placement(
        Sequences(cu_seqlens_q, maximum(names.max_queries, max_seqlen_q)),
        Sequences(cu_seqlens_k, maximum(names.max_keys, max_seqlen_k), seqused_k, leftpad_k, block_table),
    )


def _window_side(width: int) -> int | None:
    width = checks.integer("each side of window_size", width)
    return None if width < 0 else min(int(width), MAX_LENGTH)


def _masking(options: Options, names: Names) -> Masking:
    left, right = checks.pair("window_size", options.window_size)
    left, right = _window_side(left), _window_side(right)
    return Masking(left, 0 if checks.flag(names.causal, options.causal) else right)


def _scoring(q: Tensor, k: Tensor, options: Options, names: Names) -> Scoring:
    scale, descales = options.softmax_scale, options.descales
    if options.alibi_slopes is not None:
        checks.dense(alibi_slopes=options.alibi_slopes)
    if descales is not None:
        if k.dtype != FLOAT8 and descales[0] is None and descales[1] is None and descales[2] is None:
            descales = None
        else:
            checks.dense_if_given(**dict(zip(DESCALES, descales, strict=True)))
    softcap = checks.number("softcap", options.softcap)
    return Scoring(
        scale_or_default(None if scale is None else checks.number(names.scale, scale), q),
        descales,
        None if softcap <= 0 else softcap,  # NaN stays, to be refused
        alibi_slopes=options.alibi_slopes,
    )


def translate(
    q: Tensor, k: Tensor, v: Tensor, names: Names, options: Options, placement: Placement = DENSE
) -> FwdParams:
    """Returns the description of a call, or raises if our kernels cannot run it."""
    queries, keys = placement
    query_rank = 4 if queries is None else 3
    key_rank = query_rank if keys is None or keys.block_table is None else 4
    for name, tensor, rank in ((names.q, q, query_rank), (names.k, k, key_rank), (names.v, v, key_rank)):
        checks.dense(**{name: tensor})
        if tensor.dim() != rank:
            refuse([wrong_rank(name, tensor, rank)])
    dropout_p = checks.number(names.dropout, options.dropout_p)
    params = FwdParams(
        heads_first(q),
        heads_first(k),
        heads_first(v),
        _scoring(q, k, options, names),
        _masking(options, names),
        Dropout(dropout_p) if dropout_p else None,
        queries,
        keys,
        num_splits=checks.integer("num_splits", options.num_splits),
    )
    refuse(unsupported_reasons(params, names))
    return params


def _padding(sequences: Sequences | None, length: int) -> int:
    stated = length if sequences is None or sequences.max_length is None else sequences.max_length
    return (stated + ROUNDING - 1) // ROUNDING * ROUNDING - length


def probabilities(params: FwdParams) -> Tensor:
    """Returns FlashAttention's `S_dmask`, for a call whose seed is drawn. It is empty without dropout."""
    dtype = output_dtype(params.q)
    if params.dropout is None:
        return params.q.new_empty(0, dtype=dtype)
    len_q, len_k = params.longest
    padding = (0, _padding(params.key_sequences, len_k), 0, _padding(params.query_sequences, len_q))
    with torch.no_grad(), torch.autocast(params.q.device.type, enabled=False):
        return torch.nn.functional.pad(reference.signed_probabilities(params).to(dtype), padding)
