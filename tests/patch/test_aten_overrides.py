"""The fused ATen ops, called directly. Under the interpreter the GPU's ops are registered on the CPU too."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gemsattn
from tests.helpers import (
    CAUSAL,
    ON_GPU,
    TOP_LEFT,
    additive,
    assert_counts,
    assert_one_pattern,
    assert_right,
    compile_whole,
    make_qkv,
    next_dropout,
    randn,
    size,
)

aten = torch.ops.aten
OPS = {
    "flash": (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True, scale=0.2), CAUSAL),
    "efficient": (
        lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, True, scale=0.2),
        TOP_LEFT,
    ),
    "cudnn": (lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True, scale=0.2), TOP_LEFT),
}
if not ON_GPU:
    OPS["cpu"] = (
        lambda *qkv: aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, True, scale=0.2),
        TOP_LEFT,
    )
NATIVE = list(OPS) if ON_GPU else ["cpu"]


def inputs(**kwargs):
    return make_qkv(size(20, 300), size(30, 500), batch=2, **kwargs)


def layouts(results):
    return [(r.shape, r.stride(), r.dtype) if isinstance(r, torch.Tensor) else r for r in results]


@pytest.mark.parametrize("op", OPS)
def test_a_backward_follows_our_forward(backend, op):
    call, masking = OPS[op]
    qkv = inputs(heads=2, key_heads=1)
    with gemsattn.enable(strict=True):
        out = call(*qkv)[0]
    assert_right(out, qkv, masking, 0.2)
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.parametrize("op", OPS)
def test_a_single_key_gives_the_scores_no_gradient(backend, op):
    qkv = make_qkv(20, 1)
    with gemsattn.enable(strict=True):
        out = OPS[op][0](*qkv)[0]
    assert not any(grad.any() for grad in torch.autograd.grad(out, qkv[:2], randn(*out.shape)))
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.parametrize("op", NATIVE)
def test_a_backward_follows_pytorchs_forward(op):
    call, masking = OPS[op]
    qkv = inputs()
    with gemsattn.enable():
        with gemsattn.disable():
            out = call(*qkv)[0]
        assert_right(out, qkv, masking, 0.2)
    assert_counts(None)


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("op", NATIVE)
def test_an_offloaded_backward_is_ours_if_its_forward_or_the_switch_is(backend, op, ours_first):
    call, masking = OPS[op]
    qkv = inputs()
    first, second = (gemsattn.enable, gemsattn.disable) if ours_first else (gemsattn.disable, gemsattn.enable)
    with first(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        out = call(*qkv)[0]
    with second():
        assert_right(out, qkv, masking, 0.2)
    assert_counts(backend, forward=int(ours_first), backward=1, handled=int(ours_first))


@pytest.mark.parametrize("op", NATIVE)
def test_an_offloaded_backward_is_pytorchs_if_neither_is_ours(op):
    call, qkv = OPS[op][0], inputs()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor), gemsattn.enable():
        call(*qkv)
        gemsattn.reset_stats()
        with gemsattn.disable():
            out = call(*qkv)[0]
    out.backward(randn(*out.shape))  # laid out as in the other tests: PyTorch's plan for cuDNN keeps the first layout
    assert_counts(None)


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("op", NATIVE)
def test_a_checkpoint_recomputes_a_fused_op_as_it_first_ran(portable, op, ours_first):
    call, masking = OPS[op]
    qkv = inputs()
    first, second = (gemsattn.enable, gemsattn.disable) if ours_first else (gemsattn.disable, gemsattn.enable)
    with gemsattn.enable(), first():
        out = checkpoint(call, *qkv, use_reentrant=False)[0]
    with second():
        assert_right(out, qkv, masking, 0.2)
    assert_counts(portable, forward=2 * ours_first, backward=int(ours_first), handled=2 * ours_first)


def test_rows_of_a_finite_fill_keep_their_gradient_through_offloading(backend):
    qkv = make_qkv(size(32, 256), dtype=torch.bfloat16)
    bias = qkv[0].new_zeros((*qkv[0].shape[:3], qkv[1].shape[2]))
    bias[:, :, :5] = torch.finfo(bias.dtype).min
    with gemsattn.enable(strict=True), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        out = aten._scaled_dot_product_efficient_attention(*qkv, bias, True)[0]
    assert_right(out, qkv, mask=bias)
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_results_are_laid_out_as_the_meta_kernels_say(op, contiguous):
    def run(qkv):
        qkv = [tensor.detach().requires_grad_() for tensor in qkv]
        results = OPS[op][0](*qkv)
        return layouts([*results, *torch.autograd.grad(results[0], qkv, torch.ones_like(results[0]))])

    qkv = inputs(dim_v=32 if op in ("efficient", "cudnn") else 64)
    qkv = [tensor.contiguous() for tensor in qkv] if contiguous else qkv
    with gemsattn.enable(strict=True):
        assert run(qkv) == run([tensor.to("meta") for tensor in qkv])
    assert gemsattn.stats().handled == 1


def test_an_expanded_query_gets_the_meta_kernels_layout_at_another_value_dim(backend):
    q, k, v = inputs(dim_v=32, grad=False)
    qkv, call = [q[:1].expand(q.shape), k, v], OPS["cudnn"][0]
    expected = call(*(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in qkv))[0]
    with gemsattn.enable(strict=True):
        out = call(*qkv)[0]
    assert out.stride() == expected.stride()
    assert_right(out, qkv, TOP_LEFT, 0.2)
    assert_counts(backend, forward=1, handled=1)


def test_the_efficient_op_may_omit_the_log_sum_exp(backend):
    """A backward may come all the same, and then has to run the forward again."""
    qkv = inputs()
    with gemsattn.enable(strict=True):
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(*qkv, None, False)
    assert lse.shape == (2, 2, 0)
    assert_right(out, qkv)
    assert_counts(backend, forward=2, backward=1, handled=1)


@pytest.mark.parametrize("op", OPS)
def test_inductor_accepts_the_results(backend, op):
    call, masking = OPS[op]
    qkv = inputs()
    torch.compiler.reset()
    with gemsattn.enable(strict=True):
        assert_right(compile_whole(lambda *x: call(*x)[0])(*qkv), qkv, masking, 0.2)
    assert_counts(backend, forward=1, backward=1, handled=1)


def with_everything(op, qkv, bias, dropout_p):
    if op == "flash":
        return aten._scaled_dot_product_flash_attention(*qkv, dropout_p)[0]
    return getattr(aten, f"_scaled_dot_product_{op}_attention")(*qkv, bias, True, dropout_p)[0]


def bias_for(op, qkv):
    """Only the efficient op has a gradient for it."""
    shape = (*qkv[0].shape[:3], qkv[1].shape[2])
    return None if op == "flash" else randn(*shape).requires_grad_(op == "efficient")


@pytest.mark.parametrize("how", ["eager", "offloaded", "compiled"])
@pytest.mark.parametrize("op", ["flash", "efficient", "cudnn"])
def test_our_dropout_gets_our_backward_whatever_the_switch(backend, op, how):
    qkv = inputs()
    bias, dropout = bias_for(op, qkv), next_dropout(0.3)
    torch.compiler.reset()
    call = compile_whole(with_everything) if how == "compiled" else with_everything
    offload = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor)
    with gemsattn.enable(strict=True), offload if how == "offloaded" else contextlib.nullcontext():
        out = call(op, qkv, bias, 0.3)
    assert_right(out, qkv, mask=bias, dropout=dropout)
    assert_counts(backend, forward=1, backward=1, handled=1, bias_gradient=int(op == "efficient"))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["flash", "efficient", "cudnn"])
def test_pytorchs_dropout_gets_pytorchs_backward_whatever_the_switch(op):
    qkv = inputs()
    with gemsattn.enable(strict=True):
        with_everything(op, qkv, None, 0.3)
        gemsattn.reset_stats()
        with gemsattn.disable(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            out = with_everything(op, qkv, None, 0.3)
        (dv,) = torch.autograd.grad(out, qkv[2], out)
    assert_one_pattern(out, qkv[2], dv)
    assert_counts(None)


def test_a_bias_and_is_causal_both_apply(backend):
    qkv = inputs()
    bias = bias_for("cudnn", qkv)
    with gemsattn.enable(strict=True):
        out = aten._scaled_dot_product_cudnn_attention(*qkv, bias, True, 0.0, True)[0]
    assert_right(out, qkv, TOP_LEFT, mask=bias)
    assert_counts(backend, forward=1, backward=1, handled=1)


def test_cudnns_spelling_of_false_hides_a_whole_row(backend):
    qkv = inputs()
    visible = randn(1, 1, qkv[0].shape[2], qkv[1].shape[2]) > 0
    visible[:, :, 3] = False
    with gemsattn.enable(strict=True):
        out = with_everything("cudnn", qkv, additive(visible, -65504.0), 0.0)
    assert not assert_right(out, qkv, mask=visible)[0][:, :, 3].any()
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.no_gpu
def test_a_declined_call_with_nothing_below_it_raises():
    qkv = inputs()
    with gemsattn.enable(), pytest.raises(NotImplementedError, match="has no kernel for cpu"):
        aten._scaled_dot_product_cudnn_attention(*qkv, None, True, return_debug_mask=True)
    assert_counts(None)


@pytest.mark.parametrize("heads", [1, 2])
def test_the_efficient_ops_log_sum_exp_is_padded_with_infinity(portable, heads):
    with gemsattn.enable(strict=True):
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        lse = efficient(*make_qkv(20, batch=1, heads=heads, grad=False), None, True)[1]
    assert lse.isposinf().tolist() == [[[False] * 20 + [True] * 12] * heads]
