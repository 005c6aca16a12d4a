"""Results as a table and as JSON."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from .contenders import RIVALS
from .first_call import SECOND
from .sweep_summary import summarise, summary_lines
from .timing import OURS, PLAIN, STOCK, Result

FORMAT = 1


def contenders(results: Sequence[Result]) -> list[str]:
    return [OURS, *(name for name in (PLAIN, *RIVALS) if any(name in result.seconds for result in results))]


def mean_speedups(results: Sequence[Result]) -> dict[str, float]:
    """Geometric, and only of the contenders that ran every one of these rows."""
    speedups = {name: [each for result in results if (each := result.speedup(name))] for name in contenders(results)}
    return {name: statistics.geometric_mean(its) for name, its in speedups.items() if len(its) == len(results)}


def group_means(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    groups = defaultdict(list)
    for result in results:
        if result.group:
            groups[f"{result.group} {result.timed}"].append(result)
    return {label: mean_speedups(members) for label, members in groups.items()}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{1e6 * seconds:.0f} µs" if seconds < 0.01 else f"{1e3 * seconds:.1f} ms"


def ratio(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def _table(title: str) -> Table:
    return Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def races(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if not result.compilations]


def _speed_table(results: Sequence[Result], title: str) -> Table:
    names, table = contenders(results), _table(title)
    for heading in ("row", "pass", "baseline"):
        table.add_column(heading, no_wrap=True)
    for heading in ("its time", OURS, "TFLOP/s", "speed-up", *names[1:]):
        table.add_column(heading, justify="right", no_wrap=True)
    if has_calls := any(result.call for result in results):
        table.add_column("call", no_wrap=True)
    for result in results:
        ours = result.seconds.get(OURS)
        rate = f"{result.flops / ours / 1e12:.0f}" if ours and result.flops else "-"
        times = duration(result.seconds.get(result.baseline)), duration(ours)
        ratios = [ratio(result.speedup(name)) for name in names]
        call = (result.call or "") + "; handed back" * result.handed_back
        table.add_row(result.row, result.timed, result.baseline, *times, rate, *ratios, *[call] * has_calls)
    table.add_section()
    for label, means in group_means(results).items():
        group, timed = label.split()
        table.add_row(f"{group} mean", timed, STOCK, "", "", "", *(ratio(means.get(name)) for name in names))
    return table


def _first_call_table(results: Sequence[Result]) -> Table:
    table = _table("First calls, from an empty cache")
    for heading in ("row", "pass"):
        table.add_column(heading, no_wrap=True)
    for heading in ("first process", "compilations", SECOND, "compilations"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        costs = ((f"{result.seconds[name]:.2f} s", str(count)) for name, count in result.compilations.items())
        table.add_row(result.row, result.timed, *(cell for cost in costs for cell in cost))
    return table


def print_table(results: Sequence[Result], title: str, console: Console) -> None:
    # A narrow terminal wraps the lines; it must not cut the figures.
    console.width = max(console.width, 240 if any(result.call for result in results) else 120)
    if timed := races(results):
        console.print(_speed_table(timed, title))
    if first_calls := [result for result in results if result.compilations]:
        console.print(_first_call_table(first_calls))
    notes = dict.fromkeys(f"{r.row}, {name}: {note}" for r in results for name, note in r.notes.items())
    summary = summarise(results)
    for line in (*notes, *(summary_lines(summary) if summary else ())):
        console.print(line, markup=False, highlight=False, soft_wrap=True)


def to_json(results: Sequence[Result], environment: dict[str, Any]) -> str:
    rows = [
        {
            "row": result.row,
            "pass": result.timed,
            "flops": result.flops,
            "seconds": result.seconds,
            "baseline": result.baseline,
            "speedup": {name: result.speedup(name) for name in result.seconds if name != result.baseline},
            "notes": result.notes,
            **(
                {"call": result.call, "masked": result.masked, "handed_back": result.handed_back} if result.call else {}
            ),
            **({"compilations": result.compilations} if result.compilations else {}),
        }
        for result in results
    ]
    summaries = {"means": group_means(results), "sweep": summarise(results)}
    return json.dumps({"format": FORMAT, **environment, "rows": rows, **summaries}, indent=1) + "\n"
