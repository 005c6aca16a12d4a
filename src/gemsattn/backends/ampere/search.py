"""The Ampere configs that `gemsattn tune` tries."""

from collections.abc import Iterator
from dataclasses import replace

from ...runtime.device import Device
from ..search import SIDES, Choices, Problem, shared_choices, single_steps, tile_steps
from .config import MAX_HEAD_DIM, AmpereConfig

_WARPS = (2, 4, 8)


def starts(problem: Problem) -> list[AmpereConfig]:
    """Returns configs whose accumulators take half of the registers. The last fits 99 KB of shared memory."""
    if problem.direction == "bias_gradient" or problem.is_decoding or problem.head_dim > MAX_HEAD_DIM:
        return []
    octave = (problem.head_dim > 64) + (problem.head_dim > 128)
    if problem.direction == "forward":
        tiles = [[(128, 64, 4)], [(128, 64, 4), (128, 64, 8)], [(128, 64, 8), (64, 64, 4)]][octave]
        return [AmpereConfig(queries, keys, 1, warps, section_waves=2) for queries, keys, warps in tiles]
    shapes = [[(32, 128, 4, 1)], [(64, 128, 8, 2), (64, 64, 4, 2)], [(64, 64, 8, 4), (32, 32, 4, 2)]][octave]
    return [
        AmpereConfig(queries, keys, 1, warps, section_waves=2, split_below=2, column_warps=column_warps)
        for queries, keys, warps, column_warps in shapes
    ]


def neighbours(config: AmpereConfig, problem: Problem, device: Device) -> Iterator[AmpereConfig]:
    side, other = ("block_m", "block_n") if problem.direction == "forward" else ("block_n", "block_m")
    choices: Choices = {
        other: SIDES,
        **({} if problem.direction == "forward" else {"column_warps": (1, 2, 4)}),
        side: SIDES,
        "warps": _WARPS,
        **shared_choices(problem, splits_forward=False),
    }
    yield from (replace(config, **change) for change in single_steps(config, choices))
    yield from (replace(config, **change) for change in tile_steps(config, side, _WARPS))
