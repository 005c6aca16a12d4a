"""The kind of a pass: what stays the same from step to step of a model, whatever its lengths and batch sizes."""

from typing import NamedTuple

import torch

from .params import FLOAT8, FwdParams, T

FEATURES = (
    *("causal", "window", "grouped", "mask", "bias", "dropout", "softcap", "alibi", "score_mod"),
    *("packed", "cache", "paged", "float8_keys", "latent", "split", "deterministic", "nonpositive_scale"),
)
_DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32", FLOAT8: "float8"}


class Spec(NamedTuple):
    """Holds what a table rule can match in a pass, apart from its sizes."""

    direction: str  # "forward", "backward" or "bias_gradient"
    dtype: str
    features: tuple[str, ...]  # in the order of FEATURES
    head_dim: int  # the larger of the query's and the value's
    value_dim: int


def is_positive(scale: float) -> bool:
    """Says whether a scale is positive also as a float32, with denormals flushed."""
    return scale >= 2.0**-120


def spec_of(params: FwdParams[T], direction: str, deterministic: bool) -> Spec:
    scoring, masking, has_sequences = params.scoring, params.masking, params.has_sequences
    (_, heads, _, dim), dim_v = params.q.shape, params.v.shape[3]
    present = (
        masking.right is not None,
        masking.left is not None,
        heads != params.k.shape[1],
        masking.mask is not None or masking.segment_ids is not None or masking.mask_mod is not None,
        scoring.bias is not None,
        params.dropout is not None,
        scoring.softcap is not None,
        scoring.alibi_slopes is not None,
        scoring.score_mod is not None,
        has_sequences and params.query_offsets is not None,
        has_sequences and params.has_cache,
        has_sequences and params.is_paged,
        params.k.dtype == FLOAT8,
        params.is_latent,
        params.num_splits > 1 and direction != "backward",
        deterministic,
        not is_positive(scoring.scale),
    )
    features = tuple([name for name, is_present in zip(FEATURES, present, strict=True) if is_present])
    return Spec(direction, _DTYPE_NAMES[params.q.dtype], features, max(dim, dim_v), dim_v)
