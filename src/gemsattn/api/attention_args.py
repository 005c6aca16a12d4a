"""The arguments of `attention` that FlashAttention's API lacks, or spells differently."""

import torch
from torch import Tensor

from ..core.params import MAX_LENGTH, FwdParams, Masking, Sequences
from ..core.support import DTYPES
from ..core.torch_compat import is_capturing, is_observed
from ..ops.merge import softmax_and_lse
from ..ops.validation import is_checking
from . import checks

Window = tuple[int | None, int | None]


def _window_side(width: int | None) -> int | None:
    if width is None:
        return None
    if (width := checks.integer("each side of window", width)) < 0:
        raise ValueError(f"each side of window must be 0 or more, or None to leave it open; got {width}")
    return min(int(width), MAX_LENGTH)


def band(causal: bool | str, window: Window | None) -> Masking:
    """Returns the masking that `causal` and `window` ask for."""
    left, right = (None, None) if window is None else checks.pair("window", window)
    left, right = _window_side(left), _window_side(right)
    if not isinstance(causal, str):
        return Masking(left, 0 if checks.flag("causal", causal) else right)
    if causal not in ("top_left", "bottom_right"):
        raise ValueError(f"causal must be a bool, 'top_left' or 'bottom_right', got {causal!r}")
    return Masking(left, 0, causal == "top_left")


def one_sink(sinks: Tensor | None, heads: int) -> Tensor | None:
    """Reduces each head's sinks to one: several logits without a value weigh as much as their log-sum-exp."""
    if sinks is None:
        return None
    if sinks.dtype not in DTYPES:
        raise TypeError(f"sinks has dtype {sinks.dtype}; accepted are float16, bfloat16 and float32")
    if sinks.dim() == 1 and sinks.shape[0] == heads:
        return sinks
    if sinks.dim() != 2 or (sinks.shape[0] != 1 and sinks.shape[0] != heads):
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}; it must be ({heads},), (1, n) or ({heads}, n)")
    _, lse = softmax_and_lse(sinks.T.float())
    return lse.expand(heads)


def segment_ids(of_queries: Tensor | None, of_keys: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if of_queries is None and of_keys is None:
        return None
    if of_queries is None or of_keys is None:
        raise ValueError("q_segment_ids and kv_segment_ids must be given together")
    return torch.atleast_2d(of_queries), torch.atleast_2d(of_keys)


def _check_width(name: str, width: int, keys: Sequences, params: FwdParams) -> None:
    """Raises if a mask or a bias has too few columns.

    Left padding takes columns that `max_seqlen_k` does not count. Where packed keys end, only the device knows.
    """
    needed = params.key_capacity
    if keys.offsets is not None and not params.is_paged:
        if not is_checking() or is_observed(keys.offsets, keys.used) or is_capturing(params.q):
            return
        needed = max((keys.offsets.diff() if keys.used is None else keys.used).tolist(), default=0)
    if width < needed:
        raise ValueError(f"{name} has {width} columns; it needs {needed}, since they include those of leftpad_k")


def _per_sequence(name: str, matrix: Tensor | None, params: FwdParams) -> Tensor | None:
    """Returns a mask or a bias in four dimensions, without the rows and columns that no sequence has."""
    if matrix is None or matrix.dim() > 4:
        return matrix
    matrix, keys = matrix[(None,) * (4 - matrix.dim())], params.key_sequences
    if keys is None:
        return matrix
    len_q, len_k = params.longest
    if params.query_sequences is not None and matrix.shape[2] > len_q:
        matrix = matrix[:, :, :len_q]
    batch, heads, rows, width = matrix.shape
    if keys.leftpad is None or width < max(len_k, 2):
        return matrix[..., :len_k] if keys.max_length is not None and width > len_k else matrix
    _check_width(name, width, keys, params)
    if batch != 1 and batch != params.batch:
        raise ValueError(f"{name} has a batch of {batch}, which does not broadcast to {params.batch}")
    # The kernels count columns from a sequence's first key, and read them in aligned vectors.
    columns = (keys.leftpad[:, None] + torch.arange(len_k, device=matrix.device)).clamp(0, width - 1)
    return matrix.expand(params.batch, -1, -1, -1).gather(3, columns[:, None, None].expand(-1, heads, rows, -1))


def with_matrices(params: FwdParams, mask: Tensor | None, bias: Tensor | None) -> FwdParams:
    """Adds a mask and a bias to a call. Packed keys that end beyond their columns become malformed, and so give NaN."""
    keys = params.key_sequences
    widths = [each.shape[-1] for each in (mask, bias) if each is not None and each.dim() and each.shape[-1] > 1]
    mask, bias = _per_sequence("mask", mask, params), _per_sequence("bias", bias, params)
    if widths and keys is not None and keys.leftpad is not None and keys.offsets is not None and not params.is_paged:
        ends = keys.offsets.diff() if keys.used is None else keys.used
        keys = keys._replace(leftpad=keys.leftpad.masked_fill((ends > min(widths)) & (ends > keys.leftpad), -1))
    scoring, masking = params.scoring._replace(bias=bias), params.masking._replace(mask=mask)
    return params._replace(scoring=scoring, masking=masking, key_sequences=keys)
