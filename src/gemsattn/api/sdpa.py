"""PyTorch's `scaled_dot_product_attention`, on `(B, H, L, D)` tensors."""

from typing import Any, NamedTuple

from torch import Tensor

from ..core.params import Dropout, FwdParams, Masking, Scoring, scale_or_default
from ..core.support import Names, UnsupportedReason, invalid, refuse
from ..ops.attend import attend
from ..ops.devices import unsupported_reasons
from ..ops.eager import Request
from . import checks
from .broadcast import to_batched
from .casting import autocast
from .entry import EntryPoint, slots_of
from .subclasses import causal_masking

NAMES = Names("query", "key", "value", scale="scale")
# Some of PyTorch's backends apply both, and others raise. Under `enable()` it decides, and our ATen overrides apply
# both.
MASK_AND_CAUSAL = UnsupportedReason(
    "attn_mask with is_causal", "attn_mask must be None when is_causal=True", ValueError
)


class SdpaCall(NamedTuple):
    """Holds a translated SDPA call. `leading` are the result's leading dimensions, unless they are `(B, H)`."""

    params: FwdParams
    unsupported_reasons: list[UnsupportedReason]
    leading: tuple[int, ...] | None = None

    def shaped(self, out: Tensor) -> Tensor:
        """Gives an output the caller's leading dimensions in place of `(B, H)`.

        It is then contiguous, as PyTorch's is.
        """
        return out if self.leading is None else out.contiguous().view(*self.leading, *out.shape[2:])


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> SdpaCall:
    """Describes an SDPA call, and lists the reasons why our kernels cannot run it."""
    scoring = Scoring(scale_or_default(scale, query))
    batched = to_batched(query, key, value, attn_mask, enable_gqa)
    if isinstance(batched, UnsupportedReason):
        return SdpaCall(FwdParams(query, key, value, scoring), [batched])
    masking, dropout = Masking(right=0 if is_causal else None, top_left=True), Dropout(dropout_p) if dropout_p else None
    params = FwdParams(batched.q, batched.k, batched.v, scoring, masking, dropout)
    if attn_mask is not None:
        params = params.with_dense_mask(batched.mask)
    found = unsupported_reasons(params, NAMES)
    if attn_mask is not None and is_causal:
        found.append(MASK_AND_CAUSAL)
    return SdpaCall(params, found, batched.leading)


def _with_causal_bias(call: SdpaCall, bias: Any, band: Masking, is_causal: bool) -> SdpaCall:
    found = [MASK_AND_CAUSAL] if is_causal else []
    len_q, len_k = call.params.longest
    if bias.seq_len_q != len_q or bias.seq_len_kv != len_k:
        stated = f"attn_mask is causal for {bias.seq_len_q} queries and {bias.seq_len_kv} keys"
        found.append(invalid(f"{stated}, but query has length {len_q} and key has length {len_k}"))
    return SdpaCall(call.params._replace(masking=band), found, call.leading)


def translate_direct(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> SdpaCall:
    """Calls `translate`, after doing what the dispatcher does first: checking types and applying autocast."""
    checks.dense(query=query, key=key, value=value)
    band = None if attn_mask is None else causal_masking(attn_mask)
    if attn_mask is not None and band is None:
        checks.matrix("attn_mask", attn_mask)
        attn_mask = autocast(attn_mask)
    dropout_p = checks.number("dropout_p", dropout_p)
    scale = None if scale is None else checks.number("scale", scale)
    is_causal, enable_gqa = checks.flag("is_causal", is_causal), checks.flag("enable_gqa", enable_gqa)
    query, key, value = autocast(query), autocast(key), autocast(value)
    call = translate(query, key, value, attn_mask if band is None else None, dropout_p, is_causal, scale, enable_gqa)
    return call if band is None or call.unsupported_reasons else _with_causal_bias(call, attn_mask, band, is_causal)


def _request(*arguments: Any) -> Request | None:
    call = translate_direct(*arguments)
    refuse(call.unsupported_reasons)
    return Request(call.params) if call.leading is None else None


_SDPA = EntryPoint(_request, slots_of("q", "k", "v", "mask bias"), tokens_first=False)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Runs `torch.nn.functional.scaled_dot_product_attention` on our kernels, whether or not `enable()` was called.

    The diagonal of `is_causal` starts top left. `attn_mask` may also be PyTorch's `causal_upper_left` or
    `causal_lower_right`. What the kernels cannot do raises: nothing falls back to PyTorch.
    """
    tensors, options = (query, key, value, attn_mask), (dropout_p, is_causal, scale, enable_gqa)
    if (out := _SDPA.attend(tensors, options)) is not None:
        return out
    call = translate_direct(*tensors, *options)
    refuse(call.unsupported_reasons)
    return call.shaped(attend(call.params).out)
