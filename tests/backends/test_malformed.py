"""Whatever offsets, lengths and page numbers hold, the kernels stay inside their tensors and are right or give NaN."""

import pytest
import torch

import gemsattn
from gemsattn.core.params import BwdParams, Masking, NewTokens
from gemsattn.ops.forward import forward
from gemsattn.ops.gradients import backward
from gemsattn.ops.kvcache import append
from tests.backends.checks import assert_appended, assert_outputs, check_forward, fences, forward_passes, random_dout
from tests.helpers import CAUSAL, DEVICE, TOP_LEFT, assert_counts, randn
from tests.sequences import ints, make_call, with_keys

pytestmark = pytest.mark.memcheck

LOWEST, HIGHEST = -(2**31), 2**31 - 1
BAD_OFFSETS = {
    "negative": [-5, -1, 9, 28],
    "beyond the end": [0, 20, 31, 200],
    "falling": [28, 20, 3, 0],
    "overlapping": [0, 28, 0, 28],
    "extreme": [LOWEST, HIGHEST, LOWEST, HIGHEST],
    "nearly extreme": [5, HIGHEST - 3, HIGHEST, 7],
}
BAD_NUMBERS = [[-1, 50, -200], [LOWEST, HIGHEST, HIGHEST - 1]]
# Those of the three sequences that the offsets do not lead outside the keys or backwards
SOUND_KEYS = {"negative": [2], "beyond the end": [0], "overlapping": [0, 2]}
LENGTHS = (20, 3, 5)


def fenced(tensor):
    """With finite values, so that a NaN in the rows of a sound sequence was read from outside."""
    return torch.empty_like(tensor).copy_(tensor.nan_to_num(1))


def with_fenced_inputs(params):
    q, k, v = map(fenced, params.qkv)
    return params._replace(q=q, k=k, v=v)


def with_bad(params, field, numbers):
    if field == "leftpad":  # beyond a sequence's end it leaves no keys, which is no fault
        numbers = [-abs(number) for number in numbers]
    good = getattr(params.key_sequences, field)
    return with_keys(params, **{field: ints(numbers).view(3, *[1] * (good.dim() - 1)).expand_as(good).contiguous()})


def with_queries(params, **fields):
    return params._replace(query_sequences=params.query_sequences._replace(**fields))


def run_both_passes(backend, params):
    """The fences check themselves."""
    with fences():
        params, dout = with_fenced_inputs(params), fenced(random_dout(params))
        outputs = forward(params)
        grads, _ = backward(BwdParams(params, outputs, dout))
    assert_counts(backend, forward=forward_passes(backend, params), backward=1)
    return outputs, grads


def by_sequence(outputs, params):
    """Each sequence's output, with its log-sum-exp as one more column."""
    both = torch.cat([outputs.out.float(), outputs.lse[..., None]], 3)
    return list(both) if params.query_offsets is None else both[0].split(params.query_offsets.diff().tolist(), 1)


def assert_nan_except(sound, outputs, params):
    for number, rows in enumerate(by_sequence(outputs, params)):
        assert not rows.isnan().any() if number in sound else rows.isnan().all()


def cache_call(keys, len_q, **options):
    return make_call((len_q,) * 3, LENGTHS, keys, CAUSAL, leftpad=[0, 1, 2], batch_index=[2, 0, 1], spare=2, **options)


@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_bad_query_offsets_give_nan_in_all_rows(backend, fault):
    params = with_queries(make_call(LENGTHS, LENGTHS, masking=CAUSAL), offsets=ints(BAD_OFFSETS[fault]))
    outputs, grads = run_both_passes(backend, params)
    assert all(result.isnan().all() for result in (*outputs, *grads))


@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_bad_key_offsets_give_nan_in_their_sequences(backend, fault):
    params = with_keys(make_call(LENGTHS, LENGTHS, masking=CAUSAL), offsets=ints(BAD_OFFSETS[fault]))
    outputs, grads = run_both_passes(backend, params)
    assert_nan_except(SOUND_KEYS.get(fault, []), outputs, params)
    assert all(grad.isnan().all() for grad in grads)


@pytest.mark.parametrize("offsets", [BAD_OFFSETS["overlapping"], BAD_OFFSETS["nearly extreme"], [0, 0, 0, 28]])
def test_query_offsets_of_a_mixed_batch_with_splits(portable, offsets):
    params = make_call(LENGTHS, (70, 3, 5), "paged", CAUSAL)._replace(num_splits=2)
    params = with_queries(params, offsets=ints(offsets), max_length=18)
    with fences():
        out = forward(with_fenced_inputs(params)).out
    assert out.isnan().all()
    assert_counts(portable, forward=2)


def test_understated_lengths_do_no_harm_to_a_long_call(backend):
    params = make_call((140, 30), (30, 140), masking=CAUSAL, heads=1)
    with fences():
        outputs = forward(with_queries(with_keys(params, max_length=20), max_length=20))
    assert_outputs(outputs, params)
    assert_counts(backend, forward=1)


@pytest.mark.parametrize("keys", ["packed", "paged"])
def test_a_decoding_that_is_longer_than_stated_gives_nan(portable, keys):
    params = make_call((10, 4), (10, 4), keys, CAUSAL)
    with fences():
        outputs = forward(with_queries(params, max_length=9))
    assert_nan_except([1], outputs, params)
    assert_counts(portable, forward=1)


@pytest.mark.parametrize("understated", ["queries", "keys"])
def test_a_sequence_that_is_longer_than_its_mask_gives_nan(backend, understated):
    params = make_call((40, 20), (40, 20))
    params = (with_queries if understated == "queries" else with_keys)(params, max_length=30)
    params = params.with_dense_mask(torch.ones(1, 1, *params.longest, dtype=torch.bool, device=DEVICE))
    outputs, grads = run_both_passes(backend, params)
    assert_nan_except([1], outputs, params)
    assert all(grad.isnan().all() for grad in grads)


def test_a_maximum_of_zero_gives_nan_unless_it_is_true():
    params = with_keys(make_call((3, 2), (4, 0)), max_length=0)
    outputs = forward(params.with_dense_mask(torch.ones(1, 1, 3, 0, dtype=torch.bool, device=DEVICE)))
    assert_nan_except([1], outputs, params)
    assert not outputs.out[:, :, 3:].any()


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_left_padding_that_leads_beyond_a_mask_gives_nan(name):
    q, k, offsets = (
        randn(4, 1, 64),
        randn(16, 1, 64),
        {"cu_seqlens_q": ints([0, 2, 4]), "cu_seqlens_k": ints([0, 10, 16])},
    )
    matrix = torch.ones(2, 8, dtype=torch.bool if name == "mask" else q.dtype, device=DEVICE)
    out = gemsattn.attention(
        q, k, k, **offsets, max_seqlen_q=2, max_seqlen_k=8, leftpad_k=ints([3, 1]), **{name: matrix}
    )
    assert out[:2].isnan().all()
    torch.testing.assert_close(out[None, 2:], gemsattn.attention(q[None, 2:], k[None, 11:], k[None, 11:]))


@pytest.mark.parametrize("numbers", BAD_NUMBERS)
@pytest.mark.parametrize("field", ["used", "leftpad"])
def test_splits_of_packed_keys(backend, field, numbers):
    params = make_call(LENGTHS, LENGTHS, masking=CAUSAL, leftpad=[0, 1, 2], spare=2)
    outputs, grads = run_both_passes(backend, with_bad(params, field, numbers))
    assert all(result.isnan().all() for result in (*outputs, *grads))


CACHE_FIELDS = [
    *((keys, field) for keys in ("cached", "paged") for field in ("used", "leftpad", "batch_index")),
    ("paged", "block_table"),
]


@pytest.mark.parametrize("numbers", BAD_NUMBERS)
@pytest.mark.parametrize(("keys", "field"), CACHE_FIELDS)
def test_reading_a_cache(backend, keys, field, numbers):
    with fences():
        outputs = [forward(with_fenced_inputs(with_bad(cache_call(keys, n), field, numbers))) for n in (2, 20)]
    assert all(result.isnan().all() for results in outputs for result in results)
    assert_counts(backend, forward=2)


@pytest.mark.parametrize("queries", ["dense", "packed"])
@pytest.mark.parametrize(("field", "splits"), [("used", 1), ("batch_index", 2), ("block_table", 1), ("block_table", 2)])
def test_one_malformed_sequence_changes_no_bit_of_the_others(backend, field, splits, queries):
    params = make_call((1,) * 3, (9, 600, 5), "paged", page_size=1, batch_index=[0, 1, 2], queries=queries)
    params = params._replace(num_splits=splits if backend == "portable" else 0)
    before = by_sequence(forward(params), params)
    getattr(params.key_sequences, field)[(1, 599) if field == "block_table" else 1] = -1
    after = by_sequence(forward(params), params)
    assert after[1].isnan().all()
    assert all(torch.equal(before[number], after[number]) for number in (0, 2))
    assert_counts(backend, forward=2)


def test_freed_pages_and_idle_slots_are_not_malformed(backend):
    params = make_call((2, 2), (70, 0), "paged", Masking(20, 0), batch_index=[0, 1])
    expected = check_forward(backend, params).out
    params.key_sequences.block_table[0, :3], params.key_sequences.batch_index[1] = -1, -1
    assert torch.equal(forward(params).out, expected)
    params.key_sequences.block_table[0, 3] = -1
    assert_nan_except([1], forward(params), params)


def test_padding_beyond_the_end_leaves_no_keys(backend):
    params = with_keys(make_call((2,) * 3, (9, 0, 4), "cached"), leftpad=ints([2, HIGHEST, 5]))
    assert not check_forward(backend, params).out[1:].any()


def test_pages_beyond_a_top_left_band_are_not_needed(backend):
    params = make_call((3,), (30,), "paged", TOP_LEFT)
    params.k.nan_to_num_(), params.v.nan_to_num_()
    expected = check_forward(backend, params).out
    params.key_sequences.block_table[0, 1] = -1
    assert torch.equal(forward(params).out, expected)


def test_the_keys_of_a_sequence_without_queries_do_not_matter():
    q, k = randn(3, 1, 64).requires_grad_(), randn(2, 12, 1, 64).requires_grad_()
    out = gemsattn.attention(q, k, k, cu_seqlens_q=ints([0, 3, 3]), seqused_k=ints([9, -1]))
    assert all(result.isfinite().all() for result in (out, *torch.autograd.grad(out.sum(), (q, k))))


def test_sequences_that_claim_keys_where_there_are_none_give_nan():
    q, k = randn(4, 1, 64), randn(0, 1, 64)
    out = gemsattn.attention(q, k, k, cu_seqlens_q=ints([0, 2, 4]), cu_seqlens_k=ints([0, 0, 8]))
    assert not out[:2].any()
    assert out[2:].isnan().all()


@pytest.mark.parametrize(("offsets", "longest"), [([0, 20, 24], 18), ([0, 8, 60], 24)])
def test_differentiable_gradients_of_a_cut_sequence_are_nan(offsets, longest):
    q = randn(24, 1, 64).requires_grad_()
    lengths = {"cu_seqlens_q": ints(offsets), "cu_seqlens_k": ints(offsets), "max_seqlen_k": longest}
    out = gemsattn.attention(q, q, q, **lengths)
    assert torch.autograd.grad(out.sum(), q, create_graph=True)[0].isnan().all()


def test_a_missing_page_gives_nan_in_training():
    q, pool = randn(2, 3, 1, 64).requires_grad_(), randn(4, 16, 1, 64)
    out = gemsattn.attention(q, pool, pool, block_table=ints([[0, 4], [1, -1]]), seqused_k=ints([17, 16]))
    assert out[0].isnan().all()
    torch.testing.assert_close(out[1:], gemsattn.attention(q[1:], pool[1:2], pool[1:2]))


@pytest.mark.parametrize("numbers", BAD_NUMBERS)
@pytest.mark.parametrize(("keys", "field"), [case for case in CACHE_FIELDS if case[1] != "leftpad"])
def test_appending_to_no_slot_changes_none(portable, keys, field, numbers):
    """A clamped write would land in another sequence."""
    with fences():
        params = with_fenced_inputs(with_bad(cache_call(keys, 1), field, numbers))
        before = params.k.clone(), params.v.clone()
        new = NewTokens(*(fenced(randn(*shape)) for shape in ((3, 1, 1, 64),) * 2 + ((params.key_capacity, 32),) * 2))
        following = append(params, new, True)
        assert_appended()
        out = forward(following).out
    assert all(map(torch.equal, params[1:3], before))
    assert out.isnan().all()
    assert_counts(portable, forward=1)


def test_positions_beyond_the_rotary_table_give_nan(portable):
    """The sequences end at 20, 4 and 7."""
    with fences():
        params = with_fenced_inputs(cache_call("cached", 2))
        new = NewTokens(*(fenced(randn(*shape)) for shape in ((3, 1, 2, 64),) * 2 + ((6, 32),) * 2))
        following = append(params, new, True)
        assert_appended()
        assert_nan_except([1], forward(following), params)
