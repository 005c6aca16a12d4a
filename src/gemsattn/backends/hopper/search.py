"""The Hopper configs that `gemsattn tune` tries."""

from collections.abc import Iterator
from dataclasses import replace

from ...runtime.device import Device
from ..search import SIDES, STAGES, Choices, Problem, shared_choices, single_steps
from .config import HopperConfig

_FORWARD_STAGES = (2, 3, 4, 8, 16)  # small blocks of keys need many in flight


def starts(problem: Problem) -> list[HopperConfig]:
    """Returns configs of which each next one needs less shared memory, or is for calls that the others refuse."""
    if problem.direction == "bias_gradient":
        return []
    if problem.is_decoding:
        packed = HopperConfig(64, 64, 3, split_below=2 if problem.head_dim <= 128 else 1, pack_heads=True)
        return [packed, replace(packed, stages=2), replace(packed, block_n=32, stages=2)]
    has_mask, dim = problem.has("mask", "bias"), problem.head_dim
    sections = 4 if problem.has("deterministic") else 2 * problem.has("causal", "mask", "bias")
    square = HopperConfig(128, 128, 2, section_waves=sections, mask_stages=1 if has_mask else 2)
    if problem.direction == "backward":
        one_pass = replace(square, block_m=64, split_below=2)
        if has_mask:
            return [one_pass, replace(one_pass, stages=1)]
        return [one_pass, *[replace(one_pass, block_n=64)] * (dim > 128 or problem.has("deterministic"))]
    if dim > 256:
        return [replace(square, block_n=32, value_slices=2 if problem.value_dim > 256 else 1)]
    if has_mask:
        return [square, replace(square, out_buffers=False), replace(square, block_n=64)]
    return [square, replace(square, block_m=192 if dim <= 128 else 128, block_n=64)]


def _choices(problem: Problem) -> Choices:
    is_forward, has_mask = problem.direction == "forward", problem.has("mask", "bias")
    if problem.is_decoding:
        return {"block_n": (32, 64, 128), "stages": STAGES, **shared_choices(problem, splits_forward=True)}
    may_store = problem.head_dim <= 128 and not problem.has("window", "packed") and (problem.is_short or not has_mask)
    groups: list[tuple[bool, Choices]] = [
        (is_forward, {"block_m": (128, 192), "block_n": SIDES}),
        (True, {"stages": _FORWARD_STAGES if is_forward else STAGES}),
        (True, shared_choices(problem, splits_forward=False)),
        (has_mask, {"mask_stages": (1, 2)}),
        (is_forward, {"out_buffers": (False, True)}),
        (not is_forward and may_store, {"first_stores": (False, True)}),
    ]
    return {name: values for matters, group in groups if matters for name, values in group.items()}


def neighbours(config: HopperConfig, problem: Problem, device: Device) -> Iterator[HopperConfig]:
    return (replace(config, **change) for change in single_steps(config, _choices(problem)))
