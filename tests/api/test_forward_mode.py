"""Tangents through the direct calls."""

import gc
import random
import weakref

import pytest
import torch
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.func import jvp
from torch.utils.flop_counter import FlopCounterMode

import gemsattn
from gemsattn import fmha
from gemsattn.api.attention import translate
from gemsattn.api.mha import mha_fwd
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8
from gemsattn.ops.flat_call import DIFFERENTIABLE_NAMES
from tests.api.combinations import LAYOUTS, arguments, plainly
from tests.api.test_any_attention import FEATURES, draw_arguments
from tests.backends.checks import fences
from tests.backends.tangents import assert_tangents, random_tangents, with_tangents
from tests.drawing import for_each_draw
from tests.helpers import (
    HALF,
    ON_GPU,
    assert_counts,
    assert_right,
    describe_call,
    make_qkv,
    next_dropout,
    preferring,
    randn,
    size,
)
from tests.sequences import ints, slopes

LENGTH, DIM = size((12, 16), (200, 64))


def check_attention(args, names):
    primals = {name: args[name] for name in DIFFERENTIABLE_NAMES if name in args and args[name].dtype != FLOAT8}
    tangents = random_tangents(primals, [name for name in names if name in primals])
    keep = reference.kept(translate(**args), next_dropout(args["dropout_p"])) if "dropout_p" in args else None
    gemsattn.reset_stats()
    with fences():
        got = with_tangents(lambda given: gemsattn.attention(**args | given, return_lse=True), primals, tangents)
    assert gemsattn.stats().kernels["portable tangent"] == 1
    assert_tangents(
        got,
        lambda given, dtype: plainly(args | {name: args[name].to(dtype) for name in "kv"} | given, dtype, keep),
        primals,
        tangents,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_drawn_combinations(layout):
    def check(draw):
        coin = random.Random(f"{layout} {draw(st.integers())}")
        features = [name for name in FEATURES if coin.random() < (0.15 if name == "float8" else 0.5)]
        dtype = HALF if "float8" in features else coin.choice(size([HALF, torch.float16, torch.float32], [HALF]))
        names = ["q", *(name for name in DIFFERENTIABLE_NAMES[1:] if coin.random() < 0.8)]
        check_attention(draw_arguments(draw, layout, features, dtype, size(16, 128)), names)

    with preferring("portable"):
        for_each_draw(check, size(5, 3), f"tangents {layout}")


def plain_attention(q, k, v, bias=0):
    """On `(..., L, H, D)`."""
    q, k, v = (tensor.transpose(-3, -2) for tensor in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v).transpose(-3, -2)


def heads_first(*qkv):
    return gemsattn.scaled_dot_product_attention(*(each.transpose(1, 2) for each in qkv)).transpose(1, 2)


def packed(function, *stacks):
    def call(*qkv):
        offsets, sides = ints([0, LENGTH, 2 * LENGTH]), 1 if len(stacks) == 1 else 2
        tensors = [torch.stack([qkv[i] for i in each], 2) if len(each) > 1 else qkv[each[0]] for each in stacks]
        out = function(*(each.flatten(0, 1) for each in tensors), *[offsets] * sides, *[LENGTH] * sides)
        return out.unflatten(0, (2, -1))

    return call


def jagged(q, k, v):
    scaled, bias = q[:, :, 0].mT * DIM**-0.5, q.new_zeros(2, LENGTH, LENGTH)
    rows = k[:, :, 0].flatten(0, 1), scaled, v[:, :, 0].flatten(0, 1)
    return gemsattn.jagged_dense_flash_attention(*rows, bias, ints([0, LENGTH, 2 * LENGTH]), LENGTH)[:, :, None]


def in_two_parts(q, k, v):
    parts = [gemsattn.attention(q, *kv, return_lse=True) for kv in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    return gemsattn.merge_attentions(*zip(*parts, strict=True))[0]


CALLS = {
    "sdpa": heads_first,
    "attention": gemsattn.attention,
    "flash": gemsattn.flash_attn_func,
    "kvpacked": lambda q, k, v: gemsattn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2)),
    "qkvpacked": lambda *qkv: gemsattn.flash_attn_qkvpacked_func(torch.stack(qkv, 2)),
    "varlen": packed(gemsattn.flash_attn_varlen_func, [0], [1], [2]),
    "varlen kvpacked": packed(gemsattn.flash_attn_varlen_kvpacked_func, [0], [1, 2]),
    "varlen qkvpacked": packed(gemsattn.flash_attn_varlen_qkvpacked_func, [0, 1, 2]),
    "fmha": fmha.memory_efficient_attention,
    "jagged": jagged,
    "merged": in_two_parts,
}


def rows(count=3, dtype=torch.float32):
    return tuple(randn(2, LENGTH, 1, DIM, dtype=dtype) for _ in range(count))


@pytest.mark.parametrize("name", CALLS)
def test_every_call_with_a_backward(portable, name):
    qkv, tangents = rows(), rows()

    def results(function):
        return jvp(function, qkv, tangents), torch.func.vjp(function, *qkv)[1](tangents[0])

    torch.testing.assert_close(results(CALLS[name]), results(plain_attention), atol=2e-5, rtol=1e-4)
    kernels = gemsattn.stats().kernels
    assert kernels["portable tangent"] == kernels["portable backward"] == 1 + (name == "merged")


@pytest.mark.parametrize("dual", [False, True])
def test_a_backward_through_the_primal_in_the_same_step(backend, dual):
    """As in MeanFlow, whose target holds the tangent."""
    qkv = make_qkv()
    tangents = [randn(*each.shape) for each in qkv]
    if dual:
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, qkv, tangents)
            out, tangent = forward_ad.unpack_dual(gemsattn.scaled_dot_product_attention(*duals))
    else:
        out, tangent = jvp(gemsattn.scaled_dot_product_attention, tuple(qkv), tuple(tangents))
    assert_right(out, qkv, dout=tangent.detach())
    assert_counts(backend, forward=1, backward=1, tangent=1)


def test_the_gradient_of_a_tangent_with_dropout_and_sequences(portable):
    args = arguments("packed", [5, 9], [8, 6], dim=DIM, dtype=torch.float32) | {"dropout_p": 0.25, "causal": True}
    args |= {"sinks": randn(args["q"].shape[1], dtype=torch.float32), "bias": randn(9, 8, dtype=torch.float32)}
    leaves = {name: args[name].requires_grad_() for name in DIFFERENTIABLE_NAMES}
    tangents = {name: each.requires_grad_() for name, each in random_tangents(leaves, "qv").items()}
    keep = reference.kept(translate(**args), next_dropout(0.25))

    def gradients(function):
        tout, tlse = jvp(lambda given: function(args | given), ({name: leaves[name] for name in "qv"},), (tangents,))[1]
        return torch.autograd.grad(tout.square().sum() + tlse.sin().sum(), [*leaves.values(), *tangents.values()])

    got = gradients(lambda given: gemsattn.attention(**given, return_lse=True))
    params = translate(**args)

    def unfused(given):
        out, lse = reference.attention(translate(**given)._replace(dropout=params.dropout), torch.float32, keep)
        return out[0].transpose(0, 1), lse[0]

    torch.testing.assert_close(got, gradients(unfused), atol=1e-4, rtol=1e-4)
    assert_counts(portable, forward=2, tangent=1)  # the second looks for malformed sequences


def test_the_gradient_of_a_malformed_sequences_tangent_is_nan(portable):
    args = arguments("cached", [4], [6], dim=DIM) | {"seqused_k": ints([99])}
    q = args.pop("q").requires_grad_()
    tangent = jvp(lambda q: gemsattn.attention(q, **args), (q,), (torch.ones_like(q),))[1]
    assert torch.autograd.grad(tangent, q, torch.ones_like(q))[0].isnan().all()


def test_a_backward_among_dual_tensors_gives_the_gradients_tangents(portable):
    (q, k, v), (tangent,) = rows(), rows(1)

    def hessian_product(function):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(q.clone().requires_grad_(), tangent)
            return tuple(forward_ad.unpack_dual(torch.autograd.grad(function(dual, k, v).sin().sum(), dual)[0]))

    torch.testing.assert_close(hessian_product(gemsattn.attention), hessian_product(plain_attention), atol=2e-5, rtol=0)


def test_a_dual_level_without_tangents_changes_nothing(portable):
    qkv = make_qkv()
    with forward_ad.dual_level():
        out = gemsattn.scaled_dot_product_attention(*qkv)
        assert forward_ad.unpack_dual(out).tangent is None
        assert_right(out, qkv)
    assert_counts(portable, forward=1, backward=1)


def test_a_tangent_of_another_dtype_and_a_mask_from_inference_mode(portable):
    with torch.inference_mode():
        mask = randn(LENGTH, LENGTH) > -1
    q, k, v = make_qkv(LENGTH)
    tangent = randn(*v.shape)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(v, tangent.float())
        out, tout = forward_ad.unpack_dual(gemsattn.scaled_dot_product_attention(q, k, dual, mask))
    assert_right(out, [q, k, v], mask=mask[None, None])
    assert reference.faults([tout.detach()], describe_call([q, k, tangent], mask=mask[None, None])) == []


def test_a_mask_may_be_reused_under_saved_tensor_hooks(portable):
    qkv, mask = make_qkv(LENGTH), randn(1, 1, LENGTH, LENGTH) > -1
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor), forward_ad.dual_level():
        dual = forward_ad.make_dual(qkv[0], torch.ones_like(qkv[0]))
        out = forward_ad.unpack_dual(gemsattn.scaled_dot_product_attention(dual, *qkv[1:], mask)).primal
    assert_right(out, qkv, mask=~mask.logical_not_())


def test_a_tangent_is_never_dropped_silently(portable):
    (q, k, v), alibi = rows(dtype=HALF), slopes(1)
    with pytest.raises(NotImplementedError, match="alibi_slopes has a tangent"):
        jvp(lambda x: gemsattn.attention(q, k, v, alibi_slopes=x), (alibi,), (alibi,))
    cache = k.clone()
    for function in (
        lambda x: mha_fwd(x, k, v)[0],
        lambda x: gemsattn.flash_attn_with_kvcache(q, cache, v, x, x, cache_seqlens=0),
    ):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="this function has no derivative"):
            function(forward_ad.make_dual(q, q))
    assert torch.equal(cache, k)


def test_a_step_keeps_no_tensor(portable):
    qkv = tuple(each.requires_grad_() for each in rows())
    storages = [weakref.ref(each.untyped_storage()) for each in jvp(gemsattn.attention, qkv, qkv)]
    if not ON_GPU:
        gc.collect()  # the interpreter leaves cycles
    assert [storage() is None for storage in storages] == [True, True]
    assert_counts(portable, forward=1, tangent=1)


def test_flops_count_the_products_that_run(portable):
    (q, k, v), product = rows(), 2 * 2 * LENGTH**2 * DIM
    for function, primals, products in (
        (gemsattn.attention, (q, k, v), 5),
        (lambda v: gemsattn.attention(q, k, v), (v,), 2),
    ):
        with FlopCounterMode(display=False) as counter:
            jvp(function, primals, primals)
        assert counter.get_total_flops() == (2 + products) * product


@pytest.mark.gpu
def test_memory_is_linear():
    qkv = tuple(randn(1, 32768, 2, 64).requires_grad_() for _ in range(3))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, tangent = jvp(gemsattn.attention, qkv, tuple(each.detach() for each in qkv))
    out.backward(tangent.detach())
    assert torch.cuda.max_memory_allocated() - before < 20 * out.nbytes


def test_a_backward_keeps_the_tangent_of_the_outputs_gradient(portable):
    """The backward is linear, so that tangent is the backward of the tangent."""
    qkv = make_qkv(LENGTH, dim=DIM, dtype=torch.float32)
    out = gemsattn.scaled_dot_product_attention(*qkv, is_causal=True)
    dout, tangent = torch.randn_like(out), torch.randn_like(out)
    with forward_ad.dual_level():
        grads = torch.autograd.grad(out, qkv, forward_ad.make_dual(dout, tangent), retain_graph=True)
        got = [forward_ad.unpack_dual(grad).tangent for grad in grads]
    torch.testing.assert_close(got, torch.autograd.grad(out, qkv, tangent), rtol=1e-4, atol=1e-4)
    assert_counts("portable", forward=1, backward=1)
