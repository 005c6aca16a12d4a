"""The portable configs that `gemsattn tune` tries."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...runtime.device import Device
from ..search import SIDES, STAGES, Choices, Problem, shared_choices, single_steps, tile_steps
from .config import PortableConfig

_WARPS = (1, 2, 4, 8, 16)
_AMD: Choices = {"waves_per_eu": (None, 1, 2, 3, 4), "matrix_instr_nonkdim": (16, None, 32), "kpack": (None, 2)}


def starts(problem: Problem) -> list[PortableConfig]:
    if problem.is_decoding:
        few = PortableConfig(16, 64, 3, split_below=2, pack_heads=not problem.has("dropout"))
        configs = [few, replace(few, block_m=64), replace(few, block_n=32, stages=2)]
    else:
        # Splitting costs a forward a launch, so the search has to find out whether it pays.
        square = PortableConfig(64, 64, 2, section_waves=2, split_below=2 * (problem.direction != "forward"))
        if problem.direction == "backward":
            large = replace(square, block_m=32, block_n=128, dq_block_m=128, dq_block_n=32, warps=8)
        else:
            large = replace(square, block_m=128, warps=8)
        configs = [square, large, replace(square, block_m=32, block_n=32, stages=1)]
    if problem.dtype == "float32":
        return [replace(config, precision="bf16x6", stages=max(1, config.stages - 1)) for config in configs]
    return configs


def _choices(problem: Problem, device: Device) -> Choices:
    is_forward = problem.direction == "forward"
    groups: list[tuple[bool, Choices]] = [
        (True, {"block_n": SIDES, "block_m": SIDES, "warps": _WARPS, "stages": STAGES}),
        (problem.direction == "backward", {"dq_block_m": SIDES, "dq_block_n": SIDES, "dq_stages": STAGES}),
        (problem.dtype == "float32", {"precision": ("ieee", "bf16x6")}),
        (is_forward and problem.value_dim > 128, {"value_slices": (1, 2, 4)}),
        (is_forward and problem.queries <= 64 and problem.has("grouped"), {"pack_heads": (False, True)}),
        (True, shared_choices(problem, splits_forward=True)),
        (problem.is_decoding, {"split_keys": (128, 256, 512, 1024)}),
        (device.vendor == "amd", _AMD),
    ]
    return {name: values for matters, group in groups if matters for name, values in group.items()}


def _replace_in_backward(config: PortableConfig, **changes: Any) -> PortableConfig:
    """Changes settings while the dq pass keeps its own. One that equals its twin is unset, for a single spelling."""
    own = {name: getattr(config, f"dq_{name}") or getattr(config, name) for name in ("block_m", "block_n", "stages")}
    config = replace(config, **{**{f"dq_{name}": value for name, value in own.items()}, **changes})
    same: dict[str, Any] = {f"dq_{n}": None for n in own if getattr(config, f"dq_{n}") == getattr(config, n)}
    return replace(config, **same)


def neighbours(config: PortableConfig, problem: Problem, device: Device) -> Iterator[PortableConfig]:
    step, side = (_replace_in_backward, "block_n") if problem.direction == "backward" else (replace, "block_m")
    yield from (step(config, **change) for change in single_steps(config, _choices(problem, device)))
    yield from (step(config, **change) for change in tile_steps(config, side, _WARPS))
