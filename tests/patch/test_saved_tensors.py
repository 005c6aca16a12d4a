"""What a program may do to a call's tensors around it: change them in place, or make them in inference mode."""

import contextlib
import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gemsattn
from tests.helpers import DEVICE, ON_GPU, assert_counts, assert_right, make_qkv, randn, run_python, sdpa, size


def changing(changed, x, bias):
    tensors = {"q": x * 1, "k": x * 0.5, "v": x + 1, "bias": bias * 1}
    if x.dim() == 4:
        tensors["q"] = tensors["q"].mT.contiguous().mT  # no fused backend takes a strided last dimension
    tensors["out"] = sdpa(*tensors.values())
    tensors[changed] *= 2
    return tensors["out"] * tensors["out"] + tensors["q"]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(("shape", "learned"), [((2, 24, 16), True), ((1, 2, 24, 16), False)])
@pytest.mark.parametrize("changed", ["q", "k", "bias", "out"])
def test_what_the_math_path_lets_change_in_place_may(portable, changed, shape, learned, checkpointed):
    x, bias = randn(*shape, dtype=torch.float32).requires_grad_(), randn(24, 24, dtype=torch.float32)
    sources = [x, bias.requires_grad_()] if learned else [x]
    expected = torch.autograd.grad(changing(changed, x, bias).sum(), sources)
    run = functools.partial(checkpoint, changing, use_reentrant=False) if checkpointed else changing
    with gemsattn.enable(strict=True):
        got = torch.autograd.grad(run(changed, x, bias).sum(), sources)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    calls = 1 + checkpointed
    assert_counts(portable, forward=calls, backward=1, handled=calls, bias_gradient=int(learned))


@pytest.mark.parametrize("changed", range(3))
def test_inputs_that_flash_attention_would_pad_may_change_in_place(portable, changed):
    qkv = make_qkv(dim=20)
    for _ in range(2):  # the second call is a prepared one
        given = [tensor * 1 for tensor in qkv]
        with gemsattn.enable(strict=True):
            out = sdpa(*given)
        given[changed].mul_(2)
        assert_right(out, qkv)
    assert_counts(portable, forward=2, backward=2, handled=2)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("expanded", [False, True])
def test_a_bias_that_efficient_attention_would_pad_may_change_in_place(portable, expanded, learned):
    length = size(21, 333)
    qkv, bias = make_qkv(length), randn(1, 1, length, length).requires_grad_(learned)
    for _ in range(2):
        given = bias * 1
        with gemsattn.enable(strict=True), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            out = sdpa(*qkv, given.expand(-1, 2, -1, -1) if expanded else given)
        given.mul_(2)
        assert_right(out, qkv, mask=bias)
    assert_counts(portable, forward=2, backward=2, handled=2, bias_gradient=2 * learned)


@pytest.mark.gpu
@pytest.mark.parametrize("changed", ["q", "k", "v", "bias", "out"])
@pytest.mark.parametrize("length", [None, 64, 61])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 64), (torch.bfloat16, 20), (torch.float32, 20)])
def test_whatever_stock_lets_change_in_place_may(portable, dtype, dim, length, changed):
    qkv = make_qkv(length or 64, dim=dim, dtype=dtype)
    bias = length and randn(1, 1, length, length, dtype=dtype)

    def gradients(factor):
        tensors = {name: tensor * 1 for name, tensor in zip("qkv", qkv, strict=True)}
        if length:
            tensors["bias"] = bias * 1
        tensors["out"] = sdpa(*tensors.values())
        loss = tensors["out"].float().sum()
        if factor and changed in tensors:
            tensors[changed].mul_(factor)
        return torch.autograd.grad(loss, qkv)

    try:
        gradients(2)
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        return
    with gemsattn.enable(strict=True):
        assert all(map(torch.equal, gradients(2), gradients(None)))


@pytest.mark.parametrize("grad", [False, True])
def test_the_math_paths_output_is_contiguous(portable, grad):
    q, k, v = make_qkv(grad=grad)
    qkv = [q, k.mT.contiguous().mT, v]
    assert sdpa(*qkv).is_contiguous()
    with gemsattn.enable(strict=True):
        out = sdpa(*qkv)
    assert out.is_contiguous()
    assert_right(out, qkv)
    assert_counts(portable, forward=1, backward=int(grad), handled=1)


def test_the_first_enable_may_lie_inside_a_checkpoint():
    script = f"""
import torch, gemsattn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
def layers(x):
    y = sdpa(x, x, x)
    with gemsattn.enable():
        return sdpa(y, y, y)
x = torch.randn(8, 16, device="{DEVICE}", requires_grad=True)
got = torch.autograd.grad(checkpoint(layers, x, use_reentrant=False).sum(), x)
torch.testing.assert_close(got, torch.autograd.grad(layers(x).sum(), x))
print(gemsattn.stats().handled)
"""
    assert run_python("-c", script, TRITON_INTERPRET=size("1", "0")).split() == ["3"]


def test_a_fused_call_that_pytorch_would_not_pad_saves_its_own_tensors(portable):
    length = size(24, 320)
    tensors = [*make_qkv(length), randn(1, 1, length, length)]
    with gemsattn.enable(strict=True), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = sdpa(*tensors)
    assert [each.data_ptr() for each in out.grad_fn.saved_tensors[:4]] == [each.data_ptr() for each in tensors]


def test_only_calls_of_the_math_path_pay_for_copies(portable):
    qkv = make_qkv()
    mask = randn(1, 1, 1, qkv[1].shape[2]) > -1
    takes_no_mask = SDPBackend.FLASH_ATTENTION if ON_GPU else SDPBackend.EFFICIENT_ATTENTION
    gemsattn.enable(strict=True)
    assert sdpa(*qkv, mask).grad_fn.name() == "GemsAttentionBackward"
    with sdpa_kernel([takes_no_mask, SDPBackend.MATH]):
        out = sdpa(*qkv, mask)
    assert_right(out.mul_(1), qkv, mask=mask)
    assert_counts(portable, forward=2, backward=1, handled=2)


def test_a_bias_from_inference_mode_serves_a_call_of_rank_3_in_training(portable):
    x, bias = randn(2, 24, 16, dtype=torch.float32).requires_grad_(), randn(24, 24, dtype=torch.float32)
    expected = torch.autograd.grad(sdpa(x, x, x, bias).square().sum(), x)
    with torch.inference_mode():
        cached = bias.clone()
    with gemsattn.enable(strict=True):
        for attention in (sdpa, gemsattn.scaled_dot_product_attention):
            got = torch.autograd.grad(attention(x, x, x, cached).square().sum(), x)
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert_counts(portable, forward=2, backward=2, handled=1)


@pytest.mark.parametrize("as_op", [False, True])
@pytest.mark.parametrize("form", ["bias", "bool"])
def test_a_mask_from_inference_mode_serves_in_training(portable, form, as_op):
    qkv = make_qkv()
    length = qkv[0].shape[2]
    mask = (randn(1, 1, 1, length) if form == "bias" else randn(1, 1, 1, length) > -1).expand(-1, 2, length, -1)
    with torch.inference_mode():
        cached = mask[:, :1, :1].clone().expand(mask.shape)
    with torch.autograd.graph.save_on_cpu() if as_op else contextlib.nullcontext():
        outs = [gemsattn.scaled_dot_product_attention(*qkv, each) for each in (mask, cached)]
    for out in outs:
        assert_right(out, qkv, mask=mask)
    assert_counts(portable, forward=2, backward=2)
