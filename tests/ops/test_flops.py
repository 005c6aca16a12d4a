import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import gemsattn
from gemsattn.core import reference
from gemsattn.core.params import Masking
from gemsattn.ops.flops import band_area
from tests.api.entry_points import offsets, packed_call, tensors, with_gradients
from tests.helpers import describe_call, make_qkv, randn, run_python
from tests.sequences import ints

SHORT = (3, 0, 6), (5, 2, 6)
PER_SCORE = 4 * 4 * 64  # two products, of a multiply and an add, in 4 heads of 64 dims


def counted(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return counter.get_total_flops(), result


@pytest.mark.parametrize(("len_q", "len_k"), [(0, 3), (3, 0), (1, 6), (5, 5), (7, 3), (4, 9)])
def test_a_band_is_counted_exactly(len_q, len_k):
    qkv, widths = make_qkv(len_q, len_k), (None, 0, 1, 4, 2**29)
    for masking in itertools.starmap(Masking, itertools.product(widths, widths, (False, True))):
        assert band_area(len_q, len_k, masking) == reference.visibility(describe_call(qkv, masking)).sum()


def test_a_full_call_counts_as_in_pytorch(portable):
    qkv = make_qkv(5, 7, dim_v=32)
    ours, _ = counted(lambda: gemsattn.scaled_dot_product_attention(*qkv).sum().backward())
    shapes = [tensor.shape for tensor in qkv]
    theirs = torch.utils.flop_counter
    assert ours == theirs.sdpa_flop_count(*shapes) + theirs.sdpa_backward_flop_count((*shapes[0][:3], 32), *shapes)


def test_packed_lengths_are_read_and_the_backward_costs_two_and_a_half_forwards(portable):
    params = with_gradients(packed_call(lengths=SHORT))
    forward, out = counted(lambda: gemsattn.flash_attn_varlen_func(**tensors(params), **offsets(params), causal=True))
    assert forward == PER_SCORE * (3 + 4 + 5 + 21)
    assert counted(out.sum().backward)[0] == 2.5 * forward


def test_lengths_that_cannot_be_read_count_as_the_longest():
    params = packed_call(lengths=SHORT)
    real = tensors(params) | offsets(params)
    with FakeTensorMode() as mode:
        given = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, real)
        assert counted(lambda: gemsattn.mha_varlen_fwd(**given, is_causal=True))[0] == PER_SCORE * 3 * 21


def test_a_cache_counts_from_its_padding_to_its_new_tokens(portable):
    (k, v), new = randn(2, 2, 16, 2, 64), randn(2, 1, 2, 64)
    lengths = {"cache_seqlens": ints([4, 9]), "cache_leftpad": ints([0, 3])}
    flops, _ = counted(lambda: gemsattn.flash_attn_with_kvcache(randn(2, 1, 4, 64), k, v, new, new, **lengths))
    assert flops == PER_SCORE * (5 + 7)


def test_the_first_counter_of_a_process_knows_the_formulas():
    script = """
import torch, gemsattn
from torch.utils.flop_counter import FlopCounterMode
with torch._subclasses.FakeTensorMode(), FlopCounterMode(display=False) as counter:
    gemsattn.flash_attn_qkvpacked_func(torch.empty(1, 3, 3, 4, 64), causal=True)
print(counter.get_total_flops())
"""
    assert int(run_python("-c", script, TRITON_INTERPRET="1")) == PER_SCORE * 6
