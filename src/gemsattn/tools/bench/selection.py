"""Which rows a command line asks for."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..environment import UsageError
from .deterministic import DETERMINISTIC_ROWS, DeterministicRow
from .first_call import FIRST_CALL_ROWS, FirstCallRow
from .rows import ROWS, RegularRow
from .shapes import AWKWARD_ROWS, DIM_ROWS
from .sweep import SWEEP, SweepRow, draw_sweep

Row = RegularRow | DeterministicRow | FirstCallRow | SweepRow
FIXED_ROWS: tuple[Row, ...] = (*ROWS, *DIM_ROWS, *AWKWARD_ROWS, *DETERMINISTIC_ROWS, *FIRST_CALL_ROWS)


def _matches(pattern: str, rows: Sequence[Row]) -> set[str]:
    # The sweep compiles many kernels, so no wildcard brings it in by accident.
    names = {row.name for row in rows if pattern.startswith(SWEEP) or not isinstance(row, SweepRow)}
    if pattern in names:
        return {pattern}
    if found := {name for name in names if fnmatchcase(name, pattern) or name.startswith(f"{pattern}-")}:
        return found
    raise UsageError(f"no row matches {pattern!r}; `gemsattn bench --list --rows '*' {SWEEP}` shows them")


def select(patterns: Sequence[str], seed: int = 0) -> list[Row]:
    """A pattern is a row's name, the first words of several names, or a wildcard."""
    rows = [*FIXED_ROWS, *draw_sweep(seed)]
    names = {name for pattern in patterns for name in _matches(pattern, rows)}
    return [row for row in rows if row.name in names]
