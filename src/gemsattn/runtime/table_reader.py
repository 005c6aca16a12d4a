"""Reading a tile table from YAML."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml

from .rules import DTYPES, FAMILIES, FEATURES, FORMAT, HAND_BACK, PASSES, RANGES, Rule, Table, TableError, Tiles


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
    "waves_per_eu": ("a count", _is_count),
    "matrix_instr_nonkdim": ("0, 16 or 32", lambda value: _is_count(value) and value in (0, 16, 32)),
    "kpack": ("1 or 2", lambda value: _is_count(value) and value in (1, 2)),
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


def read_table(path: Path, name: str | None = None) -> Table:
    """Rules are called after `name`, or else after the path."""
    return parse_table(path.read_text("utf-8"), name or str(path))


def canonical_dtype(spelling: str) -> str | None:
    return spelling if spelling in DTYPES else None
