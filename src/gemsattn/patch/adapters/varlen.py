"""The op below jagged tensors and `varlen_attn`. Its tensors are `(B, L, H, D)`, or packed `(total, H, D)`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.params import BwdParams, Dropout, FwdParams, Masking, Outputs, Scoring, Sequences, scale_or_default
from .calls import BackwardCall, Examples, ForwardCall, FusedOp, empty_flash_rng, empty_lse, seed_and_offset

_POSITIONAL = ("query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k")
# The last four do not change what is computed.
_NOT_KEYWORDS = (*_POSITIONAL, "is_causal", "window_size", "out", "enable_gqa", "backend", "return_lse")


class _Packing(NamedTuple):
    cum_seq_q: Tensor | None
    cum_seq_k: Tensor | None
    max_q: int
    max_k: int

    @property
    def is_packed(self) -> bool:
        return self.cum_seq_q is not None

    def ours(self, tensor: Tensor) -> Tensor:
        """Returns the `(B, H, L, D)` view of an op's tensor.

        One of the wrong rank gets a rank that `support` refuses.
        """
        if tensor is None or tensor.dim() < 3:
            return tensor
        return (tensor[None] if self.is_packed else tensor).transpose(1, 2)

    def theirs(self, tensor: Tensor) -> Tensor:
        """Undoes `ours`."""
        return tensor[0].transpose(0, 1) if self.is_packed else tensor.transpose(1, 2)

    def allocate(self, rows: Tensor, _columns: Tensor) -> Tensor:
        return self.ours(torch.empty_like(self.theirs(rows)))

    def params(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        scoring: Scoring,
        masking: Masking,
        dropout: Dropout | None,
        seqused_k: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> FwdParams:
        _, key, value = qkv
        q, k, v = map(self.ours, qkv)
        if block_table is not None and key.dim() == value.dim() == 4:
            k, v = key.transpose(1, 2), value.transpose(1, 2)
        queries = None if self.cum_seq_q is None else Sequences(self.cum_seq_q, self.max_q)
        keys: Sequences[Tensor] | None = None
        if block_table is not None and seqused_k is not None:
            keys = Sequences(used=seqused_k, block_table=block_table)
        elif self.cum_seq_k is not None:
            keys = Sequences(self.cum_seq_k, self.max_k, seqused_k, block_table=block_table)
        return FwdParams(q, k, v, scoring, masking, dropout, queries, keys)


def _band(is_causal: bool, *window: int | None) -> Masking:
    left, right = (None if side is None or side < 0 else side for side in window)
    return Masking(left, 0 if is_causal else right)


def _unsupported(q: Tensor, v: Tensor, packing: _Packing, unknown: dict[str, Any]) -> list[str]:
    """Names what makes a call fall back.

    The meta kernel gives the output q's shape. On ROCm, PyTorch expects a packed log-sum-exp in two forms.
    """
    found = {
        "a value head dim unlike the query's": q.shape[-1:] != v.shape[-1:],
        "cum_seq_q on ROCm": packing.is_packed and bool(torch.version.hip),
    }
    return [*unknown, *(name for name, applies in found.items() if applies)]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **unknown: Any,
) -> ForwardCall:
    packing = _Packing(cum_seq_q, cum_seq_k, max_q, max_k)

    def results() -> Examples:
        out, lse = torch.empty_like(q), empty_lse(packing.ours(q))
        values = out, lse[0] if packing.is_packed else lse, *empty_flash_rng(q), q.new_empty(0)
        return Examples(values, packing.ours(out), lse)

    scoring = Scoring(scale_or_default(scale, q), alibi_slopes=alibi_slopes)
    masking, dropout = _band(is_causal, window_size_left, window_size_right), Dropout(dropout_p) if dropout_p else None
    params = packing.params((q, k, v), scoring, masking, dropout, seqused_k, block_table)
    params = params._replace(num_splits=num_splits or 0)
    unsupported = _unsupported(q, v, packing, unknown) + ["return_debug_mask"] * return_debug_mask
    if seqused_k is not None and not packing.is_packed:
        unsupported.append("seqused_k without cum_seq_q")  # PyTorch gives it no meaning
    if block_table is not None and (not packing.is_packed or params.key_sequences is None):
        unsupported.append("block_table without lengths")
    return ForwardCall(params, unsupported, results, q.requires_grad and block_table is None)


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *rng: Tensor,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **unknown: Any,
) -> BackwardCall:
    packing = _Packing(cum_seq_q, cum_seq_k, max_q, max_k)
    seed, offset = seed_and_offset(*rng) if dropout_p else (None, None)
    masking = _band(is_causal, window_size_left, window_size_right)
    dropout = Dropout(dropout_p, seed) if dropout_p else None
    forward = packing.params((q, k, v), Scoring(scale_or_default(scale, q)), masking, dropout)
    outputs = Outputs(packing.ours(out), lse[None] if packing.is_packed and lse is not None else lse)
    params, unsupported = BwdParams(forward, outputs, packing.ours(dout)), _unsupported(q, v, packing, unknown)
    return BackwardCall(params, unsupported, packing.allocate, offset, may_lack_extras=True, package=packing.theirs)


def flash_arguments(given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Takes the arguments of the op behind `varlen_attn`, by name, and returns what PyTorch passes to its flash op."""
    window = given["window_size"] or (-1, -1)
    options = {name: value for name, value in given.items() if name not in _NOT_KEYWORDS and value is not None}
    options |= {"window_size_left": window[0], "window_size_right": window[-1]}
    if len(window) != 2:
        options["window_size"] = window  # which makes the call fall back, to PyTorch's own error
    return [*(given[name] for name in _POSITIONAL), 0.0, given["is_causal"], False], options


def call_of_varlen_attn(given: Mapping[str, Any]) -> ForwardCall:
    positional, options = flash_arguments(given)
    return _forward(*positional, **options)


FLASH = FusedOp("_flash_attention_forward", _forward, "_flash_attention_backward", _backward)
