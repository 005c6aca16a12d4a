"""Why a rule could serve no call on any device. A family's `accepts` has the last word on each call."""

from collections.abc import Iterator
from typing import NamedTuple

from .schema import Rule, Tiles


class Obstacle(NamedTuple):
    key: str  # in `when` or `use`: the one to change
    reason: str


def _contradictions(rule: Rule) -> Iterator[Obstacle]:
    if not rule.directions:
        yield Obstacle("pass", "pass is an empty list")
    if not rule.dtypes:
        yield Obstacle("dtype", "dtype is an empty list")
    for feature in rule.required:
        if feature in rule.excluded:
            yield Obstacle("without", f"{feature} is in both with and without")
    if _least_head_dim(rule) > rule.bounds("head_dim").most:
        yield Obstacle("value_dim", "value_dim lies above head_dim, which is the larger of the two dims")
    if "paged" in rule.required and "cache" in rule.excluded:
        yield Obstacle("without", "every paged call has a cache")
    if "deterministic" in rule.required and "backward" not in rule.directions:
        yield Obstacle("with", "only a backward is deterministic")


def _portable(rule: Rule, tiles: Tiles, direction: str) -> Iterator[Obstacle]:
    if tiles.block_m.bit_count() != 1:
        yield Obstacle("block_m", f"the portable family's block_m must be a power of two, got {tiles.block_m}")
    if direction == "forward":
        if tiles.pack_heads and "dropout" in rule.required:
            yield Obstacle("pack_heads", "pack_heads does not go with dropout")
        return
    for key, rows in (("block_m", tiles.block_m), ("dq_block_m", tiles.dq_block_m or 0)):
        if rows > 128:
            yield Obstacle(key, f"a backward's {key} is at most 128")


def _dim_key(rule: Rule) -> str:
    """The one that bounds the larger head dim from below."""
    return max(("head_dim", "value_dim"), key=lambda key: rule.bounds(key).least)


def _least_head_dim(rule: Rule) -> int:
    return rule.bounds(_dim_key(rule)).least


def _hopper_forward(rule: Rule, tiles: Tiles) -> Iterator[Obstacle]:
    has_cache = "cache" in rule.required or "paged" in rule.required
    if _least_head_dim(rule) > 128:
        if tiles.block_m != 128:
            yield Obstacle("block_m", "beyond head dim 128 the Hopper forward takes a block_m of 128")
        if not tiles.out_buffers:
            yield Obstacle("out_buffers", "beyond head dim 128 the Hopper forward needs out_buffers")
        if has_cache:
            yield Obstacle("with", "beyond head dim 128 the Hopper forward takes no cache")
    if tiles.block_m not in (128, 192):
        yield Obstacle("block_m", "the Hopper forward takes a block_m of 128 or 192")
    if tiles.block_n > (128 if tiles.block_m == 192 else 256):
        yield Obstacle("block_n", "the Hopper forward takes a block_n of at most 256, or 128 with a block_m of 192")
    if rule.bounds("value_dim").least > 256 * tiles.value_slices:
        yield Obstacle("value_dim", "the Hopper forward takes at most 256 columns for each of its value_slices")
    if tiles.value_slices > 1 and min(rule.bounds("value_dim").most, rule.bounds("head_dim").most) <= 256:
        yield Obstacle("value_slices", "the Hopper forward slices only values of more than 256 columns")
    if tiles.stages < 2:
        yield Obstacle("stages", "the Hopper forward needs at least 2 stages")
    if "split" in rule.required:
        yield Obstacle("with", "the Hopper forward does not split")
    if "mask" in rule.required and tiles.block_n < 128:
        yield Obstacle("block_n", "with a mask the Hopper forward takes a block_n from 128")
    if has_cache and (tiles.block_m != 128 or tiles.block_n < 32):
        key = "block_m" if tiles.block_m != 128 else "block_n"
        yield Obstacle(key, "with a cache the Hopper forward takes a block_m of 128 and a block_n from 32")
    if "float8_keys" in rule.required or tuple(rule.dtypes) == ("float8",):
        if tiles.block_n not in (64, 128):
            yield Obstacle("block_n", "in fp8 the Hopper forward takes a block_n of 64 or 128")
        if not tiles.out_buffers:
            yield Obstacle("out_buffers", "in fp8 the Hopper forward needs out_buffers")
        if _least_head_dim(rule) > 128:
            yield Obstacle(_dim_key(rule), "in fp8 the Hopper forward takes a head_dim of at most 128")
        for feature in rule.required:
            if feature not in ("float8_keys", "causal", "window", "grouped"):
                yield Obstacle("with", f"in fp8 the Hopper forward takes no call with {feature}")


def _hopper_backward(rule: Rule, tiles: Tiles) -> Iterator[Obstacle]:
    if tiles.block_m != 64 or tiles.block_n not in (64, 128):
        key = "block_m" if tiles.block_m != 64 else "block_n"
        yield Obstacle(key, "the Hopper backward takes only a block_m of 64 and a block_n of 64 or 128")
    for feature in ("cache", "paged"):
        if feature in rule.required:
            yield Obstacle("with", f"the Hopper backward takes no call with {feature}")
    for feature in ("mask", "bias"):
        if tiles.block_n == 64 and feature in rule.required:
            yield Obstacle("with", f"with a block_n of 64 the Hopper backward takes no call with {feature}")
    if "bias" in rule.required and "packed" in rule.required:
        yield Obstacle("with", "the Hopper backward takes no packed call with a bias")
    if tiles.block_n == 128 and "deterministic" in rule.required and "packed" in rule.required:
        yield Obstacle("block_n", "for deterministic packed calls the Hopper backward takes a block_n of 64")
    if _least_head_dim(rule) > 256:
        yield Obstacle(_dim_key(rule), "the Hopper backward takes a head_dim of at most 256")
    if tiles.block_n == 128 and _least_head_dim(rule) > 128:
        yield Obstacle("block_n", "beyond head dim 128 the Hopper backward takes a block_n of 64")


def _hopper(rule: Rule, tiles: Tiles, direction: str) -> Iterator[Obstacle]:
    if tuple(rule.dtypes) == ("float32",):
        yield Obstacle("dtype", "the Hopper kernels take no float32")
    if rule.bounds("value_dim").most <= 64 < _least_head_dim(rule) and rule.bounds("head_dim").most <= 128:
        yield Obstacle("value_dim", "at head dims from 65 to 128 the Hopper kernels take a value_dim above 64")
    if direction == "forward":
        yield from _hopper_forward(rule, tiles)
    elif direction == "backward":
        yield from _hopper_backward(rule, tiles)
    else:
        yield Obstacle("family", "the bias gradient is portable only")


def find_obstacle(rule: Rule) -> Obstacle | None:
    """`None` if the rule may serve at least one of its passes."""
    if contradiction := next(_contradictions(rule), None):
        return contradiction._replace(reason=f"the rule can never match: {contradiction.reason}")
    if rule.tiles is None:
        return None
    in_family = _hopper if rule.tiles.family == "hopper" else _portable
    obstacles = []
    for direction in rule.directions:
        if (obstacle := next(in_family(rule, rule.tiles, direction), None)) is None:
            return None
        obstacles.append(obstacle)
    reasons = dict.fromkeys(obstacle.reason for obstacle in obstacles)
    return Obstacle(obstacles[0].key, f"no kernel can follow the rule: {'; '.join(reasons)}")
