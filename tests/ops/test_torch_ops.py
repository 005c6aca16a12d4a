import pytest
import torch
from torch._subclasses import FakeTensorMode

import gemsattn
from gemsattn.core.params import FLOAT8, Dropout, FwdParams, Masking, NewTokens, Scoring, Sequences
from gemsattn.core.support import Names
from gemsattn.ops import torch_ops
from gemsattn.ops.flat_call import TENSOR_NAMES, FlatCall, flatten, unflatten
from gemsattn.ops.kvcache_op import append_op
from tests.api.entry_points import offsets, packed_call, tensors, with_gradients
from tests.helpers import CAUSAL, DEVICE, TOP_LEFT, assert_counts, describe_call, make_qkv, next_dropout, randn
from tests.sequences import descales, laid_out, make_rows, scored, with_keys

SHORT = (3, 0, 6), (5, 2, 6)


def detached(args):
    return [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]


def assert_keeps_its_contract(op, args):
    assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


def biased():
    bias = randn(1, 2, 9, 9).requires_grad_()
    return flatten(describe_call(make_qkv(9, dim_v=32), TOP_LEFT, None, bias, next_dropout(0.1)))


def combined():
    params, ids = unflatten(biased()), torch.arange(9, device=DEVICE)[None] // 5
    masking = params.masking._replace(mask=randn(1, 1, 9, 9) > -1, segment_ids=(ids, ids))
    return flatten(scored(params, sinks=randn(2).requires_grad_())._replace(masking=masking))


def packed():
    return flatten(with_gradients(packed_call(lengths=SHORT)))


def stacked(count):
    stack = randn(1, 9, count, 2, 64).permute(2, 0, 3, 1, 4).requires_grad_()
    return flatten(describe_call([make_qkv(9, batch=1)[0], *stack][-3:], CAUSAL), stack=stack)


@pytest.mark.parametrize("make", [biased, combined, packed, lambda: stacked(2), lambda: stacked(3)])
def test_both_passes_pass_opcheck(portable, make):
    call = make()
    assert_keeps_its_contract(torch_ops.forward_op, call.args)
    out, lse = torch_ops.forward_op(*call.args)
    for op in (torch_ops.backward_op, torch_ops.plain_ops.bias_gradient)[: 1 if call.bias is None else 2]:
        assert_keeps_its_contract(
            op, detached((out.clone(), out, lse, None if call.sinks is None else lse.exp(), *call.args))
        )


def cache_call():
    params = laid_out(make_rows((2, 2), (5, 9), heads=4, key_heads=2), "cached", CAUSAL)
    return params._replace(k=params.k.nan_to_num(), v=params.v.nan_to_num())


@pytest.mark.parametrize("is_k", [True, False])
def test_appending_passes_opcheck(portable, is_k):
    new = NewTokens(randn(2, 2, 2, 64), randn(2, 2, 2, 64), *randn(2, 12, 8, dtype=torch.float32))
    call = flatten(with_keys(cache_call(), appended=2))
    cache, rest = call.k.clone(), (is_k, *call._replace(k=None, v=None).args, *new)
    assert_keeps_its_contract(append_op, (cache, *rest))
    place = (cache.shape, cache.stride(), 0, cache.dtype)
    assert_keeps_its_contract(torch.ops.gemsattn._append_in_base.default, (cache, *place, *rest))


def test_fp8_has_a_bfloat16_fake(portable):
    params = describe_call(make_qkv(9, dtype=FLOAT8, grad=False))
    call = flatten(scored(params, descales=descales(params))).args
    # The schema check compares tensors by arithmetic that fp8 lacks.
    results = torch.library.opcheck(
        torch_ops.forward_op, call, test_utils=("test_faketensor", "test_aot_dispatch_dynamic")
    )
    assert set(results.values()) == {"SUCCESS"}


def test_flattening_loses_nothing():
    def tensor():
        return randn(1, 1, 1, 1, dtype=FLOAT8)

    scoring = Scoring(0.3, (tensor(), tensor(), tensor()), 5.0, tensor(), tensor(), tensor())
    keys = Sequences(tensor(), 7, tensor(), tensor(), tensor(), tensor(), 4)
    qkv, masking = (tensor(), tensor(), tensor()), Masking(1, 2, True, tensor(), (tensor(), tensor()))
    params = FwdParams(*qkv, scoring, masking, Dropout(0.1, tensor()), Sequences(tensor(), 6), keys, -1.0, 3)
    call = flatten(params, names=Names(used="lengths"))
    (ours, our_shape), (given, given_shape) = map(torch.utils._pytree.tree_flatten, (unflatten(call), params))
    assert (our_shape, [*map(id, ours)]) == (given_shape, [*map(id, given)])
    assert call.names == Names(used="lengths")
    assert [isinstance(field, torch.Tensor) for field in call] == [
        i < len(TENSOR_NAMES) for i in range(len(FlatCall._fields))
    ]


def test_fake_tensors_launch_nothing():
    params, cached = with_gradients(packed_call(lengths=SHORT)), tensors(cache_call())
    real = tensors(params) | offsets(params)
    with FakeTensorMode() as mode:
        given = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, real)
        out = gemsattn.flash_attn_varlen_func(**given)
        (dk,) = torch.autograd.grad(out.sum(), given["k"])
        q, k, v = map(mode.from_tensor, cached.values())
        decoded, lse = gemsattn.mha_fwd_kvcache(q, k, v, k[:, :1].clone(), v[:, :1].clone(), 3)
    assert (out.shape, dk.shape, decoded.shape, lse.shape) == ((9, 4, 64), (13, 2, 64), (2, 2, 4, 64), (2, 4, 2))
    assert_counts(None)


def test_plain_eager_calls_go_around_the_dispatcher(portable):
    params, (q, k, v) = with_gradients(packed_call(lengths=SHORT)), tensors(cache_call()).values()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gemsattn.flash_attn_varlen_func(**tensors(params), **offsets(params), causal=True).sum().backward()
        gemsattn.flash_attn_with_kvcache(q, k, v, k[:, :1].clone(), v[:, :1].clone(), cache_seqlens=3, causal=True)
    names = {event.name for event in profile.events()}
    assert "GemsAttention" in names
    assert not any(name.startswith("gemsattn::") for name in names)
    assert gemsattn.stats().kernels == {"portable forward": 2, "portable backward": 1, "cache append": 1}
