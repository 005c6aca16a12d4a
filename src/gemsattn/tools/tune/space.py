"""Where a search starts, and the steps that it may take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...runtime.device import Device
from ...runtime.tables.schema import Tiles
from .classes import CallClass

Ladders = Mapping[str, Sequence[Any]]

_SIDES = (16, 32, 64, 128, 256)
_STAGES = (1, 2, 3, 4)
_HOPPER_STAGES = (2, 3, 4, 8, 16)  # small blocks of keys need many in flight
_WARPS = (1, 2, 4, 8, 16)
_SECTIONS = (0, 1, 2, 4, 8, 16)
_SPLITS = (0, 1, 2, 3, 4, 8)
_SHORT = 2048  # keys; on more, the blocks that a mask may hide are worth finding
_AMD: Ladders = {"waves_per_eu": (None, 1, 2, 3, 4), "matrix_instr_nonkdim": (16, None, 32), "kpack": (None, 2)}


def _has(calls: CallClass, *features: str) -> bool:
    return any(feature in case.features for case in calls.probes for feature in features)


def _hopper_starts(calls: CallClass) -> list[Tiles]:
    """Each next one needs less shared memory, or is for calls that the others refuse."""
    first, has_mask = calls.probes[0], _has(calls, "mask", "bias")
    dim = max(max(case.head_dim, case.value_dim) for case in calls.probes)
    sections = 4 if _has(calls, "deterministic") else 2 * _has(calls, "causal", "mask", "bias")
    square = Tiles("hopper", 128, 128, 2, section_waves=sections, mask_stages=1 if has_mask else 2)
    if calls.direction != "forward":
        one_pass = replace(square, block_m=64, split_below=2)
        if has_mask:
            return [one_pass, replace(one_pass, stages=1)]
        return [one_pass, *[replace(one_pass, block_n=64)] * (dim > 128 or _has(calls, "deterministic"))]
    if dim > 256:
        return [replace(square, block_n=32, value_slices=2 if first.value_dim > 256 else 1)]
    if has_mask:
        return [square, replace(square, out_buffers=False), replace(square, block_n=64)]
    return [square, replace(square, block_m=192 if dim <= 128 else 128, block_n=64)]


def _portable_starts(calls: CallClass) -> list[Tiles]:
    first = calls.probes[0]
    if first.is_decoding:
        few = Tiles("portable", 16, 64, 3, split_below=2, pack_heads=not _has(calls, "dropout"))
        starts = [few, replace(few, block_m=64), replace(few, block_n=32, stages=2)]
    else:
        # A forward that cannot fill the device finds splitting by itself: it costs a launch.
        square = Tiles("portable", 64, 64, 2, section_waves=2, split_below=2 * (calls.direction != "forward"))
        if calls.direction == "backward":
            large = replace(square, block_m=32, block_n=128, dq_block_m=128, dq_block_n=32, warps=8)
        else:
            large = replace(square, block_m=128, warps=8)
        starts = [square, large, replace(square, block_m=32, block_n=32, stages=1)]
    if first.dtype == "float32":
        return [replace(tiles, precision="bf16x6", stages=max(1, tiles.stages - 1)) for tiles in starts]
    return starts


def starts(calls: CallClass, families: Sequence[str]) -> list[Tiles]:
    has_hopper = "hopper" in families and calls.direction != "bias_gradient" and not calls.probes[0].is_decoding
    return [*(_hopper_starts(calls) if has_hopper else ()), *_portable_starts(calls)]


def _ladders(calls: CallClass, family: str, device: Device) -> Ladders:
    """The values of each setting that matters to this class, the weightiest setting first."""
    first, direction = calls.probes[0], calls.direction
    is_forward, is_hopper = direction == "forward", family == "hopper"
    is_small = any(case.query(device).tiles_per_sm == 0 for case in calls.probes)
    is_short = calls.region.bounds("keys").most <= _SHORT
    may_split = {"forward": first.is_decoding, "backward": _has(calls, "grouped")}.get(direction, True) or is_small
    may_store = max(first.head_dim, first.value_dim) <= 128 and not _has(calls, "window", "packed")
    may_store = may_store and (is_short or not _has(calls, "mask", "bias"))
    ladders: list[tuple[bool, Ladders]] = [
        (is_hopper and is_forward, {"block_m": (128, 192), "block_n": _SIDES}),
        (not is_hopper, {"block_n": _SIDES, "block_m": _SIDES, "warps": _WARPS}),
        (True, {"stages": _HOPPER_STAGES if is_hopper and is_forward else _STAGES}),
        (not is_hopper and direction == "backward", {"dq_block_m": _SIDES, "dq_block_n": _SIDES, "dq_stages": _STAGES}),
        (not is_hopper and first.dtype == "float32", {"precision": ("ieee", "bf16x6")}),
        (not is_hopper and is_forward and first.value_dim > 128, {"value_slices": (1, 2, 4)}),
        (
            not is_hopper and is_forward and first.queries <= 64 and _has(calls, "grouped"),
            {"pack_heads": (False, True)},
        ),
        (may_split and not (is_hopper and is_forward), {"split_below": _SPLITS}),
        (first.is_decoding and not is_hopper, {"split_keys": (128, 256, 512, 1024)}),
        (not first.is_decoding, {"section_waves": _SECTIONS}),
        (is_hopper and _has(calls, "mask", "bias"), {"mask_stages": (1, 2)}),
        (is_hopper and is_forward, {"out_buffers": (False, True)}),
        (direction != "bias_gradient" and is_short and _has(calls, "mask", "bias"), {"survey": (False, True)}),
        (is_hopper and not is_forward and may_store, {"first_stores": (False, True)}),
        (device.vendor == "amd", _AMD),
    ]
    return {name: values for matters, some in ladders if matters for name, values in some.items()}


def _adjacent(value: Any, ladder: Sequence[Any]) -> list[Any]:
    """The rung above and the one below, also for a value from a table that lies between rungs."""
    if value not in ladder:
        if not all(isinstance(rung, int) for rung in ladder):
            return list(ladder)
        ladder = sorted([*ladder, value])
    at = ladder.index(value)
    return [*ladder[at + 1 : at + 2], *ladder[max(at - 1, 0) : at]]


def _stepped(tiles: Tiles, **changes: Any) -> Tiles:
    """The dq pass keeps its tiles, and a setting that equals its default is left out: one binary, one spelling."""
    own = {name: getattr(tiles, f"dq_{name}") or getattr(tiles, name) for name in ("block_m", "block_n", "stages")}
    tiles = replace(tiles, **{**{f"dq_{name}": value for name, value in own.items()}, **changes})
    same: dict[str, Any] = {f"dq_{n}": None for n in own if getattr(tiles, f"dq_{n}") == getattr(tiles, n)}
    return replace(tiles, **same)


def neighbours(tiles: Tiles, calls: CallClass, device: Device) -> Iterator[Tiles]:
    ladders = _ladders(calls, tiles.family, device)
    step = _stepped if "dq_stages" in ladders else replace
    for name, ladder in ladders.items():
        now = getattr(tiles, name) or getattr(tiles, name.removeprefix("dq_"))
        yield from (step(tiles, **{name: value}) for value in _adjacent(now, ladder))
    if "warps" in ladders:
        # A tile that grows alone spills its accumulator, which more warps would hold.
        side = "block_n" if calls.direction == "backward" else "block_m"
        for factor in (2, 0.5):
            length, warps = int(getattr(tiles, side) * factor), int(tiles.warps * factor)
            if length in _SIDES and warps in _WARPS:
                yield step(tiles, **{side: length, "warps": warps})
