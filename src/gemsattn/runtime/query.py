"""What the tile tables are told about a call."""

import itertools

import torch

from ..core.params import FLOAT8, FwdParams
from .device import Device
from .rules import Query

_DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32", FLOAT8: "float8"}
_NOMINAL_TILE = 128


def is_positive(scale: float) -> bool:
    """Also as a float32, with denormals flushed."""
    return scale >= 2.0**-120


def _features(params: FwdParams, deterministic: bool) -> tuple[str, ...]:
    scoring, masking = params.scoring, params.masking
    present = {
        "causal": masking.right is not None,
        "window": masking.left is not None,
        "grouped": params.q.shape[1] != params.k.shape[1],
        "mask": masking.mask is not None or masking.segment_ids is not None,
        "bias": scoring.bias is not None,
        "dropout": params.dropout is not None,
        "softcap": scoring.softcap is not None,
        "alibi": scoring.alibi_slopes is not None,
        "packed": params.query_offsets is not None,
        "cache": params.has_cache,
        "paged": params.is_paged,
        "float8_keys": params.k.dtype == FLOAT8,
        "split": params.num_splits > 1,
        "deterministic": deterministic,
        "nonpositive_scale": not is_positive(scoring.scale),
    }
    return tuple(itertools.compress(present, present.values()))


def classify(params: FwdParams, direction: str, deterministic: bool, device: Device) -> Query:
    (batch, heads, rows, dim), (len_q, len_k) = params.q.shape, params.longest
    if direction == "backward":
        batch, rows = params.k.shape[0], params.k.shape[2]
        params = params._replace(num_splits=0)
    tiles = heads * max(params.batch, batch * -(-rows // _NOMINAL_TILE))
    kind = (direction, _DTYPE_NAMES[params.q.dtype], _features(params, deterministic), max(dim, params.v.shape[3]))
    left, right = params.masking[:2]
    band = len_k if left is None or right is None else min(left + right + 1, len_k)
    key_heads, processors = params.k.shape[1], device.multiprocessors
    shared_rows = rows if direction == "backward" else rows * heads // key_heads
    fill = 100 * key_heads * max(params.batch, batch * -(-shared_rows // _NOMINAL_TILE)) // processors
    return Query(*kind, len_q, len_k, tiles // processors, len_q * heads // key_heads, band, fill, params.v.shape[3])


def variant(params: FwdParams) -> tuple[object, ...]:
    """All else that changes a binary: calls that agree in this, in dtype and in features can share one."""
    scoring = params.scoring
    found: tuple[object, ...] = params.q.shape[3], params.v.shape[3], params.band_holds_first_key
    if scoring.bias is not None:
        found += (scoring.bias.dtype, params.masking.false_value is None)
    if scoring.sinks is not None:
        found += ("sinks", scoring.sinks.dtype)
    if (ids := params.masking.segment_ids) is not None:
        found += ("segments", ids[0].dtype, params.masking.mask is None)
    for group in (params.query_sequences, params.key_sequences, scoring.descales):
        found += (None if group is None else tuple(field is None for field in group),)
    return found
