"""A tile table's rules. docs/tuning.md gives the format."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

FORMAT = 1
HAND_BACK = "pytorch"
FAMILIES = ("portable", "hopper")
PASSES = ("forward", "backward", "bias_gradient")
DTYPES = ("float16", "bfloat16", "float32", "float8")
FEATURES = (
    *("causal", "window", "grouped", "mask", "bias", "dropout", "softcap", "alibi"),
    *("packed", "cache", "paged", "float8_keys", "split", "deterministic", "nonpositive_scale"),
)
RANGES = ("head_dim", "queries", "keys", "tiles_per_sm", "group_rows", "band", "fill", "value_dim")
AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")


class TableError(ValueError):
    pass


class Query(NamedTuple):
    """What a rule may ask about a call."""

    direction: str
    dtype: str
    features: tuple[str, ...]
    head_dim: int
    queries: int
    keys: int
    tiles_per_sm: int
    group_rows: int
    band: int
    fill: int
    value_dim: int


@dataclass(frozen=True)
class Tiles:
    family: str
    block_m: int
    block_n: int
    stages: int
    warps: int = 4
    dq_block_m: int | None = None
    dq_block_n: int | None = None
    precision: str = "ieee"
    section_waves: int = 0
    split_below: int = 0
    mask_stages: int = 2
    out_buffers: bool = True
    dq_stages: int | None = None
    value_slices: int = 1
    pack_heads: bool = False
    split_keys: int = 256
    waves_per_eu: int | None = None
    matrix_instr_nonkdim: int | None = None
    kpack: int | None = None
    survey: bool = True
    first_stores: bool = False

    def __str__(self) -> str:
        return f"{self.block_m} queries x {self.block_n} keys, {self.warps} warps, {self.stages} stages"


class Bounds(NamedTuple):
    least: int
    most: float  # infinite for an open range


@dataclass(frozen=True)
class Rule:
    origin: str
    tiles: Tiles | None  # None hands the call back to PyTorch
    directions: Collection[str] = PASSES
    dtypes: Collection[str] = DTYPES
    required: Collection[str] = ()
    excluded: Collection[str] = ()
    ranges: Mapping[str, tuple[int, int | None]] = dataclasses.field(default_factory=dict)

    def bounds(self, name: str) -> Bounds:
        least, most = self.ranges.get(name, (0, None))
        return Bounds(least, math.inf if most is None else most)

    def matches(self, query: Query) -> bool:
        return (
            query.direction in self.directions
            and query.dtype in self.dtypes
            and all(feature in query.features for feature in self.required)
            and not any(feature in query.features for feature in self.excluded)
            and all(
                low <= getattr(query, name) and (high is None or getattr(query, name) <= high)
                for name, (low, high) in self.ranges.items()
            )
        )


class Table(NamedTuple):
    name: str
    measured_on: str | None
    rules: tuple[Rule, ...]
