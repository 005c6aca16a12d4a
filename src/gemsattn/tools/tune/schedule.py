"""Keeps many compilers and one benchmarking process busy, until the searches end or the time is up."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from ...runtime.tables.config import KernelConfig
from ...runtime.workers import NOT_TRIED, Failure, Worker, finished
from ..bench.timing import CALLS_PER_ROUND, ROUNDS
from .benchmark import WRONG, Measurement, Times
from .journal import Journal
from .search import Search

COMPILE_TIMEOUT, RUN_TIMEOUT = 180, 45  # seconds
_TICK = 0.25
_FINAL_OVERHEAD = 0.3  # seconds for each finalist: its check, and the GPU's sleeps


def _final_seconds(search: Search) -> float:
    """Estimates how long a class's final takes with all its rounds. PyTorch counts as one more finalist."""
    finalists = search.finalists()
    once = max((sum(search.measurements[config].seconds) for config in finalists), default=0)
    return (len(finalists) + bool(finalists)) * (_FINAL_OVERHEAD + ROUNDS * (CALLS_PER_ROUND + 1) * once)


class Schedule:
    def __init__(
        self,
        searches: Sequence[Search],
        journal: Journal,
        compilers: Sequence[Worker],
        benchmarker: Worker,
        on_tick: Callable[[str], None],
    ) -> None:
        self._searches, self._journal, self._on_tick = searches, journal, on_tick
        self._compilers, self._benchmarker = compilers, benchmarker
        self._compiled: deque[tuple[Search, KernelConfig]] = deque()
        self._retried: set[tuple[Search, KernelConfig]] = set()

    def _feed_compilers(self) -> None:
        """Gives idle compilers a candidate, from the class that has tried the fewest.

        They stay only a little ahead of the benchmarker, since candidates that wait long are no longer promising.
        """
        for worker in self._compilers:
            if worker.job is None and len(self._compiled) <= len(self._compilers):
                turns = sorted(self._searches, key=lambda search: search.effort)
                if (turn := next(((s, config) for s in turns if (config := s.next_candidate())), None)) is None:
                    return
                search, config = turn
                search.pending.add(config)
                worker.submit("compile", search.calls, config)

    def _feed_benchmarker(self) -> None:
        if self._benchmarker.job is None and self._compiled:
            search, config = self._compiled.popleft()
            self._benchmarker.submit("measure", search.calls, config, search.times_to_beat(config))

    def _collect(self, workers: Sequence[Worker]) -> None:
        for worker, (calls, config, *_), result in finished(workers, _TICK):
            search = next(search for search in self._searches if search.calls is calls)
            measurement = Measurement(*result) if isinstance(result, Failure) else result
            if worker is not self._benchmarker and measurement.fault is None:
                self._compiled.append((search, config))
                continue
            if measurement.fault == WRONG:  # it may have written anywhere
                worker.stop()
            search.pending.remove(config)
            if isinstance(result, Failure) and config in search.incumbents() and (search, config) not in self._retried:
                self._retried.add((search, config))  # a slower config would replace it, so it must fail twice
                continue
            search.measurements[config] = measurement
            if measurement.fault != NOT_TRIED:
                self._journal.add(calls, config, measurement)
        self._on_tick(f"{sum(len(search.measurements) for search in self._searches)} candidates tried")

    def search_until(self, deadline: float) -> bool:
        """Searches until only the time for the finals is left. Returns whether every search has come to its end."""
        halfway = (time.monotonic() + deadline) / 2  # so that a resumed search gets on, however long its finals
        self._benchmarker.start()
        while time.monotonic() < max(halfway, deadline - sum(map(_final_seconds, self._searches))):
            self._feed_compilers()
            self._feed_benchmarker()
            if not any(search.pending for search in self._searches):
                break
            self._collect([*self._compilers, self._benchmarker])
        for worker in self._compilers:
            worker.stop()
        while self._benchmarker.job is not None:
            self._collect([self._benchmarker])
        return not any(search.pending or search.next_candidate() for search in self._searches)

    def _final(self, search: Search, rounds: int) -> list[Times] | str:
        """Runs a class's final. Returns the times on each probe, or why there are none."""
        if reason := search.why_not_tried():
            return f"the tiles in force {NOT_TRIED} ({reason})"
        if not (finalists := search.finalists()):
            return "the time ran out" if search.pending or search.next_candidate() else "no candidate works"
        self._benchmarker.submit("final", search.calls, finalists, rounds)
        while not (done := finished([self._benchmarker], _TICK)):
            self._on_tick(f"final of {search.calls}")
        result = done[0][2]
        if isinstance(result, Failure):
            return f"its final {result.kind}: {result.detail}"
        return result if any(result[0]) else "its finalists were wrong on a second check"

    def finals(self, deadline: float) -> dict[Search, list[Times] | str]:
        """Runs the final of each class, with fewer rounds if the time is short."""
        needed = max(sum(map(_final_seconds, self._searches)), _TICK)
        rounds = max(1, min(round(ROUNDS * (deadline - time.monotonic()) / needed), ROUNDS))
        return {search: self._final(search, rounds) for search in self._searches}
