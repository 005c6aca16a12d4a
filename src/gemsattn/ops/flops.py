"""The work of each pass, for `torch.utils.flop_counter`: a multiply and an add for each score that its band leaves."""

import itertools

import torch

from ..core.params import FwdParams, Masking, Sequences
from ..core.torch_compat import is_capturing, is_real_call


def _triangle(side: int) -> int:
    side = torch.sym_max(side, 0)
    return side * (side + 1) // 2


def band_area(len_q: int, len_k: int, masking: Masking) -> int:
    """Returns the number of pairs of a query and a key that it sees."""

    def up_to(distance: int) -> int:
        """Counts the pairs with `key <= query + distance`."""
        beyond_last_key = _triangle(len_q + distance - len_k) - _triangle(distance - len_k)
        return _triangle(len_q + distance) - _triangle(distance) - beyond_last_key

    diagonal = 0 if masking.top_left else len_k - len_q
    area = len_q * len_k if masking.right is None else up_to(diagonal + masking.right)
    return area if masking.left is None else area - up_to(diagonal - masking.left - 1)


def _lengths(sequences: Sequences, capacity: int, batch: int) -> list[int]:
    offsets, used, leftpad = sequences.offsets, sequences.used, sequences.leftpad
    ends = (
        [capacity] * batch if offsets is None else [end - start for start, end in itertools.pairwise(offsets.tolist())]
    )
    ends = ends if used is None else used.tolist()
    starts = [0] * batch if leftpad is None else leftpad.tolist()
    return [
        max(min(end + sequences.appended, capacity) - max(start, 0), 0) for start, end in zip(starts, ends, strict=True)
    ]


def scores(params: FwdParams) -> int:
    """Counts a call's scores.

    Where lengths cannot be read, each counts as the longest. A dense mask counts as hiding nothing.
    """
    queries, keys, batch = params.query_sequences or Sequences(), params.key_sequences, params.batch
    if (
        keys is None
        or is_capturing(params.q)
        or not is_real_call(queries.offsets, keys.offsets, keys.used, keys.leftpad)
    ):
        return params.q.shape[1] * batch * band_area(*params.longest, params.masking)
    lengths = zip(_lengths(queries, params.q.shape[2], batch), _lengths(keys, params.key_capacity, batch), strict=True)
    return params.q.shape[1] * sum(band_area(len_q, len_k, params.masking) for len_q, len_k in lengths)


def forward(params: FwdParams) -> int:
    """Counts the FLOPs of S and the output. The bias gradient's two products cost the same."""
    return 2 * scores(params) * (params.q.shape[3] + params.v.shape[3])


def backward(params: FwdParams) -> int:
    """Counts the FLOPs of S, dq and dk, and of dP and dv."""
    return 2 * scores(params) * (3 * params.q.shape[3] + 2 * params.v.shape[3])


def tangent(params: FwdParams, has_q: bool, has_k: bool, has_v: bool, has_bias: bool) -> int:
    """Counts S, and a product for each tangent of q, k and v. One more with V serves all that change the scores."""
    widths = (1 + has_q + has_k) * params.q.shape[3] + (has_v + (has_q or has_k or has_bias)) * params.v.shape[3]
    return 2 * scores(params) * widths
