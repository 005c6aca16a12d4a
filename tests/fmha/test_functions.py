"""Layouts, tensor biases, dropout, fp8, partial results and ops."""

import pytest
import torch

from gemsattn import fmha
from gemsattn.fmha.translation import as_call
from tests.fmha.cases import case
from tests.fmha.plain import assert_like, assert_ran, assert_with_gradients, make_qkv, plain_attention, with_bias
from tests.helpers import DEVICE, HALF, ROOT, assert_one_pattern, randn, run_python

LAYOUTS = {"BMK": (), "BMHK": (2,), "BMGHK": (2, 2)}
in_each_layout = pytest.mark.parametrize("heads", LAYOUTS.values(), ids=LAYOUTS)
with_heads = pytest.mark.parametrize("heads", [(2,), (2, 2)], ids=["BMHK", "BMGHK"])
attend = fmha.memory_efficient_attention


@in_each_layout
def test_each_layout_with_and_without_autograd(heads):
    qkv = make_qkv(5, 7, heads, batch=2, grad=True)
    assert_with_gradients(attend(*qkv, scale=0.2, op=(fmha.FwOp, fmha.BwOp)), with_bias(scale=0.2), qkv)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv, scale=0.2, op=fmha.FwOp)
    assert (lse.shape, lse.dtype) == ((2, *(heads or (1,)), 5), torch.float32)
    dout = randn(*out.shape)
    grads = fmha.memory_efficient_attention_backward(dout, out, lse, *qkv, scale=0.2, op=fmha.BwOp)
    assert_like([out, *grads], with_bias(scale=0.2), qkv, dout)
    assert_ran(forward=2, backward=2)


def test_the_forward_alone_records_nothing():
    qkv = make_qkv(5, 7, grad=True)
    out = fmha.memory_efficient_attention_forward(*qkv, op=fmha.FwOp)
    assert not out.requires_grad
    assert_like([out], with_bias(), qkv)
    out.add_(qkv[0])  # as a residual is added


def test_deterministic_selects_the_backward_that_repeats():
    qkv = make_qkv(5, 7, grad=True)
    first, second = (torch.autograd.grad(attend(*qkv, deterministic=True).sum(), qkv) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_ran(forward=2, backward=2)


def repeated(tensor):
    return tensor.expand(*tensor.shape[:-2], 2, -1)


def shared_qkv(len_q, len_k, heads):
    return [randn(1, len_q, *heads, 64), *(randn(1, len_k, *heads[:-1], 1, 64) for _ in range(2))]


@with_heads
@pytest.mark.parametrize("name", ["LowerTriangularMask", "BlockDiagonalCausalWithOffsetPaddedKeysMask"])
def test_repeated_key_heads_are_read_in_place(heads, name):
    mask, expected = case(name)
    q, k, v = qkv = [tensor.requires_grad_() for tensor in shared_qkv(*expected.shape, heads)]
    call = as_call(fmha.Inputs(q, repeated(k), repeated(v), mask))
    assert (call.k.data_ptr(), call.v.data_ptr(), call.k.shape[2]) == (k.data_ptr(), v.data_ptr(), len(heads))
    assert_with_gradients(attend(q, repeated(k), repeated(v), mask), with_bias(expected), qkv)
    assert_ran(forward=1, backward=1)


@with_heads
def test_repeated_heads_get_a_gradient_each_where_it_can_be_seen(heads):
    qkv = [repeated(tensor).requires_grad_() for tensor in shared_qkv(5, 7, heads)]
    assert_with_gradients(attend(*qkv), with_bias(), qkv)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv)
    dout = randn(*out.shape)
    assert_like([out, *fmha.memory_efficient_attention_backward(dout, out, lse, *qkv)], with_bias(), qkv, dout)


@with_heads
def test_key_heads_need_not_be_repeated(heads):
    qkv = shared_qkv(5, 7, heads)
    assert_like([attend(*qkv)], with_bias(), qkv)


@pytest.mark.parametrize(
    ("heads", "shape"),
    [((), (2,)), ((2,), (2, 2)), ((2,), ()), ((2, 2), (2, 2, 2)), ((2, 2), (1, 2, 1)), ((2, 2), (2, 1, 1))],
)
def test_a_tensor_bias_gets_its_gradient(heads, shape):
    inputs = [*make_qkv(5, 7, heads, batch=2, grad=True), randn(*shape, 5, 7).requires_grad_()]
    assert_with_gradients(attend(*inputs), lambda *args: plain_attention(*args)[0], inputs)
    assert_ran(forward=1, backward=1, bias_gradient=1)


def test_a_bias_in_a_causal_mask_gets_its_gradient():
    mask, causal = case("LowerTriangularMask")
    *qkv, bias = inputs = [*make_qkv(3, 5, grad=True), randn(1, 2, 3, 5).requires_grad_()]
    out = attend(*qkv, mask.add_bias(bias))
    assert_with_gradients(out, lambda q, k, v, bias: plain_attention(q, k, v, bias + causal)[0], inputs)
    assert_ran(forward=1, backward=1, bias_gradient=1)


def test_dropout_drops_the_same_weights_in_both_passes():
    q, k, _ = make_qkv(16, 64)
    v = torch.eye(64, dtype=HALF, device=DEVICE)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    out = attend(q, k, v, p=0.25)  # the weights themselves
    kept = out != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.05)
    assert_like([out], lambda *qkv: plain_attention(*qkv)[0] * kept / 0.75, [q, k, v])
    assert_one_pattern(out, v, *torch.autograd.grad(out, v, out))
    assert_ran(forward=1, backward=1)


def test_the_output_takes_a_dtype_and_the_backward_takes_it_back():
    qkv = make_qkv(5, 7, grad=True)
    out = attend(*qkv, output_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_with_gradients(out.to(HALF), with_bias(), qkv)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv, output_dtype=torch.float32)
    dout = randn(*out.shape).float()
    grads = fmha.memory_efficient_attention_backward(dout, out, lse, *qkv)
    assert_like([out.to(HALF), *grads], with_bias(), qkv, dout)


def partial_results(q, k, v, **options):
    parts = zip(k.split(4, 1), v.split(4, 1), strict=True)
    return zip(*(fmha.memory_efficient_attention_partial(q, *part, **options) for part in parts), strict=True)


@in_each_layout
def test_merged_parts_are_the_whole_with_its_gradients(heads):
    qkv = make_qkv(5, 7, heads, grad=True)
    outs, lses = partial_results(*qkv, op=fmha.FwOp)
    assert outs[0].dtype == torch.float32
    out, lse = fmha.merge_attentions(outs, lses, output_dtype=HALF)
    exact = plain_attention(*(tensor.double() for tensor in qkv))[1]
    torch.testing.assert_close(lse, exact.float().reshape(1, *(heads or (1,)), 5), atol=1e-3, rtol=0)
    assert_with_gradients(out, with_bias(), qkv)
    assert_ran(forward=2, backward=2)


def test_stacked_parts_merge_and_each_has_its_backward():
    q, k, v = qkv = make_qkv(5, 7, grad=True)
    outs, lses = partial_results(*qkv, op=(fmha.FwOp, None), output_dtype=HALF, _allow_backward=False)
    out, lse = fmha.merge_attentions(torch.stack(outs), torch.stack(lses))
    assert not out.requires_grad
    dout = randn(*out.shape)
    parts = zip(k.split(4, 1), v.split(4, 1), strict=True)
    dq, dk, dv = zip(*(fmha.memory_efficient_attention_backward(dout, out, lse, q, *kv) for kv in parts), strict=True)
    assert_like([out, sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)], with_bias(), qkv, dout)


@pytest.mark.parametrize("fills", [(-5000, -5000), (-5000, -1e9), (5000, 5000), (-1e9, torch.finfo(HALF).min)], ids=str)
def test_a_part_keeps_its_share_of_a_row_that_is_all_fill(fills):
    q, k, v = qkv = make_qkv(5, 8)
    bias = randn(1, 2, 5, 8)
    bias[..., 1, :4], bias[..., 1, 4:] = fills
    parts = list(zip(k.split(4, 1), v.split(4, 1), bias.split(4, -1), strict=True))
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv, bias)
    dout = randn(*out.shape)
    whole = fmha.memory_efficient_attention_backward(dout, out, lse, *qkv, bias)
    dq, dk, dv = zip(*(fmha.memory_efficient_attention_backward(dout, out, lse, q, *kv) for kv in parts), strict=True)
    torch.testing.assert_close([sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)], list(whole), atol=2**-6, rtol=2**-6)
    assert_ran(forward=1, backward=3)


def test_a_wide_merge_is_not_rounded_and_skips_parts_that_saw_nothing():
    outs = randn(3, 1, 5, 2, 4)
    lses = torch.tensor([0, 0, -torch.inf], device=DEVICE).view(3, 1, 1, 1).expand(3, 1, 2, 5)
    out, lse = fmha.merge_attentions(outs, lses, write_lse=False, output_dtype=torch.float64)
    torch.testing.assert_close(out, outs[:2].double().mean(0))
    assert lse is None


def in_fp8(tensor, scale):
    return fmha.common.pack_fp8_tensorwise_per_head(tensor.to(torch.float8_e4m3fn), scale, torch.float64)


def scales(*shape):
    return 2.0 ** torch.randint(-2, 2, shape, device=DEVICE)


def test_a_scaled_tensor_unpacks_and_dequantizes():
    data, scale = randn(2, 3, 2, 4).to(torch.float8_e4m3fn), scales(2, 2)
    scaled = in_fp8(data, scale)
    assert (scaled.shape, type(scaled.unpack()[0]), scaled.unpack()[1] is scale) == (data.shape, torch.Tensor, True)
    assert torch.equal(scaled.dequantize(), data.double() * scale[:, None, :, None])
    assert torch.equal(in_fp8(data, 0.5).dequantize(), data.double() / 2)


def test_fp8_is_scaled_by_sequence_and_head(portable):
    qkv = [
        in_fp8(tensor, scale)
        for tensor, scale in zip(make_qkv(5, 7, batch=2), (0.5, scales(2), scales(2, 2)), strict=True)
    ]
    for function in (attend, torch.compile(lambda *args: attend(*args), fullgraph=True, backend="aot_eager")):
        assert_like([function(*qkv)], with_bias(), [tensor.dequantize() for tensor in qkv])
    assert_ran(forward=2)


@pytest.mark.parametrize("columns", [2, 4], ids=["by group", "by head"])
def test_an_fp8_cache_with_repeated_heads(columns):
    mask, expected = case("BlockDiagonalCausalWithOffsetPaddedKeysMask")
    q, k, v = shared_qkv(*expected.shape, (2, 2))
    k, v, scale = repeated(k.to(torch.float8_e4m3fn)), repeated(v.to(torch.float8_e4m3fn)), scales(2, columns)
    by_row = scale.repeat_interleave(5, 0).view(1, 10, 2, -1, 1)
    out = attend(q, in_fp8(k, scale), in_fp8(v, scale), mask)
    assert_like([out], with_bias(expected), [q, k.double() * by_row, v.double() * by_row])
    assert_ran(forward=1)


@pytest.mark.parametrize("op", [fmha.FwOp, fmha.BwOp])
def test_an_op_says_what_it_supports_without_running(op):
    mask, expected = case("PagedBlockDiagonalGappyKeysMask")
    assert op.supports(fmha.Inputs(*make_qkv(*expected.shape), mask, p=0.1))
    assert type(mask) in op.SUPPORTED_ATTN_BIAS_TYPES
    too_wide = fmha.Inputs(*[randn(1, 2, op.SUPPORTED_MAX_K + 8, dtype=torch.float64)] * 3)
    assert not op.supports(too_wide)
    (reason,) = op.not_supported_reasons(too_wide)
    assert "head dim 520" in reason
    assert "float64" in reason
    with pytest.raises(TypeError, match=r"d must be an fmha\.Inputs"):
        op.supports(too_wide.query)
    assert_ran()


def test_a_subclass_of_an_op_runs_unless_it_brings_a_kernel():
    class Tuned(fmha.FwOp):
        SPLIT_K = 4

    class Foreign(fmha.FwOp):
        apply = staticmethod(plain_attention)

    qkv = make_qkv(5, 7)
    assert Tuned.is_available()
    assert_like([attend(*qkv, op=(Tuned, None))], with_bias(), qkv)
    with pytest.raises(ValueError, match="a subclass without `apply`"):
        attend(*qkv, op=(Foreign, None))
    assert_ran(forward=1)


def test_fp8_has_no_backward_op():
    q, k, v = make_qkv(5, 7)
    inputs = fmha.Inputs(q, in_fp8(k, 1), in_fp8(v, 1))
    assert fmha.FwOp.supports(inputs)
    assert "only under autograd" in fmha.BwOp.not_supported_reasons(inputs)[0]
    with pytest.raises(NotImplementedError, match="only under autograd"):
        backward(q, inputs.key, inputs.value)


def backward(q, k, v, **changes):
    arguments = {"grad": q, "output": q, "lse": q.new_zeros(1, 2, 5, dtype=torch.float32), **changes}
    return fmha.memory_efficient_attention_backward(query=q, key=k, value=v, **arguments)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda q, k, v: attend(q, None, v), TypeError, "key must be a torch.Tensor"),
        (lambda q, k, v: attend(q[0], k, v), ValueError, "query, key and value have shapes .* must all be"),
        (lambda q, k, v: attend(q, k, v[:, :3]), ValueError, "the last two may differ only in the head dim"),
        (lambda q, k, v: attend(q[:, :, None], k[..., None, :], v[..., None, :]), ValueError, "number of groups"),
        (lambda q, k, v: attend(q, *[k[:, :, :1].expand(-1, -1, 3, -1)] * 2), ValueError, "the 3 heads"),
        (lambda q, k, v: attend(q, k, v, randn(5, 7) > 0), TypeError, "attn_bias has dtype torch.bool"),
        (lambda q, k, v: attend(q, k, v, randn(2, 5, 7)), ValueError, r"attn_bias has shape .* \(1, 2, 5, 7\)"),
        (lambda q, k, v: attend(q, k, v, randn(1, 2, 5, 8)), ValueError, "attn_bias has shape"),
        (lambda q, k, v: attend(q, k, v, p=1.5), ValueError, "^p must be between 0 and 1"),
        (lambda q, k, v: attend(q, k, v, output_dtype=torch.int8), TypeError, "output_dtype must be"),
        (lambda q, k, v: attend(q, k, v, op=fmha.FwOp), TypeError, "op must be None or the pair"),
        (lambda q, k, v: attend(q, k, v, op=(None, fmha.FwOp)), ValueError, r"op\[1\] must be None or .*BwOp"),
        (lambda q, k, v: attend(q, in_fp8(k, scales(1, 3)), in_fp8(v, 1)), ValueError, "key.scale has shape"),
        (lambda *qkv: fmha.memory_efficient_attention_forward(*qkv, op=object), ValueError, "op must be None or"),
        (lambda *qkv: fmha.memory_efficient_attention_forward_requires_grad(*qkv, p=0.1), NotImplementedError, "^p "),
        (lambda *qkv: backward(*qkv, p=0.1), NotImplementedError, "p must be 0"),
        (lambda *qkv: backward(*qkv, lse=randn(1, 5, 2).float()), ValueError, "^lse has shape"),
        (lambda *qkv: backward(*qkv, grad=qkv[1]), ValueError, "grad has shape"),
        (lambda *qkv: backward(*qkv, output=qkv[0].int()), TypeError, "output has dtype"),
        (lambda q, k, v: fmha.merge_attentions(None, []), TypeError, "attn_split must be a sequence"),
        (lambda q, k, v: fmha.merge_attentions([q], [q.int()]), TypeError, "lse_split has dtype"),
        (lambda q, k, v: fmha.merge_attentions([q], []), ValueError, "attn_split has 1 parts and lse_split 0"),
        (lambda q, k, v: fmha.merge_attentions([q, k], [q, k]), ValueError, "attn_split has parts of shapes"),
        (lambda q, k, v: fmha.merge_attentions([q], [q[..., 0]]), ValueError, r"lse_split .* must be \(1, 2, 5\)"),
    ],
)
def test_bad_input_is_named_before_anything_runs(call, error, words):
    with pytest.raises(error, match=words):
        call(*make_qkv(5, 7))
    assert_ran()


def test_the_import_leaves_triton_and_the_gpu_alone():
    code = "import sys, torch, gemsattn.fmha; print('triton' in sys.modules, torch.cuda.is_initialized())"
    assert run_python("-c", code).split() == ["False", "False"]


def test_the_example_runs_on_our_kernels():
    """It fails if it differs from attention under the materialized masks."""
    assert "2 forward passes ran on gemsattn" in run_python(ROOT / "examples" / "xformers_masks.py")
