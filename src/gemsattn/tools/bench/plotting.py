"""Results as a picture: a line for each row, or for each group's mean."""

import io
from collections import defaultdict
from collections.abc import Sequence

from .report import contenders, mean_speedups, races
from .timing import OURS, STOCK, Result

Line = dict[str, float]  # each contender's speed-up
_PANELS = ("forward", "backward, or forward and backward")
_MARKERS = "oP^sD"
_TICKS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20)


def _label(result: Result) -> str:
    if result.call:
        return f"sweep, {'masked' if result.masked else 'unmasked'} (mean)"
    if result.group:
        return f"{result.group} (mean)"
    return result.row + f", over {result.baseline}" * (result.baseline != STOCK)


def lines(results: Sequence[Result]) -> dict[tuple[str, str], Line]:
    """By label and panel."""
    members = defaultdict(list)
    for result in results:
        members[_label(result), _PANELS[result.timed in ("backward", "train", "step")]].append(result)
    return {key: mean_speedups(rows) for key, rows in members.items()}


def plot(results: Sequence[Result], title: str, image_format: str) -> bytes:
    from matplotlib.figure import Figure

    results = races(results)
    drawn = lines(results)
    labels = list(dict.fromkeys(label for label, _ in drawn))
    speedups = [1, *(speedup for line in drawn.values() for speedup in line.values())]
    figure = Figure(figsize=(10, 1.6 + 0.17 * len(labels)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, axes in zip(_PANELS, panels, strict=True):
        for name, marker in zip(contenders(results), _MARKERS, strict=False):
            points = [(drawn.get((label, panel), {}).get(name, float("nan")), y) for y, label in enumerate(labels)]
            style = {"s": 30, "zorder": 3} if name == OURS else {"s": 16, "zorder": 2}
            axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, label=name, **style)
        axes.set(title=panel, xscale="log", ylim=(len(labels), -1))
        axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS], fontsize=8)
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
        axes.set_xlim(min(speedups) / 1.15, max(speedups) * 1.15)
        axes.minorticks_off()
        axes.grid(color="0.92")
        axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(f"Speed over stock PyTorch's, or over the baseline named: {title}", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(_MARKERS))
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=110)
    return image.getvalue()
