"""What the tile tables are told about a call."""

import torch

from ..runtime.device import Device
from ..runtime.rules import Query
from .params import FwdParams

_DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}
_NOMINAL_TILE = 128


def is_positive(scale: float) -> bool:
    """Also as a float32, with denormals flushed."""
    return scale >= 2.0**-120


def classify(params: FwdParams, direction: str, deterministic: bool, device: Device) -> Query:
    batch, heads, len_q, dim = params.q.shape
    _, key_heads, len_k, _ = params.k.shape
    features: tuple[str, ...] = ()
    if params.masking.right is not None:
        features += ("causal",)
    if params.masking.left is not None:
        features += ("window",)
    if heads != key_heads:
        features += ("grouped",)
    if params.masking.mask is not None:
        features += ("mask",)
    if params.scoring.bias is not None:
        features += ("bias",)
    if params.dropout is not None:
        features += ("dropout",)
    if deterministic:
        features += ("deterministic",)
    if not is_positive(params.scoring.scale):
        features += ("nonpositive_scale",)
    tiles = batch * heads * -(-(len_k if direction == "backward" else len_q) // _NOMINAL_TILE)
    head_dim = max(dim, params.v.shape[3])
    dtype = _DTYPE_NAMES[params.q.dtype]
    return Query(direction, dtype, features, head_dim, len_q, len_k, tiles // device.multiprocessors)


def variant(params: FwdParams) -> tuple[object, ...]:
    """All else that changes a binary: calls that agree in this, in dtype and in features can share one."""
    bias = params.scoring.bias
    dims = params.q.shape[3], params.v.shape[3]
    return dims if bias is None else (*dims, bias.dtype, params.masking.false_value is None)
