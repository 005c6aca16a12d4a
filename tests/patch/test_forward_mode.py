"""SDPA in forward mode under `enable()`, against PyTorch's math path, which alone has tangents there."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gemsattn
from gemsattn.core import reference
from tests.helpers import (
    DEVICE,
    HALF,
    assert_counts,
    assert_right,
    backend_tables,
    in_force,
    make_qkv,
    randn,
    sdpa,
    size,
    with_rules,
)

LENGTH, DIM = size((10, 16), (200, 64))


@pytest.fixture(autouse=True)
def _strict(_fresh_state):
    gemsattn.enable(strict=True)


def on_the_math_path(function, *args):
    with gemsattn.disable(), sdpa_kernel(SDPBackend.MATH):
        return function(*args)


def assert_as_on_the_math_path(function, *args):
    torch.testing.assert_close(function(*args), on_the_math_path(function, *args), atol=size(5e-5, 1e-3), rtol=1e-3)


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def operands(*leading):
    return tuple(floats(*leading, LENGTH, DIM) for _ in range(3))


@pytest.mark.parametrize("form", ["causal", "mask", "bias"])
def test_jvp_is_as_accurate_as_promised(backend, form):
    qkv = make_qkv(heads=4, key_heads=2, grad=False)
    matrix = randn(*[qkv[0].shape[2]] * 2)
    primals = (*qkv, *[matrix] * (form == "bias"))
    options = {"causal": {"is_causal": True}, "mask": {"attn_mask": matrix > -1}, "bias": {}}[form]
    tangents = tuple(randn(*each.shape) for each in primals)

    def results(dtype):
        cast = (tuple(each.to(dtype) for each in side) for side in (primals, tangents))
        return jvp(lambda *inputs: sdpa(*inputs, **options, enable_gqa=True), *cast)

    got = results(HALF)
    assert_counts(backend, forward=1, tangent=1, handled=1)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # otherwise it computes in float32
    try:
        exact, unfused = (on_the_math_path(results, dtype) for dtype in (torch.float64, HALF))
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    assert reference.compare(got, exact, unfused, ["tout"]) == []


def test_a_meanflow_step_through_a_module(portable):
    layer = torch.nn.MultiheadAttention(2 * DIM, 2, batch_first=True, device=DEVICE)
    x, velocity = floats(2, 2, LENGTH, 2 * DIM)

    def step():
        out, tangent = jvp(lambda x: layer(x, x, x, need_weights=False)[0], (x,), (velocity,))
        loss = (out - (velocity - tangent).detach()).square().mean()
        return loss, torch.autograd.grad(loss, list(layer.parameters()))

    assert_as_on_the_math_path(step)
    assert_counts(portable, forward=1, backward=1, tangent=1, handled=1)


def scaled(factors, qkv):
    return sdpa(*(each * factor for each, factor in zip(qkv, factors, strict=True))).sin().mean()


@pytest.mark.parametrize(
    "function",
    [
        lambda qkv: jvp(vmap(sdpa), qkv, qkv[::-1]),
        lambda qkv: vmap(lambda *each: jvp(sdpa, each, each[::-1]))(*qkv),
        lambda qkv: jvp(sdpa, (qkv[0], qkv[1][0], qkv[2][0, 0]), (qkv[1], qkv[2][0], qkv[0][0, 0])),
        lambda qkv: jacfwd(scaled)(qkv[0].new_ones(3), qkv),
        lambda qkv: jacfwd(grad(scaled))(qkv[0].new_ones(3), qkv),
        lambda qkv: jvp(lambda *each: vjp(sdpa, *each)[1](qkv[0]), qkv, qkv[::-1]),
    ],
    ids=["jvp of vmap", "vmap of jvp", "broadcast", "jacfwd", "hessian", "jvp of vjp"],
)
def test_with_other_transforms(portable, function):
    assert_as_on_the_math_path(function, operands(2, 1, 2))
    assert_counts(portable, forward=1, tangent=1, handled=1)


def test_autocast_inside_vmap(portable):
    qkv = operands(2, 1, 2)
    with torch.autocast(DEVICE.type, HALF):
        got = jvp(vmap(sdpa), qkv, qkv)
    cast = tuple(each.flatten(0, 1).to(HALF) for each in qkv)
    assert all(torch.equal(each.flatten(0, 1), same) for each, same in zip(got, jvp(sdpa, cast, cast), strict=True))
    assert_counts(portable, forward=2, tangent=2, handled=2)


def test_what_the_math_path_lets_a_program_change_in_place(portable):
    leaves = [each.requires_grad_() for each in operands(1, 2)]
    visible = floats(LENGTH, LENGTH) > -1

    def step():
        q, k, v = (each.mT.contiguous().mT for each in leaves)  # no fused backend takes a strided last dimension
        mask = visible.clone()
        out, tangent = jvp(lambda q: sdpa(q, k, v, mask), (q,), (v.detach(),))
        assert out.is_contiguous()
        for tensor in (q, k, out):
            tensor.mul_(2)
        mask.logical_not_()
        return torch.autograd.grad(out, leaves, tangent.detach())

    assert_as_on_the_math_path(step)
    assert_counts(portable, forward=1, backward=1, tangent=1, handled=1)


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_checkpoint_without_tangents_is_recomputed_outside_forward_mode(portable, is_fused):
    qkv, one = make_qkv(), torch.ones((), device=DEVICE)
    qkv[0] = qkv[0] if is_fused else qkv[0].mT.contiguous().mT
    with forward_ad.dual_level():
        among_duals = checkpoint(sdpa, *qkv, use_reentrant=False)
    under_jvp = jvp(lambda factor: checkpoint(sdpa, *qkv, use_reentrant=False) * factor, (one,), (one,))[0]
    for out in (among_duals, under_jvp):
        assert_right(out, qkv)
    assert_counts(portable, forward=4, backward=2, handled=4)


def test_the_gradient_of_a_tangent_under_saved_tensor_hooks(portable):
    qkv = tuple(each.requires_grad_() for each in operands(1, 2))

    def gradients():
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return torch.autograd.grad(jvp(sdpa, qkv, qkv[::-1])[1].square().sum(), qkv)

    assert_as_on_the_math_path(gradients)
    assert_counts(portable, forward=1, tangent=1, handled=1)


def test_a_checkpoint_around_dual_tensors(portable):
    q, k, v = (each.requires_grad_() for each in operands(1, 2))

    def block(q):
        with forward_ad.dual_level():
            out, tangent = forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q, k.detach()), k, v))
        return out * tangent.detach()

    def gradient():
        return torch.autograd.grad(checkpoint(block, q, use_reentrant=False).sum(), (q, k, v))

    assert_as_on_the_math_path(gradient)
    assert_counts(portable, forward=2, backward=1, tangent=2, handled=2)


def test_the_tables_hand_nothing_back():
    qkv = operands(1, 2)
    with gemsattn.enable(), with_rules("{when: {pass: [forward, tangent]}, use: pytorch}"):
        assert_as_on_the_math_path(jvp, sdpa, qkv, qkv)
    assert_counts("portable", forward=1, tangent=1, handled=1)


def test_without_a_tangent_kernel_the_math_path_runs():
    qkv, (table,) = operands(1, 2), backend_tables("portable").tables
    with gemsattn.enable(), in_force(table._replace(rules=[r for r in table.rules if "tangent" not in r.directions])):
        assert_as_on_the_math_path(jvp, sdpa, qkv, qkv)
    assert_counts("portable", forward=1, reasons={"no kernel": 1})


def test_a_nested_jvp_goes_to_the_math_path():
    qkv, function = operands(1, 2), jacfwd(jacfwd(scaled))
    with pytest.raises(NotImplementedError, match="the tangent of a tangent"):
        function(floats(3), qkv)
    with gemsattn.enable():
        assert_as_on_the_math_path(function, floats(3), qkv)
    assert_counts(None, reasons={"nested jvp": 1})


def test_what_we_do_not_take_stays_with_pytorch():
    qkv = tuple(each.double().mT.contiguous().mT for each in operands(1, 2))
    with gemsattn.enable():
        assert_as_on_the_math_path(jvp, sdpa, qkv, qkv)
        with sdpa_kernel(SDPBackend.MATH):
            assert_as_on_the_math_path(jvp, sdpa, *[operands(1, 2)] * 2)
    assert_counts(None, reasons={"dtype float64": 1, "sdpa_kernel(MATH)": 1})


def test_a_compiled_jvp_runs_eagerly_where_pytorch_cannot_trace_it(portable):
    """A traced graph is the same with and without gemsattn, and PyTorch's fused ops have no tangent."""
    torch.compiler.reset()
    qkv = operands(1, 2)
    got = torch.compile(lambda *qkv: jvp(sdpa, qkv, qkv[::-1]), backend="aot_eager")(*qkv)
    torch.testing.assert_close(got, on_the_math_path(jvp, sdpa, qkv, qkv[::-1]), atol=1e-4, rtol=1e-3)
    assert_counts(portable, forward=1, tangent=1, handled=1)
