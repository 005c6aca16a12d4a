import dataclasses

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

from gemsattn.backends.hopper.config import HopperConfig
from gemsattn.backends.portable.config import PortableConfig
from gemsattn.core.params import Masking, Sequences
from gemsattn.ops.backends import load_backend
from gemsattn.ops.dry_run import compile_pass
from gemsattn.ops.forward import forward
from gemsattn.runtime import tables
from gemsattn.runtime.compile import CompileError
from gemsattn.runtime.device import Device
from gemsattn.runtime.passes import PassBuilder
from gemsattn.runtime.tables.key import config_key_of
from gemsattn.runtime.tables.schema import Rule
from gemsattn.tools.tune.cases import Case
from tests.helpers import CAUSAL, HALF, describe_call, make_qkv, with_rules
from tests.watching import names

SMALL = "{family: portable, block_m: 16, block_n: 16, stages: 1}"


def fake_sm90():
    return Device("NVIDIA H100", "nvidia", "sm90", 132, 232448, GPUTarget("cuda", 90, 32))


def uncompiled_sm90():
    return dataclasses.replace(fake_sm90(), vendor="none", target=None)


def plan_for(len_k):
    return compile_pass(describe_call(make_qkv(1, len_k))).plan


def test_a_range_includes_both_ends():
    with with_rules(f"{{when: {{keys: [10, 20]}}, use: {SMALL}}}"):
        assert [plan_for(n).rule.origin == "test.yaml rule 1" for n in (9, 10, 20, 21)] == [False, True, True, False]


@pytest.mark.parametrize(("left", "right", "band"), [(3, 0, 4), (3, 2, 6), (90, 0, 20), (None, 0, 20), (3, None, 20)])
def test_a_rule_may_ask_for_the_width_of_the_band(left, right, band):
    with with_rules(f"{{when: {{band: {band}}}, use: {SMALL}}}"):
        assert compile_pass(describe_call(make_qkv(1, 20), Masking(left, right))).plan.rule.origin == "test.yaml rule 1"


@pytest.mark.parametrize(
    ("direction", "batch", "len_q", "len_k", "fill"),
    [
        ("forward", 33, 1, 9, 50),
        ("forward", 11, 33, 9, 33),
        ("forward", 11, 512, 9, 266),
        ("backward", 33, 1, 129, 100),
    ],
)
def test_the_fill_counts_the_tiles_of_a_whole_group(direction, batch, len_q, len_k, fill):
    params = describe_call(make_qkv(len_q, len_k, batch=batch, heads=8, key_heads=2, dim=8))
    assert config_key_of(params, direction, False, fake_sm90()).fill == fill


def test_rules_that_the_kernels_cannot_follow_fall_through():
    hopper = "{use: {family: hopper, block_m: 64, block_n: 128, stages: 1}}"
    uneven = "{use: {family: portable, block_m: 16, block_n: 16, stages: 1, value_slices: 3}}"
    with with_rules(hopper, uneven, f"{{use: {SMALL}}}"):
        assert plan_for(5).rule.origin == "test.yaml rule 3"


def test_a_rule_that_fails_to_compile_is_passed_over_with_a_warning(monkeypatch):
    outcomes = [CompileError("OSError: ptxas died")]

    def failing(builder, *args, working=PassBuilder.compile):
        if outcomes:
            raise outcomes.pop()
        return working(builder, *args)

    monkeypatch.setattr(PassBuilder, "compile", failing)
    with with_rules(*[f"{{use: {SMALL}}}"] * 2), pytest.warns(UserWarning, match="test.yaml rule 1.*ptxas died"):
        assert plan_for(5).rule.origin == "test.yaml rule 2"


def test_many_short_sequences_do_not_get_the_hopper_backwards_padding():
    device, params = fake_sm90(), describe_call(make_qkv(16, batch=300))
    rules = tables.shipped(device).matching(config_key_of(params, "backward", False, device))
    assert next(rules).config.family == "portable"


def test_no_rule_is_an_error():
    with tables.override(tables.Tables([])), pytest.raises(RuntimeError, match="no rule"):
        forward(describe_call(make_qkv(1, 5)))


@pytest.mark.parametrize(
    ("dims", "accepted"), [((64, 64), True), ((36, 36), False), ((64, 128), False), ((256, 256), False)]
)
def test_a_table_cannot_force_the_hopper_backward_on_what_it_cannot_do(dims, accepted):
    device, params = fake_sm90(), describe_call(make_qkv(dim=dims[0], dim_v=dims[1]), CAUSAL)
    config_key = config_key_of(params, "backward", False, device)
    assert load_backend("hopper", device).accepts(params, config_key.spec, HopperConfig(64, 128, 2)) is accepted


@pytest.mark.parametrize(
    ("batch", "len_k", "num_splits", "splits"),
    [(1, 32768, 0, 16), (1, 1024, 0, 16), (1, 100, 0, 1), (64, 4096, 0, 1), (1, 32768, 1, 1), (64, 4096, 3, 3)],
)
def test_keys_are_split_until_the_gpu_is_full(batch, len_k, num_splits, splits):
    q, k = (torch.empty(batch, *shape, 128, dtype=torch.bfloat16, device="meta") for shape in ((32, 1), (8, len_k)))
    params = describe_call([q, k, k])._replace(num_splits=num_splits)
    rule = Rule("", PortableConfig(16, 64, 3, pack_heads=True, split_below=1, split_keys=64))
    main, combine = compile_pass(params, device=uncompiled_sm90(), rule=rule).launches
    assert (main.programs, combine.programs) == (batch * 8 * splits, batch * 32 * (splits > 1))


@pytest.mark.parametrize(("dim", "block_n", "splits"), [(128, 64, 33), (128, 128, 16), (256, 64, 16)])
def test_a_large_tile_of_hoppers_decoding_counts_as_two_programs(dim, block_n, splits):
    q, k = (torch.empty(1, *shape, dim, dtype=torch.bfloat16, device="meta") for shape in ((32, 1), (8, 32768)))
    rule = Rule("", HopperConfig(64, block_n, 2, pack_heads=True, split_below=2))
    main, _ = compile_pass(describe_call([q, k, k]), device=uncompiled_sm90(), rule=rule).launches
    assert main.programs == 8 * splits


@pytest.mark.parametrize(("total", "is_split"), [(2303, False), (256 * 2048, True)])
def test_a_skewed_packed_batch_is_not_padded_for_splitting(total, is_split):
    q = torch.empty(1, 8, total, 128, dtype=torch.bfloat16, device="meta")
    packed, config = Sequences(torch.empty(257, dtype=torch.int32), 2048), PortableConfig(64, 64, 2)
    params = describe_call([q, q, q])._replace(query_sequences=packed, key_sequences=packed, num_splits=4)
    _, combine, _ = compile_pass(params, device=uncompiled_sm90(), rule=Rule("", config)).launches
    assert combine.programs == total * is_split  # the heads of a row share one


@pytest.mark.parametrize(("dtype", "first"), [(torch.bool, "pack_mask"), (HALF, "classify_bias")])
@pytest.mark.filterwarnings("error")
def test_a_pass_is_planned_without_a_look_at_any_memory(dtype, first):
    rule = Rule("", PortableConfig(16, 16, 1))
    with FakeTensorMode():
        params = describe_call([torch.empty(1, 1, 8, 64, dtype=HALF)] * 3, mask=torch.empty(1, 1, 8, 8, dtype=dtype))
        launches = compile_pass(params, device=uncompiled_sm90(), rule=rule).launches
    assert names(launch for launch in launches if launch.programs) == [first, "build_block_mask", "portable_forward"]


JOBS = {  # features, head dim, batches, lengths
    "BERT": (("mask", "dropout"), 64, (8, 32), range(32, 129, 8)),
    "GPT": (("causal", "dropout"), 64, (4, 16, 64), range(64, 1025, 48)),
    "LoRA": (("bias",), 128, (1, 4, 16), range(128, 2049, 96)),
    "Llama": (("causal", "grouped"), 128, (1, 4, 16), range(64, 8193, 400)),
}


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("job", JOBS)
def test_a_job_meets_few_rules_whatever_its_lengths_and_batches(job, direction):
    (features, dim, batches, lengths), device = JOBS[job], fake_sm90()
    heads = (16, 4 if "grouped" in features else 16)
    cases = [Case(direction, "bfloat16", batch, *heads, n, n, dim, dim, features) for batch in batches for n in lengths]
    assert len({next(tables.shipped(device).matching(case.config_key(device))).origin for case in cases}) <= 4


@pytest.mark.parametrize(("sequences", "total"), [(2, 4096), (128, 2175)])
def test_a_packed_prefill_with_packed_heads_is_neither_split_nor_padded(sequences, total):
    q, k = (torch.empty(1, heads, total, 576, dtype=torch.bfloat16, device="meta") for heads in (128, 1))
    packed = Sequences(torch.empty(sequences + 1, dtype=torch.int32), 2048)
    params = describe_call([q, k, k[..., :512]])._replace(query_sequences=packed, key_sequences=packed)
    rule = Rule("", PortableConfig(64, 32, 1, pack_heads=True, split_below=1))
    main, combine, _ = compile_pass(params, device=uncompiled_sm90(), rule=rule).launches
    assert main.programs <= 2 * (total + sequences)
    assert combine.programs == 0
