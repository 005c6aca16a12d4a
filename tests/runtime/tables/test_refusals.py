"""A rule that its backend can never follow is refused, with the key to change and the backend's reason."""

from dataclasses import replace

import pytest

from gemsattn.backends.ampere.config import AmpereConfig
from gemsattn.backends.hopper.config import HopperConfig
from gemsattn.backends.portable.config import PortableConfig
from gemsattn.runtime.tables.schema import DTYPES, Rule, find_refusal

FORWARD, BACKWARD = HopperConfig(128, 128, 2), HopperConfig(64, 128, 2)


def rule_for(direction, config, *features, dtypes=DTYPES, **ranges):
    return Rule("", config, (direction,), dtypes, features, ranges=ranges)


def forward(*features, dtypes=DTYPES, head_dim=(0, None), value_dim=(0, None), **settings):
    config = replace(FORWARD, **settings)
    return rule_for("forward", config, *features, dtypes=dtypes, head_dim=head_dim, value_dim=value_dim)


def backward(*features, head_dim=(0, None), **settings):
    return rule_for("backward", replace(BACKWARD, **settings), *features, head_dim=head_dim)


def ampere(direction, *features, dtypes=DTYPES, head_dim=(0, None), **settings):
    config = replace(AmpereConfig(64, 64, 1), **settings)
    return rule_for(direction, config, *features, dtypes=dtypes, head_dim=head_dim, value_dim=head_dim)


@pytest.mark.parametrize(
    ("rule", "key", "reason"),
    [
        (forward(dtypes=("float32",)), "dtype", "take no float32"),
        (forward(head_dim=(65, 128), value_dim=(1, 64)), "value_dim", "a value_dim above 64"),
        (rule_for("bias_gradient", BACKWARD), "family", "the bias gradient is portable only"),
        (rule_for("tangent", BACKWARD), "family", "portable only"),
        (rule_for("tangent", PortableConfig(256, 64, 1)), "block_m", "a tangent's block_m is at most 128"),
        (forward(head_dim=(129, None), block_m=192), "block_m", "beyond head dim 128 the Hopper forward takes a"),
        (forward(head_dim=(129, None), out_buffers=False), "out_buffers", "128 the Hopper forward needs out_buffers"),
        (forward("cache", head_dim=(129, None)), "with", "takes no cache"),
        (forward(block_m=64), "block_m", "a block_m of 128 or 192"),
        (forward(block_n=512), "block_n", "a block_n of at most 256"),
        (forward(block_m=192, block_n=256), "block_n", "128 with a block_m of 192"),
        (forward(value_dim=(257, None)), "value_dim", "at most 256 columns for each"),
        (forward(head_dim=(1, 256), value_slices=2), "value_slices", "slices only values of more than 256"),
        (forward(stages=1), "stages", "at least 2 stages"),
        (forward("split"), "with", "does not split"),
        (forward("mask", block_n=64), "block_n", "with a mask the Hopper forward"),
        (forward("paged", block_m=192), "block_m", "with a cache the Hopper forward"),
        (forward("cache", block_n=16), "block_n", "with a cache the Hopper forward"),
        (forward(dtypes=("float8",), block_n=256), "block_n", "in fp8 the Hopper forward takes a block_n"),
        (forward("float8_keys", out_buffers=False), "out_buffers", "in fp8 the Hopper forward needs out_buffers"),
        (forward("float8_keys", head_dim=(129, None)), "head_dim", "a head_dim of at most 128"),
        (forward("float8_keys", "softcap"), "with", "in fp8 the Hopper forward takes no call with softcap"),
        (backward(block_m=128), "block_m", "takes only a block_m of 64"),
        (backward(block_n=32), "block_n", "a block_n of 64 or 128"),
        (backward("cache"), "with", "takes no call with cache"),
        (backward("mask", block_n=64), "with", "with a block_n of 64 the Hopper backward takes no call with mask"),
        (backward("bias", "packed"), "with", "no packed call with a bias"),
        (backward("deterministic", "packed"), "block_n", "for deterministic packed calls"),
        (backward(head_dim=(257, None), block_n=64), "head_dim", "a head_dim of at most 256"),
        (backward(head_dim=(129, None)), "block_n", "beyond head dim 128 the Hopper backward"),
        (ampere("forward", dtypes=("float32", "float8")), "dtype", "only float16 and bfloat16"),
        (ampere("forward", head_dim=(257, None)), "head_dim", "a head_dim of at most 256"),
        (ampere("forward", "float8_keys"), "with", "no call with float8_keys"),
        (ampere("backward", "deterministic"), "with", "no call with deterministic"),
        (ampere("tangent"), "family", "the tangent is portable only"),
        (ampere("forward", stages=2), "stages", "take 1 stage"),
        (ampere("forward", warps=16), "warps", "at most 8 warps"),
        (ampere("forward", block_m=192), "block_m", "must be a power of two, got 192"),
        (ampere("forward", warps=8), "block_m", "16 queries for each warp"),
        (ampere("forward", head_dim=(256, 256), block_m=128), "warps", "more warps to hold this tile"),
        (ampere("backward", warps=2, column_warps=4), "column_warps", "cannot be more"),
        (ampere("backward", warps=8), "block_n", "16 keys for each warp"),
        (ampere("backward", block_m=16, column_warps=4), "block_m", "8 for each of its column_warps"),
        (ampere("backward", head_dim=(256, 256)), "warps", "more warps to hold this tile"),
        (rule_for("forward", PortableConfig(192, 64, 1)), "block_m", "must be a power of two, got 192"),
        (rule_for("forward", PortableConfig(64, 64, 1, pack_heads=True), "dropout"), "pack_heads", "with dropout"),
        (rule_for("backward", PortableConfig(256, 64, 1)), "block_m", "a backward's block_m is at most"),
        (rule_for("backward", PortableConfig(64, 64, 1, dq_block_m=256)), "dq_block_m", "dq_block_m is at most"),
    ],
)
def test_each_refusal_names_its_key_and_its_reason(rule, key, reason):
    refusal = find_refusal(rule)
    assert refusal.key == key
    assert reason in refusal.reason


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
