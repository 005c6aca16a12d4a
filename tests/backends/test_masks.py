"""Dense masks, bool and additive: patterns, broadcasting, layouts, and the rows on which others go wrong."""

import contextlib
import math

import pytest
import torch

from gemsattn.core import reference
from gemsattn.core.params import Masking
from gemsattn.ops.attend import attend
from gemsattn.ops.forward import forward
from gemsattn.runtime.tables.schema import Table
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    HALF,
    TOP_LEFT,
    additive,
    assert_counts,
    assert_right,
    backend_tables,
    check_kernels,
    describe_call,
    in_force,
    in_form,
    make_qkv,
    randn,
    size,
    with_config,
)
from tests.watching import launched, names

LEN_Q, LEN_K = size((131, 197), (701, 1003))
FORMS = ["bool", "additive"]
PATTERNS = {
    "random": lambda query, key: randn(LEN_Q, LEN_K) > 0,
    "everything": lambda query, key: key >= 0,
    "nothing": lambda query, key: key < 0,
    "first-tiles-hidden": lambda query, key: key >= LEN_K - 1 - query % 50,
    "right-padding": lambda query, key: key < LEN_K // 2,
    "left-padded-causal": lambda query, key: (key <= query) & (key >= LEN_Q // 2),
    "window": lambda query, key: (key <= query) & (key > query - size(20, 300)),
    "documents": lambda query, key: query // size(50, 270) == key // size(50, 270),
    "checkerboard": lambda query, key: (query // 128 + key // 128) % 2 == 0,
    "one-hole": lambda query, key: (query != LEN_Q - 4) | (key != 127),
}


def pattern(name):
    queries, keys = (torch.arange(length, device=DEVICE) for length in (LEN_Q, LEN_K))
    return PATTERNS[name](queries[:, None], keys).expand(1, 1, LEN_Q, LEN_K).contiguous()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_patterns(backend, dim, name, form):
    """On a GPU there are more tiles than programs."""
    check_kernels(backend, make_qkv(LEN_Q, LEN_K, heads=size(1, 16), dim=dim), mask=in_form(form, pattern(name)))


@pytest.mark.memcheck
@pytest.mark.parametrize("form", ["bool", "bias"])
@pytest.mark.parametrize(("len_q", "len_k"), [(1, 1), (1, 131), (67, 1), (17, 33), *size([], [(200, 513), (33, 4500)])])
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_lengths(backend, dim, len_q, len_k, form):
    mask = in_form(form, randn(2, 1, len_q, len_k) > -1).requires_grad_(form == "bias")
    qkv = make_qkv(len_q, len_k, batch=2, heads=size(1, 2), dim=dim)
    if len_k == 1:
        mask = mask.detach()  # its gradient is zero, and takes no kernel
    check_kernels(backend, qkv, mask=mask)


@pytest.mark.parametrize("form", ["bool", "bias"])
@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("stored", ["BHQK", "B__K", "_HQK", "___K", "BHQ_", "____"])
def test_broadcasting(backend, stored, expanded, form):
    full = (2, 2, size(9, 300), size(37, 400))
    mask = in_form(form, randn(*(1 if axis == "_" else n for axis, n in zip(stored, full, strict=True))) > -0.7)
    check_kernels(backend, make_qkv(*full[2:], batch=2), mask=mask.expand(full) if expanded else mask)


def _fenced(mask, before):
    """Around the view lies what would do harm if it were read."""
    *leading, rows, keys = mask.shape
    buffer = mask.new_full((*leading, rows + 1, keys // 16 * 16 + 32), math.nan if mask.is_floating_point() else True)
    return buffer[..., :rows, before : before + keys].copy_(mask)


LAYOUTS = {
    "transposed": lambda mask: mask.mT.contiguous().mT,
    "heads-last": lambda mask: mask.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "every-other": lambda mask: mask.repeat_interleave(2, 3)[..., ::2],
    "cut-from-wider-rows": lambda mask: _fenced(mask, 0),
    "misaligned": lambda mask: _fenced(mask, 1),
}


@pytest.mark.memcheck
@pytest.mark.parametrize("form", ["bool", "bias"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, form):
    qkv = make_qkv(size(20, 300), size(37, 333))
    mask = in_form(form, randn(*qkv[0].shape[:3], qkv[1].shape[2]) > 0)
    check_kernels(backend, qkv, mask=LAYOUTS[layout](mask))


@pytest.mark.parametrize("len_k", size([36, 38], [332, 334]))
def test_a_learned_bias_whose_rows_are_half_aligned(backend, len_k):
    qkv = make_qkv(size(20, 300), len_k)
    check_kernels(backend, qkv, mask=randn(1, *qkv[0].shape[1:3], len_k).requires_grad_())


def test_any_nonzero_byte_is_true(backend):
    qkv = make_qkv(size(20, 300), 256, heads=1, grad=False)
    raw = torch.arange(256, device=DEVICE).to(torch.uint8)[None, None, None]
    assert_right(forward(describe_call(qkv, mask=raw.view(torch.bool))).out, qkv, mask=raw != 0)
    assert_counts(backend, forward=1)


@pytest.mark.parametrize(("dtype", "mask_dtype"), [(HALF, torch.float32), (torch.float16, torch.float16)])
@pytest.mark.parametrize("dim", size([64], [64, 128]))
def test_a_mask_is_read_in_its_own_dtype(backend, dim, dtype, mask_dtype):
    """Rounded to bfloat16, this bias would be off by several units."""
    qkv = make_qkv(size(20, 300), size(70, 400), dim=dim, dtype=dtype)
    check_kernels(backend, qkv, mask=randn(qkv[0].shape[0], 1, 1, qkv[1].shape[2], dtype=mask_dtype) + 1000)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 2), (3, 1)])
def test_each_query_head_of_a_group_has_its_own_mask(backend, heads, key_heads, form):
    len_q, len_k = size((20, 200), (600, 900))
    stripe = torch.arange(len_k, device=DEVICE) // size(64, 200) % heads
    visible = (stripe == torch.arange(heads, device=DEVICE)[:, None, None]).expand(1, heads, len_q, len_k).contiguous()
    check_kernels(backend, make_qkv(len_q, len_k, heads=heads, key_heads=key_heads), mask=in_form(form, visible))


@pytest.mark.parametrize("form", ["bool", "bias"])
@pytest.mark.parametrize("masking", [TOP_LEFT, Masking(left=40, right=9)])
def test_a_mask_and_a_band_both_apply(backend, masking, form):
    check_kernels(backend, make_qkv(LEN_Q, LEN_K, heads=1), masking, mask=in_form(form, pattern("documents")))


@pytest.mark.parametrize("form", FORMS)
def test_a_row_that_is_all_false_gives_zeros(backend, form):
    qkv = make_qkv(size(20, 300), size(70, 400))
    visible = randn(1, 1, qkv[0].shape[2], qkv[1].shape[2]) > 0
    visible[:, :, 3::4] = False
    out, dq, *_ = check_kernels(backend, qkv, mask=in_form(form, visible))
    assert not out[:, :, 3::4].any()
    assert not dq[:, :, 3::4].any()
    assert forward(describe_call(qkv, mask=in_form(form, visible))).lse[:, :, 3::4].isposinf().all()


def check_finfo_min_rows(backend, dtype, mask_dtype):
    """The other rows hide whole tiles with the same fill."""
    visible = pattern("left-padded-causal")
    filled = ~visible[0, 0].any(1)
    qkv = make_qkv(LEN_Q, LEN_K, heads=size(1, 2), dtype=dtype)
    mask = additive(visible, torch.finfo(mask_dtype).min, mask_dtype).requires_grad_()
    dout = randn(*qkv[0].shape, dtype=dtype) * filled[:, None]
    out, _, _, dv, _ = check_kernels(backend, qkv, dout=dout, mask=mask)
    close = {"atol": torch.finfo(dtype).eps * 4, "rtol": torch.finfo(dtype).eps * 4, "check_dtype": False}
    torch.testing.assert_close(out[:, :, filled], qkv[2].mean(2, True).expand_as(out[:, :, filled]), **close)
    torch.testing.assert_close(dv, (dout.double().sum(2, True) / LEN_K).expand_as(dv), **close)
    check_kernels(backend, qkv, mask=mask)


@pytest.mark.parametrize("mask_dtype", [torch.bfloat16, torch.float32])
def test_a_row_of_finfo_min_averages_the_values(backend, mask_dtype):
    check_finfo_min_rows(backend, torch.bfloat16, mask_dtype)


@pytest.mark.memcheck
@pytest.mark.parametrize("masking", [FULL, CAUSAL])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(HALF).min])
def test_a_bias_without_a_block_mask(backend, fill, masking):
    """With empty, full and partial blocks, and a row of nothing but the fill."""
    qkv, rules = make_qkv(size(140, 700), size(270, 801), heads=size(1, 20)), backend_tables(backend).tables[0].rules
    visible = randn(1, 1, qkv[0].shape[2], qkv[1].shape[2]) > 0
    visible[..., :128], visible[..., 128:256], visible[..., 5, :] = False, True, False
    unclassified = Table("unclassified", None, tuple(with_config(rule, survey=False) for rule in rules))
    with in_force(unclassified), launched() as launches:
        check_kernels(backend, qkv, masking, mask=additive(visible, fill))
    kernels = set(names(launches))
    assert {f"{backend}_forward", "backward_preprocess"} <= kernels
    assert not {"classify_bias", "build_block_mask"} & kernels


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("len_q", "stored", "masking"),
    [(size(70, 333), "BHQK", FULL), (size(70, 333), "B__K", CAUSAL), (1, "B__K", FULL), (3, "_HQK", FULL)],
)
def test_a_bool_mask_without_a_block_mask(backend, len_q, stored, masking):
    """Its rows start at any byte. It hides the first block, and the whole of one query's row."""
    qkv = make_qkv(len_q, len_k := size(141, 401), batch=2, heads=4, key_heads=2)
    shape = [1 if axis == "_" else n for axis, n in zip(stored, (2, 4, len_q, len_k), strict=True)]
    visible = (randn(math.prod(shape) + 1) > 0)[1:].view(shape)
    visible[..., :128], visible[0, 0, -1] = False, False
    rules = backend_tables(backend).tables[0].rules
    with in_force(Table("unclassified", None, tuple(with_config(rule, survey=False) for rule in rules))):
        with launched() as launches:
            check_kernels(backend, qkv, masking, mask=visible)
        assert "build_block_mask" not in names(launches)


def test_a_row_of_finfo_min_averages_the_values_in_float32(portable):
    check_finfo_min_rows(portable, torch.float32, torch.float32)


@pytest.mark.parametrize("fill", [-1e4, -65504.0])
def test_a_row_of_a_smaller_fill_attends_as_if_unmasked(backend, fill):
    qkv = make_qkv(LEN_Q, LEN_K, heads=1, dtype=torch.float16)
    check_kernels(backend, qkv, mask=additive(pattern("left-padded-causal"), fill, torch.float32))


@pytest.mark.parametrize("height", [1e12, torch.finfo(torch.float32).max])
def test_a_huge_bias_shares_the_row_among_its_keys(backend, height):
    """The other blocks hold zeros."""
    bias = torch.zeros(1, 1, 1, 300, device=DEVICE)
    bias[..., :4] = height
    qkv = make_qkv(8, 300, batch=1, heads=1)
    out = attend(describe_call(qkv, mask=bias)).out
    dq, dk, dv = torch.autograd.grad(out.sum(), qkv)
    assert dv[0, 0, :, 0].tolist() == [2] * 4 + [0] * 296
    assert dq.isfinite().all()
    assert not dk[:, :, 4:].any()
    assert_counts(backend, forward=1, backward=1)


def test_a_fill_counts_where_the_band_hides_all_else(backend):
    mask = additive(~pattern("right-padding"), torch.finfo(HALF).min)
    out, *_ = check_kernels(backend, make_qkv(LEN_Q, LEN_K, heads=1), TOP_LEFT, mask=mask)
    assert out[:, :, 0].any()


@pytest.mark.parametrize("fill", [None, -math.inf, -65504.0, torch.finfo(HALF).min])
def test_hidden_tiles_are_never_read(backend, fill):
    """Of two documents, the second is all NaN. A weight of 0 would let that through."""
    first = size(128, 384)
    qkv = make_qkv(2 * first, heads=1)
    second = torch.arange(2 * first, device=DEVICE) >= first
    visible = (second[:, None] == second)[None, None]
    for tensor in qkv:
        tensor.detach()[:, :, second] = math.nan
    out = attend(describe_call(qkv, mask=visible if fill is None else additive(visible, fill))).out
    dout = randn(*out.shape)
    *got, q, k, v, dout = (t[:, :, :first] for t in (out, *torch.autograd.grad(out, qkv, dout), *qkv, dout))
    assert reference.faults(got, describe_call([q, k, v]), dout) == []
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("around", [0.0, -math.inf])
def test_a_poisoned_bias_reaches_its_own_row_only(backend, around, poison):
    qkv = make_qkv(size(20, 300), 300, batch=1, heads=1, grad=False)
    bias = qkv[0].new_zeros(1, 1, qkv[0].shape[2], 300)
    bias[..., 128:] = around
    bias[..., 5, 200] = poison
    out = forward(describe_call(qkv, mask=bias)).out
    assert out[0, 0, 5].isnan().all()
    assert out.isnan().sum() == out.shape[3]
    assert_counts(backend, forward=1)


@pytest.mark.parametrize("hooks", [False, True])
def test_a_bool_mask_may_change_before_the_backward(backend, hooks):
    qkv, mask = make_qkv(20), randn(1, 1, 20, 20) > 0
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t) if hooks else contextlib.nullcontext():
        out = attend(describe_call(qkv, mask=mask)).out
    assert_right(out, qkv, mask=~mask.logical_not_())
    assert_counts(backend, forward=1, backward=1)


def test_a_mask_that_changes_in_place_is_read_anew(backend):
    qkv, mask = make_qkv(LEN_Q, LEN_K, heads=1, grad=False), pattern("right-padding")
    for _ in range(2):
        assert_right(forward(describe_call(qkv, mask=mask)).out, qkv, mask=mask)
        mask.logical_not_()
    assert_counts(backend, forward=2)


@pytest.mark.parametrize("form", ["bool", "bias"])
def test_the_log_sum_exp(backend, form):
    qkv = make_qkv(LEN_Q, LEN_K, heads=1, grad=False)
    params = describe_call(qkv, CAUSAL, mask=in_form(form, pattern("left-padded-causal")))
    torch.testing.assert_close(forward(params).lse, reference.attention(params).lse.float(), atol=1e-4, rtol=1e-5)
    assert_counts(backend, forward=1)
