"""A deterministic backward is right, and repeats its bits."""

import pytest
import torch

import gemsattn
from gemsattn.core.params import Masking
from gemsattn.core.reference import faults
from gemsattn.ops.attend import attend
from tests.backends.checks import both_passes, random_dout, with_dropout
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    TOP_LEFT,
    assert_counts,
    describe_call,
    in_form,
    make_qkv,
    needs_hopper,
    randn,
    size,
    with_rules,
    without_ampere,
)
from tests.sequences import make_call
from tests.watching import around_launches

RUNS = size(2, 5)
BANDS = {"full": FULL, "causal": CAUSAL, "top-left": TOP_LEFT, "window": Masking(size(30, 300), 70)}
# A tile that waits for ever blocks in the driver and keeps the GPU, so the timeout ends the whole process.
pytestmark = pytest.mark.timeout(180, method="thread")


@pytest.fixture(autouse=True)
def no_unordered_adds():
    """Equal bits prove little: the emulator runs one program at a time, and a GPU may repeat its order by chance."""

    def checked(launch, run):
        assert launch.kernel.fn.__name__ != "hopper_backward" or launch.constants[-1].chained
        run()

    with around_launches(checked):
        yield


def check_repeats(backend, params):
    dout = random_dout(params)
    (outputs, first, _), *later = (both_passes(params, dout, deterministic=True) for _ in range(RUNS))
    assert gemsattn.stats().kernels[f"{backend} backward"] == RUNS
    assert faults([outputs.out, *first], params, dout) == []
    assert all(torch.equal(a, b) for _, again, _ in later for a, b in zip(first, again, strict=True))


def dense_call(len_q, len_k, dim, masking=FULL, mask=None):
    """On a GPU, with more tiles than multiprocessors."""
    qkv = make_qkv(len_q, len_k, heads=size(2, 18), key_heads=size(1, 6), dim=dim, grad=False)
    return describe_call(qkv, masking, mask=mask)


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("lengths", size([(70, 270)], [(1500, 1500), (333, 1700), (1700, 600)]))
@pytest.mark.parametrize("dim", size([64], [64, 128]))
@without_ampere
def test_bands(backend, dim, lengths, band):
    check_repeats(backend, dense_call(*lengths, dim, BANDS[band]))


@pytest.mark.memcheck
@pytest.mark.parametrize("dim", [32, 40, 80, 128, 256])
@without_ampere
def test_head_dims(backend, dim):
    check_repeats(backend, dense_call(size(70, 700), size(140, 801), dim, CAUSAL))


@pytest.mark.memcheck
@pytest.mark.parametrize("masking", [FULL, CAUSAL])
@without_ampere
def test_tiles_that_pass_over_blocks(backend, masking):
    """Some see nothing at all, and some reach further down than the one before them."""
    blocks, length = size(3, 12), size(260, 1500)
    coarse = randn(size(1, 2), 1, 2 * blocks, blocks) > 0
    coarse[..., 1], coarse[..., 0, 0], coarse[..., 0, 2] = False, False, True
    visible = coarse.repeat_interleave(64, 2).repeat_interleave(128, 3)[..., :length, :length]
    check_repeats(backend, dense_call(length, length, 64, masking, visible & (randn(length, length) > -2)))


@without_ampere
def test_dropout(backend):
    check_repeats(backend, with_dropout(dense_call(size(70, 700), size(140, 801), 64, CAUSAL)))


@without_ampere
def test_packed_sequences(backend):
    lengths = size((70, 9), (1500, 9, 700))
    check_repeats(backend, make_call(lengths, lengths, masking=CAUSAL, heads=size(2, 8), dim=128))


def test_packed_sequences_under_the_shipped_tables():
    lengths = size((40, 9), (1500, 9, 700))
    check_repeats("portable", make_call(lengths, lengths, masking=CAUSAL, heads=size(2, 8), dim=64))


@needs_hopper
@pytest.mark.parametrize("section_waves", [0, 100])
@pytest.mark.parametrize("split_below", [0, 1000])
def test_any_order_of_tiles_with_a_bias(section_waves, split_below):
    lengths = size((70, 270), (900, 1100))
    bias = in_form("bias", torch.ones(1, 1, *lengths, dtype=torch.bool, device=DEVICE).tril(100))
    use = f"family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: {section_waves}"
    with with_rules(f"{{when: {{pass: backward}}, use: {{{use}, split_below: {split_below}}}}}"):
        check_repeats("hopper", dense_call(*lengths, 64, mask=bias))


@needs_hopper
@pytest.mark.parametrize("dim", [64, 96])
def test_two_passes_on_narrow_heads(dim):
    with with_rules("{when: {pass: backward}, use: {family: hopper, block_m: 64, block_n: 64, stages: 1}}"):
        check_repeats("hopper", dense_call(size(140, 700), size(140, 801), dim, CAUSAL))


@pytest.mark.parametrize("switch", ["argument", "global"])
@without_ampere
def test_either_switch_asks_for_it(backend, switch):
    qkv = make_qkv(size(70, 3000), heads=size(2, 8), key_heads=size(1, 2))
    dout = randn(*qkv[0].shape)
    out = attend(describe_call(qkv, CAUSAL), deterministic=switch == "argument").out
    gemsattn.reset_stats()
    torch.use_deterministic_algorithms(switch == "global")
    try:
        first, *later = (torch.autograd.grad(out, qkv, dout, retain_graph=True) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for again in later for a, b in zip(first, again, strict=True))
    assert_counts(backend, backward=3)
