"""Packed, cached and paged calls as hypothesis draws them."""

import pytest
from hypothesis import strategies as st

from gemsattn.core.params import Masking
from tests.backends.checks import check_both, check_forward, with_dropout
from tests.drawing import dtype_and_dims, for_each_draw
from tests.helpers import HALF, ON_GPU, size
from tests.sequences import make_call, scored, slopes

LENGTHS = st.one_of(st.integers(0, 17), st.integers(0, size(40, 600)), st.sampled_from(size([16, 65], [64, 128, 256])))


def draw_call(draw, backend, keys, dense_queries, elaborate):
    # Each choice that changes a binary costs seconds on a GPU, where the cases share them out.
    def has_feature():
        return elaborate and (ON_GPU or draw(st.booleans()))

    batch = draw(st.integers(1, size(3, 6)))
    lens_q, lens_k, pads = (draw(st.lists(LENGTHS, min_size=batch, max_size=batch)) for _ in range(3))
    if dense_queries:
        lens_q = [max(lens_q[0], 1)] * batch
    for lengths in (lens_q, lens_k):
        lengths[-1] += not any(lengths)
    dtype, dim, dim_v = (HALF, *[64 if elaborate else 128] * 2) if ON_GPU else draw(dtype_and_dims(backend, 64))
    key_heads, group = draw(st.integers(1, size(1, 2))), draw(st.integers(1, size(2, 5)))
    options = {"heads": key_heads * group, "key_heads": key_heads, "dtype": dtype, "dim": dim, "dim_v": dim_v}
    options["margins"] = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    if has_feature():
        options |= {"leftpad": pads, "spare": draw(st.integers(1, 9))}
    if keys != "packed" and has_feature():
        options["batch_index"] = draw(st.permutations(range(batch + 1)))[:batch]
    if keys == "paged":
        options["page_size"] = draw(st.sampled_from([1, 3, 16, 24, 64, 256]))
    right = draw(LENGTHS) if has_feature() else 0
    masking = Masking(draw(LENGTHS) if has_feature() else None, right)
    params = make_call(lens_q, lens_k, keys, masking, queries="dense" if dense_queries else "packed", **options)
    if has_feature():
        params = scored(params, softcap=draw(st.sampled_from([0.5, 20.0])))
    if has_feature():
        params = scored(params, alibi_slopes=slopes(batch, key_heads * group) / 8)
    # If every softmax is one-hot, unfused gradients are exact, which under dropout no fused ones are.
    has_two_keys = any(len_q and len_k > 1 for len_q, len_k in zip(lens_q, lens_k, strict=True)) and masking.left != 0
    if keys == "packed" and has_two_keys and has_feature():
        params = with_dropout(params)
    return params._replace(num_splits=draw(st.integers(0, 4)) if backend == "portable" else 0)


@pytest.mark.parametrize("elaborate", [False, True])
@pytest.mark.parametrize(
    ("keys", "dense_queries"), [("packed", False), ("cached", True), ("paged", True), ("paged", False)]
)
def test_drawn_calls(backend, keys, dense_queries, elaborate):
    def check(draw):
        params = draw_call(draw, backend, keys, dense_queries, elaborate)
        is_plain_cache = keys == "cached" and params.key_sequences.batch_index is None
        has_backward = keys == "packed" or (is_plain_cache and backend == "portable")
        (check_both if has_backward else check_forward)(backend, params)

    for_each_draw(check, size(3, 40), f"{keys} {dense_queries} {elaborate}")
