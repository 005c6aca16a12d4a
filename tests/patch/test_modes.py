"""`F.scaled_dot_product_attention` where the SDPA override steps aside and an ATen override takes the call."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemsattn
from gemsattn.core import reference
from gemsattn.patch.adapters import CPU_OPS, GPU_OPS
from tests.helpers import (
    DEVICE,
    TOP_LEFT,
    assert_counts,
    assert_one_pattern,
    assert_right,
    compile_whole,
    describe_call,
    make_qkv,
    next_dropout,
    randn,
    sdpa,
    size,
)


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True)


@pytest.fixture(autouse=True)
def _strict(_fresh_state):
    torch.compiler.reset()
    gemsattn.enable(strict=True)


def assert_right_after_backward(out, params):
    """Reentrant checkpoints do not work with `autograd.grad`."""
    dout = randn(*out.shape)
    out.backward(dout)
    assert reference.faults([out, *(t.grad for t in params.qkv)], params, dout) == []


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint(backend, reentrant):
    qkv = make_qkv()
    assert_right_after_backward(
        checkpoint.checkpoint(causal, *qkv, use_reentrant=reentrant), describe_call(qkv, TOP_LEFT)
    )
    assert_counts(backend, forward=2, backward=1, handled=2)


def test_a_selective_checkpoint_keeps_the_result(backend):
    saved = [getattr(torch.ops.aten, op.forward_op).default for op in (*CPU_OPS, *GPU_OPS)]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    qkv = make_qkv()
    assert_right(checkpoint.checkpoint(causal, *qkv, use_reentrant=False, context_fn=contexts), qkv, TOP_LEFT)
    assert_counts(backend, forward=1, backward=1, handled=1)


def test_a_checkpoint_whose_first_pass_runs_under_a_mode(backend):
    qkv = make_qkv()
    with FlopCounterMode(display=False):
        out = checkpoint.checkpoint(causal, *qkv, use_reentrant=False)
    assert_right(out, qkv, TOP_LEFT)
    assert_counts(backend, forward=2, backward=1, handled=2)


def for_the_math_path():
    q, k, v = make_qkv()
    return [q.mT.contiguous().mT, k, v]  # no fused backend takes a strided last dimension


def test_a_checkpoint_takes_the_math_path_too(backend):
    qkv = for_the_math_path()
    with FlopCounterMode(display=False):
        out = checkpoint.checkpoint(causal, *qkv, use_reentrant=False)
    assert_right(out, qkv, TOP_LEFT)
    assert_counts(backend, forward=2, backward=1, handled=2)


@pytest.mark.parametrize("make", [for_the_math_path, make_qkv])
@pytest.mark.parametrize("ours_first", [True, False])
def test_a_checkpoint_is_recomputed_as_it_first_ran(portable, make, ours_first):
    def twice(q, k, v):
        with gemsattn.disable():
            zeros = 0 * causal(q, k, v)
        return causal(q, k, v) + zeros

    qkv = make()
    first, later = (gemsattn.enable, gemsattn.disable) if ours_first else (gemsattn.disable, gemsattn.enable)
    with first():
        out = checkpoint.checkpoint(twice, *qkv, use_reentrant=False)
        expected = torch.autograd.grad(twice(*qkv).sum(), qkv)
    gemsattn.reset_stats()
    with later():
        for _ in range(2):
            got = torch.autograd.grad(out.sum(), qkv, retain_graph=True)
            torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02)  # stock's atomics vary
    runs = 2 * ours_first
    assert_counts(portable, forward=runs, backward=runs, handled=runs)


def test_the_math_path_under_a_mode_is_counted():
    with FlopCounterMode(display=False):
        with pytest.raises(NotImplementedError, match="chose its math path"):
            causal(*for_the_math_path())
        with gemsattn.enable():
            causal(*for_the_math_path())
    assert_counts(None, reasons={"math path under a mode": 1})


def padded_causal(length):
    """The first rows are all False."""
    keys = torch.arange(length, device=DEVICE)
    return ((keys <= keys[:, None]) & (keys >= length // 2))[None, None]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_repeats_the_dropout(backend, reentrant):
    qkv = make_qkv()
    mask, dropout = padded_causal(qkv[0].shape[2]), next_dropout(0.3)
    out = checkpoint.checkpoint(sdpa, *qkv, mask, 0.3, use_reentrant=reentrant)
    assert_right_after_backward(out, describe_call(qkv, mask=mask, dropout=dropout))
    assert_counts(backend, forward=2, backward=1, handled=2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_repeats_the_dropout_whatever_the_switch_says_by_then(backend, reentrant):
    """Both directions, from one seed."""
    for first, later, calls in ((gemsattn.disable, gemsattn.enable, 0), (gemsattn.enable, gemsattn.disable, 1)):
        torch.manual_seed(5)
        qkv = make_qkv()
        with first():
            out = checkpoint.checkpoint(sdpa, *qkv, None, 0.5, use_reentrant=reentrant)
        with later():
            out.backward(out.detach())
        assert_one_pattern(out, qkv[2], qkv[2].grad)
        assert_counts(backend, forward=2 * calls, backward=calls, handled=2 * calls)


def test_a_checkpoint_keeps_the_zeros_of_rows_without_keys_in_float16(backend):
    qkv = make_qkv(dtype=torch.float16)
    mask = padded_causal(qkv[0].shape[2])
    out = checkpoint.checkpoint(sdpa, *qkv, mask, use_reentrant=False)
    assert not out[:, :, 0].any()
    assert_right(out, qkv, mask=mask)
    assert_counts(backend, forward=2, backward=1, handled=2)


def test_per_sample_gradients_with_dropout_go_to_the_math_path():
    def loss(v, q, k):
        out = sdpa(q, k, v, padded_causal(q.shape[2]), 0.5)
        return out.float().square().sum() / 2, out

    q, k, v = (tensor[:, None] for tensor in make_qkv(batch=3, grad=False))
    with gemsattn.enable():
        dv, out = torch.vmap(torch.func.grad(loss, has_aux=True), randomness="different")(v, q, k)
    assert_one_pattern(out, v, dv)
    assert_counts(None, reasons={"dropout under vmap of grad": 1})


def test_compile_with_a_mask(backend):
    qkv = make_qkv(size(35, 1001))
    mask = padded_causal(qkv[0].shape[2])
    assert_right(compile_whole(sdpa)(*qkv, mask), qkv, mask=mask)
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compile_with_dropout_and_a_learned_bias(backend, checkpointed):
    """The CPU has no fused op for either."""
    function = functools.partial(checkpoint.checkpoint, sdpa, use_reentrant=False) if checkpointed else sdpa
    compiled = compile_whole(lambda *inputs: function(*inputs, 0.5))
    inputs = [*make_qkv(333), randn(1, 2, 333, 333).requires_grad_()]
    out, again = compiled(*inputs), compiled(*inputs)
    with gemsattn.disable():
        *_, dv, dbias = torch.autograd.grad(out, inputs, out.detach())
    assert_one_pattern(out, inputs[2], dv)
    assert dbias.any()
    assert not torch.equal(out, again)
    assert_counts(backend, forward=2 + checkpointed, backward=1, handled=2 + checkpointed, bias_gradient=1)


def test_compile_with_dynamic_shapes(backend):
    compiled = compile_whole(causal, dynamic=True)
    for length, stance in ((size(20, 300), "default"), (size(33, 555), "fail_on_recompile")):
        qkv = make_qkv(length, batch=3)
        with torch.compiler.set_stance(stance):
            assert_right(compiled(*qkv), qkv, TOP_LEFT)
        assert_counts(backend, forward=1, backward=1, handled=1)


def test_a_compiled_function_follows_the_switch(backend):
    compiled, qkv = compile_whole(causal), make_qkv(grad=False)
    for enabled in (False, True, False):
        with gemsattn.enable() if enabled else gemsattn.disable(), torch.inference_mode():
            out = compiled(*qkv)
        assert_right(out, qkv, TOP_LEFT)
        assert_counts(backend, forward=int(enabled), handled=int(enabled))


def test_traced_graphs_do_not_depend_on_the_switch():
    graphs = []

    def record(module, _inputs):
        graphs.append([node.target for node in module.graph.nodes])
        return module

    for switch in (gemsattn.disable, gemsattn.enable):
        torch.compiler.reset()
        with switch():
            torch.compile(causal, backend=aot_autograd(fw_compiler=record), fullgraph=True)(*make_qkv())
    assert graphs[0] == graphs[1]
    assert gemsattn.stats().handled == 1


def test_compiled_autograd(backend):
    qkv = make_qkv()
    out = causal(*qkv)
    dout = randn(*out.shape)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        out.backward(dout)
    assert reference.faults([out, *(t.grad for t in qkv)], describe_call(qkv, TOP_LEFT), dout) == []
    assert_counts(backend, forward=1, backward=1, handled=1)


def test_dynamo_does_not_compile_the_hooks(backend):
    @torch.compiler.disable(recursive=False)
    def skipped(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    graphs = []
    torch.compile(lambda *qkv: skipped(*qkv), backend=lambda module, _: graphs.append(module) or module)(*make_qkv())
    assert graphs == []
    assert_counts(backend, forward=1, handled=1)


def test_export(backend):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return causal(q, k, v)

    qkv = make_qkv(grad=False)
    program = torch.export.export(Module(), tuple(qkv))
    assert "gemsattn" not in str([node.target for node in program.run_decompositions().graph.nodes])
    assert_counts(None)
    assert_right(program.module()(*qkv), qkv, TOP_LEFT)
    assert_counts(backend, forward=1, handled=1)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(backend):
    qkv = make_qkv(batch=4)
    out = torch.vmap(causal)(*(tensor.unflatten(0, (2, 2)) for tensor in qkv))
    assert_right(out.flatten(0, 1), qkv, TOP_LEFT)
    calls = size(2, 1)  # only the GPU's ops have a batching rule
    assert_counts(backend, forward=calls, backward=calls, handled=calls)


@pytest.mark.gpu
def test_vmap_hides_the_gradient_from_the_efficient_op(portable):
    qkv = make_qkv(batch=4, dtype=torch.float32)
    out = torch.vmap(causal)(*(tensor.unflatten(0, (2, 2)) for tensor in qkv))
    assert_right(out.flatten(0, 1), qkv, TOP_LEFT)
    assert_counts(portable, forward=2, backward=1, handled=1)


def test_func_grad(backend):
    qkv = make_qkv(grad=False)
    dout = randn(*qkv[0].shape)
    out, pull_back = torch.func.vjp(causal, *qkv)
    assert reference.faults([out, *pull_back(dout)], describe_call(qkv, TOP_LEFT), dout) == []
    assert_counts(backend, forward=1, backward=1, handled=1)


def test_fake_and_meta_tensors_are_not_counted():
    qkv = make_qkv()
    assert causal(*(tensor.to("meta") for tensor in qkv)).shape == qkv[0].shape
    with torch._subclasses.FakeTensorMode() as mode:
        assert causal(*map(mode.from_tensor, qkv)).shape == qkv[0].shape
    assert_counts(None)


@pytest.mark.gpu
def test_cuda_graph(backend):
    qkv, dout = make_qkv(600, heads=32), randn(2, 32, 600, 64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = causal(*qkv)
        grads = torch.autograd.grad(out, qkv, dout)
    for _ in range(3):
        for tensor in (*qkv, dout):
            tensor.detach().normal_()
        graph.replay()
        assert reference.faults([out, *grads], describe_call(qkv, TOP_LEFT), dout) == []
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_mask_and_draws_anew(backend):
    qkv, dout, mask = make_qkv(600, heads=32), randn(2, 32, 600, 64), padded_causal(600)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sdpa(*qkv, mask, 0.3)
        grads = torch.autograd.grad(out, qkv, dout)
    seeds = set()
    for _ in range(3):
        mask.logical_not_()
        dropout = next_dropout(0.3)
        seeds.add(dropout.seed.item())
        graph.replay()
        assert reference.faults([out, *grads], describe_call(qkv, mask=mask, dropout=dropout), dout) == []
    assert len(seeds) == 3
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.gpu
def test_inductors_cuda_graphs_with_dropout(backend, monkeypatch):
    # PyTorch zeroes the graph's generator offset on the capturing stream, and Inductor replays on another without
    # waiting. On a busy GPU the zero can land last, and any random op then draws from offset 0.
    end = torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda graph: (end(graph), torch.cuda.synchronize()))
    compiled = torch.compile(lambda *qkv: sdpa(*qkv, dropout_p=0.3) * 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        qkv, dropout = make_qkv(600, heads=32), next_dropout(0.3)
        assert_right(compiled(*qkv), qkv, dropout=dropout)
    assert_counts(backend, forward=2, backward=2, handled=2)


@pytest.mark.gpu
def test_inductors_cuda_graphs(backend):
    compiled = torch.compile(lambda *qkv: causal(*qkv) * 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        qkv = make_qkv(600, heads=32)
        assert_right(compiled(*qkv), qkv, TOP_LEFT)
    assert_counts(backend, forward=2, backward=2, handled=2)  # the warm-up and the capture
