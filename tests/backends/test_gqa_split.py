"""The ways in which a backward's programs share a gradient's sum. Fresh memory holds NaN in all these tests."""

import inspect

import pytest
import torch

import gemsattn
from gemsattn.backends.helpers import gradient_splits
from gemsattn.backends.hopper.config import HopperConfig
from gemsattn.core.params import Masking
from gemsattn.core.reference import faults
from gemsattn.runtime.device import Device
from tests.backends.checks import both_passes, random_dout, with_dropout
from tests.helpers import (
    CAUSAL,
    FULL,
    TOP_LEFT,
    describe_call,
    make_qkv,
    needs_ampere,
    needs_hopper,
    randn,
    size,
    with_rules,
)
from tests.sequences import make_call
from tests.watching import launched

ONE_PASS = "family: hopper, block_m: 64, block_n: 128, stages: 2"
BACKWARDS = [
    pytest.param("family: portable, block_m: 32, block_n: 64, stages: 1", id="portable"),
    pytest.param("family: ampere, block_m: 32, block_n: 128, stages: 1", id="ampere", marks=needs_ampere),
    pytest.param(ONE_PASS, id="one pass", marks=needs_hopper),
    pytest.param(f"{ONE_PASS}, first_stores: true", id="first stores", marks=needs_hopper),
    pytest.param("family: hopper, block_m: 64, block_n: 64, stages: 2", id="two passes", marks=needs_hopper),
]
# A tile that waits for ever blocks in the driver and keeps the GPU, so the timeout ends the whole process.
pytestmark = pytest.mark.timeout(180, method="thread")


def check_backward(use, params, deterministic=False):
    """Returns the arguments of each kernel, by their names."""
    dout = random_dout(params)
    with with_rules(f"{{when: {{pass: backward}}, use: {{{use}}}}}"), launched() as launches:
        outputs, grads, _ = both_passes(params, dout, deterministic)
    assert faults([outputs.out, *grads], params, dout) == []
    assert gemsattn.stats().kernels[f"{use.split(',')[0].removeprefix('family: ')} backward"] == 1
    launches = [(launch.kernel.fn, (*launch.args, *launch.constants)) for launch in launches]
    return {kernel.__name__: inspect.signature(kernel).bind(*args).arguments for kernel, args in launches}


def dense_call(len_q, len_k, masking=FULL, dim=64, mask=None):
    """On a GPU, with more tiles than multiprocessors."""
    qkv = make_qkv(len_q, len_k, heads=size(2, 24), key_heads=size(1, 12), dim=dim, grad=False)
    return describe_call(qkv, masking, mask=mask)


@needs_hopper
@pytest.mark.memcheck
@pytest.mark.parametrize("masking", [FULL, TOP_LEFT], ids=["full", "top-left"])
@pytest.mark.parametrize("lengths", size([(200, 130), (70, 270)], [(1700, 900), (333, 1700), (700, 77)]))
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_the_first_tile_stores_all_of_dq(dim, lengths, masking):
    launched = check_backward(f"{ONE_PASS}, first_stores: true, section_waves: 1", dense_call(*lengths, masking, dim))
    assert launched["backward_preprocess"]["dq_accum"] is None


@needs_hopper
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("section_waves", [0, 100])
@pytest.mark.parametrize("dim", size([80], [64, 80]))
def test_the_first_tile_stores_in_any_order_of_tiles(dim, section_waves, deterministic):
    params = dense_call(*size((130, 260), (1100, 1300)), CAUSAL, dim)
    launched = check_backward(f"{ONE_PASS}, first_stores: true, section_waves: {section_waves}", params, deterministic)
    assert launched["backward_preprocess"]["dq_accum"] is None


@needs_hopper
@pytest.mark.parametrize("kind", ["window", "mask", "packed"])
def test_dq_is_zeroed_where_the_first_tile_may_pass_over_queries(kind):
    length = size(200, 900)
    if kind == "packed":
        params = make_call((length, 9), (length, 0), masking=CAUSAL, heads=2, dim=64)
    elif kind == "mask":
        params = dense_call(length, length, mask=(randn(1, 1, length, length) > 0).triu(-10))
    else:
        params = dense_call(length, length, Masking(10, 0))
    assert check_backward(f"{ONE_PASS}, first_stores: true", params)["backward_preprocess"]["dq_accum"] is not None


@needs_hopper
def test_queries_that_see_no_key_are_passed_over():
    """Their NaN would reach dk and dv. The call before is in the same buckets, and its plan does not serve."""
    with with_rules(f"{{when: {{pass: backward}}, use: {{{ONE_PASS}, first_stores: true}}}}"):
        for len_q, blind in ((130, 0), (258, 128)):
            params = dense_call(len_q, 130, CAUSAL)
            dout = random_dout(params)
            spoilt = dout.clone()
            spoilt[:, :, :blind] = torch.nan
            outputs, grads, _ = both_passes(params, spoilt)
            assert faults([outputs.out, *grads], params, dout) == []
    assert gemsattn.stats().kernels["hopper backward"] == 2


@pytest.mark.memcheck
@pytest.mark.parametrize("use", BACKWARDS)
@pytest.mark.parametrize(("splits", "deterministic"), [(2, False), (3, True)])
def test_queries_are_split(use, splits, deterministic, monkeypatch):
    """The last block is short, and the blocks do not divide evenly."""
    monkeypatch.setattr(gradient_splits, "_query_splits", lambda *_: splits)
    deterministic = deterministic and "ampere" not in use  # that backend has no such backward
    params = with_dropout(dense_call(size(260, 1030), size(130, 300)))
    *_, of_keys = (
        args for args in check_backward(f"{use}, split_below: 99", params, deterministic).values() if "call" in args
    )
    assert of_keys["call"].scheduler.heads == splits * params.q.shape[1]


def splits_of(batch, heads, key_heads, len_q, len_k, masking=FULL, mask=None, split_below=2):
    q, k = (torch.empty(batch, *shape, 128, device="meta") for shape in ((heads, len_q), (key_heads, len_k)))
    config = HopperConfig(64, 128, 2, split_below=split_below)
    return gradient_splits.gradient_split_count(
        describe_call([q, k, k], masking, mask=mask), config, Device("", "", "", 132, 0)
    )


@pytest.mark.parametrize(
    ("shape", "splits"),
    [
        ((2, 16, 16, 16384, 64), 4),  # 128 programs
        ((2, 16, 4, 16384, 64), 16),  # the same, with the groups split first
        ((3, 16, 16, 30000, 512), 2),  # three waves of half the length, in place of two
        ((1, 16, 16, 1024, 1024), 1),  # one full wave
        ((2, 20, 20, 1024, 77), 1),  # too short to pay for the sum
        ((1, 1, 1, 100, 100), 1),
        ((1, 1, 1, 2**28, 100), 32),
        ((4, 32, 8, 4096, 4096), 1),
        ((1, 32, 8, 2048, 2048), 4),
    ],
)
def test_splits_fill_whole_waves(shape, splits):
    assert splits_of(*shape) == splits


@pytest.mark.parametrize(
    "reason",
    [{"masking": CAUSAL}, {"masking": Masking(left=9)}, {"mask": torch.ones(1, 1, 1, 64).bool()}, {"split_below": 0}],
)
def test_queries_stay_whole(reason):
    """A tile that does not see them all could get an empty split."""
    assert splits_of(2, 16, 16, 16384, 64, **reason) == 1
