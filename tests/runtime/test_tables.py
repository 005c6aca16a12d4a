import re

import pytest
import torch
from triton.backends.compiler import GPUTarget

from gemsattn.runtime import device as device_module
from gemsattn.runtime import tables
from gemsattn.runtime.device import describe, from_target
from gemsattn.runtime.rules import Query, TableError, Tiles, parse_table

USE = "{family: portable, block_m: 16, block_n: 32, stages: 1}"
QUERY = Query("forward", "bfloat16", ("causal",), head_dim=64, queries=100, keys=200, tiles_per_sm=3, group_rows=400)


def one_rule(rule):
    return parse_table(f"format: 1\nmeasured_on: null\nrules:\n  - {rule}", "t.yaml").rules[0]


def test_a_rule_is_read():
    rule = one_rule(f"{{use: {USE}}}")
    assert (rule.origin, rule.tiles) == ("t.yaml rule 1", Tiles("portable", 16, 32, 1))
    assert one_rule("{use: pytorch, when: {pass: forward}}").tiles is None


@pytest.mark.parametrize(
    ("when", "matches"),
    [
        ("", True),
        ("pass: forward, dtype: [float16, bfloat16]", True),
        ("pass: backward", False),
        ("dtype: float32", False),
        ("head_dim: 64, queries: [100, 100], keys: [200, null], tiles_per_sm: [0, 3]", True),
        ("head_dim: [65, 128]", False),
        ("keys: [1, 199]", False),
        ("with: causal, without: [window, grouped]", True),
        ("with: [causal, window]", False),
        ("without: causal", False),
    ],
)
def test_matching(when, matches):
    assert one_rule(f"{{when: {{{when}}}, use: {USE}}}").matches(QUERY) is matches


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("7", "t.yaml rule 1: expected a mapping"),
        ("{when: {}}", "'use' is missing"),
        ("{when: {dim: 4}, use: pytorch}", "unknown key 'dim'"),
        ("{when: {dtype: int8}, use: pytorch}", "'int8' is not one of"),
        ("{when: {keys: [5, 4]}, use: pytorch}", "keys: expected a count"),
        ("{when: {keys: true}, use: pytorch}", "keys: expected a count"),
        (f"{{use: {USE.replace('32', '48')}}}", "block_n must be a power of two"),
        (f"{{use: {USE.replace('portable', 'fast')}}}", "family must be one of"),
        ("!!python/object:os.system {}", "t.yaml: could not determine a constructor"),
    ],
)
def test_a_bad_rule_is_named(rule, message):
    with pytest.raises(TableError, match=re.escape(message)):
        one_rule(rule)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{format: 2, measured_on: null, rules: []}", "format 2 is unknown"),
        ("{format: 1, rules: []}", "'measured_on' is missing"),
        ("{format: 1, measured_on: null, rules: 3}", "rules must be a list"),
    ],
)
def test_a_bad_table_is_named(text, message):
    with pytest.raises(TableError, match=message):
        parse_table(text, "t.yaml")


def test_look_up_order(tmp_path, monkeypatch):
    names = ["nvidia/h100-80gb-hbm3.yaml", "nvidia/sm90.yaml", "nvidia/default.yaml", "default.yaml"]
    (tmp_path / "nvidia").mkdir()
    for name in [*names, "nvidia/sm80.yaml"]:
        (tmp_path / name).write_text("{format: 1, measured_on: null, rules: []}")
    monkeypatch.setattr(tables, "SHIPPED", tmp_path)
    device = from_target("NVIDIA H100 80GB HBM3", GPUTarget("cuda", 90, 32), 132, 232448)
    assert [table.name for table in tables.shipped(device).tables] == names


def test_an_unknown_gpu_gets_the_default_table():
    device = from_target("AMD Instinct MI300X", GPUTarget("hip", "gfx942", 64), 304, 65536)
    assert (device.vendor, device.arch, device.model) == ("amd", "gfx942", "instinct-mi300x")
    assert [table.name for table in tables.shipped(device).tables] == ["default.yaml"]


def test_a_gpu_that_triton_cannot_drive_is_not_ours(monkeypatch):
    def no_compiler(_device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(device_module, "interpreting", lambda: False)
    monkeypatch.setattr(device_module, "_ask_driver", no_compiler)
    with pytest.warns(UserWarning, match="cannot use cuda:99.*C compiler"):
        assert describe(torch.device("cuda", 99)) is None


def test_other_device_types_are_not_ours():
    assert describe(torch.device("meta")) is None
