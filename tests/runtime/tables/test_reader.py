"""What a table means, however it is spelled."""

import dataclasses

import pytest
import yaml

from gemsattn.backends.hopper.config import HopperConfig
from gemsattn.backends.portable.config import PortableConfig
from gemsattn.core.spec import Spec
from gemsattn.runtime.tables import SHIPPED
from gemsattn.runtime.tables.config import BACKENDS
from gemsattn.runtime.tables.key import ConfigKey
from gemsattn.runtime.tables.reader import canonical_dtype, parse_table, read_table
from gemsattn.runtime.tables.schema import DTYPES, PASSES, Rule, Table
from gemsattn.runtime.tables.writer import table_text
from tests.helpers import ROOT

STORED = ROOT / "tests/stored/table-format-1.yaml"
USE = "{family: portable, block_m: 16, block_n: 32, stages: 1}"
CONFIG = PortableConfig(16, 32, 1)
SIZES = {"queries": 100, "keys": 200, "tiles_per_sm": 3, "group_rows": 400, "band": 200, "fill": 350}
KEY = ConfigKey(Spec("forward", "bfloat16", ("causal",), head_dim=64, value_dim=32), **SIZES)
CLEAN = """\
format: 1
measured_on: Gerät 1
rules:
  - when: {pass: forward, dtype: [float16, bfloat16], keys: [1024, null], with: [causal, window]}
    use:
      family: portable
      block_m: 64
      block_n: 32
      stages: 2
      pack_heads: true
"""
CLEAN_RULE = Rule(
    "t.yaml rule 1",
    PortableConfig(64, 32, 2, pack_heads=True),
    ("forward",),
    ("float16", "bfloat16"),
    required=("causal", "window"),
    ranges={"keys": (1024, None)},
)
CLEAN_TABLE = Table("t.yaml", "Gerät 1", (CLEAN_RULE,))


def rules_of(*rules):
    return parse_table("format: 1\nrules:\n" + "".join(f"  - {rule}\n" for rule in rules), "t.yaml").rules


def one_rule(rule):
    return rules_of(rule)[0]


def test_a_rule_is_read():
    assert one_rule(f"{{use: {USE}}}") == Rule("t.yaml rule 1", CONFIG)
    assert one_rule("{use: PyTorch, when: {pass: forward}}").config is None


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
        ("fill: [300, 399], value_dim: 32", True),
        ("value_dim: 64", False),
        ("with: causal, without: [window, grouped]", True),
        ("with: [causal, window]", False),
        ("without: causal", False),
    ],
)
def test_matching(when, matches):
    assert one_rule(f"{{when: {{{when}}}, use: {USE}}}").matches(KEY) is matches


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_however_it_is_saved(tmp_path, encoding, mark, line_end):
    path = tmp_path / "saved.yaml"
    path.write_bytes((mark + CLEAN.replace("\n", line_end)).encode(encoding))
    assert read_table(path, "t.yaml") == CLEAN_TABLE


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("format", "\ufeffformat"),
        ("format", "---\nformat"),
        ("true\n", "true\n---\n"),
        ("\n", "  # a\tcomment: [\n#\tanother\n\n"),
        (" ", "\xa0"),
        ("format: 1", "FORMAT: '1'"),
        ("format: 1", "format: 1.0"),
        ("block_m", "Block_M"),
        ("portable", "Portable"),
        ("forward", "[FORWARD]"),
        ("[causal, window]", "[Window, causal, window]"),
        ("[float16, bfloat16]", "[torch.bfloat16, FP16, half]"),
        ("64", '" 64 "'),
        ("64", "64.0"),
        ("64", "+64"),
        ("1024", "1_024"),
        *[("true", spelling) for spelling in ("'true'", "TRUE", "yes", "on")],
        *[("null", spelling) for spelling in ("'null'", "~", "None")],
        ("with:", "without: [], with:"),
        ("stages: 2", "stages: 2\n      dq_stages: null\n      warps: 4\n      out_buffers: 'True'"),
    ],
)
def test_however_it_is_typed(clean, typed):
    assert clean in CLEAN
    assert parse_table(CLEAN.replace(clean, typed), "t.yaml") == CLEAN_TABLE


@pytest.mark.parametrize("spelling", ["false", "'False'", "no", "off"])
def test_a_flag_is_switched_off(spelling):
    assert parse_table(CLEAN.replace("true", spelling), "t.yaml").rules[0].config.pack_heads is False


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        ("float16", "float16 fp16 F16 half torch.float16 torch.half"),
        ("bfloat16", "bfloat16 bf16 BF16 torch.bfloat16 Torch.BFloat16"),
        ("float32", "float32 fp32 f32 float torch.float32 torch.float"),
        ("float8", "float8 FP8 float8_e4m3fn torch.float8_e4m3fn e4m3"),
        (None, "float64 double int8 tf32 float8_e5m2 float8_e4m3fnuz torch. 16"),
    ],
)
def test_dtype_spellings(dtype, spellings):
    assert {canonical_dtype(spelling) for spelling in spellings.split()} == {dtype}


@pytest.mark.parametrize(("typed", "span"), [("7", (7, 7)), ("[1,128]", (1, 128)), ("[null, 9]", (0, 9))])
def test_ranges(typed, span):
    assert one_rule(f"{{when: {{keys: {typed}}}, use: pytorch}}").ranges == {"keys": span}


@pytest.mark.parametrize(
    ("line", "measured_on"),
    [("", None), ("measured_on:", None), ("measured_on: 4090", "4090"), ("measured_on: on", "on")],
)
def test_measured_on(line, measured_on):
    assert parse_table(f"format: 1\n{line}\nrules: []", "t.yaml").measured_on == measured_on


def test_what_is_commented_out_leaves_nothing():
    assert parse_table("format: 1\nrules:\n#  - use: pytorch", "t.yaml").rules == ()
    assert one_rule("when:\n#      pass: forward\n    use: pytorch") == Rule("t.yaml rule 1", None)


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    rules = rules_of(
        f"use: &first {USE}",
        "use: &second {Stages: 3, <<: *first, warps: 8}",
        "use: {<<: [*first, *second]}",
        "use: *second",
    )
    second = PortableConfig(16, 32, 3, 8)
    assert [rule.config for rule in rules] == [CONFIG, second, PortableConfig(16, 32, 1, 8), second]


def test_a_long_chain_of_merges_is_not_nesting():
    chain = [f"use: &u{n + 1} {{<<: *u{n}, section_waves: {n}}}" for n in range(500)]
    assert rules_of(f"use: &u0 {USE}", *chain)[-1].config == dataclasses.replace(CONFIG, section_waves=499)


def test_rules_are_called_after_the_path_by_default():
    assert read_table(STORED).rules[1].origin == f"{STORED} rule 2"


@pytest.mark.parametrize("path", [STORED, *sorted(SHIPPED.rglob("*.yaml"))], ids=lambda path: path.name)
def test_what_is_written_is_read_back(path):
    table = read_table(path)
    assert table.rules
    assert parse_table(table_text(table.measured_on, table.rules), table.name) == table


@pytest.mark.parametrize(
    ("when", "matches"),
    [("{}", False), ("{pass: tangent}", True), ("{pass: [forward, backward, bias_gradient, tangent]}", True)],
)
def test_only_a_rule_that_names_the_tangent_serves_it(when, matches):
    use = "{family: portable, block_m: 16, block_n: 16, stages: 1}"
    rules = parse_table(f"{{format: 1, rules: [{{when: {when}, use: {use}}}]}}", "t").rules
    assert rules[0].applies_to(Spec("tangent", "float16", (), 64, 64)) == matches
    assert parse_table(table_text(None, rules), "t").rules == rules


def test_format_1_is_read_for_good():
    forward, half = ("forward",), ("float16", "bfloat16")
    decoding = {"stages": 3, "warps": 8, "value_slices": 2, "pack_heads": True, "split_below": 2, "split_keys": 512}
    rules = (
        Rule("t rule 1", None, forward, half, excluded=("mask",), ranges={"head_dim": (129, 256)}),
        Rule(
            "t rule 2",
            PortableConfig(16, 64, **decoding),
            forward,
            half,
            required=("causal", "window", "grouped", "cache", "paged", "float8_keys", "split"),
            excluded=("mask", "bias", "dropout", "softcap", "alibi", "packed", "deterministic", "nonpositive_scale"),
            ranges={
                "head_dim": (64, 64),
                "queries": (1, 16),
                "keys": (2048, None),
                "tiles_per_sm": (0, 0),
                "group_rows": (17, 64),
            },
        ),
        Rule("t rule 3", PortableConfig(16, 128, **decoding), forward, ("float8",)),
        Rule(
            "t rule 4",
            HopperConfig(192, 128, 2, mask_stages=1, out_buffers=False, section_waves=4),
            forward,
            required=("bias",),
        ),
        Rule(
            "t rule 5",
            PortableConfig(32, 128, 2, dq_block_m=128, dq_block_n=32, dq_stages=1, precision="bf16x6"),
            ("backward", "bias_gradient"),
            ("float32",),
        ),
        Rule("t rule 6", PortableConfig(64, 32, 1, waves_per_eu=2, matrix_instr_nonkdim=16, kpack=2), PASSES, DTYPES),
    )
    assert read_table(STORED, "t") == Table("t", "NVIDIA H200", rules)


def test_a_copy_of_an_earlier_releases_table_for_sm90_is_read_whole():
    path = STORED.with_name("table-format-1-sm90.yaml")
    rules, entries = read_table(path).rules, yaml.safe_load(path.read_text())["rules"]
    assert len(rules) == len(entries) == 211
    for rule, entry in zip(rules, entries, strict=True):
        if entry["use"] == "pytorch":
            assert rule.config is None
        else:
            settings = dict(entry["use"])
            assert rule.config == BACKENDS[settings.pop("family")](**settings)


@pytest.mark.parametrize("field", dataclasses.fields(PortableConfig), ids=lambda field: field.name)
def test_every_setting_has_a_key(field):
    value = getattr(CONFIG, field.name) or {"kpack": 1, "pack_heads": True}.get(field.name, 16)
    config = one_rule(f"use: {{<<: {USE}, {field.name}: {value}}}").config
    assert config == dataclasses.replace(CONFIG, **{field.name: value})


def test_another_backends_setting_is_checked_and_has_no_effect():
    assert one_rule(f"use: {{<<: {USE}, mask_stages: 1, first_stores: true}}").config == CONFIG
    with pytest.raises(ValueError, match="mask_stages must be"):
        one_rule(f"use: {{<<: {USE}, mask_stages: 0}}")
