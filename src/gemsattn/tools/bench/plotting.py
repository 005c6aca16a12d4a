"""Draws results as a bar for each group of rows, from 1 to the geometric mean of their speed-ups."""

import io
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .groups import GROUPS, kind_of
from .selection import all_rows
from .timing import OURS, Result

_LIBRARIES = {"flex": "FlexAttention", "fa3": "FlashAttention-3", "fa4": "FlashAttention-4", "flashinfer": "FlashInfer"}
_FASTER, _SLOWER, _THEIRS, _INK, _FAINT = "#2f7fc1", "#e8833a", "#b5b5b5", "#1a1a1a", "#666666"
_TICKS = (0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
_FINE_TICKS = (0.5, 0.65, 0.8, 1, 1.2, 1.5, 2)
# In inches: the heights of the lines and of the margins, the figure's width, and the columns' places across it
_HEADING, _OUR_LINE, _THEIR_LINE, _TOP, _BOTTOM = 0.38, 0.34, 0.22, 0.72, 0.8
_WIDTH, _MARGIN, _VALUES, _BARS, _NOTES = 10.0, 0.2, 4.0, 4.15, 8.0


class Bar(NamedTuple):
    """Holds one implementation's speed-ups on the rows of a group, and says on which rows it ran."""

    implementation: str
    speedups: list[float]
    note: str


def read_results(paths: Iterable[Path | str]) -> list[Result]:
    """Reads what `plot` needs from the `--json` files of several runs. A row that was run twice counts its last run."""
    results = {}
    for path in paths:
        document = json.loads(Path(path).read_text())
        rows = {row.name: row for row in all_rows(document["seed"])}
        for entry in document["rows"]:
            name, timed = entry["row"], entry["pass"]
            if name not in rows:
                raise ValueError(f"{path} has the row {name!r}, which this version does not know")
            kind = kind_of(rows[name], timed)
            result = Result(name, timed, seconds=entry["seconds"], baseline=entry["baseline"], kind=kind)
            results[name, timed, entry.get("call")] = result  # sweeps of two seeds share names, but not calls
    return list(results.values())


def _times(speedups: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(speedups):.2f}\N{MULTIPLICATION SIGN}" if speedups else "-"


def _speedups(results: Sequence[Result], name: str) -> list[float]:
    return [speedup for result in results if (speedup := result.speedup(name))]


def _group_bars(results: Sequence[Result]) -> list[Bar]:
    ours = _speedups(results, OURS)
    counts = {"slower": sum(speedup < 1 for speedup in ours), "not timed": len(results) - len(ours)}
    note = [f"{len(results)} row{'s' * (len(results) > 1)}", *(f"{n} {what}" for what, n in counts.items() if n)]
    found = [Bar(OURS, ours, ", ".join(note))]
    for name in _LIBRARIES:
        shared = [each for each in results if each.baseline != name and each.speedup(name) and each.speedup(OURS)]
        if shared:  # a mean of fewer rows cannot be compared with ours of all, so ours of the same rows is printed
            fewer = f"{len(shared)} of them; ours {_times(_speedups(shared, OURS))}"
            found.append(Bar(name, _speedups(shared, name), fewer if len(shared) < len(ours) else "the same rows"))
    return found


def bars(results: Sequence[Result]) -> dict[str, list[Bar]]:
    """Returns the bars of each group that has a result, by its key in `GROUPS`. Ours comes first."""
    members = defaultdict(list)
    for result in results:
        members[result.kind].append(result)
    return {kind: _group_bars(members[kind]) for kind in GROUPS if kind in members}


def _write(axes: Any, x: float, y: float, text: str, **style: Any) -> None:
    """Writes a line of text that starts `x` inches from the figure's left edge."""
    axes.text((x - _BARS) / (_NOTES - _BARS), y, text, transform=axes.get_yaxis_transform(), va="center", **style)


def _draw_bar(axes: Any, y: float, bar: Bar, group: str) -> None:
    is_ours = bar.implementation == OURS
    style = {"size": 11, "color": _INK} if is_ours else {"size": 9, "color": _FAINT}
    _write(axes, _MARGIN + (0.1 if is_ours else 0.35), y, group if is_ours else _LIBRARIES[bar.implementation], **style)
    _write(axes, _VALUES, y, _times(bar.speedups), ha="right", weight="bold" if is_ours else "normal", **style)
    _write(axes, _NOTES + 0.1, y, bar.note, size=9, color=_FAINT)
    if bar.speedups:
        mean = statistics.geometric_mean(bar.speedups)
        color = _THEIRS if not is_ours else _FASTER if mean >= 1 else _SLOWER
        axes.barh(y, mean - 1, 0.22 if is_ours else 0.12, left=1, color=color, zorder=2)
        extremes = min(bar.speedups), max(bar.speedups)
        axes.plot(extremes, (y, y), marker="|", markersize=5, linewidth=0.8, color=style["color"], zorder=3)


def _draw_groups(axes: Any, groups: Mapping[str, Sequence[Bar]]) -> float:
    """Draws the groups from the top down, and returns their height. The y axis is in inches."""
    y, heading = 0.0, None
    for kind, its_bars in groups.items():
        if GROUPS[kind].heading != heading:
            y, heading = y + (0.1 if heading else 0), GROUPS[kind].heading
            rule = (_MARGIN - _BARS) / (_NOTES - _BARS), (_WIDTH - _MARGIN - _BARS) / (_NOTES - _BARS)
            axes.axhspan(y, y + _HEADING - 0.06, *rule, color="#ececec", clip_on=False, zorder=2.8)
            _write(axes, _MARGIN + 0.1, y + _HEADING / 2 - 0.02, heading, size=11, weight="bold", color=_INK)
            y += _HEADING
        for bar in its_bars:
            height = _OUR_LINE if bar.implementation == OURS else _THEIR_LINE
            _draw_bar(axes, y + height / 2, bar, GROUPS[kind].name)
            y += height
    return y + 0.1


def _draw_scale(axes: Any, speedups: Sequence[float]) -> None:
    low, high = min(0.85, *speedups) / 1.1, max(1.1, *speedups) * 1.1
    ticks = _FINE_TICKS if low > 0.45 and high < 2.3 else _TICKS
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks], size=9)
    axes.set(xlim=(low, high), yticks=[])
    axes.minorticks_off()
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.grid(axis="x", color="0.92", zorder=0)
    axes.axvline(1, color=_INK, linewidth=1, zorder=2.5)


def plot(results: Sequence[Result], title: str, image_format: str) -> bytes:
    """Returns the picture, as PNG, SVG or PDF."""
    from matplotlib.figure import Figure

    figure, groups = Figure(), bars(results)
    axes = figure.add_subplot()
    lines = _draw_groups(axes, groups)
    _draw_scale(axes, [1, *(speedup for its in groups.values() for bar in its for speedup in bar.speedups)])
    height = _TOP + lines + _BOTTOM
    figure.set_size_inches(_WIDTH, height)
    axes.set_position((_BARS / _WIDTH, _BOTTOM / height, (_NOTES - _BARS) / _WIDTH, lines / height))
    axes.set_ylim(lines, 0)
    _write(axes, _MARGIN, -0.46, "Speed-up with gemsattn", size=14, weight="bold", color=_INK)
    _write(axes, _MARGIN, -0.2, title, size=10, color=_FAINT)
    key = "A bar is the geometric mean of its benchmark rows, on a log scale. The thin line spans worst to best."
    _write(axes, _MARGIN, lines + _BOTTOM - 0.25, key if groups else "No row has a baseline.", size=9, color=_FAINT)
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=110)
    return image.getvalue()
