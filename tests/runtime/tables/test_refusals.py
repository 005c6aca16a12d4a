"""The reader refuses a rule for a family just where that family would take no call."""

import itertools

import pytest

from gemsattn.backends.hopper import launch as hopper
from gemsattn.backends.portable import launch as portable
from gemsattn.core.spec import Spec
from gemsattn.runtime.tables.dead_rules import find_obstacle
from gemsattn.runtime.tables.schema import DTYPES, PASSES, Rule, Tiles
from tests.helpers import describe_call, make_qkv
from tests.sequences import make_call

FEATURE_SETS = [(), ("mask",), ("dropout",), ("split",), ("cache",), ("cache", "paged"), ("deterministic",)]
FEATURE_SETS += [("deterministic", "packed")]
SETTINGS = [{}, {"dq_block_m": 256}, {"pack_heads": True}, {"out_buffers": False}, {"value_slices": 2}]


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("name", "family"), [("portable", portable), ("hopper", hopper)], ids=["portable", "hopper"])
def test_the_reader_agrees_with_the_family(name, family, direction):
    shapes = itertools.product((64, 128, 192, 256), (16, 32, 64, 128, 256, 512), (1, 2), SETTINGS)
    every_tiles = [Tiles(name, *shape, **settings) for *shape, settings in shapes]
    for dtype, features, dim in itertools.product(DTYPES, FEATURE_SETS, (128, 256, 512)):
        if "deterministic" in features and direction != "backward":
            continue
        params = make_call([3], [3], dim=dim) if "packed" in features else describe_call(make_qkv(dim=dim))
        implied = ("float8_keys",) if dtype == "float8" else ()
        spec = Spec(direction, dtype, features + implied, dim, dim)
        ranges = dict.fromkeys(("head_dim", "value_dim"), (dim, dim))
        for tiles in every_tiles:
            rule = Rule("", tiles, (direction,), (dtype,), features, ranges=ranges)
            assert (find_obstacle(rule) is None) == family.accepts(params, spec, tiles), rule


def test_the_values_dim_bounds_the_head_dim():
    rule = Rule("", Tiles("hopper", 64, 64, 2), ("backward",), ranges={"value_dim": (257, None)})
    assert find_obstacle(rule).key == "value_dim"


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "features", "key"),
    [
        ((1, 128), (256, 512), (), "value_dim"),
        ((1, 128), (128, 512), (), None),
        ((65, 128), (1, 64), (), "value_dim"),
        ((64, 128), (1, 64), (), None),
        ((65, 128), (1, 65), (), None),
        ((128, None), (0, None), (), None),
        ((129, None), (0, None), (), "block_n"),
        ((1, 128), (1, 128), ("packed", "bias"), "with"),
        ((1, 128), (1, 128), ("packed", "mask"), None),
    ],
)
def test_one_call_within_the_ranges_is_enough(head_dim, value_dim, features, key):
    ranges = {"head_dim": head_dim, "value_dim": value_dim}
    obstacle = find_obstacle(Rule("", Tiles("hopper", 64, 128, 2), ("backward",), DTYPES, features, ranges=ranges))
    assert (obstacle and obstacle.key) == key


def test_one_pass_that_can_be_served_is_enough():
    assert find_obstacle(Rule("", Tiles("hopper", 64, 128, 1))) is None
    assert find_obstacle(Rule("", Tiles("portable", 256, 64, 1))) is None


def test_the_reason_for_each_pass_is_given():
    reason = find_obstacle(Rule("", Tiles("hopper", 16, 16, 2))).reason
    assert all(part in reason for part in ("Hopper forward", "Hopper backward", "bias gradient"))
