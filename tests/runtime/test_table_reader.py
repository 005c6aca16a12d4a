import re

import pytest

from gemsattn.runtime.rules import Query, TableError, Tiles
from gemsattn.runtime.table_reader import parse_table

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
