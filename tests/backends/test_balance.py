"""Decoding divides the keys of a skewed batch by the lengths on the device."""

import pytest
import torch

import gemsattn
from gemsattn.core import reference
from gemsattn.core.params import Masking
from gemsattn.ops.forward import forward
from tests.backends.checks import assert_outputs, check_forward, fences
from tests.helpers import (
    CAUSAL,
    DEVICE,
    ON_HOPPER,
    TESTED_BACKENDS,
    assert_counts,
    describe_call,
    make_qkv,
    randn,
    size,
    with_rules,
)
from tests.sequences import JUNK_PAGE, ints, make_call, make_rows, paged, scored, with_keys

SKEWED = size((5, 420, 0, 33, 150), (5, 9000, 0, 333, 2500, 64, 1, 129))
TILES = {"portable": "block_m: 16, stages: 1", "hopper": "block_m: 64, stages: 2"}


@pytest.fixture(params=[name for name in TILES if name in TESTED_BACKENDS])
def backend(request):
    use = f"family: {request.param}, {TILES[request.param]}, block_n: 32, pack_heads: true, split_keys: 32"
    use += f", split_below: {size(8, 2)}"  # the interpreter has one multiprocessor
    with with_rules(f"{{when: {{pass: forward, queries: [1, 16]}}, use: {{{use}}}}}"):
        yield request.param


def splits_of(params):
    """The number of splits of each sequence, which the forward leaves in its workspace for the join."""
    with fences() as mode:
        forward(params)
    gemsattn.reset_stats()
    (slots,) = (each for each in mode.tensors if each.dtype == torch.int32 and each.shape == (params.batch, 2))
    return slots[:, 1].tolist()


@pytest.mark.memcheck
@pytest.mark.parametrize("keys", ["cached", "paged"])
def test_a_long_sequence_gets_the_splits_that_short_ones_leave(backend, keys):
    params = make_call((2,) * len(SKEWED), SKEWED, keys, CAUSAL, heads=3)
    check_forward(backend, params)
    short, long, *_ = splits_of(params)
    assert short <= 2
    assert long >= size(3, 30)


def test_a_program_takes_several_whole_sequences_of_a_large_even_batch(backend):
    batch = size(15, 527)
    params = make_call((1,) * batch, (70,) * batch, "cached", CAUSAL)
    check_forward(backend, params)
    assert set(splits_of(params)) == {1}


def test_an_even_batch_gives_each_sequence_the_same_splits(backend):
    assert len(set(splits_of(make_call((1,) * 4, (330, 321, 340, 352), "cached", CAUSAL)))) == 1


@pytest.mark.memcheck
def test_packed_queries_of_which_some_are_none(backend):
    lens_q = (1, 3, 2, 0, 5, 1, 0, 1)[: len(SKEWED)]
    check_forward(backend, make_call(lens_q, SKEWED, "paged", CAUSAL, heads=20, margins=(1, 2)))


def test_decodings_beside_a_prefill(backend):
    params = make_call((1, 1, 20, 2), (9, SKEWED[1], 60, 70), "paged", CAUSAL, heads=2)
    assert_outputs(forward(params), params)
    assert sum(gemsattn.stats().kernels.values()) == 2
    assert f"{backend} forward" in gemsattn.stats().kernels


def test_a_window_and_sinks(backend):
    params = make_call((3,) * len(SKEWED), SKEWED, "paged", Masking(left=size(200, 3000), right=0), heads=2)
    check_forward(backend, scored(params, sinks=randn(2, dtype=torch.float32)))


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize("mask_heads", [1, 2])
def test_a_padding_mask_whose_heads_may_differ(backend, mask_heads):
    """The work is estimated from the first head, which the second contradicts."""
    lengths = torch.stack([ints(SKEWED), ints(SKEWED).flip(0)], 1)[:, :mask_heads, None, None]
    qkv = make_qkv(1, max(SKEWED), batch=len(SKEWED), grad=False)
    params = describe_call(qkv, mask=torch.arange(max(SKEWED), device=DEVICE) < lengths)
    check_forward(backend, params)
    assert splits_of(params)[1] > splits_of(params)[2]


@pytest.mark.memcheck
@pytest.mark.parametrize("fault", ["last page", "length", "negative length"])
def test_a_malformed_sequence_is_nan_in_all_its_splits_and_no_others(backend, fault):
    params = make_call((1,) * len(SKEWED), SKEWED, "paged", CAUSAL, heads=2, page_size=size(1, 4))
    good, keys = check_forward(backend, params), params.key_sequences
    table, used = keys.block_table.clone(), keys.used.clone()
    if fault == "last page":
        table[1, (SKEWED[1] - 1) // size(1, 4)] = JUNK_PAGE
    else:
        used[1] = 2**31 - 1 if fault == "length" else -5
    with fences():
        out, lse = forward(with_keys(params, block_table=table, used=used))
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    others = [0, *range(2, len(SKEWED))]
    torch.testing.assert_close(out[others], good.out[others], atol=2**-6, rtol=2**-6)
    assert_counts(backend, forward=1)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [300, 700])
def test_more_sequences_than_are_read_at_once(backend, batch):
    lengths = [number * 37 % 90 for number in range(batch)]
    lengths[5], lengths[-2] = 1500, 900
    check_forward(backend, make_call((1,) * batch, lengths, "paged", CAUSAL, heads=3))


@pytest.mark.gpu
def test_a_graph_that_was_captured_on_even_lengths_follows_skewed_ones():
    """Under the shipped tables."""
    q, k, v = make_rows((1,) * 8, (8192,) * 8, heads=8, key_heads=2, dim=128)
    (k, keys), (v, _) = paged(k), paged(v)
    tensors = torch.stack(q), k.transpose(1, 2), v.transpose(1, 2)

    def decode():
        return gemsattn.flash_attn_with_kvcache(*tensors, cache_seqlens=keys.used, block_table=keys.block_table)

    decode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = decode()
    keys.used.copy_(ints([3, 8192, 100, 0, 700, 64, 2000, 1]))
    graph.replay()
    assert torch.equal(out, decode())
    params = describe_call([tensors[0].transpose(1, 2), k, v])._replace(key_sequences=keys)
    assert reference.faults([out.transpose(1, 2)], params) == []
    assert_counts("hopper" if ON_HOPPER else "portable", forward=3)
