"""Selects configs by the times of a class's final, in as few rules as those times justify."""

import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...runtime.tables.config import KernelConfig
from ...runtime.tables.schema import Rule
from .benchmark import NOISE, Times
from .cases import Case
from .classes import CallClass
from .search import Search
from .update import within

# Up to 3% behind PyTorch is a tie: a time moves by that much from run to run.
HAND_BACK_MARGIN = 1 / 0.97
# Decoding meets a new length at each step, for which cuDNN stalls. A repeated probe does not show that.
DECODING_MARGIN = 1.5
_COST_OF_A_RULE = math.log(1.02)  # on each probe of its class; cheaper rules fit the probes' accidents
# PyTorch is far slower with these, or is reached by another entry point, so a time without them says nothing.
_NOT_HANDED_BACK_UNTIMED = ("mask", "bias", "packed")


class Selection(NamedTuple):
    """Holds the config that is selected for some neighbouring probes of a class."""

    region: Rule
    probes: list[int]
    config: KernelConfig
    hands_back: bool
    cost: float
    is_covered: bool = False  # a later, wider rule has the same config

    @property
    def winner(self) -> KernelConfig | None:
        """Returns what runs these probes. `None` is PyTorch."""
        return None if self.hands_back else self.config


class Backward(NamedTuple):
    """Holds the seconds of a probe's backward."""

    ours: float
    stock: float


def _speedup(times: Times, config: KernelConfig, backward: Backward | None) -> float:
    """Returns a forward's speed-up over PyTorch, or that of both passes if it is less: the backward goes with it."""
    ours, stock = times[config], times.get(None, math.inf)
    return stock / ours if backward is None else min(stock / ours, (stock + backward.stock) / (ours + backward.ours))


def _select(
    region: Rule,
    probes: list[int],
    times: Sequence[Times],
    incumbents: Collection[KernelConfig | None],
    margin: float,
    backwards: Sequence[Backward | None],
) -> Selection:
    costs = {config: sum(math.log(times[probe][config]) for probe in probes) for config in filter(None, times[0])}
    tied = [config for config in costs if costs[config] <= min(costs.values()) + len(probes) * math.log(NOISE)]
    # The search met the earlier ones first, so they have the fewest settings that noise has moved.
    best = next((config for config in sorted(tied, key=costs.__getitem__) if config in incumbents), tied[0])
    stock = costs[best] + sum(math.log(_speedup(times[probe], best, backwards[probe]) * margin) for probe in probes)
    return Selection(region, probes, best, stock < costs[best], min(stock, costs[best]) + len(times) * _COST_OF_A_RULE)


def _partitions(calls: CallClass, positions: Sequence[int]) -> Iterator[list[tuple[int, int | None]]]:
    """Yields each way to cut the class's range between its probes."""
    low, high = calls.region.ranges.get(calls.axis, (0, None))
    starts = [max(less + 1, math.isqrt(less * more)) for less, more in itertools.pairwise(sorted(set(positions)))]
    for count in range(len(starts) + 1 if calls.is_recorded else 1):
        for chosen in itertools.combinations(starts, count):
            yield list(zip((low, *chosen), (*(start - 1 for start in chosen), high), strict=True))


def select(
    calls: CallClass,
    positions: Sequence[int],
    times: Sequence[Times],
    incumbents: Collection[KernelConfig | None],
    backwards: Mapping[Case, Backward] | None = None,
) -> list[Selection]:
    """Returns the cheapest selections that cover a class.

    `positions` are its probes' lengths along its axis. `backwards` holds, for a forward, the backward of the same call.
    """
    forward_margin = DECODING_MARGIN if calls.probes[0].is_decoding else HAND_BACK_MARGIN
    margin = forward_margin if calls.direction == "forward" else math.inf
    own_backwards = [*map((backwards or {}).get, calls.probes)]

    def select_within(low: int, high: int | None) -> Selection:
        probes = [i for i, position in enumerate(positions) if low <= position and (high is None or position <= high)]
        is_whole = len(probes) == len(calls.probes)
        region = (
            calls.region if is_whole else replace(calls.region, ranges={**calls.region.ranges, calls.axis: (low, high)})
        )
        return _select(region, probes, times, incumbents, margin, own_backwards)

    options = ([select_within(*span) for span in spans] for spans in _partitions(calls, positions))
    return min(options, key=lambda selections: sum(each.cost for each in selections))


class Result(NamedTuple):
    """Holds a class's search, the times of its final on each probe, and what was selected by them."""

    search: Search
    times: list[Times]
    selections: list[Selection]

    def is_change(self, selection: Selection) -> bool:
        """Says whether a selection differs from the tables in force on any of its probes.

        Tiles that were untuned or only simulated count as changed even if they win: only a rule of the user's lets
        `enable()` use them for every call.
        """
        if any(self.search.untuned[probe] or self.search.simulated[probe] for probe in selection.probes):
            return True
        now = list(zip(self.search.winners_in_force(self.times), self.search.incumbents(), strict=True))
        return any(now[probe] != (selection.winner, selection.config) for probe in selection.probes)

    def rules(self, selection: Selection) -> list[Rule]:
        """Returns a selection's rules. The best config follows a hand-back, which strict and direct calls skip."""
        region, timed = selection.region, {name for case in self.search.calls.probes for name in case.features}
        untimed = [name for name in _NOT_HANDED_BACK_UNTIMED if name not in (*timed, *region.excluded)]
        hand_back = replace(region, excluded=(*region.excluded, *untimed))
        own = replace(region, config=selection.config)
        return [hand_back] * selection.hands_back + [own] * (not selection.is_covered)

    def unless_covered_by(self, later: Sequence[Rule]) -> "Result":
        """Takes the config that the `later` rules would give, unless a rule of the class's own pays."""
        (selection,) = self.selections
        given = {next((rule.config for rule in later if rule.matches(key)), None) for key in self.search.config_keys}
        if len(given) > 1 or (config := given.pop()) is None or config not in self.times[0]:
            return self
        loss = statistics.fmean(math.log(times[config] / times[selection.config]) for times in self.times)
        if loss > _COST_OF_A_RULE:
            return self
        return self._replace(selections=[selection._replace(config=config, is_covered=True)])


def results_of(finals: Mapping[Search, list[Times] | str]) -> dict[Search, Result | str]:
    """Returns the result of each final, or why it has none. The backwards go first, since the forwards need theirs."""
    backwards: dict[Case, Backward] = {}

    def result_of(search: Search) -> Result | str:
        if isinstance(times := finals[search], str):
            return times
        selections = select(search.calls, search.positions, times, search.incumbents(), backwards)
        for probe, config in ((probe, each.config) for each in selections for probe in each.probes):
            if search.calls.direction == "backward" and None in times[probe]:
                forward = replace(search.calls.probes[probe], direction="forward")
                backwards.setdefault(forward, Backward(times[probe][config], times[probe][None]))
        return Result(search, times, selections)

    found = {search: result_of(search) for search in sorted(finals, key=lambda s: s.calls.direction != "backward")}
    return {search: found[search] for search in finals}


def in_order(found: Mapping[Search, Result | str]) -> tuple[list[Result], list[Rule]]:
    """Returns the results of overlapping classes, and their rules.

    A class without a result keeps the rules in force, by copies that stand before the wider ones.
    """
    results: list[Result] = []
    rules: list[Rule] = []
    for search, result in reversed(list(found.items())):
        if isinstance(result, Result):
            results.insert(0, result := result.unless_covered_by(rules))
            rules[:0] = result.rules(result.selections[0])
        elif any(rule.matches(key) for rule in rules for key in search.config_keys):
            rules[:0] = filter(None, (within(rule, search.calls.region) for rule in search.rules_in_force))
    return results, rules
