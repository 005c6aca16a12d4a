"""Which rows a command line asks for."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..environment import UsageError
from .cold import COLD_ROWS, ColdRow
from .decoding_rows import DECODING_ROWS, DecodingRow
from .deterministic import DETERMINISTIC_ROWS, DeterministicRow
from .first_call import FIRST_CALL_ROWS, FirstCallRow
from .flex_rows import FLEX_ROWS, BlockMaskRow, FlexHostRow, FlexRow
from .forward_mode import JVP_ROW, JvpRow
from .host import HostRow
from .host_rows import HOST_ROWS
from .invariant import INVARIANT_ROWS, InvariantRow
from .job_rows import JOB_ROWS, LLAMA_ROWS
from .jobs import JobRow
from .rows import ROWS, RegularRow
from .shapes import AWKWARD_ROWS, DIM_ROWS
from .sweep import SWEEP, SweepRow, draw_sweep
from .timing import COLD

_FunctionRow = FlexRow | FlexHostRow | BlockMaskRow
_GpuRow = RegularRow | DecodingRow | DeterministicRow | InvariantRow | JvpRow
Row = JobRow | HostRow | _GpuRow | _FunctionRow | FirstCallRow | ColdRow | SweepRow
_WALL_CLOCK_ROWS: tuple[Row, ...] = (*JOB_ROWS, *LLAMA_ROWS, *HOST_ROWS)
FIXED_ROWS: tuple[Row, ...] = (
    *_WALL_CLOCK_ROWS,
    *ROWS,
    *DECODING_ROWS,
    *DIM_ROWS,
    *AWKWARD_ROWS,
    *DETERMINISTIC_ROWS,
    *INVARIANT_ROWS,
    JVP_ROW,
    *FLEX_ROWS,
    *FIRST_CALL_ROWS,
)
# These compile many kernels, so only a pattern that begins with their first word brings them in.
_ONLY_BY_NAME = (COLD, SWEEP)


def _matches(pattern: str, rows: Sequence[Row]) -> set[str]:
    names = {row.name for row in rows if pattern.startswith(_ONLY_BY_NAME) or not row.name.startswith(_ONLY_BY_NAME)}
    if pattern in names:
        return {pattern}
    if found := {name for name in names if fnmatchcase(name, pattern) or name.startswith(f"{pattern}-")}:
        return found
    raise UsageError(f"no row matches {pattern!r}; `gemsattn bench --list --rows '*' {COLD} {SWEEP}` shows them")


def all_rows(seed: int) -> list[Row]:
    return [*FIXED_ROWS, *COLD_ROWS, *draw_sweep(seed)]


def select(patterns: Sequence[str], seed: int = 0) -> list[Row]:
    """Returns the rows that match any pattern.

    A pattern is a row's name, the first words of several names, or a wildcard.
    """
    rows = all_rows(seed)
    names = {name for pattern in patterns for name in _matches(pattern, rows)}
    return [row for row in rows if row.name in names]
