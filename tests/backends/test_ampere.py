"""What is particular to the Ampere kernels: their slices of a head dim, their warps, and the `row_max` that lags."""

import pytest
import torch

import gemsattn
from gemsattn.backends.ampere.config import AmpereConfig
from gemsattn.core.params import Masking
from gemsattn.ops.attend import attend
from gemsattn.runtime.device import ARCHITECTURES
from gemsattn.tools.compile import absent_gpu
from tests.backends.checks import check_both, with_dropout
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    assert_counts,
    check_kernels,
    describe_call,
    in_form,
    make_qkv,
    needs_ampere,
    only_backend,
    preferring,
    randn,
    size,
    with_rules,
)
from tests.sequences import make_call, scored, slopes

pytestmark = needs_ampere

DIMS = [(8, 8), (32, 32), (24, 48), (40, 40), (72, 96), (96, 64), (104, 104), (160, 160), (192, 128), (232, 256)]
# Head dim; the forward's queries, keys and warps; the backward's, and its column warps.
TILES = [
    (32, (16, 16, 1), (16, 16, 1, 1)),
    (64, (128, 128, 4), (128, 128, 8, 2)),
    (64, (64, 32, 2), (16, 128, 8, 1)),
    (96, (128, 32, 4), (32, 64, 8, 4)),
    (128, (256, 64, 8), (64, 64, 4, 2)),
]


def with_tiles(forward, backward):
    use = "family: ampere, stages: 1, block_m: {}, block_n: {}, warps: {}"
    return with_rules(
        f"{{when: {{pass: forward}}, use: {{{use.format(*forward)}}}}}",
        f"{{when: {{pass: backward}}, use: {{{use.format(*backward)}, column_warps: {backward[3]}}}}}",
    )


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "dim_v"), DIMS)
def test_head_dims(dim, dim_v):
    shape = {"heads": size(2, 18), "key_heads": size(1, 6), "dim": dim, "dim_v": dim_v}
    with only_backend("ampere"):
        check_both("ampere", describe_call(make_qkv(size(70, 733), size(140, 801), **shape, grad=False), CAUSAL))


@pytest.mark.memcheck
@pytest.mark.parametrize("form", ["bool", "bias"])
@pytest.mark.parametrize(("dim", "forward", "backward"), TILES, ids=str)
def test_any_arrangement_of_warps(dim, forward, backward, form):
    len_q, len_k = size((35, 45), (533, 401))
    qkv, mask = make_qkv(len_q, len_k, heads=size(2, 8), key_heads=size(1, 4), dim=dim), randn(1, 1, len_q, len_k) > -1
    with with_tiles(forward, backward):
        check_kernels("ampere", qkv, Masking(len_k // 2, 9), mask=in_form(form, mask), dropout_p=0.2 * (form == "bias"))


@pytest.mark.memcheck
@pytest.mark.parametrize("keys", ["packed", "cached"])
@pytest.mark.parametrize("dim", [80, 256])
def test_sequences_with_scoring_and_dropout(dim, keys):
    lens_q, lens_k = size(([70, 0, 31], [40, 9, 0]), ([400, 0, 131, 1, 500], [200, 9, 0, 64, 577]))
    params = make_call(lens_q, lens_k, keys, CAUSAL, heads=size(2, 16), key_heads=size(1, 4), dim=dim)
    params = scored(params, softcap=20.0, alibi_slopes=slopes(len(lens_q), params.q.shape[1]) / 8)
    with only_backend("ampere"):
        check_both("ampere", with_dropout(params))


@pytest.mark.parametrize("rise", [3.0, 9.0, 11.0, 200.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_that_rise_with_each_block_in_every_other_row(dtype, rise):
    """A P may reach e ** 9.7 before `row_max` moves. The rows between must keep their bits."""
    q, k, v = make_qkv(size(40, 300), size(200, 700), dtype=dtype, grad=False)
    q[..., 0], k[..., 0] = 0, torch.arange(k.shape[2], device=DEVICE) // 64 * rise
    with only_backend("ampere"):
        level = attend(describe_call([q, k, v])).out
        assert_counts("ampere", forward=1)
        q[:, :, ::2, 0] = 8
        rising = check_kernels("ampere", [q, k, v], FULL)[0]
    assert torch.equal(rising[:, :, 1::2], level[:, :, 1::2])


@pytest.mark.parametrize("shape", [{"dim": 36}, {"dim_v": 20}, {"dim": 264}, {"dtype": torch.float32}], ids=str)
def test_the_portable_kernels_take_what_these_refuse(shape):
    with preferring("ampere"):
        check_kernels("portable", make_qkv(20, **shape))


def test_a_deterministic_backward_is_portable():
    qkv = make_qkv()
    with preferring("ampere"):
        attend(describe_call(qkv), deterministic=True).out.sum().backward()
    assert gemsattn.stats().kernels == {"ampere forward": 1, "portable backward": 1}


@pytest.mark.no_gpu
def test_they_run_on_the_gpus_with_mma_sync_and_no_kernels_of_their_own():
    found = [arch for arch in ARCHITECTURES if AmpereConfig.runs_on(absent_gpu(arch))]
    assert found == ["sm80", "sm86", "sm87", "sm89", "sm100", "sm103", "sm120", "sm121"]
