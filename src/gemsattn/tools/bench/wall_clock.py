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
from .runners import TIMEOUT, Prepared, Raised, Runner, call_at_once
from .timing import OURS, STOCK, Result

# The largest norm of the difference between our output and stock's, over the norm of stock's.
TOLERANCE = 0.05


def paired_medians(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Returns the first implementation's median, and for each other that median times their median ratio in a round.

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
    """Measures one row. A process that fails drops out and leaves a note, and the other goes on."""

    def __init__(self, row: JobRow | HostRow, workers: Mapping[str, Worker]) -> None:
        self._row, self._workers, self._results = row, dict(workers), row.results()

    def _call(self, processes: Sequence[str], method: str, *args: Any) -> dict[str, Any]:
        """Returns the answers of the processes that have not failed."""
        workers = {process: self._workers[process] for process in processes if process in self._workers}
        answers = call_at_once(workers, "attempt", method, *args)
        for process, answer in answers.items():
            if isinstance(answer, Failure | Raised):
                del self._workers[process]
                why = f"it {answer.kind if isinstance(answer, Failure) else CRASHES} in {method}(): {answer.detail}"
                if process == OURS:
                    self._mark_wrong([why])
                else:
                    self._note(process, why)
        return {process: answer for process, answer in answers.items() if process in self._workers}

    def _note(self, process: str, note: str) -> None:
        for result in self._results:
            result.notes[process] = note

    def _mark_wrong(self, faults: Sequence[str]) -> None:
        for result in self._results:
            result.mark_wrong(OURS, faults)

    def _prepare(self) -> bool:
        """Builds and warms up the workload in both processes, and says whether ours may be timed."""
        row, prepared = self._row, dict[str, Prepared]()
        # Inductor chooses kernels by timing them. Stock has the GPU to itself for that, and we read its cache.
        for processes in ([STOCK], [OURS]) if row.compiled else ([STOCK, OURS],):
            prepared |= self._call(processes, "prepare", row.build, row.baselines, row.disabled)
        if (ours := prepared.get(OURS)) is None:
            return False
        faults = _disagreements(ours, prepared[STOCK]) if STOCK in prepared else []
        if row.runs_on_ours and not ours.passes and not ours.is_untuned:
            faults.append("no call ran on our kernels")
        if ours.passes and not row.runs_on_ours:
            self._note(OURS, "the call is meant to go to PyTorch, but ran on our kernels")
        if faults:
            self._mark_wrong(faults)
        return not faults

    def _time_pass(self, timed: str, processes: Mapping[str, str], least_rounds: int) -> dict[str, float]:
        """Times each implementation in its process, one at a time, and reverses their order from round to round."""
        times: dict[str, list[float]] = {name: [] for name in processes}
        deadline = time.monotonic() + self._row.budget
        for number in range(self._row.most_rounds(timed)):
            if number >= least_rounds and time.monotonic() >= deadline:
                break
            for name in reversed(times) if number % 2 else times:
                times[name] += self._call([processes[name]], "seconds", name, timed).values()
        complete = {name: its for name, its in times.items() if processes[name] in self._workers}
        return paired_medians(complete) if complete else {}

    def run(self, least_rounds: int) -> list[Result]:
        baselines = self._row.baselines
        processes = dict.fromkeys(baselines, STOCK) | ({OURS: OURS} if self._prepare() else {})
        for result in self._results:
            result.seconds = self._time_pass(result.timed, processes, least_rounds)
            result.baseline = min(baselines, key=lambda name: result.seconds.get(name, 0))
        if (fallbacks := self._call([STOCK, OURS], "release").get(OURS)) and self._row.runs_on_ours:
            self._note(OURS, "; ".join(filter(None, (self._results[0].notes.get(OURS), fallbacks))))
        return self._results


class WallClock:
    """Owns the two processes, which start with the first row and serve all the others."""

    def __init__(self, device: torch.device) -> None:
        self._workers = {process: Worker(Runner(process, device), TIMEOUT) for process in (STOCK, OURS)}

    def measure(self, row: JobRow | HostRow, least_rounds: int) -> list[Result]:
        if isinstance(row, JobRow) and (note := row.missing_packages()):
            return [replace(result, notes={OURS: note}) for result in row.results()]
        return Comparison(row, self._workers).run(least_rounds)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()
