"""Few queries: the heads of a group share a tile, and the keys are split."""

import math

import pytest
import torch

import gemsattn
from gemsattn.backends.portable.head_dim_splits import first_split_width
from gemsattn.core.params import Masking, Outputs, Sequences
from gemsattn.ops.forward import forward
from tests.backends.checks import assert_outputs, binaries_of_forwards, check_both, check_forward, with_dropout
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    HALF,
    TOP_LEFT,
    additive,
    assert_counts,
    describe_call,
    in_form,
    make_qkv,
    randn,
    size,
    with_rules,
)
from tests.sequences import make_call, scored

LEN_K = size(100, 1500)
LENS_K = (size(70, 1500), 9)
SMALL_TILES = "{family: portable, block_m: 16, block_n: 32, stages: 1, pack_heads: true, split_below: 4}"


@pytest.fixture
def small_tiles():
    with with_rules(f"{{when: {{pass: forward}}, use: {SMALL_TILES}}}"):
        yield "portable"


def dense_call(len_q, masking=FULL, num_splits=0, *, len_k=LEN_K, heads=4, key_heads=2, **options):
    qkv = make_qkv(len_q, len_k, heads=heads, key_heads=key_heads, grad=False, **options)
    return describe_call(qkv, masking)._replace(num_splits=num_splits)


@pytest.mark.parametrize("len_q", size([1, 2, 5, 16], range(1, 17)))
def test_query_counts(portable, len_q):
    check_forward(portable, make_call((len_q,) * 2, LENS_K, "cached", CAUSAL, heads=6, key_heads=2))


@pytest.mark.parametrize("len_q", [1, 3])
@pytest.mark.parametrize("group", [1, 3, 4, 7, 32, 80])
def test_group_sizes(portable, group, len_q):
    key_heads = size(1 if group > 3 else 2, 2)
    params = make_call((len_q,) * 2, LENS_K, "cached", CAUSAL, heads=group * key_heads, key_heads=key_heads)
    check_forward(portable, params._replace(num_splits=size(1, 0)))


@pytest.mark.parametrize(("group", "num_splits"), [(1, 2), (7, 2), (20, size(1, 2))])
def test_packed_queries_whose_group_fills_several_tiles(small_tiles, group, num_splits):
    params = make_call((1, 0, 4), (70, 9, 40), "paged", CAUSAL, heads=group, margins=(1, 2))
    check_forward(small_tiles, params._replace(num_splits=num_splits))


@pytest.mark.parametrize("num_splits", size([2, 200], [1, 2, 7, 200]))
@pytest.mark.parametrize("masking", [FULL, CAUSAL, TOP_LEFT, Masking(left=40, right=0)])
def test_bands_under_splits(small_tiles, masking, num_splits):
    check_forward(small_tiles, dense_call(5, masking, num_splits, key_heads=size(1, 2), heads=size(3, 6)))


@pytest.mark.memcheck
@pytest.mark.parametrize("keys", ["cached", "paged"])
@pytest.mark.parametrize("empty_lse", [math.inf, -math.inf])
def test_empty_splits_add_nothing(portable, keys, empty_lse):
    params = make_call((3, 3, 3), (0, 2, size(140, 400)), keys, CAUSAL, heads=3)
    out, lse = check_forward(portable, params._replace(num_splits=7, empty_lse=empty_lse))
    assert not out[0].any()
    assert (lse[0] == empty_lse).all()


def test_splits_of_a_long_prefill(portable):
    check_forward(portable, dense_call(size(17, 300), CAUSAL, 3, heads=size(1, 2), key_heads=1))


def test_splits_of_packed_keys(small_tiles):
    check_forward(small_tiles, make_call((3, 1, 2), (LEN_K, 0, 40), masking=CAUSAL)._replace(num_splits=3))


@pytest.mark.parametrize("num_splits", [1, 2, 7, 200])
@pytest.mark.parametrize("form", ["bool", "bias"])
def test_each_head_has_its_own_mask_under_splits(small_tiles, form, num_splits):
    """One row sees nothing, one only the last key, and one head nothing in the first half."""
    visible = randn(1, 4, 3, LEN_K) > 0
    visible[0, 1, 2] = visible[0, 2, 0] = visible[0, 3, :, : LEN_K // 2] = False
    visible[0, 2, 0, -1] = True
    out, _ = check_forward(small_tiles, dense_call(3, FULL, num_splits).with_dense_mask(in_form(form, visible)))
    assert not out[:, 1, 2].any()


@pytest.mark.parametrize("form", ["bool", "additive"])
@pytest.mark.parametrize("shape", [(2, 1, 1), (1, 1, 3), (2, 4, 1)])
def test_masks_that_broadcast(portable, shape, form):
    starts = torch.randint(LEN_K * 2, (*shape, 1), device=DEVICE)
    mask = in_form(form, torch.arange(LEN_K * 2, device=DEVICE) >= starts)
    check_forward(portable, dense_call(3, batch=2, len_k=LEN_K * 2).with_dense_mask(mask))


@pytest.mark.parametrize(("dtype", "num_splits"), [(HALF, 1), (HALF, 2), (HALF, 200), (torch.float32, 7)])
def test_a_row_of_finfo_min_averages_the_values_of_all_splits(small_tiles, dtype, num_splits):
    """The splits differ in length, and their log-sum-exps have swallowed that."""
    visible = torch.ones(1, 4, 2, LEN_K, dtype=torch.bool, device=DEVICE)
    visible[0, 1, 0] = visible[0, 2, :, :-5] = False
    params = dense_call(2, FULL, num_splits).with_dense_mask(additive(visible, torch.finfo(dtype).min, dtype))
    params.v[:, :, -5:] += 20
    check_forward(small_tiles, params)


@pytest.mark.parametrize("magnitude", [30, 1e5, 1e12])
def test_huge_scores_pick_one_value_across_splits(small_tiles, magnitude):
    params = dense_call(3, FULL, 7)
    q, k, v = params.q * magnitude, params.k * magnitude, params.v.repeat_interleave(2, 1)
    out = forward(params._replace(q=q, k=k)).out
    best, winners = (q.double() @ k.double().repeat_interleave(2, 1).mT).topk(2)
    is_clear = best[..., 0] - best[..., 1] > 400
    assert is_clear.float().mean() > 0.5
    expected = v.gather(2, winners[..., :1].expand_as(out))
    torch.testing.assert_close(out[is_clear], expected[is_clear], atol=1e-6, rtol=torch.finfo(HALF).eps)
    assert_counts(small_tiles, forward=1)


def test_very_negative_scores_beat_empty_splits(small_tiles):
    params = dense_call(3, Masking(left=40, right=0), 7)
    params.q.zero_()[..., 0], params.k[..., 0] = -(2.0**24), 1
    check_forward(small_tiles, params)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_scale_under_splits(small_tiles, scale):
    check_forward(small_tiles, scored(dense_call(3, CAUSAL, 3), scale=scale))


def test_nan_reaches_its_own_row_only(small_tiles):
    params = dense_call(3, CAUSAL, 3)
    params.q[0, 1, 2, 0] = math.nan
    out = forward(params).out
    assert out[0, 1, 2].isnan().all()
    assert out.isnan().sum() == out.shape[3]
    assert_counts(small_tiles, forward=1)


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "dim", "dim_v"), [(torch.float32, 64, 64), (torch.float16, 19, 37), (HALF, 128, 128), (HALF, 512, 300)]
)
def test_dtypes_and_head_dims(portable, dtype, dim, dim_v, num_splits):
    params = make_call((2, 2), LENS_K, "paged", CAUSAL, heads=3, dtype=dtype, dim=dim, dim_v=dim_v)
    check_forward(portable, params._replace(num_splits=num_splits))


@pytest.mark.parametrize("num_splits", [1, 3])
def test_dropout_and_the_backward_after_packed_heads(small_tiles, num_splits):
    check_both(small_tiles, with_dropout(dense_call(11, CAUSAL, num_splits, heads=3, key_heads=1)))


def test_out_may_have_any_layout(small_tiles):
    params = dense_call(3, CAUSAL, 3)
    buffer = torch.full((3, 4, len(params.q), 72), math.nan, dtype=HALF, device=DEVICE)
    assert_outputs(forward(params, buffer.permute(2, 1, 0, 3)[..., :64]), params)
    assert buffer[..., 64:].isnan().all()
    assert_counts(small_tiles, forward=1)


@pytest.mark.gpu
def test_splits_repeat_their_bits(portable):
    params = make_call((1,) * 4, (8000, 3000, 1, 500), "paged", CAUSAL, heads=8, key_heads=2, dim=128)
    first, _ = check_forward(portable, params)
    assert all(torch.equal(forward(params).out, first) for _ in range(30))


@pytest.mark.gpu
@pytest.mark.parametrize("num_splits", [1, 2])
def test_more_sequences_than_a_grid_axis_holds(portable, num_splits):
    """They repeat after 300, and share one entry."""
    q, k, v = make_qkv(1, 300, batch=1, heads=2, key_heads=1, grad=False)

    def call(batch):
        used = torch.arange(batch, dtype=torch.int32, device=DEVICE) % 300
        sequences = Sequences(used=used, leftpad=used % 7, batch_index=used * 0)
        return describe_call([q.expand(batch, -1, -1, -1), k, v], CAUSAL)._replace(key_sequences=sequences)

    out, lse = forward(call(66000)._replace(num_splits=num_splits))
    for part in (slice(300), slice(-300, None)):
        assert_outputs(Outputs(out[part], lse[part]), call(300))
    assert_counts(portable, forward=1)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", ["cached", "paged"])
def test_growing_caches_compile_a_handful_of_kernels(keys):
    """Under the shipped tables."""
    sizes = [(length % 3 + 1, length) for length in (*range(1, 200), *range(200, 9000, 333))]
    calls = (make_call((1,) * batch, (length,) * batch, keys, CAUSAL, heads=8, key_heads=2) for batch, length in sizes)
    assert len(binaries_of_forwards(calls)) <= 5
    assert sum(gemsattn.stats().kernels.values()) == len(sizes)


@pytest.mark.memcheck
@pytest.mark.parametrize(("keys", "num_splits"), [("dense", 1), ("paged", 3)])
@pytest.mark.parametrize(("dim", "dim_v"), [(68, 68), (72, 66), (80, 80), (96, 96), (192, 128), (64, 160), (264, 384)])
def test_head_dims_in_two_splits(small_tiles, dim, dim_v, keys, num_splits):
    params = make_call((3, 3), (LEN_K,) * 2, keys, CAUSAL, heads=4, key_heads=2, dim=dim, dim_v=dim_v)
    check_forward(small_tiles, params._replace(num_splits=num_splits))


@pytest.mark.parametrize(("dim", "first"), [(40, 40), (64, 64), (68, 68), (72, 64), (96, 64), (104, 104), (192, 128)])
def test_a_second_split_is_taken_where_it_saves_columns(dim, first):
    assert first_split_width(dim) == first
