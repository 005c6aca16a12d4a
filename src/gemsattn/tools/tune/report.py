"""Prints each class's times before and after tuning, and the candidates that were dropped."""

import statistics
import sys
from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ...runtime.tables.writer import use_text
from ..bench.report import duration, ratio
from .benchmark import SLOW, UNFIT
from .search import Search
from .selection import Result, Selection


def _mean(seconds: Sequence[float | None]) -> float | None:
    return statistics.geometric_mean(filter(None, seconds)) if all(seconds) else None


def _row(result: Result, selection: Selection) -> list[str]:
    calls, times, probes = result.search.calls, result.times, selection.probes
    stock, after = (_mean([times[i].get(who) for i in probes]) for who in (None, selection.winner))
    in_force = result.search.winners_in_force(times)
    before = _mean([times[i].get(in_force[i]) for i in probes])
    positions = sorted(result.search.positions[i] for i in probes)
    gains = (ratio(other / after if other and after else None) for other in (before, stock))
    span = f"{calls.axis} " + "-".join(map(str, dict.fromkeys((positions[0], positions[-1]))))
    runs = "PyTorch" if selection.hands_back else "a wider rule" if selection.is_covered else selection.config.family
    return [str(calls), span, *map(duration, (before, after)), *gains, runs]


def print_results(results: Sequence[Result], title: str) -> None:
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("class")
    for heading in ("timed at", "before", "after", "gain", "vs PyTorch", "runs on"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        for selection in result.selections:
            table.add_row(*_row(result, selection))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def print_dropped(searches: Sequence[Search]) -> None:
    """Counts the dropped candidates, and names each one that points to a fault in a kernel or a compiler."""
    faults = Counter(measurement.fault for search in searches for measurement in search.measurements.values())
    dropped = ", ".join(f"{fault}: {count}" for fault, count in faults.items() if fault)
    print(f"Candidates tried: {faults.total()}." + f" Dropped ({dropped})." * bool(dropped))
    for search in searches:
        for config, measurement in search.measurements.items():
            if measurement.fault not in (None, UNFIT, SLOW):
                print(f"  {search.calls}: {use_text(config)} {measurement.fault}: {measurement.detail}")
