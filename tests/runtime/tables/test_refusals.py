"""The reader refuses a rule for a family just where that family would take no call."""

import pytest

from gemsattn.backends.hopper.config import HopperConfig
from gemsattn.backends.portable.config import PortableConfig
from gemsattn.runtime.tables.schema import DTYPES, Rule, find_refusal


def test_the_values_dim_bounds_the_head_dim():
    rule = Rule("", HopperConfig(64, 64, 2), ("backward",), ranges={"value_dim": (257, None)})
    assert find_refusal(rule).key == "value_dim"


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
    refusal = find_refusal(Rule("", HopperConfig(64, 128, 2), ("backward",), DTYPES, features, ranges=ranges))
    assert (refusal and refusal.key) == key


def test_one_pass_that_can_be_served_is_enough():
    assert find_refusal(Rule("", HopperConfig(64, 128, 1))) is None
    assert find_refusal(Rule("", PortableConfig(256, 64, 1))) is None


def test_the_reason_for_each_pass_is_given():
    reason = find_refusal(Rule("", HopperConfig(16, 16, 2))).reason
    assert all(part in reason for part in ("Hopper forward", "Hopper backward", "bias gradient"))
