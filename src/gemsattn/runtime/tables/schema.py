"""A tile table's rules. docs/tuning.md gives the format."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.spec import Spec
from .key import Query

FORMAT = 1
HAND_BACK = "pytorch"
FAMILIES = ("portable", "hopper")
PASSES = ("forward", "backward", "bias_gradient")
DTYPES = ("float16", "bfloat16", "float32", "float8")
RANGES = ("head_dim", "queries", "keys", "tiles_per_sm", "group_rows", "band", "fill", "value_dim")
AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")


class TableError(ValueError):
    pass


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

    def applies_to(self, spec: Spec) -> bool:
        """Says whether the rule matches this kind of pass at some sizes."""
        dims, value_dims = self.bounds("head_dim"), self.bounds("value_dim")
        return (
            spec.direction in self.directions
            and spec.dtype in self.dtypes
            and all(feature in spec.features for feature in self.required)
            and not any(feature in spec.features for feature in self.excluded)
            and dims.least <= spec.head_dim <= dims.most
            and value_dims.least <= spec.value_dim <= value_dims.most
        )

    @functools.cached_property
    def _size_bounds(self) -> list[tuple[int, int, float]]:
        """Lists the place in a query, the least and the most of each size that the rule limits."""
        return [(place, *self.bounds(name)) for place, name in enumerate(Query._fields) if name in self.ranges]

    @property
    def covers_all_sizes(self) -> bool:
        return not self._size_bounds

    def covers_sizes(self, query: Query) -> bool:
        sizes: Any = query
        for place, least, most in self._size_bounds:  # noqa: SIM110  `all` takes three times as long
            if not least <= sizes[place] <= most:
                return False
        return True

    def matches(self, query: Query) -> bool:
        return self.applies_to(query.spec) and self.covers_sizes(query)


class Table(NamedTuple):
    name: str
    measured_on: str | None
    rules: tuple[Rule, ...]
