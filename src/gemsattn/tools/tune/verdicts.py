"""From the times of a class's final to as few rules as they justify."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...runtime.rules import Rule, Tiles
from .classes import CallClass
from .search import NOISE, Search
from .trials import Times

# A forward that is handed back takes its backward along, which may well be faster with us.
HAND_BACK_MARGIN = 1.05
# Decoding meets a new length at each step, for which cuDNN stalls. A repeated probe does not show that.
DECODING_MARGIN = 1.5
_COST_OF_A_RULE = math.log(1.02)  # on each probe of its class; cheaper rules fit the probes' accidents


class Verdict(NamedTuple):
    """For some neighbouring probes of a class."""

    region: Rule
    probes: list[int]
    tiles: Tiles
    hands_back: bool
    cost: float

    @property
    def entrant(self) -> Tiles | None:
        return None if self.hands_back else self.tiles

    @property
    def rules(self) -> list[Rule]:
        """Strict and direct calls pass over a hand-back rule, so the best tiles follow it."""
        return [*[self.region] * self.hands_back, replace(self.region, tiles=self.tiles)]


def _verdict(
    region: Rule, probes: list[int], times: Sequence[Times], incumbents: Collection[Tiles | None], margin: float | None
) -> Verdict:
    def cost(entrant: Tiles | None, handicap: float) -> float:
        return sum(math.log(times[probe].get(entrant, math.inf) * handicap) for probe in probes)

    costs = {tiles: cost(tiles, 1) for tiles in times[0] if tiles is not None}
    tied = [tiles for tiles, its in costs.items() if its <= min(costs.values()) + len(probes) * math.log(NOISE)]
    # The search met the earlier ones first, so they have the fewest settings that noise has moved.
    best = next((tiles for tiles in sorted(tied, key=costs.__getitem__) if tiles in incumbents), tied[0])
    stock = math.inf if margin is None else cost(None, margin)
    return Verdict(region, probes, best, stock < costs[best], min(stock, costs[best]) + len(times) * _COST_OF_A_RULE)


def _partitions(calls: CallClass, positions: Sequence[int]) -> Iterator[list[tuple[int, int | None]]]:
    """Each way to cut the class's range between its probes."""
    low, high = calls.region.ranges.get(calls.axis, (0, None))
    starts = [max(less + 1, math.isqrt(less * more)) for less, more in itertools.pairwise(sorted(set(positions)))]
    for count in range(len(starts) + 1):
        for chosen in itertools.combinations(starts, count):
            yield list(zip((low, *chosen), (*(start - 1 for start in chosen), high), strict=True))


def judge(
    calls: CallClass, positions: Sequence[int], times: Sequence[Times], incumbents: Collection[Tiles | None]
) -> list[Verdict]:
    """`positions` are those of the probes along the class's axis."""
    margin = DECODING_MARGIN if calls.probes[0].is_decoding else HAND_BACK_MARGIN

    def verdict(low: int, high: int | None) -> Verdict:
        probes = [i for i, position in enumerate(positions) if low <= position and (high is None or position <= high)]
        is_whole = len(probes) == len(calls.probes)
        region = (
            calls.region if is_whole else replace(calls.region, ranges={**calls.region.ranges, calls.axis: (low, high)})
        )
        return _verdict(region, probes, times, incumbents, margin if calls.direction == "forward" else None)

    options = ([verdict(*span) for span in spans] for spans in _partitions(calls, positions))
    return min(options, key=lambda verdicts: sum(each.cost for each in verdicts))


class Result(NamedTuple):
    search: Search
    times: list[Times]
    verdicts: list[Verdict]

    def is_news(self, verdict: Verdict) -> bool:
        """A rule that repeats the tables in force would only hide their finer rules, for calls that were not timed."""
        now = list(zip(self.search.entrants_in_force(self.times), self.search.incumbents(), strict=True))
        return any(now[probe] != (verdict.entrant, verdict.tiles) for probe in verdict.probes)
