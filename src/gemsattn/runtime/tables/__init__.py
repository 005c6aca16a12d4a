"""Looks up a call's `KernelConfig`, which holds its tile sizes, in the tables that are in force on its device.

1. `key.config_key_of` sums up a pass as a `ConfigKey`: its `Spec`, and the sizes by which rules choose.
2. `in_force(device)` gives the user's tables and then the shipped ones of configs/, each from the most specific.
3. `Tables.matching` yields the rules whose `when` matches that key, in order.
4. `Planner.choose` in ops/plan.py takes the first whose backend accepts the call and whose kernels compile and fit.

Nothing is timed at call time: `gemsattn tune` writes tables, and docs/tuning.md gives their format.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from ...core.spec import Spec
from ..device import Device
from .key import ConfigKey
from .reader import read_table
from .schema import Rule, Table
from .user_files import Setup, find_setup

_PACKAGE = Path(__file__).parents[2]
# A wheel carries configs/ inside the package; a checkout has it at the top.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"


class Tables:
    """Holds the rules of several tables, in look-up order."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tuple(tables)
        self.for_spec = functools.cache(self._applicable)

    def _applicable(self, spec: Spec) -> list[Rule]:
        return [rule for table in self.tables for rule in table.rules if rule.applies_to(spec)]

    def matching(self, config_key: ConfigKey) -> Iterator[Rule]:
        return (rule for rule in self.for_spec(config_key.spec) if rule.covers_sizes(config_key))


def places(device: Device, vendor: str) -> list[str]:
    """Lists where in a folder a device's tables lie, from the most specific, without the suffix."""
    return list(dict.fromkeys([*(f"{vendor}/{stem}" for stem in (device.model, device.arch, "default")), "default"]))


@functools.cache
def shipped(device: Device, vendor: str | None = None) -> Tables:
    """Returns a device's shipped tables. An NVIDIA architecture that has none gets its major's: sm103 gets sm100's."""
    if device.capability and not (SHIPPED / f"nvidia/{device.arch}.yaml").is_file():
        device = replace(device, arch=f"sm{device.capability // 10}0")
    names = [f"{place}.yaml" for place in places(device, vendor or device.vendor)]
    return Tables([read_table(SHIPPED / name, name, is_shipped=True) for name in names if (SHIPPED / name).is_file()])


class UserTables:
    """Holds the user's tables as they stood at one moment, in front of the shipped ones."""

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


_user_tables: UserTables | None = None
_override: Tables | None = None
# Stands for the tables in force, in the keys of what was prepared under them.
version: object = None


def _put_in_force(user_tables: UserTables | None, override: Tables | None) -> None:
    global _user_tables, _override, version
    _user_tables, _override, version = user_tables, override, override or user_tables


def user_tables() -> UserTables:
    if _user_tables is None:
        refresh()
    return cast(UserTables, _user_tables)


def refresh() -> None:
    """Reads the user's tables if they have changed. A broken one raises."""
    setup = find_setup()
    if _user_tables is None or _user_tables.setup != setup:
        _put_in_force(UserTables(setup), _override)


def in_force(device: Device) -> Tables:
    return _override or user_tables().for_device(device)


def _ships_measured(device: Device) -> bool:
    """Says whether the device has a shipped table that was measured, not just simulated. The interpreter needs none.

    What such a table leaves to the default one, it leaves on purpose.
    """
    return device.target is None or any(table.is_measured for table in shipped(device).tables)


def is_measured(device: Device) -> bool:
    """Says whether any of the device's tables, shipped or the user's, was measured, not just simulated."""
    return _ships_measured(device) or any(table.is_measured for table in in_force(device).tables)


def is_guess(rule: Rule, device: Device) -> bool:
    """Says whether a rule is a shipped one, on a device for which none was measured."""
    if _ships_measured(device):
        return False
    return any(rule in table.rules for table in shipped(device, user_tables().vendor(device)).tables)


def is_simulated(rule: Rule, device: Device) -> bool:
    """Says whether a shipped rule was timed in a simulation, which tunes only the Ampere kernels."""
    if rule.config is None or rule.config.family != "ampere":
        return False
    return any(table.is_simulated and rule in table.rules for table in shipped(device).tables)


@contextlib.contextmanager
def override(tables: Tables) -> Iterator[None]:
    """Uses only `tables`, on every device and in every thread: autograd has threads of its own."""
    before = _override
    _put_in_force(_user_tables, tables)
    try:
        yield
    finally:
        _put_in_force(_user_tables, before)
