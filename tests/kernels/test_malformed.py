"""Whatever offsets, lengths and page numbers hold, the kernels end, and stay inside their tensors."""

import pytest
import torch

from gemsattn.core.params import BwdParams, NewTokens
from gemsattn.ops.cache import append
from gemsattn.ops.forward import forward
from gemsattn.ops.gradients import backward
from tests.helpers import CAUSAL, assert_counts, randn
from tests.kernels.checks import assert_appended, fences, forward_passes, random_dout
from tests.sequences import ints, make_call, with_keys

pytestmark = pytest.mark.memcheck

LOWEST, HIGHEST = -(2**31), 2**31 - 1
BAD_OFFSETS = {
    "negative": [-5, -1, 9, 28],
    "beyond the end": [0, 20, 31, 200],
    "falling": [28, 20, 3, 0],
    "overlapping": [0, 28, 0, 28],
    "longer than stated": [0, 0, 0, 28],
    "extreme": [LOWEST, HIGHEST, LOWEST, HIGHEST],
    "nearly extreme": [5, HIGHEST - 3, HIGHEST, 7],
}
BAD_NUMBERS = [[-1, 50, -200], [LOWEST, HIGHEST, HIGHEST - 1]]
LENGTHS = (20, 3, 5)


def fenced(tensor):
    """With finite values, so that any NaN in a result was read from outside."""
    return torch.empty_like(tensor).copy_(tensor.nan_to_num(1))


def with_fenced_inputs(params):
    q, k, v = map(fenced, params[:3])
    return params._replace(q=q, k=k, v=v)


def with_bad(params, field, numbers):
    good = getattr(params.key_sequences, field)
    return with_keys(params, **{field: ints(numbers).view(3, *[1] * (good.dim() - 1)).expand_as(good).contiguous()})


def run_both_passes(family, params):
    """The fences check themselves."""
    with fences():
        params, dout = with_fenced_inputs(params), fenced(random_dout(params))
        outputs = forward(params)
        backward(BwdParams(params, outputs, dout))
    assert_counts(family, forward=forward_passes(family, params), backward=1)
    return outputs.out


def cache_call(keys, len_q):
    return make_call((len_q,) * 3, LENGTHS, keys, CAUSAL, leftpad=[0, 1, 2], batch_index=[2, 0, 1], spare=2)


@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_query_offsets(family, fault):
    params = make_call(LENGTHS, LENGTHS, masking=CAUSAL)
    queries = params.query_sequences._replace(offsets=ints(BAD_OFFSETS[fault]))
    run_both_passes(family, params._replace(query_sequences=queries))


@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_key_offsets(family, fault):
    params = with_keys(make_call(LENGTHS, LENGTHS, masking=CAUSAL), offsets=ints(BAD_OFFSETS[fault]))
    assert run_both_passes(family, params).isfinite().all()


@pytest.mark.parametrize("fault", ["overlapping", "longer than stated", "nearly extreme"])
def test_query_offsets_of_a_mixed_batch_with_splits(portable, fault):
    params = make_call(LENGTHS, (70, 3, 5), "paged", CAUSAL)._replace(num_splits=2)
    queries = params.query_sequences._replace(offsets=ints(BAD_OFFSETS[fault]))
    with fences():
        forward(with_fenced_inputs(params)._replace(query_sequences=queries))
    assert_counts(portable, forward=2)


def test_understated_lengths(family):
    params = with_keys(make_call((140, 3), (3, 140), masking=CAUSAL, heads=1), max_length=1)
    run_both_passes(family, params._replace(query_sequences=params.query_sequences._replace(max_length=1)))


@pytest.mark.parametrize("numbers", BAD_NUMBERS)
@pytest.mark.parametrize("field", ["used", "leftpad"])
def test_parts_of_packed_keys(family, field, numbers):
    params = make_call(LENGTHS, LENGTHS, masking=CAUSAL, leftpad=[0, 1, 2], spare=2)
    assert run_both_passes(family, with_bad(params, field, numbers)).isfinite().all()


CACHE_FIELDS = [
    *((keys, field) for keys in ("cached", "paged") for field in ("used", "leftpad", "batch_index")),
    ("paged", "block_table"),
]


@pytest.mark.parametrize("numbers", BAD_NUMBERS)
@pytest.mark.parametrize(("keys", "field"), CACHE_FIELDS)
def test_reading_a_cache(family, keys, field, numbers):
    with fences():
        outputs = [forward(with_fenced_inputs(with_bad(cache_call(keys, n), field, numbers))) for n in (2, 20)]
    assert all(out.isfinite().all() for out, _ in outputs)
    assert_counts(family, forward=2)


@pytest.mark.parametrize("numbers", BAD_NUMBERS)
@pytest.mark.parametrize(("keys", "field"), [case for case in CACHE_FIELDS if case[1] != "leftpad"])
def test_appending_to_no_slot_changes_none(portable, keys, field, numbers):
    """A clamped write would land in another sequence."""
    with fences():
        params = with_fenced_inputs(with_bad(cache_call(keys, 1), field, numbers))
        before = params.k.clone(), params.v.clone()
        new = NewTokens(*(fenced(randn(*shape)) for shape in ((3, 1, 1, 64),) * 2 + ((params.key_room, 32),) * 2))
        following = append(params, new, True)
        assert_appended()
        out = forward(following).out
    assert all(map(torch.equal, params[1:3], before))
    assert out.isfinite().all()
    assert_counts(portable, forward=1)


def test_positions_beyond_the_rotary_table():
    with fences():
        params = with_fenced_inputs(cache_call("cached", 2))
        new = NewTokens(*(fenced(randn(*shape)) for shape in ((3, 1, 2, 64),) * 2 + ((5, 32),) * 2))
        following = append(params, new, True)
    assert following.q.isfinite().all()
    assert params.k.isfinite().all()
    assert_appended()
