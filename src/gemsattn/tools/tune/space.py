"""Asks each backend where a search starts, and which steps it may take."""

from collections.abc import Iterator, Sequence

from ...backends import search_space_of
from ...backends.search import Problem
from ...runtime.device import Device
from ...runtime.tables.config import KernelConfig
from .classes import CallClass

_SHORT = 2048  # keys; on more, a mask's empty blocks are worth finding


def _problem(calls: CallClass, device: Device) -> Problem:
    first = calls.probes[0]
    return Problem(
        direction=calls.direction,
        dtype=first.dtype,
        features=frozenset(feature for case in calls.probes for feature in case.features),
        head_dim=max(max(case.head_dim, case.value_dim) for case in calls.probes),
        value_dim=first.value_dim,
        queries=first.queries,
        is_decoding=first.is_decoding,
        is_small=any(case.config_key(device).tiles_per_sm == 0 for case in calls.probes),
        is_short=calls.region.bounds("keys").most <= _SHORT,
    )


def starts(calls: CallClass, backends: Sequence[str], device: Device) -> list[KernelConfig]:
    """Returns every backend's starting points. Those registered last are the most specialised, and come first."""
    problem = _problem(calls, device)
    return [config for name in reversed(backends) for config in search_space_of(name).starts(problem)]


def neighbours(config: KernelConfig, calls: CallClass, device: Device) -> Iterator[KernelConfig]:
    """Yields the configs one step away. A simulation leaves the sections alone, since it has another GPU's L2."""
    steps = search_space_of(config.family).neighbours(config, _problem(calls, device), device)
    return (step for step in steps if not device.is_simulated or step.section_waves == config.section_waves)
