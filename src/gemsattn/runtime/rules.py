"""A tile table's rules, and reading them from YAML. docs/tables.md gives the format."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

FORMAT = 1
HAND_BACK = "pytorch"
FAMILIES = ("portable", "hopper")
PASSES = ("forward", "backward", "bias_gradient")
DTYPES = ("float16", "bfloat16", "float32", "float8")
FEATURES = (
    *("causal", "window", "grouped", "mask", "bias", "dropout", "softcap", "alibi"),
    *("packed", "cache", "paged", "float8_keys", "split", "deterministic", "nonpositive_scale"),
)
RANGES = ("head_dim", "queries", "keys", "tiles_per_sm", "group_rows")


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

    def __str__(self) -> str:
        return f"{self.block_m} queries x {self.block_n} keys, {self.warps} warps, {self.stages} stages"


@dataclass(frozen=True)
class Rule:
    origin: str
    tiles: Tiles | None  # None hands the call back to PyTorch
    directions: Collection[str] = PASSES
    dtypes: Collection[str] = DTYPES
    required: Collection[str] = ()
    excluded: Collection[str] = ()
    ranges: Mapping[str, tuple[int, int | None]] = dataclasses.field(default_factory=dict)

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


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_power_of_two(value: Any) -> bool:
    return _is_count(value) and value.bit_count() == 1


_TILE_SIDE = ("a power of two from 16", lambda value: _is_power_of_two(value) and value >= 16)
_FROM_ONE = ("a count from 1", lambda value: _is_count(value) and value >= 1)
_FLAG = ("true or false", lambda value: isinstance(value, bool))
_USE: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "family": (f"one of {', '.join(FAMILIES)}", lambda value: value in FAMILIES),
    # The Hopper forward has 64 rows for each of two or three warpgroups.
    "block_m": ("a power of two from 16, or 192", lambda value: value == 192 or _TILE_SIDE[1](value)),
    "block_n": _TILE_SIDE,
    "dq_block_m": _TILE_SIDE,
    "dq_block_n": _TILE_SIDE,
    "stages": _FROM_ONE,
    "dq_stages": _FROM_ONE,
    "mask_stages": _FROM_ONE,
    "value_slices": _FROM_ONE,
    "split_keys": _FROM_ONE,
    "out_buffers": _FLAG,
    "pack_heads": _FLAG,
    "warps": ("a power of two", _is_power_of_two),
    "precision": ("ieee or bf16x6", lambda value: value in ("ieee", "bf16x6")),
    "section_waves": ("a count", _is_count),
    "split_below": ("a count", _is_count),
}


def _mapping(value: Any, where: str, allowed: Collection[str], needed: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TableError(f"{where}: expected a mapping, got {value!r}")
    for key in value:
        if key not in allowed:
            raise TableError(f"{where}: unknown key {key!r}; the keys are {', '.join(allowed)}")
    for key in needed:
        if key not in value:
            raise TableError(f"{where}: {key!r} is missing")
    return value


def _names(value: Any, where: str, allowed: Collection[str]) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    for name in names:
        if name not in allowed:
            raise TableError(f"{where}: {name!r} is not one of {', '.join(allowed)}")
    return names


def _range(value: Any, where: str) -> tuple[int, int | None]:
    low, high = value if isinstance(value, list) and len(value) == 2 else (value, value)
    if not _is_count(low) or not (high is None or (_is_count(high) and low <= high)):
        raise TableError(f"{where}: expected a count, [low, high] or [low, null], got {value!r}")
    return low, high


def _tiles(value: Any, where: str) -> Tiles:
    use = _mapping(value, where, _USE, needed=("family", "block_m", "block_n", "stages"))
    for key, setting in use.items():
        expected, accepts = _USE[key]
        if not accepts(setting):
            raise TableError(f"{where}: {key} must be {expected}, got {setting!r}")
    return Tiles(**use)


def _rule(value: Any, origin: str) -> Rule:
    rule = _mapping(value, origin, ("when", "use"), needed=("use",))
    when = _mapping(rule.get("when", {}), f"{origin}, when", ("pass", "dtype", "with", "without", *RANGES))
    return Rule(
        origin,
        None if rule["use"] == HAND_BACK else _tiles(rule["use"], f"{origin}, use"),
        _names(when.get("pass", PASSES), f"{origin}, pass", PASSES),
        _names(when.get("dtype", DTYPES), f"{origin}, dtype", DTYPES),
        _names(when.get("with", ()), f"{origin}, with", FEATURES),
        _names(when.get("without", ()), f"{origin}, without", FEATURES),
        {name: _range(when[name], f"{origin}, {name}") for name in RANGES if name in when},
    )


class Table(NamedTuple):
    name: str
    measured_on: str | None
    rules: tuple[Rule, ...]


def parse_table(text: str, name: str) -> Table:
    try:
        document = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise TableError(f"{name}: {error}") from None
    keys = ("format", "measured_on", "rules")
    table = _mapping(document, name, keys, needed=keys)
    if table["format"] != FORMAT:
        raise TableError(f"{name}: format {table['format']!r} is unknown; this version reads format {FORMAT}")
    if not isinstance(table["rules"], list):
        raise TableError(f"{name}: rules must be a list, got {table['rules']!r}")
    rules = tuple(_rule(rule, f"{name} rule {number}") for number, rule in enumerate(table["rules"], 1))
    return Table(name, table["measured_on"], rules)
