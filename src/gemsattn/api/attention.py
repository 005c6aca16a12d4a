"""Our own call, in which all features combine."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.params import FLOAT8, Dropout, FwdParams, Scoring, Sequences, scale_or_default
from ..core.support import Names, refuse, wrong_rank
from ..core.torch_compat import is_observed
from ..ops.attend import attend
from ..ops.devices import unsupported_reasons
from ..ops.eager import Request
from ..ops.gathering import gathered, gathered_for_forward, needs_gathering
from ..ops.validation import validate
from . import checks
from .attention_args import Window, band, one_sink, segment_ids, with_matrices
from .casting import autocast
from .destinations import backward_into
from .entry import EntryPoint, slots_of
from .flash_args import heads_first, maximum, rows_first, without_batch
from .mods import NO_MODS, MaskFunction, ScoreFunction, TracedMods, trace_mods

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

NAMES = Names(scale="scale", mask="mask", bias="bias")


def _operand(name: str, tensor: Tensor, rank: int) -> Tensor:
    checks.dense(**{name: tensor})
    if tensor.dim() != rank:
        refuse([wrong_rank(name, tensor, rank)])
    return heads_first(tensor if tensor.dtype == FLOAT8 else autocast(tensor))


def _longest(name: str, given: int | None, offsets: Tensor | None, is_dense: bool) -> int | None:
    if given is None:
        return None if offsets is None else torch.iinfo(torch.int32).max
    if is_dense:
        raise ValueError(f"{name} is given, but there are no sequences of different lengths that it could bound")
    return maximum(name, given)


def translate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    window: Window | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    mods: TracedMods = NO_MODS,
    **tensors: Any,
) -> FwdParams:
    """Returns the description of a call of `attention`, whose other tensors it takes by name.

    Raises if it cannot run.
    """
    checks.dense_if_given(**tensors)
    given = tensors.get
    for name in ("mask", "bias"):
        if (matrix := given(name)) is not None:
            checks.matrix(name, matrix)
    query_offsets, key_offsets, table = given("cu_seqlens_q"), given("cu_seqlens_k"), given("block_table")
    used, leftpad, bias = given("seqused_k"), given("leftpad_k"), given("bias")
    is_dense = all(tensor is None for tensor in (query_offsets, key_offsets, table, used, leftpad))
    key_rank = 4 if key_offsets is None or table is not None else 3
    q, k, v = (
        _operand("q", q, 4 if query_offsets is None else 3),
        _operand("k", k, key_rank),
        _operand("v", v, key_rank),
    )
    max_queries = _longest("max_seqlen_q", max_seqlen_q, query_offsets, query_offsets is None)
    max_keys = _longest("max_seqlen_k", max_seqlen_k, key_offsets, is_dense)
    for name in ("alibi_slopes", "q_descale", "k_descale", "v_descale"):
        if (constant := given(name)) is not None and constant.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} requires a gradient, and gets none; detach it")

    descales = given("q_descale"), given("k_descale"), given("v_descale")
    scoring = Scoring(
        scale_or_default(None if scale is None else checks.number("scale", scale), q),
        descales if k.dtype == FLOAT8 or any(descale is not None for descale in descales) else None,
        None if softcap is None else checks.number("softcap", softcap) or None,
        alibi_slopes=given("alibi_slopes"),
        sinks=one_sink(given("sinks"), q.shape[1]),
    )
    masking = band(causal, window)._replace(segment_ids=segment_ids(given("q_segment_ids"), given("kv_segment_ids")))
    queries = None if query_offsets is None else Sequences(query_offsets, max_queries)
    keys = None if is_dense else Sequences(key_offsets, max_keys, used, leftpad, table)
    params = FwdParams(q, k, v, scoring, masking, None, queries, keys, empty_lse=-math.inf)
    if given("mask") is not None or bias is not None:
        if not is_dense:  # first, since the sequences say how to read a mask
            refuse(unsupported_reasons(params, NAMES))
        params = with_matrices(params, given("mask"), None if bias is None else autocast(bias))
    refuse(unsupported_reasons(params, NAMES))
    if mods.options is not None:
        params = mods.added_to(params)
        refuse(mods.length_reasons(params) or unsupported_reasons(params, NAMES))
    if not 0 <= (dropout_p := checks.number("dropout_p", dropout_p)) <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    return params._replace(dropout=Dropout(dropout_p)) if dropout_p else params


def gradients(
    params: FwdParams, dout: Tensor, out: Tensor, lse: Tensor, deterministic: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq, dk and dv in the caller's layout, without autograd.

    The output and the log-sum-exp may cover more keys than these.

    With pages, dk and dv are those of the cache that `gathered` makes.
    """
    with torch.no_grad():
        dq, dk, dv, _ = backward_into(gathered(params), NAMES, dout, out, lse, (None, None, None), deterministic)
    return dq, dk, dv


# The tensors that `attention` takes by keyword, and what `FlatCall` calls them
_TENSORS = {
    "mask": "mask",
    "bias": "bias",
    "alibi_slopes": "alibi_slopes",
    "sinks": "sinks",
    "q_segment_ids": "query_ids",
    "kv_segment_ids": "key_ids",
    "cu_seqlens_q": "query_offsets",
    "cu_seqlens_k": "key_offsets",
    "seqused_k": "used",
    "leftpad_k": "leftpad",
    "block_table": "block_table",
    "q_descale": "q_descale",
    "k_descale": "k_descale",
    "v_descale": "v_descale",
}
_OPTIONS = ("scale", "causal", "window", "softcap", "dropout_p", "max_seqlen_q", "max_seqlen_k")


def _request(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Request:
    """Takes the tensors of `_TENSORS`, those of any mods, and then the options."""
    *given, deterministic, return_lse, mod_options = arguments
    first, stop = len(_TENSORS), len(given) - len(_OPTIONS)
    keywords = dict(zip((*_TENSORS, *_OPTIONS), (*given[:first], *given[stop:]), strict=True))
    mods = TracedMods(tuple(given[first:stop]), mod_options)
    deterministic, return_lse = checks.flag("deterministic", deterministic), checks.flag("return_lse", return_lse)
    return Request(translate(q, k, v, mods=mods, **keywords), NAMES, deterministic, return_lse)


def _direct_request(*arguments: Any) -> Request | None:
    request = _request(*arguments)
    return None if needs_gathering(request.params) else request


_ATTENTION = EntryPoint(_direct_request, slots_of("q", "k", "v", *_TENSORS.values()))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    window: Window | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    score_mod: ScoreFunction | None = None,
    mask_mod: MaskFunction | None = None,
    block_mask: "BlockMask | None" = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Computes attention on q `(B, Lq, H, D)` and k, v `(B, Lk, Hk, D)`, or on packed `(total, H, D)`, or on pages.

    A score is scaled, capped, given ALiBi, `score_mod` and its bias, and then masked. All arguments combine. q, k, v,
    `bias`, `sinks` and the tensors that `score_mod` captures get gradients. docs/attention.md has the details.

    Returns the output, or with `return_lse` also the log-sum-exp: float32 `(B, H, Lq)` or `(H, total)`, and
    differentiable. A query that sees nothing gives zeros and -inf.
    """
    scoring = mask, bias, alibi_slopes, sinks, q_segment_ids, kv_segment_ids
    sequences = cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table
    is_plain = score_mod is None and mask_mod is None and block_mask is None
    captured, mods = NO_MODS if is_plain else trace_mods(q, score_mod, mask_mod, block_mask)
    tensors: tuple[Any, ...] = q, k, v, *scoring, *sequences, q_descale, k_descale, v_descale, *captured
    options = scale, causal, window, softcap, dropout_p, max_seqlen_q, max_seqlen_k, deterministic, return_lse, mods
    if (result := _ATTENTION.attend(tensors, options)) is not None:
        return result
    request = _request(*tensors, *options)
    params = request.params
    if needs_gathering(params):
        if not is_observed(q, k, v, block_table):
            validate(params, NAMES)  # the page numbers are gone afterwards
        params = gathered_for_forward(params)
    out, lse = attend(params, request.deterministic, NAMES)
    return (rows_first(out, params), without_batch(lse, params)) if request.returns_lse else rows_first(out, params)
