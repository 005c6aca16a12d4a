"""`GEMSATTN_CHECK=1`."""

import pytest
import torch

import gemsattn
from gemsattn import flash_attn_varlen_func, flash_attn_with_kvcache, mha_varlen_bwd, mha_varlen_fwd
from gemsattn.ops.validation import is_checking
from tests.api.entry_points import assert_ran
from tests.helpers import assert_counts, compile_whole, randn
from tests.sequences import JUNK_PAGE, ints


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    monkeypatch.setenv("GEMSATTN_CHECK", "1")


def as_tensors(given):
    return {name: ints(value) if isinstance(value, list) else value for name, value in given.items()}


def packed(**changes):
    k = randn(4, 2, 2, 64) if "block_table" in changes else randn(9, 2, 64)
    given = {"q": randn(6, 4, 64), "k": k, "v": k, "cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [1, 5, 8]}
    return as_tensors(given | {"max_seqlen_q": 4, "max_seqlen_k": 4} | changes)


def cached(**changes):
    """Three entries of 8 rows, or with a table three pages."""
    (k_cache, v_cache), new = randn(2, 3, 8, 2, 64), randn(2, 2, 2, 64)
    given = {"q": randn(2, 2, 4, 64), "k_cache": k_cache, "v_cache": v_cache, "k": new, "v": new}
    return as_tensors(given | {"cache_seqlens": [3, 6], "causal": True} | changes)


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("0", False), ("", False)])
def test_the_variable_is_read_each_time(monkeypatch, value, expected):
    monkeypatch.setenv("GEMSATTN_CHECK", value)
    assert is_checking() is expected


OFFSET_FAULTS = [
    ({"cu_seqlens_q": [-1, 2, 6]}, r"cu_seqlens_q\[0\] is -1"),
    ({"cu_seqlens_q": [0, 4, 3]}, r"cu_seqlens_q\[2\] is 3, less than the 4 before it"),
    ({"cu_seqlens_q": [0, 4, 7]}, r"cu_seqlens_q\[2\] is 7, beyond the 6 rows of q"),
    ({"cu_seqlens_k": [3, 7, 10]}, r"cu_seqlens_k\[2\] is 10, beyond the 9 rows of k"),
    ({"max_seqlen_q": 3}, "max_seqlen_q is 3, but sequence 1 has length 4"),
    ({"max_seqlen_k": 3}, "max_seqlen_k is 3, but sequence 0 has length 4"),
]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *OFFSET_FAULTS,
        ({"seqused_k": [4, 4]}, r"seqused_k\[1\] is 4.* room for 3 keys"),
        ({"seqused_k": [-1, 3]}, r"seqused_k\[0\] is -1"),
        ({"leftpad_k": [0, 4]}, r"leftpad_k\[1\] is 4; it must be from 0 to the sequence's end, 3"),
        ({"block_table": [[0], [1]]}, r"cu_seqlens_k\[1\] gives 4 keys, but block_table has room for 2"),
        ({"block_table": [[0, 1], [2, 4]]}, r"block_table\[1, 1\] is 4; it must be from 0 to 3"),
    ],
)
def test_a_packed_forward_names_the_fault_and_writes_nothing(changes, message):
    out = torch.ones_like(randn(6, 4, 64))
    with pytest.raises(ValueError, match=message):
        mha_varlen_fwd(**packed(**changes), out=out)
    with pytest.raises(ValueError, match=message):
        flash_attn_varlen_func(**packed(**changes))
    assert (out == 1).all()
    assert_counts(None)


@pytest.mark.parametrize(("changes", "message"), OFFSET_FAULTS)
def test_the_backward_names_the_fault(changes, message):
    out = randn(6, 4, 64)
    with pytest.raises(ValueError, match=message):
        mha_varlen_bwd(out, **packed(**changes), out=out, softmax_lse=randn(4, 6).float())
    assert_counts(None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": [3, 7]}, r"cache_seqlens\[1\] is 7.* room for 8 keys, of which 2 are for the new"),
        ({"cache_leftpad": [-1, 0]}, r"cache_leftpad\[0\] is -1"),
        ({"cache_batch_idx": [0, 3]}, r"cache_batch_idx\[1\] is 3; it must be from 0 to 2"),
        ({"cache_batch_idx": [1, 1]}, r"cache_batch_idx\[1\] is 1, as is cache_batch_idx\[0\]"),
        ({"cache_batch_idx": [0, 2], "block_table": [[0], [1]]}, r"cache_batch_idx\[1\] is 2; it must be from 0 to 1"),
        ({"cache_seqlens": [3, 7], "block_table": [[0, -1], [1, -1]]}, r"block_table\[1, 1\] is -1"),
        ({"rotary_cos": 7}, "rotary_cos has 7 rows; it needs 8"),
    ],
)
def test_a_cache_call_names_the_fault_and_appends_nothing(changes, message):
    if "rotary_cos" in changes:
        changes = dict.fromkeys(("rotary_cos", "rotary_sin"), randn(changes["rotary_cos"], 8))
    given = cached(**changes)
    before = given["k_cache"].clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**given)
    assert torch.equal(given["k_cache"], before)
    assert_counts(None)


@pytest.mark.parametrize(
    "changes",
    [
        {"cache_batch_idx": [1, 1]},
        {"block_table": [[0, JUNK_PAGE], [1, -1]]},
        {"block_table": [[-1, 0], [-1, 1]], "cache_seqlens": [12, 16], "cache_leftpad": [8, 9]},
        {"block_table": [[-1, 0], [-1, 1]], "cache_seqlens": [12, 16], "window_size": (2, 0)},
    ],
)
def test_shared_entries_and_junk_that_is_not_needed_pass(portable, changes):
    assert flash_attn_with_kvcache(**cached(**changes, k=None, v=None)).isfinite().all()
    assert_counts(portable, forward=1)


def test_an_idle_slot_may_have_any_entry_and_padding(portable):
    q, cache = randn(2, 1, 2, 64), randn(2, 8, 2, 64)
    idle = {"cache_seqlens": ints([5, 0]), "cache_batch_idx": ints([0, -1]), "cache_leftpad": ints([1, 3])}
    out = flash_attn_with_kvcache(q, cache, cache, **idle)
    assert out.isfinite().all()
    assert not out[1].any()


def test_a_compiled_graph_checks_while_the_variable_is_set(portable, monkeypatch):
    def attention(qkv, cu_seqlens):
        return gemsattn.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, 6, causal=True)

    torch.compiler.reset()
    compiled, given = compile_whole(attention), (randn(6, 3, 4, 64), ints([0, 2, 7]))
    with monkeypatch.context() as unchecked:
        unchecked.delenv("GEMSATTN_CHECK")
        compiled(*given)
    with pytest.raises(ValueError, match=r"cu_seqlens\[2\] is 7, beyond the 6 rows of qkv"):
        compiled(*given)
    with pytest.raises(ValueError, match=r"cache_seqlens\[1\] is 7"):
        compile_whole(flash_attn_with_kvcache)(**cached(cache_seqlens=[3, 7]))
    assert_counts(portable, forward=1)


@pytest.mark.gpu
def test_a_capture_reads_nothing_on_the_host(portable):
    given, graph = cached(), torch.cuda.CUDAGraph()
    expected = flash_attn_with_kvcache(**given)
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(**given)
    graph.replay()
    assert torch.equal(out, expected)
    assert_ran("cache append", "portable forward")


def test_queries_may_not_be_rotated_beyond_the_rotary_table():
    given = cached(**dict.fromkeys(("rotary_cos", "rotary_sin"), randn(8, 8)))
    given["q"] = given["q"][:, :1].repeat(1, 3, 1, 1)
    with pytest.raises(ValueError, match=r"cache_seqlens\[1\] is 6, which needs row 8 of rotary_cos; it has 8"):
        gemsattn.flash_attn_with_kvcache(**given)
