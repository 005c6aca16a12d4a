"""The search within one class: from the configs in force and a few starting points, downhill one step at a time."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from ...core.params import FwdRefs
from ...ops.plan import needs_tuning
from ...runtime import tables
from ...runtime.device import Device
from ...runtime.tables.config import KernelConfig
from ...runtime.tables.key import ConfigKey
from ...runtime.tables.schema import Rule
from ...runtime.workers import NOT_TRIED
from . import space
from .benchmark import NOISE, SLOW, UNCOMPILED, UNFIT, Measurement, Times
from .cases import META, Case, build
from .classes import CallClass

_WORTH_EXPLORING = 1.35  # a backend that starts further behind does not catch up
_RUNNERS_UP = 2
_UNTUNED_RULE = Rule("untuned", None, ("forward",), excluded=("mask", "bias"))  # what `needs_tuning` amounts to


def _is_untuned(case: Case, device: Device) -> bool:
    """Says whether plain `enable()` hands a probe back for want of a measured rule."""
    first = next(tables.in_force(device).matching(case.config_key(device)), None)
    if first is None or case.direction != "forward":
        return False
    return needs_tuning(first, cast(FwdRefs, build(case, META)), device)  # only shapes and dtypes are read


def _is_simulated(config_key: ConfigKey, device: Device) -> bool:
    first = next((rule for rule in tables.in_force(device).matching(config_key) if rule.config), None)
    return first is not None and tables.is_simulated(first, device)


class Search:
    """Proposes candidates for a class and keeps their measurements. The incumbents are the configs in force."""

    def __init__(self, calls: CallClass, device: Device, backends: Sequence[str]) -> None:
        self.calls, self._device = calls, device
        backends = ["portable"] if calls.is_portable else backends
        self.wider: list[Search] = []  # those whose rules would serve the probes if this class had none
        self.config_keys = [case.config_key(device) for case in calls.probes]
        self.positions: list[int] = [getattr(config_key, calls.axis) for config_key in self.config_keys]
        self.untuned = [_is_untuned(case, device) for case in calls.probes]
        in_force = [rule for table in tables.in_force(device).tables for rule in table.rules]
        if any(self.untuned):
            first_guess = next(place for place, rule in enumerate(in_force) if tables.is_guess(rule, device))
            in_force.insert(first_guess, _UNTUNED_RULE)
        self.rules_in_force = [rule for rule in in_force if any(map(rule.matches, self.config_keys))]
        # For each probe, what the tables in force would try. `None` hands back.
        self._configs_in_force = [
            [
                rule.config
                for rule in tables.in_force(device).matching(config_key)
                if not rule.config or rule.config.family in backends
            ]
            for config_key in self.config_keys
        ]
        # For each probe, whether its tiles were timed only in a simulation.
        self.simulated = [_is_simulated(config_key, device) for config_key in self.config_keys]
        self._starts = space.starts(calls, backends, device)
        if device.is_simulated and (first := next(filter(None, self._configs_in_force[0]), None)):
            # The sections in force suit the L2 of the GPU that is simulated, and others would win on Hopper's.
            self._starts = [replace(start, section_waves=first.section_waves) for start in self._starts]
        self._neighbours: dict[KernelConfig, list[KernelConfig]] = {}
        self.measurements: dict[KernelConfig, Measurement] = {}
        self.pending: set[KernelConfig] = set()

    @property
    def effort(self) -> int:
        return len(self.measurements) + len(self.pending)

    def _planner_would_take(self, config: KernelConfig) -> bool:
        return self.measurements.get(config, Measurement()).fault not in (UNFIT, UNCOMPILED)

    def incumbents(self) -> list[KernelConfig | None]:
        """Returns for each probe the config that the tables give it, as far as is known, or `None`."""
        takes = self._planner_would_take
        return [next((each for each in configs if each and takes(each)), None) for configs in self._configs_in_force]

    def why_not_tried(self) -> str | None:
        """Says what kept an incumbent from being tried through no fault of its own, if anything did."""
        measurements = (self.measurements[config] for config in self.incumbents() if config in self.measurements)
        return next((measurement.detail for measurement in measurements if measurement.fault == NOT_TRIED), None)

    def winners_in_force(self, times: Sequence[Times]) -> list[KernelConfig | None]:
        """Returns what runs each probe under plain `enable()` with the tables in force. `None` is PyTorch."""
        found = []
        for configs, timed, is_untuned in zip(self._configs_in_force, times, self.untuned, strict=True):
            may_hand_back = self.calls.direction == "forward" and None in timed
            taken = (config for config in configs if (self._planner_would_take(config) if config else may_hand_back))
            found.append(None if is_untuned and may_hand_back else next(taken, None))
        return found

    def _timed(self) -> dict[KernelConfig, tuple[float, ...]]:
        return {config: each.seconds for config, each in self.measurements.items() if each.fault is None}

    def _mean(self, config: KernelConfig) -> float:
        return statistics.geometric_mean(self.measurements[config].seconds)

    def leaders(self) -> list[KernelConfig]:
        """Returns the candidates whose neighbours are worth trying.

        They are the best; the best on each probe, if the class may be cut; and the best of another backend, if close.
        """
        if not (timed := self._timed()):
            return []
        best = _fastest({config: self._mean(config) for config in timed})
        probes = range(len(self.calls.probes) * self.calls.is_recorded)
        on_probes = [_fastest({config: timed[config][i] for config in (best, *timed)}) for i in probes]
        rivals = {config: self._mean(config) for config in timed if config.family != best.family}
        close = [_fastest(rivals)] if rivals and min(rivals.values()) < _WORTH_EXPLORING * self._mean(best) else []
        return list(dict.fromkeys([best, *on_probes, *close]))

    def _wider_configs(self) -> list[KernelConfig]:
        found = [config for wider in self.wider for config in (*wider.leaders()[:1], *wider.incumbents()) if config]
        return [config for config in found if config.family == "portable" or not self.calls.is_portable]

    def _candidates(self) -> Iterator[KernelConfig]:
        yield from filter(None, self.incumbents())
        yield from self._wider_configs()
        backends_timed = {config.family for config in self._timed()}
        yield from (config for config in self._starts if config.family not in backends_timed)
        for leader in self.leaders():
            if leader not in self._neighbours:
                self._neighbours[leader] = list(space.neighbours(leader, self.calls, self._device))
            yield from self._neighbours[leader]
        yield from self._starts

    def next_candidate(self) -> KernelConfig | None:
        untried = (config for config in self._candidates() if config not in self.measurements)
        return next((config for config in untried if config not in self.pending), None)

    def times_to_beat(self, config: KernelConfig) -> tuple[float, ...] | None:
        """Returns the leader's times, or `None` for a candidate that must be timed in full in any case."""
        leaders = self.leaders()
        return self.measurements[leaders[0]].seconds if leaders and config not in self.incumbents() else None

    def finalists(self) -> list[KernelConfig]:
        """Lists the candidates for the final, once the incumbents have been tried: a new rule must beat them."""
        incumbents, timed = [config for config in self.incumbents() if config], self._timed()
        if any(config not in self.measurements for config in incumbents):
            return []
        alive = [config for config in incumbents if self.measurements[config].fault in (None, SLOW)]
        wider = [config for config in self._wider_configs() if config in timed]
        return list(dict.fromkeys([*alive, *wider, *self.leaders(), *sorted(timed, key=self._mean)[:_RUNNERS_UP]]))


def searches_of(classes: Sequence[CallClass], device: Device, backends: Sequence[str]) -> list[Search]:
    """Returns a search for each class, which also tries the configs of the next classes that match its probes."""
    searches = [Search(calls, device, backends) for calls in classes]
    for place, search in enumerate(searches, 1):
        nexts = (
            next((s for s in searches[place:] if s.calls.region.matches(config_key)), None)
            for config_key in search.config_keys
        )
        search.wider = list(dict.fromkeys(filter(None, nexts)))
    return searches


def _fastest(seconds: dict[KernelConfig, float]) -> KernelConfig:
    """Returns the fastest, or the earliest of those that tie, so that noise does not move the search about."""
    least = min(seconds.values())
    return next(config for config in seconds if seconds[config] <= least * NOISE)
