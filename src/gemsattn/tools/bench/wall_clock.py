"""Measuring jobs and host time by the wall clock, in two processes that take turns."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch

from ...runtime.workers import CRASHES, Failure, Worker
from .host import HostRow
from .jobs import JobRow
from .sides import PATIENCE, Prepared, Raised, Side, call_at_once
from .timing import OURS, STOCK, Result

# Of the difference between the two sides' outputs, over the norm of stock's.
TOLERANCE = 0.05


def paired_medians(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Returns the first contender's median, and for each other that median times their median ratio in a round.

    A change in the host's speed cancels within a round, whereas two separate medians could lie on either side of it.
    """
    first = next(iter(times.values()))
    ratios = {name: [own / other for own, other in zip(its, first, strict=True)] for name, its in times.items()}
    return {name: statistics.median(first) * statistics.median(its) for name, its in ratios.items()}


def _disagreements(ours: Prepared, stock: Prepared) -> list[str]:
    pairs = zip(ours.outputs, stock.outputs, strict=True)
    errors = [numpy.linalg.norm(got - expected) / numpy.linalg.norm(expected) for got, expected in pairs]
    return [
        f"output {i} is off from stock's by {error:.1%}" for i, error in enumerate(errors) if not error <= TOLERANCE
    ]


class Comparison:
    """This measures one row. A side that fails drops out and leaves a note, and the other goes on."""

    def __init__(self, row: JobRow | HostRow, workers: Mapping[str, Worker]) -> None:
        self._row, self._workers, self._results = row, dict(workers), row.results()

    def _call(self, sides: Sequence[str], method: str, *args: Any) -> dict[str, Any]:
        """Returns the answers of the sides that have not failed."""
        workers = {side: self._workers[side] for side in sides if side in self._workers}
        answers = call_at_once(workers, "attempt", method, *args)
        for side, answer in answers.items():
            if isinstance(answer, Failure | Raised):
                del self._workers[side]
                why = f"it {answer.kind if isinstance(answer, Failure) else CRASHES} in {method}(): {answer.detail}"
                if side == OURS:
                    self._mark_wrong([why])
                else:
                    self._note(side, why)
        return {side: answer for side, answer in answers.items() if side in self._workers}

    def _note(self, side: str, note: str) -> None:
        for result in self._results:
            result.notes[side] = note

    def _mark_wrong(self, faults: Sequence[str]) -> None:
        for result in self._results:
            result.mark_wrong(OURS, faults)

    def _prepare(self) -> bool:
        """Builds and warms up both sides, and returns whether ours may be timed."""
        row, prepared = self._row, dict[str, Prepared]()
        # Inductor chooses kernels by timing them. Stock has the GPU to itself for that, and we read its cache.
        for sides in ([STOCK], [OURS]) if row.compiled else ([STOCK, OURS],):
            prepared |= self._call(sides, "prepare", row.build, row.baselines, row.disabled)
        if (ours := prepared.get(OURS)) is None:
            return False
        faults = _disagreements(ours, prepared[STOCK]) if STOCK in prepared else []
        if row.runs_on_ours and not ours.handled:
            faults.append("no call ran on our kernels")
        if ours.handled and not row.runs_on_ours:
            self._note(OURS, "the call is meant to go to PyTorch, but ran on our kernels")
        if faults:
            self._mark_wrong(faults)
        return not faults

    def _race(self, timed: str, sides: Mapping[str, str], least_rounds: int) -> dict[str, float]:
        """Times each contender on its side, one at a time, and reverses their order from round to round."""
        times: dict[str, list[float]] = {contender: [] for contender in sides}
        deadline = time.monotonic() + self._row.budget
        for number in range(self._row.most_rounds(timed)):
            if number >= least_rounds and time.monotonic() >= deadline:
                break
            for contender in reversed(times) if number % 2 else times:
                times[contender] += self._call([sides[contender]], "seconds", contender, timed).values()
        complete = {contender: its for contender, its in times.items() if sides[contender] in self._workers}
        return paired_medians(complete) if complete else {}

    def run(self, least_rounds: int) -> list[Result]:
        baselines = self._row.baselines
        sides = dict.fromkeys(baselines, STOCK) | ({OURS: OURS} if self._prepare() else {})
        for result in self._results:
            result.seconds = self._race(result.timed, sides, least_rounds)
            result.baseline = min(baselines, key=lambda name: result.seconds.get(name, 0))
        if (fallbacks := self._call([STOCK, OURS], "release").get(OURS)) and self._row.runs_on_ours:
            self._note(OURS, "; ".join(filter(None, (self._results[0].notes.get(OURS), fallbacks))))
        return self._results


class WallClock:
    """This owns the two processes, which start with the first row and serve all the others."""

    def __init__(self, device: torch.device) -> None:
        self._workers = {side: Worker(Side(side, device), PATIENCE) for side in (STOCK, OURS)}

    def measure(self, row: JobRow | HostRow, least_rounds: int) -> list[Result]:
        if isinstance(row, JobRow) and (note := row.missing_packages()):
            return [replace(result, notes={OURS: note}) for result in row.results()]
        return Comparison(row, self._workers).run(least_rounds)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()
