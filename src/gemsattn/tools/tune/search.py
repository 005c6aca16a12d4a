"""The search within one class: from the tiles in force and a few starting points, downhill one step at a time."""

import statistics
from collections.abc import Iterator, Sequence

from ...runtime import tables
from ...runtime.device import Device
from ...runtime.tables.config import KernelConfig
from ...runtime.workers import NOT_TRIED
from . import space
from .classes import CallClass
from .trials import NOISE, SLOW, UNCOMPILED, UNFIT, Outcome, Times

_WORTH_EXPLORING = 1.35  # a family that starts further behind does not catch up
_RUNNERS_UP = 2


class Search:
    def __init__(self, calls: CallClass, device: Device, backends: Sequence[str]) -> None:
        self.calls, self._device = calls, device
        backends = ["portable"] if calls.is_portable else backends
        self.wider: list[Search] = []  # those whose rules would serve the probes if this class had none
        self.queries = [case.config_key(device) for case in calls.probes]
        self.positions: list[int] = [getattr(config_key, calls.axis) for config_key in self.queries]
        in_force = [rule for table in tables.in_force(device).tables for rule in table.rules]
        self.rules_in_force = [rule for rule in in_force if any(map(rule.matches, self.queries))]
        # For each probe, what the tables in force would try. `None` hands back.
        self._tabled = [
            [
                rule.config
                for rule in tables.in_force(device).matching(config_key)
                if not rule.config or rule.config.family in backends
            ]
            for config_key in self.queries
        ]
        self._starts = space.starts(calls, backends, device)
        self._neighbours: dict[KernelConfig, list[KernelConfig]] = {}
        self.outcomes: dict[KernelConfig, Outcome] = {}
        self.pending: set[KernelConfig] = set()

    @property
    def effort(self) -> int:
        return len(self.outcomes) + len(self.pending)

    def _planner_would_take(self, config: KernelConfig) -> bool:
        return self.outcomes.get(config, Outcome()).fault not in (UNFIT, UNCOMPILED)

    def incumbents(self) -> list[KernelConfig | None]:
        """For each probe, the tiles that the tables give it, as far as is known. `None` if there are none."""
        return [next((t for t in tabled if t and self._planner_would_take(t)), None) for tabled in self._tabled]

    def hindrance(self) -> str | None:
        """What kept the incumbents from being tried, through no fault of theirs."""
        outcomes = (self.outcomes[config] for config in self.incumbents() if config in self.outcomes)
        return next((outcome.detail for outcome in outcomes if outcome.fault == NOT_TRIED), None)

    def entrants_in_force(self, times: Sequence[Times]) -> list[KernelConfig | None]:
        """For each probe, what runs it under plain `enable()` with the tables in force. `None` is PyTorch."""
        found = []
        for tabled, timed in zip(self._tabled, times, strict=True):
            may_hand_back = self.calls.direction == "forward" and None in timed
            taken = (config for config in tabled if (self._planner_would_take(config) if config else may_hand_back))
            found.append(next(taken, None))
        return found

    def _timed(self) -> dict[KernelConfig, tuple[float, ...]]:
        return {config: outcome.seconds for config, outcome in self.outcomes.items() if outcome.fault is None}

    def _mean(self, config: KernelConfig) -> float:
        return statistics.geometric_mean(self.outcomes[config].seconds)

    def leaders(self) -> list[KernelConfig]:
        """The best; the best on each probe, if the class may be cut; the best of another family, if that is close."""
        if not (timed := self._timed()):
            return []
        best = _fastest({config: self._mean(config) for config in timed})
        probes = range(len(self.calls.probes) * self.calls.is_recorded)
        on_probes = [_fastest({t: timed[t][i] for t in (best, *timed)}) for i in probes]
        rivals = {t: self._mean(t) for t in timed if t.family != best.family}
        close = [_fastest(rivals)] if rivals and min(rivals.values()) < _WORTH_EXPLORING * self._mean(best) else []
        return list(dict.fromkeys([best, *on_probes, *close]))

    def _wider_tiles(self) -> list[KernelConfig]:
        found = [config for wider in self.wider for config in (*wider.leaders()[:1], *wider.incumbents()) if config]
        return [config for config in found if config.family == "portable" or not self.calls.is_portable]

    def _candidates(self) -> Iterator[KernelConfig]:
        yield from filter(None, self.incumbents())
        yield from self._wider_tiles()
        families_timed = {config.family for config in self._timed()}
        yield from (config for config in self._starts if config.family not in families_timed)
        for leader in self.leaders():
            if leader not in self._neighbours:
                self._neighbours[leader] = list(space.neighbours(leader, self.calls, self._device))
            yield from self._neighbours[leader]
        yield from self._starts

    def next_candidate(self) -> KernelConfig | None:
        return next((t for t in self._candidates() if t not in self.outcomes and t not in self.pending), None)

    def times_to_beat(self, config: KernelConfig) -> tuple[float, ...] | None:
        """Returns the leader's times, or `None` for a candidate that must have a whole trial in any case."""
        leaders = self.leaders()
        return self.outcomes[leaders[0]].seconds if leaders and config not in self.incumbents() else None

    def finalists(self) -> list[KernelConfig]:
        """None until the incumbents have been tried: a rule must not replace what it has not beaten."""
        incumbents, timed = [config for config in self.incumbents() if config], self._timed()
        if any(config not in self.outcomes for config in incumbents):
            return []
        alive = [config for config in incumbents if self.outcomes[config].fault in (None, SLOW)]
        wider = [config for config in self._wider_tiles() if config in timed]
        return list(dict.fromkeys([*alive, *wider, *self.leaders(), *sorted(timed, key=self._mean)[:_RUNNERS_UP]]))


def searches_of(classes: Sequence[CallClass], device: Device, backends: Sequence[str]) -> list[Search]:
    """Returns a search for each class, which also tries the tiles of the next classes that match its probes."""
    searches = [Search(calls, device, backends) for calls in classes]
    for place, search in enumerate(searches, 1):
        nexts = (
            next((s for s in searches[place:] if s.calls.region.matches(config_key)), None)
            for config_key in search.queries
        )
        search.wider = list(dict.fromkeys(filter(None, nexts)))
    return searches


def _fastest(seconds: dict[KernelConfig, float]) -> KernelConfig:
    """The earliest of those that tie, so that noise does not move the search about."""
    least = min(seconds.values())
    return next(config for config, its in seconds.items() if its <= least * NOISE)
