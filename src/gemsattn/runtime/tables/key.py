"""What the tables are told about a pass: its kind, and the sizes by which a rule may choose."""

from typing import NamedTuple

from ...core.params import FwdParams, T
from ...core.spec import Spec, spec_of
from ..device import Device

_NOMINAL_TILE = 128


class ConfigKey(NamedTuple):
    """Holds all by which a rule can match a pass. docs/tuning.md defines the sizes."""

    spec: Spec
    queries: int
    keys: int
    tiles_per_sm: int
    group_rows: int
    band: int
    fill: int


def config_key_of(params: FwdParams[T], direction: str, deterministic: bool, device: Device) -> ConfigKey:
    (batch, heads, rows, _), (key_batch, key_heads, key_rows, _) = params.q.shape, params.k.shape
    (len_q, len_k), sequences, processors = params.longest, params.batch, device.multiprocessors
    shared_rows = rows * heads // key_heads
    if direction == "backward":
        batch, rows, shared_rows = key_batch, key_rows, key_rows
    tiles = heads * max(sequences, batch * -(-rows // _NOMINAL_TILE))
    fill = 100 * key_heads * max(sequences, batch * -(-shared_rows // _NOMINAL_TILE)) // processors
    left, right = params.masking.left, params.masking.right
    band = len_k if left is None or right is None else min(left + right + 1, len_k)
    spec = spec_of(params, direction, deterministic)
    return ConfigKey(spec, len_q, len_k, tiles // processors, len_q * heads // key_heads, band, fill)
