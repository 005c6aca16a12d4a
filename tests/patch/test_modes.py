"""`F.scaled_dot_product_attention` where the router steps aside and a leaf takes the call."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemsattn
from gemsattn.ops import reference
from gemsattn.patch.adapters import CPU_LEAVES, GPU_LEAVES
from tests.helpers import (
    TOP_LEFT,
    assert_counts,
    assert_right,
    compile_whole,
    describe_call,
    make_qkv,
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


def assert_right_after_backward(out, qkv):
    """Reentrant checkpoints do not work with `autograd.grad`."""
    dout = randn(*out.shape)
    out.backward(dout)
    assert reference.faults([out, *(t.grad for t in qkv)], describe_call(qkv, TOP_LEFT), dout) == []


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint(family, reentrant):
    qkv = make_qkv()
    assert_right_after_backward(checkpoint.checkpoint(causal, *qkv, use_reentrant=reentrant), qkv)
    assert_counts(family, forward=2, backward=1, handled=2)


def test_a_selective_checkpoint_keeps_the_result(family):
    saved = [getattr(torch.ops.aten, leaf.name).default for leaf in (*CPU_LEAVES, *GPU_LEAVES)]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    qkv = make_qkv()
    assert_right(checkpoint.checkpoint(causal, *qkv, use_reentrant=False, context_fn=contexts), qkv, TOP_LEFT)
    assert_counts(family, forward=1, backward=1, handled=1)


def test_a_checkpoint_whose_first_pass_runs_under_a_mode(family):
    qkv = make_qkv()
    with FlopCounterMode(display=False):
        out = checkpoint.checkpoint(causal, *qkv, use_reentrant=False)
    assert_right(out, qkv, TOP_LEFT)
    assert_counts(family, forward=2, backward=1, handled=2)


def test_the_math_path_under_a_checkpoint_is_counted():
    q, k, v = make_qkv()
    qkv = [q.mT.contiguous().mT, k, v]  # no fused backend takes a strided last dimension
    with pytest.raises(NotImplementedError, match="chose its math path"):
        checkpoint.checkpoint(causal, *qkv, use_reentrant=False)
    with gemsattn.enable():
        checkpoint.checkpoint(causal, *qkv, use_reentrant=False)
    assert_counts(None, reasons={"math path under a mode": 1})


def test_compile_with_dynamic_shapes(family):
    compiled = compile_whole(causal, dynamic=True)
    for length, stance in ((size(20, 300), "default"), (size(33, 555), "fail_on_recompile")):
        qkv = make_qkv(length, batch=3)
        with torch.compiler.set_stance(stance):
            assert_right(compiled(*qkv), qkv, TOP_LEFT)
        assert_counts(family, forward=1, backward=1, handled=1)


def test_a_compiled_function_follows_the_switch(family):
    compiled, qkv = compile_whole(causal), make_qkv(grad=False)
    for enabled in (False, True, False):
        with gemsattn.enable() if enabled else gemsattn.disable(), torch.inference_mode():
            out = compiled(*qkv)
        assert_right(out, qkv, TOP_LEFT)
        assert_counts(family, forward=int(enabled), handled=int(enabled))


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


def test_compiled_autograd(family):
    qkv = make_qkv()
    out = causal(*qkv)
    dout = randn(*out.shape)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        out.backward(dout)
    assert reference.faults([out, *(t.grad for t in qkv)], describe_call(qkv, TOP_LEFT), dout) == []
    assert_counts(family, forward=1, backward=1, handled=1)


def test_dynamo_does_not_compile_the_hooks(family):
    @torch.compiler.disable(recursive=False)
    def skipped(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    graphs = []
    torch.compile(lambda *qkv: skipped(*qkv), backend=lambda module, _: graphs.append(module) or module)(*make_qkv())
    assert graphs == []
    assert_counts(family, forward=1, handled=1)


def test_export(family):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return causal(q, k, v)

    qkv = make_qkv(grad=False)
    program = torch.export.export(Module(), tuple(qkv))
    assert "gemsattn" not in str([node.target for node in program.run_decompositions().graph.nodes])
    assert_counts(None)
    assert_right(program.module()(*qkv), qkv, TOP_LEFT)
    assert_counts(family, forward=1, handled=1)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(family):
    qkv = make_qkv(batch=4)
    out = torch.vmap(causal)(*(tensor.unflatten(0, (2, 2)) for tensor in qkv))
    assert_right(out.flatten(0, 1), qkv, TOP_LEFT)
    calls = size(2, 1)  # only the GPU's ops have a batching rule
    assert_counts(family, forward=calls, backward=calls, handled=calls)


@pytest.mark.gpu
def test_vmap_hides_the_gradient_from_the_efficient_leaf(portable):
    qkv = make_qkv(batch=4, dtype=torch.float32)
    out = torch.vmap(causal)(*(tensor.unflatten(0, (2, 2)) for tensor in qkv))
    assert_right(out.flatten(0, 1), qkv, TOP_LEFT)
    assert_counts(portable, forward=2, backward=1, handled=1)


def test_func_grad(family):
    qkv = make_qkv(grad=False)
    dout = randn(*qkv[0].shape)
    out, pull_back = torch.func.vjp(causal, *qkv)
    assert reference.faults([out, *pull_back(dout)], describe_call(qkv, TOP_LEFT), dout) == []
    assert_counts(family, forward=1, backward=1, handled=1)


def test_fake_and_meta_tensors_are_not_counted():
    qkv = make_qkv()
    assert causal(*(tensor.to("meta") for tensor in qkv)).shape == qkv[0].shape
    with torch._subclasses.FakeTensorMode() as mode:
        assert causal(*map(mode.from_tensor, qkv)).shape == qkv[0].shape
    assert_counts(None)


@pytest.mark.gpu
def test_cuda_graph(family):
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
    assert_counts(family, forward=1, backward=1, handled=1)


@pytest.mark.gpu
def test_inductors_cuda_graphs(family):
    compiled = torch.compile(lambda *qkv: causal(*qkv) * 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        qkv = make_qkv(600, heads=32)
        assert_right(compiled(*qkv), qkv, TOP_LEFT)
    assert_counts(family, forward=2, backward=2, handled=2)  # the warm-up and the capture
