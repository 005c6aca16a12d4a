"""The qkvpacked and kvpacked functions."""

import functools

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

import gemsattn
from gemsattn.core import reference
from gemsattn.core.params import Masking, Sequences
from gemsattn.ops import backward, torch_ops
from tests.api.entry_points import heads_first
from tests.helpers import CAUSAL, assert_counts, compile_whole, describe_call, next_dropout, randn, size
from tests.sequences import ints, scored, slopes

FORMS = ("qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked")
SHORT, LONG = size((3, 11), (70, 333))


def stacked_call(form, masking=CAUSAL):
    """The function of the tensors and options, the tensors, and the description of the call."""
    is_packed, has_q = form.startswith("varlen"), "qkv" in form
    leading = (SHORT + LONG,) if is_packed else (2, LONG)
    inputs = [randn(*leading, 3, 4, 64)] if has_q else [randn(*leading, 4, 64), randn(*leading, 2, 2, 64)]
    params, packing = describe_call(separate(inputs), masking), ()
    if is_packed:
        sequences = Sequences(ints([0, SHORT, SHORT + LONG]), LONG)
        params = params._replace(query_sequences=sequences, key_sequences=sequences)
        packing = sequences[:2] if has_q else (sequences.offsets, sequences.offsets, LONG, LONG)
    entry_point = getattr(gemsattn, f"flash_attn_{form}_func")

    def function(*tensors, options=(0.0, None, True)):
        return entry_point(*tensors, *packing, *options)

    return function, [tensor.requires_grad_() for tensor in inputs], params


def separate(tensors):
    return [heads_first(tensor) for tensor in (*tensors[:-1], *tensors[-1].unbind(-3))]


def assert_right(out, inputs, params, **how):
    dout = randn(*out.shape)
    grads = torch.autograd.grad(out, inputs, dout, **how)
    assert reference.faults([heads_first(out), *separate(grads)], params, heads_first(dout)) == []
    return grads


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_kernels_write_into_the_one_gradient(backend, monkeypatch, form, compiled):
    function, inputs, params = stacked_call(form)
    written, deliver = [], backward.deliver

    def watched(builder, by_kernels, destination):
        builder.call(written.append, by_kernels)
        deliver(builder, by_kernels, destination)

    monkeypatch.setattr(backward, "deliver", watched)
    torch.compiler.reset()
    grads = assert_right((compile_whole(function) if compiled else function)(*inputs), inputs, params)
    assert [grad.data_ptr() for grad in separate(grads)] == [tensor.data_ptr() for tensor in written]
    assert all(grad.is_contiguous() for grad in grads)
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("form", FORMS)
def test_a_graph_holds_only_our_ops_and_views(backend, form):
    function, inputs, params = stacked_call(form)
    recorder = AotEagerAndRecordGraphs()
    torch.compiler.reset()
    assert_right(torch.compile(function, fullgraph=True, backend=recorder)(*inputs), inputs, params)
    nodes = [node for graph in (*recorder.fw_graphs, *recorder.bw_graphs) for node in graph.graph.nodes]
    ops = [node.target for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert [op for op in ops if not op.is_view] == [torch_ops.forward_op, torch_ops.backward_op]


@pytest.mark.parametrize("form", FORMS)
def test_every_option_at_once(backend, form):
    function, inputs, params = stacked_call(form, Masking(6, 2))
    params = scored(params, scale=0.2, softcap=1.5, alibi_slopes=slopes(2, 4))._replace(dropout=next_dropout(0.2))
    out, lse, p = function(*inputs, options=(0.2, 0.2, False, (6, 2), 1.5, params.scoring.alibi_slopes, False, True))
    assert (lse.shape, p.shape[:2]) == ((4, SHORT + LONG) if "varlen" in form else (2, 4, LONG), (2, 4))
    assert_right(out, inputs, params)
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("form", FORMS[1:3])
def test_gradients_with_a_graph_and_in_a_checkpoint(backend, form):
    function, inputs, params = stacked_call(form)
    assert all(grad.requires_grad for grad in assert_right(function(*inputs), inputs, params, create_graph=True))
    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=False)
    assert_right(checkpointed(*inputs), inputs, params)
    assert_counts(backend, forward=3, backward=1)


def test_only_q_needs_a_gradient(backend):
    function, (q, kv), params = stacked_call("kvpacked")
    out, dout = function(q, kv.detach()), randn(*q.shape)
    out.backward(dout)
    exact, unfused = (reference.results(params, heads_first(dout), dtype)[:2] for dtype in (torch.float64, q.dtype))
    assert reference.compare([heads_first(out), heads_first(q.grad)], exact, unfused) == []
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: gemsattn.flash_attn_qkvpacked_func(t), ValueError, r"qkv has shape .* \(B, L, 3, H, D\)"),
        (lambda t: gemsattn.flash_attn_kvpacked_func(t, None), TypeError, "kv must be a torch.Tensor"),
        (lambda t: gemsattn.flash_attn_kvpacked_func(t, t[None]), ValueError, r"kv has shape .* \(B, L, 2, H, D\)"),
        (lambda t: gemsattn.flash_attn_kvpacked_func(t[:1], t[None, :, 1:].half()), TypeError, "kv has dtype"),
        (lambda t: gemsattn.flash_attn_varlen_qkvpacked_func(t, [0, 5], 5), TypeError, "cu_seqlens must be"),
        (lambda t: gemsattn.flash_attn_varlen_qkvpacked_func(t, ints([0, 5]), -1), ValueError, "^max_seqlen must be"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(5, 3, 4, 16))
    assert_counts(None)
