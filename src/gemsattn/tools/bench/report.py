"""Results as a table and as JSON."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from .first_call import SECOND
from .implementations import OTHER_LIBRARIES
from .sweep_summary import summarise, summary_lines
from .timing import BLOCK_MASKS, CALLS, COLD, HOST, JOBS, NON_STRICT, OURS, Result

FORMAT = 1
_HEADINGS = {
    JOBS: "A step of a whole job, by the wall clock",
    HOST: "Host time of one call, by the wall clock",
    BLOCK_MASKS: "Building a block mask, by the wall clock",
    CALLS: "Attention calls, by GPU time",
}


def implementation_names(results: Sequence[Result]) -> list[str]:
    """Returns our name, and those of the other implementations that ran any of these rows, except stock PyTorch."""
    return [
        OURS,
        *(name for name in (NON_STRICT, *OTHER_LIBRARIES) if any(name in result.seconds for result in results)),
    ]


def mean_speedups(results: Sequence[Result]) -> dict[str, float]:
    """Returns the geometric mean of the speed-ups of each implementation that ran every one of these rows."""
    speedups = {
        name: [each for result in results if (each := result.speedup(name))] for name in implementation_names(results)
    }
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


def by_section(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Returns the results that have a baseline, under the heading of each section that has any. Jobs come first."""
    compared = [result for result in results if not result.compilations]
    sections = {
        heading: [each for each in compared if each.section == section] for section, heading in _HEADINGS.items()
    }
    return {heading: members for heading, members in sections.items() if members}


def _clock(result: Result) -> str:
    return "gpu" if result.section == CALLS and not result.compilations else "wall"


def _speed_table(results: Sequence[Result], title: str) -> Table:
    names, table = implementation_names(results), _table(title)
    for heading in ("row", "pass", "baseline"):
        table.add_column(heading, no_wrap=True)
    has_rates = any(result.flops for result in results)
    for heading in ("its time", OURS, *["TFLOP/s"] * has_rates, "speed-up", *names[1:]):
        table.add_column(heading, justify="right", no_wrap=True)
    if has_calls := any(result.call for result in results):
        table.add_column("call", no_wrap=True)
    for result in results:
        ours = result.seconds.get(OURS)
        rate = f"{result.flops / ours / 1e12:.0f}" if ours and result.flops else "-"
        times = duration(result.seconds.get(result.baseline)), duration(ours)
        ratios = [ratio(result.speedup(name)) for name in names]
        call = (result.call or "") + "; handed back" * result.handed_back
        table.add_row(
            result.row, result.timed, result.baseline, *times, *[rate] * has_rates, *ratios, *[call] * has_calls
        )
    table.add_section()
    for label, means in group_means(results).items():
        group, timed = label.split()
        baselines = [result.baseline for result in results if (result.group, result.timed) == (group, timed)]
        ratios = [ratio(means.get(name)) for name in names]
        table.add_row(f"{group} mean of {len(baselines)}", timed, baselines[0], "", "", *[""] * has_rates, *ratios)
    return table


def _first_call_table(results: Sequence[Result]) -> Table:
    table = _table("First calls, from an empty cache, by the wall clock")
    for heading in ("row", "pass"):
        table.add_column(heading, no_wrap=True)
    for heading in ("first process", "compilations", SECOND, "compilations"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        costs = ((f"{result.seconds[name]:.2f} s", str(count)) for name, count in result.compilations.items())
        table.add_row(result.row, result.timed, *(cell for cost in costs for cell in cost))
    return table


def _cold_table(results: Sequence[Result]) -> Table:
    table = _table("Cold starts, from an empty cache, by the wall clock")
    table.add_column("row", no_wrap=True)
    for heading in ("beyond steady", "kernels compiled", "longest later stall"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        if OURS in result.seconds:
            costs = f"{result.seconds[OURS]:.2f} s", str(result.compilations[OURS]), f"{result.longest_stall:.2f} s"
        else:
            costs = "-", "-", "-"
        table.add_row(result.row, *costs)
    return table


def print_table(results: Sequence[Result], title: str, console: Console) -> None:
    # A narrow terminal wraps the lines; it must not cut the figures.
    console.width = max(console.width, 240 if any(result.call for result in results) else 150)
    console.print(title, markup=False, highlight=False, soft_wrap=True)
    for heading, members in by_section(results).items():
        console.print(_speed_table(members, heading))
    if cold_starts := [result for result in results if result.section == COLD]:
        console.print(_cold_table(cold_starts))
    if first_calls := [result for result in results if result.compilations and result.section == CALLS]:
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
            "clock": _clock(result),
            "flops": result.flops,
            "seconds": result.seconds,
            "baseline": result.baseline,
            "speedup": {name: result.speedup(name) for name in result.seconds if name != result.baseline},
            "notes": result.notes,
            **(
                {"call": result.call, "masked": result.masked, "handed_back": result.handed_back} if result.call else {}
            ),
            **({"compilations": result.compilations} if result.compilations else {}),
            **({} if result.longest_stall is None else {"longest_stall": result.longest_stall}),
        }
        for result in results
    ]
    summaries = {"means": group_means(results), "sweep": summarise(results)}
    return json.dumps({"format": FORMAT, **environment, "rows": rows, **summaries}, indent=1) + "\n"
