"""The rules of a table, each of which gives a config to the calls that it matches. docs/tuning.md gives the format."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.spec import Spec
from .config import Bounds, CallSet, KernelConfig, Refusal
from .key import ConfigKey

FORMAT = 1
HAND_BACK = "pytorch"
PASSES = ("forward", "backward", "bias_gradient")  # of a rule that names none; the tuner and workloads know these
ALL_PASSES = (*PASSES, "tangent")  # a rule must name the last: tiles that were chosen for the others may not suit it
DTYPES = ("float16", "bfloat16", "float32", "float8")
RANGES = ("head_dim", "queries", "keys", "tiles_per_sm", "group_rows", "band", "fill", "value_dim")


@dataclass(frozen=True)
class Rule:
    origin: str
    config: KernelConfig | None  # None hands the call back to PyTorch
    directions: Collection[str] = PASSES
    dtypes: Collection[str] = DTYPES
    required: Collection[str] = ()
    excluded: Collection[str] = ()
    ranges: Mapping[str, tuple[int, int | None]] = dataclasses.field(default_factory=dict)

    def bounds(self, name: str) -> Bounds:
        least, most = self.ranges.get(name, (0, None))
        return Bounds(least, math.inf if most is None else most)

    def calls(self, direction: str) -> CallSet:
        return CallSet(direction, self.dtypes, self.required, self.bounds("head_dim"), self.bounds("value_dim"))

    def applies_to(self, spec: Spec) -> bool:
        """Says whether the rule matches this kind of pass at some sizes."""
        dims, value_dims = self.bounds("head_dim"), self.bounds("value_dim")
        return (
            spec.direction in self.directions
            and spec.dtype in self.dtypes
            and all(feature in spec.features for feature in self.required)
            and not any(feature in spec.features for feature in self.excluded)
            and dims.least <= spec.head_dim <= dims.most
            and value_dims.least <= spec.value_dim <= value_dims.most
        )

    @functools.cached_property
    def _size_bounds(self) -> list[tuple[int, int, float]]:
        """Lists the index in a `ConfigKey` and the bounds of each size that the rule limits. `getattr` is slower."""
        return [(place, *self.bounds(name)) for place, name in enumerate(ConfigKey._fields) if name in self.ranges]

    @property
    def covers_all_sizes(self) -> bool:
        return not self._size_bounds

    def covers_sizes(self, config_key: ConfigKey) -> bool:
        sizes: Any = config_key
        for place, least, most in self._size_bounds:  # noqa: SIM110  `all` takes three times as long
            if not least <= sizes[place] <= most:
                return False
        return True

    def matches(self, config_key: ConfigKey) -> bool:
        return self.applies_to(config_key.spec) and self.covers_sizes(config_key)


class Table(NamedTuple):
    name: str
    measured_on: str | None
    rules: tuple[Rule, ...]

    @property
    def is_simulated(self) -> bool:
        return " simulated " in (self.measured_on or "")

    @property
    def is_measured(self) -> bool:
        return bool(self.measured_on) and not self.is_simulated


def _contradictions(rule: Rule) -> Iterator[Refusal]:
    if not rule.directions:
        yield Refusal("pass", "pass is an empty list")
    if not rule.dtypes:
        yield Refusal("dtype", "dtype is an empty list")
    for feature in rule.required:
        if feature in rule.excluded:
            yield Refusal("without", f"{feature} is in both with and without")
    if rule.bounds("value_dim").least > rule.bounds("head_dim").most:
        yield Refusal("value_dim", "value_dim lies above head_dim, which is the larger of the two dims")
    if "paged" in rule.required and "cache" in rule.excluded:
        yield Refusal("without", "every paged call has a cache")
    if "deterministic" in rule.required and "backward" not in rule.directions:
        yield Refusal("with", "only a backward is deterministic")


def find_refusal(rule: Rule) -> Refusal | None:
    """Says why a rule can serve no call on any device, or returns `None` if it may serve one of its passes."""
    if contradiction := next(_contradictions(rule), None):
        return contradiction._replace(reason=f"the rule can never match: {contradiction.reason}")
    if rule.config is None:
        return None
    firsts = [next(rule.config.refusals(rule.calls(direction)), None) for direction in rule.directions]
    refusals = [refusal for refusal in firsts if refusal is not None]
    if len(refusals) < len(firsts):
        return None
    reasons = dict.fromkeys(refusal.reason for refusal in refusals)
    return Refusal(refusals[0].key, f"no kernel can follow the rule: {'; '.join(reasons)}")
