"""Reads a table that a person typed. Every fault is a `TableError` that names the file and the line."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...core.spec import FEATURES
from . import values as values
from .config import BACKENDS, KernelConfig
from .schema import ALL_PASSES, DTYPES, FORMAT, HAND_BACK, PASSES, RANGES, Rule, Table, find_refusal
from .yaml_nodes import Entry, Node, compose, read_text

_DTYPE_SPELLINGS = {
    "float16": ("float16", "fp16", "f16", "half"),
    "bfloat16": ("bfloat16", "bf16"),
    "float32": ("float32", "fp32", "f32", "float"),
    "float8": ("float8", "fp8", "f8", "float8_e4m3fn", "float8_e4m3", "fp8_e4m3fn", "fp8_e4m3", "e4m3fn", "e4m3"),
}


def canonical_dtype(spelling: str) -> str | None:
    word = spelling.strip().lower().removeprefix("torch.")
    return next((dtype for dtype, spellings in _DTYPE_SPELLINGS.items() if word in spellings), None)


@functools.cache
def _settings_by_key() -> dict[str, dataclasses.Field[Any]]:
    """Returns the settings of all backends. Format 1 lets a rule carry another backend's, which have no effect."""
    return {field.name: field for config_type in BACKENDS.values() for field in dataclasses.fields(config_type)}


@functools.cache
def _keys() -> dict[str, Collection[str]]:
    return {
        "the table": ("format", "measured_on", "rules"),
        "a rule": ("when", "use"),
        "when": ("pass", "dtype", *RANGES, "with", "without"),
        "use": ("family", *_settings_by_key()),
    }


def _advice(word: str, value: Node, section: str) -> str:
    """Suggests a fix for a key that `section` does not have."""
    if home := next((other for other, keys in _keys().items() if word in keys), None):
        return f"it belongs in {home}"
    if ":" in word or "=" in word:
        return "write a key, a colon, a space and the value"
    # {with: causal, window} and {keys: 1,024} end in a key without a value.
    if value.word == "" and (word.isdigit() or word in (*ALL_PASSES, *FEATURES) or canonical_dtype(word)):
        return "a comma ends a value, so a list needs brackets and a number has no separators"
    if close := values.nearest(word, _keys()[section]):
        return f"did you mean {close!r}?"
    return f"the keys are {', '.join(_keys()[section])}"


def _entries(node: Node, section: str) -> dict[str, Entry]:
    if not isinstance(node.content, dict):
        raise node.fault(f"{section} must be a mapping of {', '.join(_keys()[section])}, got {node}")
    return node.content


def _section(node: Node, section: str, needed: Collection[str] = ()) -> dict[str, Node]:
    entries = _entries(node, section)
    for word, (key, value) in entries.items():
        if word not in _keys()[section]:
            raise key.fault(f"unknown key {key} in {section}; {_advice(word, value, section)}")
    for word in needed:
        if word not in entries:
            raise node.fault(f"{word!r} is missing from {section}")
    return {word: entry.value for word, entry in entries.items()}


def _settings(use: Node) -> dict[str, Node]:
    """Returns the settings of a `use`, or none where the rule hands calls back."""
    if use.word == HAND_BACK:
        return {}
    if not isinstance(use.content, dict):
        raise use.fault(f"use must be {HAND_BACK} or a mapping with family, block_m, block_n and stages, got {use}")
    return _section(use, "use", needed=("family", "block_m", "block_n", "stages"))


def _config(settings: dict[str, Node]) -> KernelConfig:
    config_type, fields = BACKENDS[values.name(settings["family"], "family", tuple(BACKENDS))], _settings_by_key()
    given = {
        key: fields[key].metadata["parse"](node, key)
        for key, node in settings.items()
        if key != "family" and not (fields[key].default is None and values.is_null(node))
    }
    return config_type(
        **{field.name: given[field.name] for field in dataclasses.fields(config_type) if field.name in given}
    )


def _rule(node: Node, origin: str) -> Rule:
    parts = _section(node, "a rule", needed=("use",))
    when = _section(parts["when"], "when") if "when" in parts and not values.is_null(parts["when"]) else {}
    settings = _settings(parts["use"])
    rule = Rule(
        origin,
        directions=values.names(when["pass"], "pass", ALL_PASSES) if "pass" in when else PASSES,
        dtypes=values.names(when["dtype"], "dtype", DTYPES, canonical_dtype) if "dtype" in when else DTYPES,
        required=values.names(when["with"], "with", FEATURES) if "with" in when else (),
        excluded=values.names(when["without"], "without", FEATURES) if "without" in when else (),
        ranges={key: values.span(when[key], key) for key in RANGES if key in when},
        config=_config(settings) if settings else None,
    )
    if refusal := find_refusal(rule):
        raise (when | settings)[refusal.key].fault(refusal.reason)
    return rule


def _check_format(node: Node) -> None:
    if (version := values.count(node, "format", low=1)) > FORMAT:
        raise node.fault(f"format {version} is newer than this gemsattn, which reads format {FORMAT}; upgrade it")


def _measured_on(node: Node | None) -> str | None:
    if node is None or values.is_null(node):
        return None
    if not isinstance(node.content, str):
        raise node.fault(f"measured_on must be a device's name or null, got {node}")
    return node.content


def _rules(node: Node, name: str) -> tuple[Rule, ...]:
    if values.is_null(node):
        return ()
    if not isinstance(node.content, list):
        raise node.fault(f"rules must be a list, each rule after a '- ', got {node}")
    return tuple(_rule(rule, f"{name} rule {number}") for number, rule in enumerate(node.content, 1))


def parse_table(text: str, name: str, is_shipped: bool = False) -> Table:
    root = compose(text, name, is_shipped)
    # First, since a newer format explains any key that is unknown here.
    if version := _entries(root, "the table").get("format"):
        _check_format(version.value)
    table = _section(root, "the table", needed=("format", "rules"))
    return Table(name, _measured_on(table.get("measured_on")), _rules(table["rules"], name))


def read_table(path: Path, name: str | None = None, is_shipped: bool = False) -> Table:
    """Reads a table from a file. Its rules and faults are called after `name`, or else after the path."""
    name = name or str(path)
    return parse_table(read_text(path, name), name, is_shipped)
