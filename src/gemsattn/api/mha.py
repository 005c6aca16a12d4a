"""The C++ API of FlashAttention 2: its argument order and its return tuples. Autograd does not see these calls."""

from typing import Any, cast

import torch
from torch import Tensor

from ..core.dropout import draw_seed
from ..core.layout import ROW_PADDING
from ..core.params import Dropout, FwdParams
from ..core.support import Names
from ..ops.eager import Request
from ..ops.prepared import Tensors
from . import checks
from .destinations import backward_into, forward_into
from .entry import EntryPoint, slots_of
from .flash_args import DENSE, ROUNDING, Options, Placement, packed, probabilities, translate

NAMES = Names(dropout="p_dropout", causal="is_causal")
FourTensors = tuple[Tensor, Tensor, Tensor, Tensor]


def _check_generator(gen: torch.Generator | None) -> None:
    if gen is not None and not isinstance(gen, torch.Generator):
        raise TypeError(f"gen must be a torch.Generator or None, got {type(gen).__name__}")


def _request(tensors: tuple[Any, ...], placement: Placement, options: tuple[Any, ...]) -> Request:
    q, k, v, slopes, *descales = tensors
    p_dropout, softmax_scale, is_causal, window_size, softcap, num_splits = options
    scoring = Options(p_dropout, softmax_scale, is_causal, window_size, softcap, slopes, tuple(descales), num_splits)
    return Request(translate(q, k, v, NAMES, scoring, placement), NAMES, returns_lse=True, is_differentiable=False)


def _dense(*arguments: Any) -> Request:
    *tensors, options = arguments
    return _request(tuple(tensors), DENSE, options)


def _varlen(*arguments: Any) -> Request:
    *tensors, of_queries, of_keys, used, leftpad, table, max_q, max_k, options = arguments
    return _request(tuple(tensors), packed(NAMES, of_queries, of_keys, max_q, max_k, used, leftpad, table), options)


_FIRST = ("q", "k", "v", "alibi_slopes", "q_descale", "k_descale", "v_descale")
_DENSE = EntryPoint(_dense, slots_of(*_FIRST))
_VARLEN = EntryPoint(_varlen, slots_of(*_FIRST, "query_offsets", "key_offsets", "used", "leftpad", "block_table"))


def _forward(
    entry: EntryPoint,
    tensors: Tensors,
    options: tuple[Any, ...],
    out: Tensor | None,
    return_softmax: bool,
    gen: torch.Generator | None,
) -> FourTensors:
    p_dropout = options[-1][0]
    is_plain = out is None and return_softmax is False and gen is None and type(p_dropout) in (int, float)
    if is_plain and not p_dropout and (results := entry.attend(tensors, options)) is not None:
        out, lse = results
        return out, lse, out.new_empty(0), out.new_zeros(2, dtype=torch.int64)
    with torch.no_grad():
        request = entry.translate(*tensors, *options)
        assert request is not None
        return _forward_into(request.params, out, return_softmax, gen)


def _forward_into(
    params: FwdParams, out: Tensor | None, return_softmax: bool, gen: torch.Generator | None
) -> FourTensors:
    q, return_softmax = params.q, checks.flag("return_softmax", return_softmax)
    if return_softmax and params.dropout is None:
        raise ValueError("return_softmax=True needs p_dropout > 0")
    _check_generator(gen)
    rng_state = q.new_zeros(2, dtype=torch.int64)
    if params.dropout is not None:
        if gen is not None and gen.device.type != q.device.type:
            raise ValueError(f"gen is on device {gen.device}, but q is on {q.device}")
        seed = draw_seed(q.device, gen)
        params = params._replace(dropout=Dropout(params.dropout.probability, seed))
        rng_state = torch.stack((seed, rng_state[1]))
    p = probabilities(params if return_softmax else params._replace(dropout=None))  # first: `out` may be an input
    return *forward_into(params, NAMES, out), p, rng_state


def _with_rng_state(params: FwdParams, gen: torch.Generator | None, rng_state: Tensor | None) -> FwdParams:
    _check_generator(gen)
    checks.dense_if_given(rng_state=rng_state)
    if params.dropout is None:
        return params
    if rng_state is None:
        raise ValueError("p_dropout > 0 needs the rng_state that the forward returned")
    checks.matches("rng_state", rng_state, (2,), torch.int64, params.q.device)
    return params._replace(dropout=Dropout(params.dropout.probability, rng_state[0]))


def _spread(delta: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Moves packed delta from our layout to FlashAttention's. It only gathers, so that no offset can do harm."""
    batch, device = offsets.shape[0] - 1, delta.device
    if batch == 0:
        return delta.new_zeros((delta.shape[1], total))
    offsets, numbers = offsets.long().clamp(0, total), torch.arange(batch, device=device)
    starts, places = offsets[:-1] + ROUNDING * numbers, torch.arange(total + ROUNDING * batch, device=device)
    sequence = (torch.searchsorted(starts, places, right=True) - 1).clamp(min=0)
    row = places - starts[sequence]
    source = (offsets[sequence] // ROW_PADDING + sequence) * ROW_PADDING + row
    exists = (row >= 0) & (row < offsets.diff()[sequence])
    return torch.where(exists, delta[0].index_select(1, source.clamp(0, delta.shape[2] - 1)), 0)


def mha_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
    *,
    num_splits: int = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> FourTensors:
    """Runs the forward of `flash_attn_func`, into `out` if given. Returns `(out, softmax_lse, p, rng_state)`.

    `p` is empty, or with `return_softmax` that function's `S_dmask`. `rng_state` holds dropout's seed, for `mha_bwd`;
    without dropout it is zeros and nothing is drawn. `num_splits` is as in `flash_attn_with_kvcache`.
    """
    options = p_dropout, softmax_scale, is_causal, (window_size_left, window_size_right), softcap, num_splits
    tensors = q, k, v, alibi_slopes, q_descale, k_descale, v_descale
    return _forward(_DENSE, tensors, (options,), out, return_softmax, gen)


def mha_varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
    num_splits: int = 0,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> FourTensors:
    """Runs `mha_fwd` for the sequences of `flash_attn_varlen_func`. It needs the same offsets and maxima.

    Rows outside every sequence get zeros, which is what `zero_tensors` asks for, with or without it.
    """
    checks.flag("zero_tensors", zero_tensors)
    options = p_dropout, softmax_scale, is_causal, (window_size_left, window_size_right), softcap, num_splits
    places = cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table
    tensors = q, k, v, alibi_slopes, q_descale, k_descale, v_descale, *places
    return _forward(_VARLEN, tensors, (max_seqlen_q, max_seqlen_k, options), out, return_softmax, gen)


def mha_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> FourTensors:
    """Computes the gradients of `mha_fwd`, into `dq`, `dk` and `dv` where given. Returns `(dq, dk, dv, softmax_d)`.

    `softmax_d` is `sum(out * dout)` in float32, of shape `(B, H, Lq rounded up to 128)`.
    """
    window_size = (window_size_left, window_size_right)
    options = Options(p_dropout, softmax_scale, is_causal, window_size, softcap, alibi_slopes, descales=None)
    with torch.no_grad():
        params = _with_rng_state(translate(q, k, v, NAMES, options), gen, rng_state)
        return backward_into(params, NAMES, dout, out, softmax_lse, (dq, dk, dv), deterministic)


def mha_varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> FourTensors:
    """Runs `mha_bwd` for `mha_varlen_fwd`. Rows outside every sequence get zeros, with or without `zero_tensors`.

    `softmax_d` is `(H, total_q + 128 * B)`, with row i of sequence b at `cu_seqlens_q[b] + 128 * b + i`, and zeros.
    """
    checks.flag("zero_tensors", zero_tensors)
    placement = packed(NAMES, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    window_size = (window_size_left, window_size_right)
    options = Options(p_dropout, softmax_scale, is_causal, window_size, softcap, alibi_slopes, descales=None)
    with torch.no_grad():
        params = _with_rng_state(translate(q, k, v, NAMES, options, placement), gen, rng_state)
        dq, dk, dv, delta = backward_into(params, NAMES, dout, out, softmax_lse, (dq, dk, dv), deterministic)
        return dq, dk, dv, _spread(delta, cast(Tensor, cu_seqlens_q), q.shape[0])
