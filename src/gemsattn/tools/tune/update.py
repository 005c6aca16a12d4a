"""Puts new rules into a table that may hold others."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...runtime.files import write_whole
from ...runtime.tables.key import ConfigKey
from ...runtime.tables.reader import parse_table, read_table
from ...runtime.tables.schema import Rule, Table, find_refusal
from ...runtime.tables.writer import table_text


def _union(one: Rule, other: Rule) -> Rule | None:
    """Joins two rules that differ only in their dtypes, or in whether one feature is present."""
    if replace(one, dtypes=other.dtypes) == other:
        return replace(one, dtypes=(*one.dtypes, *other.dtypes))
    for feature in set(one.required) & set(other.excluded):
        either = replace(one, required=tuple(name for name in one.required if name != feature))
        if either == replace(other, excluded=tuple(name for name in other.excluded if name != feature)):
            return either
    return None


def widened(rules: Sequence[Rule]) -> list[Rule]:
    """Returns fewer rules that say the same as these, of which only a hand-back and its config may overlap."""
    for one, other in itertools.permutations(rules, 2):
        if union := _union(one, other):
            return widened([union if rule is one else rule for rule in rules if rule is not other])
    return sorted(rules, key=lambda rule: rule.config is not None)


def within(rule: Rule, region: Rule) -> Rule | None:
    """Returns the part of a rule that lies in a region which it overlaps, unless its kernels take no call there."""
    ranges: dict[str, tuple[int, int | None]] = {}
    for name in {**rule.ranges, **region.ranges}:
        own, outer = rule.bounds(name), region.bounds(name)
        most = min(own.most, outer.most)
        ranges[name] = max(own.least, outer.least), None if math.isinf(most) else int(most)
    dtypes = [dtype for dtype in region.dtypes if dtype in rule.dtypes]
    required, excluded = {*rule.required, *region.required}, {*rule.excluded, *region.excluded}
    part = Rule(region.origin, rule.config, region.directions, dtypes, required, excluded, ranges)
    return None if find_refusal(part) else part


def _lies_in(piece: Rule, region: Rule) -> bool:
    bounds = [(piece.bounds(name), region.bounds(name)) for name in region.ranges]
    return (
        set(piece.directions) <= set(region.directions)
        and set(piece.dtypes) <= set(region.dtypes)
        and set(piece.required) >= set(region.required)
        and set(piece.excluded) >= set(region.excluded)
        and all(outer.least <= inner.least and inner.most <= outer.most for inner, outer in bounds)
    )


def _is_covered(rule: Rule, regions: Sequence[Rule]) -> bool:
    """Says whether the regions together cover a rule. It is split, undoing `widened`, until each part lies in one."""
    if len(rule.directions) * len(rule.dtypes) > 1:
        pairs = itertools.product(rule.directions, rule.dtypes)
        return all(_is_covered(replace(rule, directions=(one,), dtypes=(dtype,)), regions) for one, dtype in pairs)
    if any(_lies_in(rule, region) for region in regions):
        return True
    free = [name for region in regions for name in region.required if name not in (*rule.required, *rule.excluded)]
    return bool(free) and all(
        _is_covered(half, regions)
        for half in (
            replace(rule, required=(*rule.required, free[0])),
            replace(rule, excluded=(*rule.excluded, free[0])),
        )
    )


def updated(old: Sequence[Rule], new: Sequence[Rule], probes: Sequence[ConfigKey]) -> list[Rule]:
    """Merges new rules into old ones. An old rule goes only if it matched a probe and the new ones cover all of it.

    The new rules keep their order. Each stands just before the first that it was timed against, and an old one that was
    not timed stands before a new one that would hide it whole.
    """
    rules, place = list(old), len(old)
    for number, rule in reversed(list(enumerate(new))):
        earlier = [other for other in new[:number] if other.config]
        own = [probe for probe in probes if rule.matches(probe) and not any(each.matches(probe) for each in earlier)]
        place = next((i for i, other in enumerate(old[:place]) if any(map(other.matches, own))), place)
        rules.insert(place, rule)
    for number, rule in enumerate(old):
        if any(map(rule.matches, probes)):
            rules = [other for other in rules if other is not rule or not _is_covered(rule, new)]
        elif not any(_lies_in(rule, other) for other in old[:number]):
            first = next(i for i, other in enumerate(rules) if _lies_in(rule, other))
            rules = [*rules[:first], rule, *(other for other in rules[first:] if other is not rule)]
    return rules


def existing(path: Path) -> Table:
    return read_table(path) if path.exists() else Table(str(path), None, ())


def save(path: Path, old: Table, rules: Sequence[Rule], device_name: str) -> Path | None:
    """Writes the table. Returns the backup of a file that was edited by hand, which is kept for its comments."""
    cards = old.measured_on.split(" and ") if old.measured_on and any(rule in old.rules for rule in rules) else []
    text, backup = table_text(" and ".join(dict.fromkeys([*cards, device_name])), rules), None
    parse_table(text, f"the new {path}")  # one that cannot be read would make every later `enable()` raise
    if path.exists() and (content := path.read_bytes()) != table_text(old.measured_on, old.rules).encode():
        names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
        write_whole(backup := next(name for name in names if not name.exists()), content)
    write_whole(path, text.encode())
    return backup
