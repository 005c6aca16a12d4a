"""Which tables are in force on a device."""

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path

from .device import Device
from .rules import RANGES, Query, Rule, Table
from .table_reader import read_table

_PACKAGE = Path(__file__).parents[1]
# A wheel carries configs/ inside the package; a checkout has it at the top.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"


class Tables:
    """The rules of several tables, in look-up order."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tuple(tables)
        self._rules = [rule for table in tables for rule in table.rules]
        self._edges = [self._edges_of(name) for name in RANGES]

    def _edges_of(self, name: str) -> list[int]:
        ranges = [rule.ranges[name] for rule in self._rules if name in rule.ranges]
        return sorted({low for low, _ in ranges} | {high + 1 for _, high in ranges if high is not None})

    def buckets(self, query: Query) -> tuple[int, ...]:
        """Lengths in the same buckets meet the same rules."""
        return tuple(map(bisect_right, self._edges, query[-len(RANGES) :]))

    def matching(self, query: Query) -> Iterator[Rule]:
        return (rule for rule in self._rules if rule.matches(query))


@functools.cache
def shipped(device: Device) -> Tables:
    names = [f"{device.vendor}/{stem}.yaml" for stem in (device.model, device.arch, "default")] + ["default.yaml"]
    return Tables([read_table(SHIPPED / n, n) for n in names if (SHIPPED / n).is_file()])


_override: Tables | None = None


def overriding() -> Tables | None:
    return _override


def in_force(device: Device) -> Tables:
    return _override or shipped(device)


@contextlib.contextmanager
def override(tables: Tables) -> Iterator[None]:
    """Use only `tables`, on every device and in every thread: autograd has threads of its own."""
    global _override
    before, _override = _override, tables
    try:
        yield
    finally:
        _override = before
