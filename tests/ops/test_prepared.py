"""A call is prepared once for its layout. Each later one must give what a first one would, on whatever tensors."""

import gc
import resource
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch

import gemsattn
from gemsattn.api import attention as attention_module
from gemsattn.api import flash_args, sdpa
from gemsattn.core.params import FLOAT8
from gemsattn.ops import plan, prepared
from tests import helpers
from tests.helpers import HALF, TESTED_BACKENDS, assert_counts, assert_right, in_form, make_qkv, randn, size, with_rules
from tests.sequences import ints
from tests.watching import around_launches

LENGTH = size(20, 300)


@pytest.fixture
def checked(monkeypatch):
    """The calls that went the long way."""
    helpers.sdpa(*qkv())  # PyTorch's first call on a GPU orders its backends anew, and that order is in our key
    calls = []
    for module in (sdpa, flash_args, attention_module):
        monkeypatch.setattr(
            module, "unsupported_reasons", lambda *a, real=module.unsupported_reasons: calls.append(1) or real(*a)
        )
    return calls


def hooked(*args, **kwargs):
    with gemsattn.enable(strict=True):
        return helpers.sdpa(*args, **kwargs)


def qkv(len_q=LENGTH, len_k=LENGTH, **options):
    return make_qkv(len_q, len_k, grad=False, **options)


def by_token(len_q=LENGTH, **options):
    return [tensor.transpose(1, 2) for tensor in qkv(len_q, **options)]


def with_mask(form, len_q=LENGTH):
    return *qkv(len_q), in_form(form, randn(1, 1, len_q, 304) > 0)[..., :LENGTH]


def packed():
    offsets = ints([1, int(torch.randint(2, LENGTH - 2, ())), LENGTH - 1])
    return *(tensor[0] for tensor in by_token(batch=1)), offsets, offsets.clone(), LENGTH, LENGTH


def appending():
    q, k, v = by_token(2, len_k=2, batch=2)
    rotary = randn(LENGTH, 16), randn(LENGTH, 16)
    return q, *by_token(batch=2)[1:], k, v, *rotary, torch.randint(LENGTH - 2, (2,)).int().to(q.device)


CALLS = {
    "hooked": (hooked, qkv, {"is_causal": True}),
    "mask": (hooked, lambda: with_mask("bool"), {}),
    "bias": (gemsattn.scaled_dot_product_attention, lambda: with_mask("bias"), {}),
    "split decoding": (hooked, lambda: qkv(1, size(520, 5000), heads=size(1, 2)), {}),
    "stacked": (gemsattn.flash_attn_qkvpacked_func, lambda: [torch.stack(by_token(), 2)], {}),
    "attention": (gemsattn.attention, by_token, {"causal": True, "return_lse": True}),
    "window": (gemsattn.flash_attn_func, by_token, {"window_size": (5, 0)}),
    "float8": (gemsattn.flash_attn_func, lambda: by_token(dtype=FLOAT8, dim=128), {}),
    "packed": (gemsattn.flash_attn_varlen_func, packed, {"causal": True}),
    "C++": (gemsattn.mha_fwd, by_token, {"is_causal": True}),
    "C++ packed": (
        lambda q, k, v, *offsets: gemsattn.mha_varlen_fwd(
            q, k, v, None, *offsets, max_seqlen_q=LENGTH, max_seqlen_k=LENGTH
        ),
        lambda: packed()[:5],
        {},
    ),
    "cache": (gemsattn.flash_attn_with_kvcache, appending, {"causal": True, "return_softmax_lse": True}),
}


def copies(args):
    return [
        torch.empty(0, dtype=arg.dtype, device=arg.device).set_(
            arg.untyped_storage().clone(), arg.storage_offset(), arg.shape, arg.stride()
        )
        if torch.is_tensor(arg)
        else arg
        for arg in args
    ]


def tensors_of(result, args):
    values = (*(result if isinstance(result, tuple) else [result]), *args)
    return [value.float() for value in values if torch.is_tensor(value)]


@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend in TESTED_BACKENDS for name in CALLS if (backend, name) != ("ampere", "float8")],
    indirect=["backend"],
)
def test_a_repeated_call_gives_the_same_bits(backend, checked, name):
    function, make_args, kwargs = CALLS[name]
    earlier = function(*make_args(), **kwargs)
    kept, counts = [tensor.clone() for tensor in tensors_of(earlier, ())], gemsattn.stats()
    gemsattn.reset_stats()
    args = make_args()
    same = copies(args)
    repeated = function(*args, **kwargs)
    assert (len(checked), gemsattn.stats()) == (1, counts)
    assert f"{backend} forward" in counts.kernels

    prepared.forget()
    expected = function(*same, **kwargs)
    assert len(checked) == 2
    torch.testing.assert_close(
        tensors_of(repeated, args), tensors_of(expected, same), atol=0, rtol=0, check_stride=True
    )
    torch.testing.assert_close(tensors_of(earlier, ()), kept, atol=0, rtol=0)


def test_arguments_that_were_one_tensor_may_differ_later(backend):
    q, k, v = qkv()
    for inputs in ([q, q, q], [q, k, v], [k, k, k], [q, k, k], [v, q, q]):
        assert_right(hooked(*inputs), inputs)
    assert_counts(backend, forward=5, handled=5)


@pytest.mark.parametrize("spoil", ["misaligned", "negated"])
def test_an_input_that_needs_a_copy_gets_one_every_time(backend, spoil):
    q, k, v = (randn(1, 2, LENGTH, 64) for _ in range(3))
    gemsattn.scaled_dot_product_attention(q, k, v)
    for _ in range(2):
        k = randn(k.numel() + 1)[1:].view(k.shape) if spoil == "misaligned" else randn(*k.shape)._neg_view()
        assert_right(gemsattn.scaled_dot_product_attention(q, k, v), [q, k, v])
    assert_counts(backend, forward=3)


def test_dropout_draws_every_time(backend):
    inputs = qkv()
    for _ in range(2):
        dropout = helpers.next_dropout(0.5)
        assert_right(hooked(*inputs, dropout_p=0.5), inputs, dropout=dropout)
    assert_counts(backend, forward=2, handled=2)


def test_a_gradient_that_is_wanted_later_is_given(backend):
    inputs = make_qkv(LENGTH)
    with torch.no_grad():
        hooked(*inputs)
    assert len(assert_right(hooked(*inputs), inputs)) == 4
    assert_counts(backend, forward=2, backward=1, handled=2)


def test_the_tables_and_the_switch_apply_at_once():
    inputs = qkv()
    hooked(*inputs)
    with with_rules("{use: pytorch}"):
        hooked(*inputs)
        gemsattn.reset_stats()
        with gemsattn.enable():
            helpers.sdpa(*inputs)
    assert_counts(None, reasons={"faster in PyTorch": 1})


def test_autocast_and_checking_apply_at_once(monkeypatch):
    inputs = qkv(dtype=torch.float32)
    gemsattn.scaled_dot_product_attention(*inputs)
    with torch.autocast(inputs[0].device.type, HALF):
        assert gemsattn.scaled_dot_product_attention(*inputs).dtype == HALF

    args = packed()
    gemsattn.flash_attn_varlen_func(*args)
    args[3][1] = -1
    monkeypatch.setenv("GEMSATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[1\] is -1"):
        gemsattn.flash_attn_varlen_func(*args)


def test_autograd_learns_of_every_append(checked):
    args = appending()
    for _ in range(2):
        before = args[1]._version
        gemsattn.flash_attn_with_kvcache(*args)
        assert args[1]._version > before
    assert len(checked) == 1


def test_no_tensor_is_kept_alive(backend):
    inputs = with_mask("bool")
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (hooked(*inputs), *inputs)]
    del inputs
    gc.collect()
    assert [storage() for storage in storages] == [None] * 5


def test_only_so_many_calls_are_remembered(monkeypatch, checked):
    monkeypatch.setattr(prepared, "REMEMBERED", 2)
    for len_k in (1, 2, 3, 1):
        hooked(*qkv(1, len_k, heads=1))
    assert len(checked) == 4


def test_a_number_in_a_tensor_is_read_every_time(backend):
    inputs = qkv()
    for scale in (0.2, 0.05):
        assert_right(gemsattn.scaled_dot_product_attention(*inputs, scale=torch.tensor(scale)), inputs, scale=scale)
    assert_counts(backend, forward=2)
    with pytest.raises(TypeError, match="is_causal must be a bool"):
        gemsattn.scaled_dot_product_attention(*inputs, is_causal=torch.tensor([True]))


def test_a_common_length_is_part_of_the_layout(checked):
    q, k, v = by_token(1)
    for length in (7, 7, 9):
        out = gemsattn.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, window_size=[-1, -1])
        assert_right(out.transpose(1, 2), [tensor.transpose(1, 2) for tensor in (q, k[:, :length], v[:, :length])])
    assert len(checked) == 2


def test_a_result_may_be_changed_in_place_on_a_first_and_on_a_later_call():
    q, k, v = by_token(1)
    for function in (gemsattn.flash_attn_with_kvcache, gemsattn.flash_attn_with_kvcache, gemsattn.mha_fwd):
        result = function(q, k, v)
        out = result[0] if isinstance(result, tuple) else result
        assert out.add_(q.clone().requires_grad_()).requires_grad


@pytest.mark.parametrize("form", [None, "bool", "bias"])
def test_training_is_prepared_once_for_both_passes(backend, monkeypatch, form):
    planned = []
    monkeypatch.setattr(plan, "watchers", [lambda _, key: planned.append(key.spec.direction)])
    for _ in range(2):
        inputs = make_qkv(LENGTH)
        mask = form and in_form(form, torch.ones(LENGTH, LENGTH, device=helpers.DEVICE).tril()[None, None] > 0)
        dropout = helpers.next_dropout(0.2)
        assert_right(hooked(*inputs, mask, 0.2), inputs, mask=mask, dropout=dropout)
    assert planned == ["forward", "backward"]
    assert_counts(backend, forward=2, backward=2, handled=2)


def test_a_saved_tensor_whose_layout_has_changed_is_read_as_it_now_lies(backend):
    inputs = make_qkv(LENGTH)
    for is_changed in (False, True):
        out = hooked(*inputs)
        if is_changed:
            inputs[1].data = inputs[1].data.contiguous()
        assert_right(out, inputs)
    assert_counts(backend, forward=2, backward=2, handled=2)


def test_an_option_of_the_wrong_type_is_refused_although_it_equals_a_right_one():
    gemsattn.flash_attn_func(*by_token(), window_size=(5, 0))
    with pytest.raises(TypeError, match="window_size must be an integer"):
        gemsattn.flash_attn_func(*by_token(), window_size=(5.0, 0))


def test_a_decision_to_fall_back_is_cached(checked):
    inputs = qkv(dtype=torch.float64)
    with gemsattn.enable():
        for _ in range(3):
            helpers.sdpa(*inputs)
    assert len(checked) == 1
    assert_counts(None, reasons={"dtype float64": 3})


def decode_on_layouts(q, pool, first, count):
    for layout in range(first, first + count):
        k = pool.as_strided((1, 2, 1 + layout % 400, 64), (0, 64 * (400 + layout // 400), 64, 1))
        gemsattn.scaled_dot_product_attention(q, k, k)


@pytest.mark.no_gpu
def test_what_is_remembered_stops_growing(monkeypatch):
    monkeypatch.setattr(prepared, "REMEMBERED", 100)
    q, pool, sizes = randn(1, 2, 1, 64), randn(2000, 64), []
    with around_launches(lambda *_: None):
        tracemalloc.start()
        for first in (0, 500, 1000):
            decode_on_layouts(q, pool, first, 500)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 20_000
    assert_counts("portable", forward=1500)


@pytest.mark.gpu
def test_memory_stays_flat_over_100_000_layouts():
    def in_use():
        torch.cuda.synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return resident, torch.cuda.memory_reserved()

    q, pool = randn(1, 2, 1, 64), randn(2000, 64)
    decode_on_layouts(q, pool, 0, 10_000)
    host, gpu = in_use()
    decode_on_layouts(q, pool, 10_000, 90_000)
    assert in_use()[0] - host < 8 * 2**20
    assert in_use()[1] == gpu
    assert_counts("portable", forward=100_000)


def test_no_gradient_for_the_output_is_none_for_the_inputs(portable):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())
        backward = staticmethod(lambda *_: None)

    inputs = make_qkv(LENGTH)
    Stop.apply(hooked(*inputs)).sum().backward()
    assert [tensor.grad for tensor in inputs] == [None] * 3
    assert_counts(portable, forward=1, handled=1)


def test_a_gradient_of_zeros_that_has_no_memory_is_not_read(portable):
    inputs = make_qkv(LENGTH)
    hooked(*inputs).sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in inputs)


def test_the_graph_behind_the_slopes_is_left_alone(portable):
    inputs, learned = [t.requires_grad_() for t in by_token()], randn(2, dtype=torch.float32).requires_grad_()
    slopes = learned.exp()
    for _ in range(2):
        gemsattn.flash_attn_func(*inputs, alibi_slopes=slopes).sum().backward()
    assert learned.grad is None
    assert_counts(portable, forward=2, backward=2)
