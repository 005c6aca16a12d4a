"""Writes rules as YAML, in one spelling. The reader gives the same rules back."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any

import yaml

from ...core.spec import FEATURES
from .config import KernelConfig
from .schema import ALL_PASSES, DTYPES, FORMAT, HAND_BACK, PASSES, RANGES, Rule


def _inline(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()


def _names(chosen: Collection[str], order: Collection[str]) -> str | list[str]:
    names = [name for name in order if name in chosen]
    return names[0] if len(names) == 1 else names


def when_text(rule: Rule) -> str:
    """Spells a rule's `when`, without the conditions that hold where they are left out."""
    kinds = (("pass", rule.directions, ALL_PASSES, PASSES), ("dtype", rule.dtypes, DTYPES, DTYPES))
    when: dict[str, Any] = {key: _names(chosen, order) for key, chosen, order, usual in kinds if {*chosen} != {*usual}}
    when |= {name: list(rule.ranges[name]) for name in RANGES if name in rule.ranges}
    features = (("with", rule.required), ("without", rule.excluded))
    return _inline(when | {key: _names(chosen, FEATURES) for key, chosen in features if chosen})


def use_text(config: KernelConfig | None) -> str:
    """Spells a rule's `use`, without the settings that have their default."""
    if config is None:
        return HAND_BACK
    settings = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return _inline(
        {"family": config.family} | {field.name: value for field, value in settings if value != field.default}
    )


def table_text(measured_on: str | None, rules: Iterable[Rule]) -> str:
    head = yaml.safe_dump({"format": FORMAT, "measured_on": measured_on}, sort_keys=False, width=math.inf)
    entries = [
        f"  - when: {when_text(rule)}  # rule {number}\n    use: {use_text(rule.config)}\n"
        for number, rule in enumerate(rules, 1)
    ]
    return head + "rules:" + ("\n" + "".join(entries) if entries else " []\n")
