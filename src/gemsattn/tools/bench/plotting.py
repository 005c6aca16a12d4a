"""Results as a picture: a line for each row, or for each group's mean."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .jobs import FRESH, STEADY
from .report import by_section, implementation_names, mean_speedups
from .timing import JOBS, OURS, STOCK, Result

Line = dict[str, float]  # each contender's speed-up
_PANELS = ("forward", "backward, or forward and backward")
_MARKERS = "oP^sD"
_TICKS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20)
_FINE_TICKS = (0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.4, 1.6)


def _labels(result: Result) -> list[str]:
    """Returns the lines that the result counts in. A job has one of its own beside its group's."""
    if result.call:
        return [f"sweep, {'masked' if result.masked else 'unmasked'} (mean)"]
    own = result.row + f", over {result.baseline}" * (result.baseline != STOCK)
    if result.group:
        return [f"{result.group} (mean)", *[own] * (result.section == JOBS)]
    return [own]


def _panel(result: Result) -> str:
    return result.timed if result.section == JOBS else _PANELS[result.timed in ("backward", "train")]


def lines(results: Sequence[Result]) -> dict[tuple[str, str], Line]:
    """Returns the speed-ups of one section, by label and panel."""
    members = defaultdict(list)
    for result in results:
        for label in _labels(result):
            members[label, _panel(result)].append(result)
    return {key: mean_speedups(rows) for key, rows in members.items()}


def _line_labels(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(label for label, _ in lines(results)))


def _draw_section(pair: Sequence[Any], heading: str, results: Sequence[Result], names: Sequence[str]) -> None:
    drawn, labels = lines(results), _line_labels(results)
    speedups = [1, *(speedup for line in drawn.values() for speedup in line.values())]
    ticks = _FINE_TICKS if all(0.6 <= speedup <= 1.6 for speedup in speedups) else _TICKS
    for panel, axes in zip((STEADY, FRESH) if results[0].section == JOBS else _PANELS, pair, strict=True):
        for name, marker in zip(names, _MARKERS, strict=False):
            points = [(drawn.get((label, panel), {}).get(name, float("nan")), y) for y, label in enumerate(labels)]
            style = {"s": 30, "zorder": 3} if name == OURS else {"s": 16, "zorder": 2}
            axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, label=name, **style)
        axes.set_title(f"{heading}:\n{panel}", fontsize=9)
        axes.set(xscale="log", ylim=(len(labels), -1))
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], fontsize=8)
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
        axes.set_xlim(min(speedups) / 1.15, max(speedups) * 1.15)
        axes.minorticks_off()
        axes.grid(color="0.92")
        axes.axvline(1, color="black", linewidth=0.8)


def plot(results: Sequence[Result], title: str, image_format: str) -> bytes:
    from matplotlib.figure import Figure

    sections = by_section(results)
    heights = [len(_line_labels(members)) + 1 for members in sections.values()]
    figure = Figure(figsize=(10, 0.8 + 0.7 * len(heights) + 0.17 * sum(heights)), layout="constrained")
    figure.suptitle(f"Speed over stock PyTorch's, or over the baseline named: {title}", fontsize=10)
    if sections:
        pairs = figure.subplots(len(sections), 2, sharey="row", squeeze=False, height_ratios=heights)
        for pair, (heading, members) in zip(pairs, sections.items(), strict=True):
            _draw_section(pair, heading, members, implementation_names(results))
        figure.legend(*pairs[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(_MARKERS))
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=110)
    return image.getvalue()
