"""Both passes against float64, over lengths, masks, heads, dims and dtypes."""

import dataclasses
import random

import pytest
import torch

import gemsattn
from gemsattn.backends.portable.config import AMD_OPTIONS
from gemsattn.core.params import Masking
from gemsattn.core.reference import attention, faults
from gemsattn.ops.attend import attend
from gemsattn.ops.dry_run import compile_pass
from gemsattn.ops.forward import forward
from gemsattn.runtime import tables
from gemsattn.runtime.device import describe
from gemsattn.runtime.tables.schema import Table
from tests.backends.checks import both_passes, random_dout
from tests.backends.shipped import RULES, call_for
from tests.backends.tangents import check_tangent_rule
from tests.helpers import (
    CAUSAL,
    DEVICE,
    EMULATING,
    FULL,
    HALF,
    ON_GPU,
    ON_HOPPER,
    TESTED_BACKENDS,
    TOP_LEFT,
    assert_counts,
    check_kernels,
    describe_call,
    in_force,
    in_form,
    make_qkv,
    needs_hopper,
    randn,
    size,
    with_rules,
    without_length_limits,
)

MASKINGS = {
    "full": FULL,
    "causal": CAUSAL,
    "top-left": TOP_LEFT,
    "causal-window": Masking(left=size(40, 300), right=0),
    "window": Masking(left=17, right=size(70, 200)),
    "diagonal": Masking(left=0, right=0),
    "left-only": Masking(left=5),
    "right-only": Masking(right=33),
}
LENGTHS = [(1, 1), (1, 2), (2, 1), (1, 131), (131, 1), (128, 128), (130, 197), (197, 65)]
LENGTHS += size([], [(129, 129), (192, 384), (1024, 1024), (1000, 1531), (1531, 333), (2049, 2049)])


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(("len_q", "len_k"), LENGTHS)
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_lengths_and_masks(backend, dim, len_q, len_k, masking):
    check_kernels(backend, make_qkv(len_q, len_k, heads=size(1, 3), dim=dim), MASKINGS[masking])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("dim", "dim_v"), [(8, 8), (40, 40), (64, 32), (64, 64), (96, 128), (128, 128)])
def test_half_precision_dims(backend, dtype, dim, dim_v):
    check_kernels(backend, make_qkv(size(70, 601), dim=dim, dim_v=dim_v, dtype=dtype), CAUSAL)


@pytest.mark.parametrize(
    ("dtype", "dim", "dim_v"),
    [
        *((torch.float32, dim, dim) for dim in (3, 64, 128, 256, 512)),
        *((torch.float32, *dims) for dims in ((64, 32), (32, 16), (32, 64), (128, 32))),
        *((torch.bfloat16, dim, dim) for dim in (1, 33, 160, 256, 300, 512)),
        (torch.float16, 36, 36),
        (torch.float16, 256, 256),
        (torch.bfloat16, 192, 128),
        (torch.bfloat16, 16, 200),
        (torch.float16, 512, 24),
    ],
)
def test_other_dims_and_dtypes(portable, dtype, dim, dim_v):
    """On a GPU the float32 cases would fail by far on TF32."""
    check_kernels(portable, make_qkv(size(40, 601), heads=size(1, 2), dim=dim, dim_v=dim_v, dtype=dtype), CAUSAL)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("dim", "dim_v"), [(64, 32), (32, 16), (32, 64), (128, 32), (128, 64)])
def test_keys_and_values_of_two_widths_in_one_buffer(dim, dim_v, with_bias):
    """See `runtime/wgmma.py`."""
    qkv = make_qkv(size(20, 301), heads=size(1, 2), dim=dim, dim_v=dim_v)
    bias = randn(1, 1, *[qkv[0].shape[2]] * 2).requires_grad_() if with_bias else None
    with with_rules("{use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 1}}"):
        check_kernels("portable", qkv, mask=bias)


@pytest.mark.parametrize("form", ["bool", "bias"])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 128), (torch.float32, 512), (HALF, 256), (HALF, 512)])
def test_the_largest_tiles_fit_with_a_mask_and_dropout(dtype, dim, form):
    qkv = make_qkv(size(20, 301), heads=size(1, 2), dim=dim, dtype=dtype)
    mask = in_form(form, randn(1, 1, *[qkv[0].shape[2]] * 2) > 0, torch.float32).requires_grad_(form == "bias")
    check_kernels("portable", qkv, mask=mask, dropout_p=0.1)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("masking", ["full", "causal", "window"])
@pytest.mark.parametrize(("len_q", "len_k"), [(1, 131), (197, 65), (333, 1001)])
@pytest.mark.parametrize("dim", [64, 128])
def test_ragged_shapes(backend, dim, len_q, len_k, masking):
    check_kernels(backend, make_qkv(len_q, len_k, batch=3, heads=18, key_heads=6, dim=dim), MASKINGS[masking])


@pytest.mark.parametrize("masking", [FULL, CAUSAL])
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 2), (3, 1), (6, 1), *size([], [(32, 8), (46, 23)])])
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_grouped_heads(backend, dim, heads, key_heads, masking):
    qkv = make_qkv(size(70, 700), size(33, 777), batch=size(1, 3), heads=heads, key_heads=key_heads, dim=dim)
    check_kernels(backend, qkv, masking)


@needs_hopper
@pytest.mark.parametrize("len_q", [17, size(300, 1500)], ids=["one step", "many steps"])
@pytest.mark.parametrize(("dim", "stages"), [(64, 1), (64, 2), (64, 3), (128, 1)])
def test_the_hopper_backward_releases_its_query_blocks_in_time(dim, stages, len_q):
    """From three stages on, a narrow head releases each in the next step."""
    qkv = make_qkv(len_q, size(270, 3000), heads=size(2, 12), dim=dim, grad=False)
    use = f"{{family: hopper, block_m: 64, block_n: 128, stages: {stages}}}"
    with with_rules(f"{{when: {{pass: backward}}, use: {use}}}"):
        params = describe_call(qkv)
        dout = random_dout(params)
        outputs, grads, _ = both_passes(params, dout)
    assert faults([outputs.out, *grads], params, dout) == []
    assert gemsattn.stats().kernels == {"portable forward": 1, "hopper backward": 1}


@pytest.mark.parametrize("split_below", [0, 2, 1000])
def test_groups_split_any_way(split_below):
    use = f"{{family: portable, block_m: 32, block_n: 32, stages: 1, split_below: {split_below}, section_waves: 3}}"
    with with_rules(f"{{use: {use}}}"):
        check_kernels("portable", make_qkv(40, 20, batch=1, heads=4, key_heads=1), CAUSAL)


@pytest.mark.parametrize("dim_v", [36, 7])
def test_value_slices(dim_v):
    """A width that they do not divide falls through to the next rule."""
    qkv, mask = make_qkv(20, 40, dim_v=dim_v), randn(1, 1, 20, 40) > 0
    with with_rules(
        "{when: {pass: forward}, use: {family: portable, block_m: 16, block_n: 32, stages: 1, value_slices: 2}}"
    ):
        assert gemsattn.explain(*qkv, mask).forward.tiles.value_slices == 2 - dim_v % 2
        check_kernels("portable", qkv, mask=mask, dropout_p=0.2)


@pytest.mark.parametrize("masking", ["causal", "window"])
def test_log_sum_exp(backend, masking):
    params = describe_call(make_qkv(size(150, 900), size(40, 300), grad=False), MASKINGS[masking])
    lse = forward(params).lse
    assert lse.isposinf().any()
    torch.testing.assert_close(lse, attention(params).lse.float(), atol=1e-4, rtol=1e-5)
    assert_counts(backend, forward=1)


SHIPPED_RULES = [rule for table in tables.shipped(describe(DEVICE)).tables for rule in table.rules if rule.config]
EMULATED_RULES = [rule for rule in RULES.values() if rule.config.family == "hopper" and EMULATING]


def foreign_rules():
    """One for each distinct use of a config in the other GPUs' tables. Only Hopper is known to fit them all."""
    distinct = {}
    for rule in [*SHIPPED_RULES, *RULES.values()] if ON_HOPPER or not ON_GPU else []:
        if rule.config.family in set(TESTED_BACKENDS) - {"hopper"}:
            config = dataclasses.replace(rule.config, **dict.fromkeys(set(AMD_OPTIONS) & set(vars(rule.config))))
            call = rule.directions, rule.dtypes[0], rule.required, rule.ranges.get("head_dim")
            distinct.setdefault((config, call), rule)
    return [rule for rule in distinct.values() if rule not in SHIPPED_RULES]


def rule_id(rule):
    return rule.origin.replace(" ", "-")


def check_rule(rule):
    if "tangent" in rule.directions:
        check_tangent_rule(rule)
        return
    params, others = call_for(rule), tables.shipped(describe(DEVICE)).tables
    with in_force(Table("one", None, (without_length_limits(rule),)), *others):
        deterministic = "deterministic" in rule.required
        plans = [compile_pass(params, direction, deterministic).plan for direction in rule.directions]
        got, dout = [attend(params, deterministic=deterministic).out], None
        if learned := [t for t in (*params.qkv, params.dense_mask) if t is not None and t.requires_grad]:
            dout = random_dout(params)
            got += torch.autograd.grad(got[0], learned, dout)
    assert faults(got, params, dout) == []
    assert all(plan.rule.origin == rule.origin and gemsattn.stats().kernels[plan.name] == 1 for plan in plans)


@pytest.mark.memcheck
@pytest.mark.parametrize("rule", SHIPPED_RULES + EMULATED_RULES, ids=rule_id)
def test_every_shipped_rule(rule):
    check_rule(rule)


@pytest.mark.parametrize("rule", foreign_rules(), ids=rule_id)
def test_the_configs_of_other_gpus(rule):
    check_rule(rule)


@pytest.mark.parametrize("seed", range(size(6, 60)))
def test_random_calls(backend, seed):
    """Most of these have more tiles than programs, so that every program crosses between tiles."""
    draw = random.Random(seed)
    longest = size(90 if backend == "portable" else 400, 1100)
    masking = draw.choice([FULL, CAUSAL, TOP_LEFT, Masking(draw.randrange(longest), draw.randrange(longest))])
    key_heads = draw.randint(1, size(2, 8))
    qkv = make_qkv(
        draw.randint(1, longest),
        draw.randint(1, longest),
        batch=draw.randint(1, size(2, 4)),
        heads=key_heads * draw.randint(1, size(2, 4)),
        key_heads=key_heads,
        dim=draw.choice([64, 128]),
    )
    check_kernels(backend, qkv, masking)
