"""Each shipped table on its own GPU, as far as that can be known without one."""

import dataclasses
import json
from pathlib import PurePosixPath

import pytest
import yaml

from gemsattn.backends.portable.config import AMD_OPTIONS
from gemsattn.core.support import UnsupportedReason
from gemsattn.ops.dry_run import compile_pass
from gemsattn.runtime import tables
from gemsattn.runtime.device import SIMULATED
from gemsattn.runtime.tables.reader import read_table
from tests.backends.compiled.compile_for import GPUS, describe_call
from tests.backends.shipped import RULES, TABLES
from tests.helpers import run_python

pytestmark = pytest.mark.no_gpu

CHUNK = 12  # rules for one process to compile
MOST_SPILLED = 96  # bytes, in an Ampere kernel: a few addresses, and no part of a tile
ANY_GPU = "sm87"  # for the default table
BY_GPU = {PurePosixPath(table.name).stem.replace("default", ANY_GPU): table for table in TABLES}
AMD_DEFAULTS = {"waves_per_eu": 0, "matrix_instr_nonkdim": 0, "kpack": 1}


def chunks():
    for gpu, table in BY_GPU.items():
        origins = [rule.origin for rule in table.rules if rule.config]
        for start in range(0, len(origins), CHUNK):
            yield pytest.param(gpu, origins[start : start + CHUNK], id=f"{gpu}-{start // CHUNK}")


def device_of(gpu):
    return GPUS[gpu]


def is_handed_back(gpu, dtype, dim, *extras, strict=False):
    """A device without a target is planned for without compiling."""
    device, params = (
        dataclasses.replace(device_of(gpu), vendor="none", target=None),
        describe_call(dtype, dim, None, 0, 0.1, *extras),
    )
    with tables.override(tables.shipped(device_of(gpu))):
        plan = compile_pass(params, device=device, may_hand_back=not strict)
    assert not isinstance(plan, UnsupportedReason) or plan.label == "faster in PyTorch"
    return isinstance(plan, UnsupportedReason)


@pytest.mark.parametrize("gpu", sorted(set(GPUS) - {"small"}))
def test_a_gpu_gets_its_own_table_or_its_majors(gpu):
    stem = {"sm87": "sm80", "sm103": "sm100", "sm121": "sm120"}.get(gpu, gpu)
    assert tables.shipped(device_of(gpu)).tables == (BY_GPU[stem], BY_GPU[ANY_GPU])


@pytest.mark.parametrize("gpu", sorted(set(BY_GPU) - {"sm90", ANY_GPU, *SIMULATED}))
def test_unmeasured_tables_say_so(gpu):
    assert BY_GPU[gpu].measured_on is None
    assert "Unmeasured" in (tables.SHIPPED / BY_GPU[gpu].name).read_text().splitlines()[0]


@pytest.mark.parametrize("gpu", SIMULATED)
def test_simulated_tables_say_so(gpu):
    assert BY_GPU[gpu].measured_on.startswith(f"{'sm80' if gpu == 'sm80' else 'sm86'} simulated on NVIDIA H")
    assert "Simulated" in (tables.SHIPPED / BY_GPU[gpu].name).read_text().splitlines()[0]


def test_libyaml_reads_the_shipped_tables_alike():
    assert yaml.__with_libyaml__
    assert [read_table(tables.SHIPPED / table.name, table.name, is_shipped=True) for table in TABLES] == TABLES


@pytest.mark.parametrize(("gpu", "origins"), list(chunks()))
def test_every_rule_compiles_and_fits(gpu, origins):
    outcomes = list(
        map(json.loads, run_python("-m", "tests.backends.compiled.compile_rules", gpu, *origins).splitlines())
    )
    passes = [(origin, direction) for origin in origins for direction in RULES[origin].directions]
    assert [(outcome["rule"], outcome["pass"]) for outcome in outcomes if outcome["runs"]] == passes
    for outcome in outcomes:
        config = RULES[outcome["rule"]].config
        asked = {name: value for name in AMD_OPTIONS if (value := vars(config).get(name)) is not None}
        if device_of(gpu).vendor == "amd":
            assert all(options == AMD_DEFAULTS | asked for options in outcome["options"]), outcome
        else:
            assert not asked, outcome
        assert outcome["spilled"] <= MOST_SPILLED, outcome
        if outcome["dtype"] != "float32" or config.precision == "bf16x6" or gpu == "sm75":
            assert outcome["matrix_cores"] == (gpu != "sm75"), outcome


@pytest.mark.parametrize("extras", [(), ("mask",), ("bias",), ("decoding",)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_turing_hands_back(dtype, extras):
    assert is_handed_back("sm75", dtype, 64, *extras)
    assert not is_handed_back("sm75", dtype, 64, *extras, strict=True)


def test_turing_keeps_packed_sequences():
    assert not is_handed_back("sm75", "float16", 64, "packed")


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("gpu", ["sm100", "sm103"])
def test_blackwell_hands_back_only_unmasked_dense_calls(gpu, dim):
    for extras in [(), ("dropout",), ("decoding",)]:
        assert is_handed_back(gpu, "bfloat16", dim, *extras)
        assert not is_handed_back(gpu, "bfloat16", dim, *extras, strict=True)
    for extra in ["mask", "bias", "packed"]:
        assert not is_handed_back(gpu, "bfloat16", dim, extra)


@pytest.mark.parametrize("gpu", sorted(set(BY_GPU) - {"sm75", "sm100"}))
def test_other_gpus_keep_common_calls(gpu):
    assert not any(is_handed_back(gpu, dtype, 64) for dtype in ["float16", "bfloat16", "float32"])


@pytest.mark.parametrize("gpu", ["sm75", "sm86", "sm89", "sm120", "sm121"])
def test_no_forward_is_taken_whose_backward_cannot_fit(gpu):
    """On NVIDIA the backward keeps four tiles in shared memory, and the smallest have 16 rows."""
    assert GPUS[gpu].shared_memory < 4 * 16 * 512 * 4
    assert is_handed_back(gpu, "float32", 257, "mask")
