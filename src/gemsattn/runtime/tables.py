"""Which tables are in force on a device."""

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .device import Device
from .rules import RANGES, Query, Rule, Table
from .table_reader import read_table
from .user_tables import Setup, survey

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


def places(device: Device, vendor: str) -> list[str]:
    """Where in a folder a device's tables lie, from the most specific, without the suffix."""
    return list(dict.fromkeys([*(f"{vendor}/{stem}" for stem in (device.model, device.arch, "default")), "default"]))


@functools.cache
def shipped(device: Device, vendor: str | None = None) -> Tables:
    """A minor version of an NVIDIA architecture that has no table gets its major's: sm103 gets sm100's."""
    if device.capability and not (SHIPPED / f"nvidia/{device.arch}.yaml").is_file():
        device = replace(device, arch=f"sm{device.capability // 10}0")
    names = [f"{place}.yaml" for place in places(device, vendor or device.vendor)]
    return Tables([read_table(SHIPPED / name, name, is_shipped=True) for name in names if (SHIPPED / name).is_file()])


class Shelf:
    """The user's tables as they stood at one moment, in front of the shipped ones."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.users = {file: read_table(file.path) for file in setup.files}
        self.for_device = functools.cache(self._gather)

    def vendor(self, device: Device) -> str:
        return self.setup.vendor or device.vendor

    def _gather(self, device: Device) -> Tables:
        *specific, last = places(device, self.vendor(device))
        for_all = [file.place for file in self.users if "/" not in file.place and file.place != last]
        order = dict.fromkeys([*specific, *for_all, last])
        users = [table for place in order for file, table in self.users.items() if file.place == place]
        return Tables([*users, *shipped(device, self.vendor(device)).tables])


_shelf: Shelf | None = None


def shelf() -> Shelf:
    global _shelf
    if _shelf is None:
        _shelf = Shelf(survey())
    return _shelf


def refresh() -> bool:
    """Reads the user's tables if they have changed, and says whether they had. A broken one raises."""
    global _shelf
    setup = survey()
    if _shelf is not None and _shelf.setup == setup:
        return False
    _shelf = Shelf(setup)
    return True


_override: Tables | None = None


def overriding() -> Tables | None:
    return _override


def in_force(device: Device) -> Tables:
    return _override or shelf().for_device(device)


@contextlib.contextmanager
def override(tables: Tables) -> Iterator[None]:
    """Use only `tables`, on every device and in every thread: autograd has threads of its own."""
    global _override
    before, _override = _override, tables
    try:
        yield
    finally:
        _override = before
