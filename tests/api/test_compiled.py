"""FlashAttention's functions under `torch.compile(fullgraph=True)`."""

import pytest
import torch

from gemsattn import flash_attn_varlen_func, mha_bwd, mha_fwd, mha_varlen_bwd, mha_varlen_fwd
from gemsattn.core import reference
from gemsattn.core.params import Dropout, Masking
from tests.api.entry_points import (
    LENGTHS,
    assert_differentiates,
    assert_ran,
    heads_first,
    offsets,
    packed_call,
    paged_call,
    tensors,
    with_gradients,
)
from tests.helpers import assert_counts, compile_whole, describe_call, make_qkv, randn
from tests.sequences import scored, slopes, with_keys


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def test_other_lengths_and_batch_sizes_compile_nothing(backend):
    compiled = compile_whole(flash_attn_varlen_func, dynamic=True)
    longer = (7, *LENGTHS[0], LENGTHS[0][-1] + 1, 2), (1, *LENGTHS[1], LENGTHS[1][-1] + 5, 2)
    for lengths, stance in (((*LENGTHS[0], 3), (*LENGTHS[1], 1)), "default"), (longer, "fail_on_recompile"):
        params = with_gradients(packed_call(lengths=lengths))
        params = with_keys(params, max_length=params.key_sequences.max_length + 1)
        given = {name: tensor.clone() for name, tensor in tensors(params).items()}
        with torch.compiler.set_stance(stance):
            assert_differentiates(compiled(**given, **offsets(params), causal=True), params)
    assert_counts(backend, forward=2, backward=2)


def test_every_option_and_the_probabilities(backend):
    params = with_gradients(packed_call(masking=Masking(6, 2)))._replace(dropout=Dropout(0.2))
    options = {"softcap": 1.5, "alibi_slopes": slopes(3, 4)}
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    given = {**tensors(params), **offsets(params), **options, "window_size": (6, 2)}
    out, _, p = compiled(**given, dropout_p=0.2, return_attn_probs=True)
    (len_q, len_k), dout = params.longest, randn(*out.shape)
    got = [heads_first(out), *torch.autograd.grad(out, params.qkv, dout)]
    assert reference.faults(got, scored(params, **options), heads_first(dout), ~p[..., :len_q, :len_k].signbit()) == []
    assert_counts(backend, forward=1, backward=1)


def test_a_maximum_that_the_graph_computes(backend):
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **_):
        maxima = cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max().item()
        return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, *maxima, causal=True)

    params = with_gradients(packed_call())
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        out = torch.compile(attention, fullgraph=True, backend="aot_eager")(**tensors(params), **offsets(params))
    assert_differentiates(out, params)
    assert_counts(backend, forward=1, backward=1)


def test_pages_are_refused_only_when_the_backward_runs(backend):
    params = with_gradients(with_keys(paged_call(), used=None))
    table = params.key_sequences.block_table
    out = compile_whole(flash_attn_varlen_func)(**tensors(params), **offsets(params), causal=True, block_table=table)
    assert reference.faults([heads_first(out)], params) == []
    with pytest.raises(NotImplementedError, match="block_table has no backward"):
        out.sum().backward()
    assert_ran(f"{backend} forward")


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_cpp_functions_write_where_they_are_told(backend, is_packed):
    params = packed_call() if is_packed else describe_call(make_qkv(heads=4, key_heads=2, grad=False))
    forward, backward = (mha_varlen_fwd, mha_varlen_bwd) if is_packed else (mha_fwd, mha_bwd)
    given = tensors(params) | ({**offsets(params), "is_causal": True} if is_packed else {"p_dropout": 0.2})

    def both(dout, out, dk):
        _, lse, _, rng_state = forward(**given, out=out)
        return rng_state, *backward(dout, **given, out=out, softmax_lse=lse, dk=dk, rng_state=rng_state)

    dout, out, dk = randn(*given["q"].shape), torch.empty_like(given["q"]), torch.empty_like(given["k"])
    rng_state, dq, _, dv, softmax_d = torch.compile(both, fullgraph=True, backend="aot_eager")(dout, out, dk)
    params = params._replace(dropout=None if is_packed else Dropout(0.2, rng_state[0]))
    assert reference.faults([*map(heads_first, (out, dq, dk, dv))], params, heads_first(dout)) == []
    assert softmax_d.abs().sum().item() == pytest.approx((out.float() * dout).sum(-1).abs().sum().item(), rel=1e-4)
    assert_counts(backend, forward=1, backward=1)
