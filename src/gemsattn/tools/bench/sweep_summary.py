"""The summary of the sweep: its means and its slowest calls."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from .timing import NON_STRICT, OURS, STOCK, Result

LISTED = 10
# Each mode's implementation, and the speed-up below which none of its rows should fall
MODES = {"strict": (OURS, 0.9), "plain": (NON_STRICT, 0.97)}


def _entry(result: Result) -> dict[str, Any]:
    return {"row": result.row, "pass": result.timed, "call": result.call}


def _ranking(results: Sequence[Result], name: str, floor: float) -> dict[str, Any]:
    timed = [{**_entry(result), "speedup": speedup} for result in results if (speedup := result.speedup(name))]
    untimed = [
        {**_entry(result), "why": result.notes.get(name) or f"{STOCK} failed: {result.notes.get(STOCK)}"}
        for result in results
        if result.speedup(name) is None
    ]
    below = sum(entry["speedup"] < floor for entry in timed)
    slowest = sorted(timed, key=lambda entry: entry["speedup"])[:LISTED]
    return {"floor": floor, "below_floor": below, "slowest": slowest, "untimed": untimed}


def _mean(results: Sequence[Result]) -> dict[str, Any]:
    speedups = [speedup for result in results if (speedup := result.speedup(OURS))]
    return {
        "speedup": statistics.geometric_mean(speedups) if speedups else None,
        "timed": len(speedups),
        "of": len(results),
    }


def summarise(results: Sequence[Result]) -> dict[str, Any] | None:
    """Returns the summary, or `None` if no row of the sweep has run.

    A call that is also trained counts once for each pass.
    """
    if not (swept := [result for result in results if result.call]):
        return None
    unmasked = [result for result in swept if not result.masked]
    passes = {timed: [result for result in unmasked if result.timed == timed] for timed in ("forward", "train")}
    return {
        "calls": len({result.row for result in swept}),
        "passes": len(swept),
        "handed_back": sum(result.handed_back for result in swept),
        "unmasked_means": {label: _mean(members) for label, members in {"all": unmasked, **passes}.items()},
        **{mode: _ranking(swept, *name_and_floor) for mode, name_and_floor in MODES.items()},
    }


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    yield "\nThe sweep: {calls} calls in {passes} passes, of which plain enable() hands back {handed_back}".format(
        **summary
    )
    yield "Geometric means under strict, without a mask or a bias:"
    for label, mean in summary["unmasked_means"].items():
        speedup = "-" if mean["speedup"] is None else f"{mean['speedup']:.3f}x"
        yield f"  {speedup}  {label}, {mean['timed']} of {mean['of']} timed"
    for mode, title in (("strict", "strict"), ("plain", "plain enable()")):
        ranking = summary[mode]
        counts = f"{ranking['below_floor']} below {ranking['floor']}, {len(ranking['untimed'])} not timed"
        yield f"Slowest under {title} ({counts}):"
        yield from ("  NOT TIMED  {row} {pass}: {call}: {why}".format(**entry) for entry in ranking["untimed"])
        yield from ("  {speedup:.3f}x  {row} {pass}: {call}".format(**entry) for entry in ranking["slowest"])
