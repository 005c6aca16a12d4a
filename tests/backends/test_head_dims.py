"""The Hopper kernels at head dims that are no power of two, or beyond 128."""

import pytest
import torch

import gemsattn
from gemsattn.core.params import Masking
from gemsattn.runtime.tables.schema import Table
from tests.backends.checks import check_both, check_forward, with_dropout
from tests.helpers import (
    CAUSAL,
    FULL,
    HALF,
    backend_tables,
    check_kernels,
    describe_call,
    in_force,
    in_form,
    make_qkv,
    needs_hopper,
    preferring,
    randn,
    size,
    with_config,
)
from tests.sequences import make_call, scored, slopes

pytestmark = needs_hopper

WIDE_DIMS = [(160, 160), (192, 128), (192, 192), (256, 256), (136, 136), (200, 200), (232, 248), (32, 200), (176, 16)]
NARROW_DIMS = [(8, 8), (32, 32), (24, 48), (72, 72), (80, 80), (96, 96), (72, 96), (96, 72), (128, 80), (80, 128)]
NARROW_DIMS += [(40, 40), (104, 104), (120, 112)]  # these are multiplied as 64 and 128
ONE_OF_EACH = [(32, 32), (80, 80), (192, 128), (256, 256)]


def with_forwards(**changes):
    """The Hopper rules, with a changed config for the forward."""
    rules = backend_tables("hopper").tables[0].rules
    changed = (with_config(rule, **changes) if rule.directions == ("forward",) else rule for rule in rules)
    return in_force(Table("changed", None, tuple(changed)))


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "dim_v"), NARROW_DIMS + WIDE_DIMS)
def test_head_dims(dim, dim_v):
    shape = {"heads": size(2, 18), "key_heads": size(1, 6), "dim": dim, "dim_v": dim_v}
    with preferring("hopper"):
        check_both("hopper", describe_call(make_qkv(size(150, 733), size(270, 801), **shape, grad=False), CAUSAL))


@pytest.mark.parametrize("masking", [FULL, CAUSAL, Masking(17, 70)], ids=["full", "causal", "window"])
@pytest.mark.parametrize(("len_q", "len_k"), [(1, 1), (300, 49), (49, 330), *size([], [(2049, 2049)])])
@pytest.mark.parametrize(("dim", "dim_v"), ONE_OF_EACH[1:])
def test_lengths_and_bands(dim, dim_v, len_q, len_k, masking):
    """Tiles of one block follow each other here, which leaves a lone Q buffer the least time."""
    with preferring("hopper"):
        qkv = make_qkv(len_q, len_k, heads=size(1, 40), dim=dim, dim_v=dim_v, dtype=torch.float16)
        check_kernels("hopper", qkv, masking)


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "dim_v"), ONE_OF_EACH)
def test_packed_sequences_with_scoring_and_dropout(dim, dim_v):
    lens_q, lens_k = size(([70, 0, 131], [200, 9, 0]), ([400, 0, 131, 1, 500], [200, 9, 0, 64, 577]))
    params = make_call(lens_q, lens_k, "packed", CAUSAL, heads=size(2, 16), key_heads=size(1, 4), dim=dim, dim_v=dim_v)
    params = scored(params, softcap=20.0, alibi_slopes=slopes(len(lens_q), params.q.shape[1]) / 8)
    with preferring("hopper"):
        check_both("hopper", with_dropout(params))


@pytest.mark.parametrize("form", ["bool", "additive"])
@pytest.mark.parametrize("dim", [32, 80])
def test_masks_and_biases(dim, form):
    """With the output leaving through the queries' buffers."""
    qkv = make_qkv(size(200, 900), heads=size(1, 20), dim=dim)
    with with_forwards(out_buffers=False):
        check_kernels("hopper", qkv, mask=in_form(form, randn(1, 1, *[qkv[0].shape[2]] * 2) > 0))


def test_a_wide_head_with_a_mask_has_a_portable_backward():
    qkv = make_qkv(size(200, 900), heads=size(1, 20), dim=192, dim_v=128, grad=False)
    params = describe_call(qkv, mask=randn(1, 1, *[qkv[0].shape[2]] * 2) > 0)
    with preferring("hopper"):
        check_forward("hopper", params)
        assert (
            gemsattn.explain(*(t.requires_grad_() for t in qkv), params.dense_mask).backward.kernel
            == "portable backward"
        )


def test_three_warpgroups():
    with with_forwards(block_m=192):
        check_kernels("hopper", make_qkv(size(400, 2100), heads=size(1, 9), dim=32), CAUSAL)


@pytest.mark.memcheck
def test_pages():
    with preferring("hopper"):
        check_forward("hopper", make_call([150, 40], [300, 77], "paged", CAUSAL, dim=96, dtype=HALF))


def test_only_the_heads_columns_are_multiplied(monkeypatch):
    from gemsattn.backends.hopper import backward_launch, forward_launch

    multiplied, right = set(), forward_launch.multiplied_dims
    for module in (forward_launch, backward_launch):
        monkeypatch.setattr(module, "multiplied_dims", lambda *args: multiplied.add(right(*args)) or right(*args))
    with preferring("hopper"):
        check_kernels("hopper", make_qkv(dim=72, dim_v=96))
    assert [(dims.keys, dims.values) for dims in multiplied] == [(80, 96)]


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "dim_v"), [(512, 512), (320, 320), (64, 400), (504, 496)])
def test_values_in_slices(dim, dim_v):
    qkv = make_qkv(size(130, 1100), size(70, 333), heads=size(1, 20), dim=dim, dim_v=dim_v, grad=False)
    with preferring("hopper"):
        check_forward("hopper", describe_call(qkv, CAUSAL))
