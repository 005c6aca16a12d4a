"""What the backends' search spaces share: the description of the calls being tuned, and steps along a setting."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..runtime.tables.config import KernelConfig

Choices = Mapping[str, Sequence[Any]]  # for each setting, its values in rising order

SIDES = (16, 32, 64, 128, 256)
STAGES = (1, 2, 3, 4)
_SECTION_WAVES = (0, 1, 2, 4, 8, 16)
_SPLIT_BELOW = (0, 1, 2, 3, 4, 8)


class Problem(NamedTuple):
    """Describes the class of calls that one search is for."""

    direction: str
    dtype: str
    features: frozenset[str]  # that any of the timed calls has
    head_dim: int  # the largest, of keys or values
    value_dim: int
    queries: int
    is_decoding: bool
    is_small: bool  # a timed call has fewer tiles than the GPU has multiprocessors
    is_short: bool  # the keys are so few that finding a mask's empty blocks may not pay

    def has(self, *features: str) -> bool:
        return not self.features.isdisjoint(features)


def shared_choices(problem: Problem, splits_forward: bool) -> Choices:
    """Returns the values of the settings that mean the same in every backend, where they matter to the problem."""
    is_forward, choices = problem.direction == "forward", dict[str, Sequence[Any]]()
    may_split = {"forward": problem.is_decoding, "backward": problem.has("grouped")}.get(problem.direction, True)
    if (may_split or problem.is_small) and (splits_forward or not is_forward):
        choices["split_below"] = _SPLIT_BELOW
    if not problem.is_decoding:
        choices["section_waves"] = _SECTION_WAVES
    if problem.direction != "bias_gradient" and problem.is_short and problem.has("mask", "bias"):
        choices["survey"] = (False, True)
    return choices


def _adjacent(value: Any, choices: Sequence[Any]) -> list[Any]:
    """Returns the next value up and the next down, also for a value from a table that is not among the choices."""
    if value not in choices:
        if not all(isinstance(choice, int) for choice in choices):
            return list(choices)
        choices = sorted([*choices, value])
    at = choices.index(value)
    return [*choices[at + 1 : at + 2], *choices[max(at - 1, 0) : at]]


def single_steps(config: KernelConfig, choices: Choices) -> Iterator[dict[str, Any]]:
    """Yields each change of one setting to an adjacent value. A `dq_` setting that is unset starts from its twin."""
    for name, values in choices.items():
        current = getattr(config, name) or getattr(config, name.removeprefix("dq_"))
        yield from ({name: value} for value in _adjacent(current, values))


def tile_steps(config: KernelConfig, side: str, warps: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Yields the changes that double or halve a tile's side and its warps. Alone, a larger tile would spill."""
    for factor in (2, 0.5):
        change = {side: int(getattr(config, side) * factor), "warps": int(config.warps * factor)}
        if change[side] in SIDES and change["warps"] in warps:
            yield change
