"""The tuner's decisions, on made-up times for real GPUs' classes."""

import dataclasses
import itertools
import math
from dataclasses import replace

import pytest
from triton.backends.compiler import GPUTarget

from gemsattn.ops.backends import load_backend
from gemsattn.runtime import tables
from gemsattn.runtime.device import INTERPRETER, from_target
from gemsattn.runtime.rules import FAMILIES, PASSES, TableError, Tiles
from gemsattn.runtime.table_reader import parse_table
from gemsattn.runtime.table_writer import table_text
from gemsattn.tools.tune import classes, space, update
from gemsattn.tools.tune.cases import META, Case, build
from gemsattn.tools.tune.search import Search
from gemsattn.tools.tune.trials import SLOW, UNFIT, WRONG, Outcome
from gemsattn.tools.tune.verdicts import Result, judge
from tests.helpers import DEVICE

H200 = from_target("NVIDIA H200", GPUTarget("cuda", 90, 32), 132, 232448)
T4 = from_target("Tesla T4", GPUTarget("cuda", 75, 32), 40, 65536)
MI300 = from_target("AMD Instinct MI300X", GPUTarget("hip", "gfx942", 64), 304, 65536)
A, B, C = (Tiles("portable", 64, block_n, 2) for block_n in (32, 64, 128))


def call_class(direction="forward", kind="causal", dtype="bfloat16", dim=128, device=H200):
    return next(calls for calls in classes.standard([direction], [dtype], [dim], device) if calls.kind == kind)


@pytest.mark.parametrize("device", [H200, T4, MI300, INTERPRETER], ids=lambda device: device.arch)
def test_each_probe_lies_in_its_own_class_and_in_no_other(device):
    found = classes.standard(PASSES, ["bfloat16", "float32"], [32, 96, 128, 512], device)
    assert {calls.region.ranges["head_dim"] for calls in found} == {(1, 32), (65, 96), (97, 128), (257, 512)}
    for calls in found:
        assert len(calls.probes) >= 2
        for query in (case.query(device) for case in calls.probes):
            assert [other for other in found if other.region.matches(query)] == [calls]


@pytest.mark.parametrize(("kind", "visible"), [("mask", {"triangle", "padding"}), ("bias", {"triangle", "all"})])
def test_masks_are_timed_both_sparse_and_dense(kind, visible):
    """Tiles that suit one lose a fifth on the other."""

    def pattern(case):
        mask = build(case.resized(2, 2, 8, 8), DEVICE).dense_mask
        seen = mask.isfinite() if mask.is_floating_point() else mask
        return "all" if seen.all() else "padding" if (seen == seen[:, :, :1]).all() else "triangle"

    assert set(map(pattern, call_class(kind=kind).probes)) == visible


def steps_between(tiles, best):
    """A valley with one floor."""
    spelled = [
        replace(t, **{f"dq_{n}": getattr(t, f"dq_{n}") or getattr(t, n) for n in ("block_m", "block_n", "stages")})
        for t in (tiles, best)
    ]
    pairs = zip(*map(dataclasses.astuple, spelled), strict=True)
    return sum(
        0 if a == b else 6 if isinstance(a, str) else abs(math.log2(((a or 0) + 1) / ((b or 0) + 1))) for a, b in pairs
    )


def run_search(calls, seconds_of, device=H200):
    search, params = Search(calls, device, FAMILIES), build(calls.probes[0], META)
    while tiles := search.next_candidate():
        fits = load_backend(tiles.family, device).accepts(params, search.queries[0].spec, tiles)
        search.outcomes[tiles] = (
            Outcome(seconds=tuple(map(seconds_of, [tiles] * len(calls.probes)))) if fits else Outcome(UNFIT)
        )
    return search


@pytest.mark.parametrize("dim", [64, 128])
def test_the_shipped_hopper_tiles_can_be_reached_from_the_default_table(monkeypatch, dim):
    monkeypatch.setenv("GEMSATTN_VENDOR", "generic")
    tables.refresh()
    for calls in classes.standard(PASSES, ["bfloat16"], [dim], H200):
        best = next(tables.shipped(H200).matching(calls.probes[-1].query(H200))).tiles
        search = run_search(calls, lambda tiles, best=best: 1.2 ** steps_between(tiles, best))
        found = search.leaders()[0]
        if calls.direction == "backward" and calls.kind != "causal":  # no probe has groups to split
            found = replace(found, split_below=best.split_below)
        assert found == best, calls
        assert len(search.outcomes) <= 70


@pytest.mark.parametrize(
    "case",
    [
        Case("forward", "bfloat16", 2, 1, 1, 4096, 4096, 512, 512),
        Case("forward", "bfloat16", 2, 8, 8, 4096, 4096, 192, 128, features=("mask",)),
        Case("backward", "bfloat16", 2, 8, 8, 4096, 4096, 256, 256),
    ],
    ids=str,
)
def test_wide_heads_have_a_hopper_start(case):
    (calls,), hopper = classes.of_workload([case]), load_backend("hopper", H200)
    starts = [tiles for tiles in space.starts(calls, FAMILIES) if tiles.family == "hopper"]
    assert any(hopper.accepts(build(case, META), case.query(H200).spec, tiles) for tiles in starts)


def test_amd_gets_its_launch_options_searched_and_no_one_else():
    def options(device):
        return {(t.waves_per_eu, t.matrix_instr_nonkdim, t.kpack) for t in space.neighbours(B, call_class(), device)}

    assert options(MI300) == {(None,) * 3, (1, None, None), (None, 16, None), (None, 32, None), (None, None, 2)}
    assert options(H200) == {(None,) * 3}


def test_a_step_of_the_backward_leaves_the_dq_pass_alone():
    steps = set(space.neighbours(B, call_class("backward"), H200))
    assert {replace(B, block_n=128, dq_block_n=64), replace(B, dq_block_n=128)} <= steps
    assert B in space.neighbours(replace(B, dq_block_n=128), call_class("backward"), H200)


def search_under(*uses):
    rules = ", ".join(f"{{use: {use}}}" for use in uses)
    with tables.override(tables.Tables([parse_table(f"{{format: 1, rules: [{rules}]}}", "t.yaml")])):
        return Search(call_class(), H200, ["portable"])


def spelled(tiles):
    return f"{{family: portable, block_m: 64, block_n: {tiles.block_n}, stages: 2}}"


def test_there_is_no_final_until_the_tiles_in_force_have_been_tried():
    search = search_under(spelled(C), spelled(A))
    assert search.next_candidate() == C
    search.outcomes |= {C: Outcome(UNFIT), B: Outcome(seconds=(1, 1, 1))}
    assert (search.next_candidate(), search.finalists()) == (A, [])
    assert (search.limit_for(A), search.limit_for(C)) == (math.inf, 2)
    search.outcomes[A] = Outcome(SLOW)
    assert search.finalists() == [A, B]
    assert search.entrants_in_force([{A: 5, B: 1, None: 2}] * 3) == [A] * 3


def test_wrong_tiles_in_force_are_no_finalist():
    search = search_under("pytorch", spelled(A))
    search.outcomes |= {A: Outcome(WRONG), B: Outcome(seconds=(1, 1, 1))}
    assert search.finalists() == [B]
    assert search.entrants_in_force([{B: 1, None: 2}, {B: 1, None: 3}, {B: 1}]) == [None, None, A]


def rules_for(times, calls=None, incumbent=None):
    calls = calls or call_class()
    positions = Search(calls, H200, FAMILIES).positions
    rules = [rule for verdict in judge(calls, positions, times, [incumbent]) for rule in verdict.rules]
    return [(rule.ranges.get(calls.axis), rule.tiles) for rule in rules]


def test_one_rule_unless_a_second_pays():
    assert rules_for([{A: 1, B: 1.03}, {A: 1.1, B: 1}, {A: 1.1, B: 1}]) == [((512, None), B)]
    assert rules_for([{A: 1, B: 1.2}, {A: 1.1, B: 1}, {A: 1.1, B: 1}]) == [((512, 2047), A), ((2048, None), B)]


def test_the_tiles_in_force_stay_unless_they_are_beaten():
    assert rules_for([{A: 0.995, B: 1}] * 3, incumbent=B) == [((512, None), B)]
    assert rules_for([{A: 0.98, B: 1}] * 3, incumbent=B) == [((512, None), A)]


def test_of_two_that_tie_the_one_found_first_wins():
    assert rules_for([{A: 2, B: 1, C: 0.995}] * 3, incumbent=A) == [((512, None), B)]


def test_decoding_is_cut_by_its_work():
    calls = call_class(kind="decoding")
    times = [{A: 1, B: 1.5} if case.batch == 1 else {A: 1.1, B: 1} for case in calls.probes]
    assert rules_for(times, calls) == [((0, 0), A), ((1, None), B)]


@pytest.mark.parametrize("device", [H200, T4, MI300], ids=lambda device: device.arch)
def test_groups_are_timed_where_their_tiles_just_overflow_the_gpu(device):
    (case,) = (case for case in call_class("backward", device=device).probes if "grouped" in case.features)
    assert 0 < case.batch * case.key_heads * case.keys // 128 - device.multiprocessors <= 32


def test_a_forward_is_handed_back_where_pytorch_clearly_wins():
    assert rules_for([{A: 1, None: 0.97}] * 3) == [((512, None), A)]
    times = [{A: 1, B: 2, None: 1.5}, {A: 1, B: 2, None: 1.5}, {A: 1, B: 2, None: 0.8}]
    assert rules_for(times) == [((512, 8191), A), ((8192, None), None), ((8192, None), A)]


def test_a_backward_is_never_handed_back_and_decoding_only_if_far_behind():
    assert rules_for([{A: 1, None: 0.1}] * 3, call_class("backward", "plain")) == [((512, None), A)]
    assert rules_for([{A: 1, None: 0.8}] * 7, call_class(kind="decoding")) == [(None, A)]
    assert rules_for([{A: 1, None: 0.5}] * 7, call_class(kind="decoding")) == [(None, None), (None, A)]


@pytest.mark.parametrize(
    ("uses", "times", "news"),
    [
        ([spelled(A)], [{A: 1, B: 2, None: 2}] * 3, [False]),
        ([spelled(A)], [{A: 1, B: 2}, {A: 2, B: 1}, {A: 2, B: 1}], [False, True]),
        ([spelled(A)], [{A: 1, None: 0.5}] * 3, [True]),
        (["pytorch", spelled(A)], [{A: 1, None: 0.5}] * 3, [False]),
        (["pytorch", spelled(A)], [{A: 1, None: 2}] * 3, [True]),
        (["pytorch", spelled(A)], [{A: 1, B: 0.8, None: 0.5}] * 3, [True]),
        (["pytorch"], [{A: 1, None: 0.5}] * 3, [True]),
    ],
)
def test_no_rule_repeats_the_tables_in_force(uses, times, news):
    search = search_under(*uses)
    result = Result(search, times, judge(search.calls, search.positions, times, search.incumbents()))
    assert list(map(result.is_news, result.verdicts)) == news


def test_a_table_that_could_not_be_read_is_not_written(tmp_path):
    path = tmp_path / "table.yaml"
    with pytest.raises(TableError, match=r"the new .*table\.yaml, line 5"):
        update.save(path, update.existing(path), [replace(call_class().region, tiles=replace(A, block_m=48))], "GPU")
    assert not list(tmp_path.iterdir())


def stored(rules):
    return parse_table(table_text(None, rules), "t.yaml").rules


def retuned(old, choices):
    """`choices` maps each class to the tiles of its rules."""
    new = [replace(calls.region, tiles=tiles) for calls, each in choices.items() for tiles in each]
    probes = [case.query(H200) for calls in choices for case in calls.probes]
    return stored(update.updated(old, new, [calls.region for calls in choices], probes))


def first_tiles(rules, calls):
    return next(rule.tiles for rule in rules if rule.matches(calls.probes[0].query(H200)))


FOUR = [
    call_class(kind=kind, dtype=dtype)
    for kind, dtype in itertools.product(("plain", "causal"), ("float16", "bfloat16"))
]


def test_classes_with_the_same_tiles_share_a_rule_which_a_later_run_replaces():
    (wide,) = first = retuned([], {calls: [A] for calls in FOUR})
    assert (wide.dtypes, wide.required, "causal" in wide.excluded) == (("float16", "bfloat16"), (), False)
    assert [rule.tiles for rule in retuned(first, {calls: [B] for calls in FOUR})] == [B]
    partly = retuned(first, {FOUR[0]: [B]})
    assert [first_tiles(partly, calls) for calls in FOUR] == [B, A, A, A]


def test_a_hand_back_stands_before_the_wider_rule_for_its_tiles():
    rules = retuned([], {FOUR[0]: [A], FOUR[1]: [None, A]})
    assert [(rule.dtypes, rule.tiles) for rule in rules] == [(("bfloat16",), None), (("float16", "bfloat16"), A)]


def test_rules_that_were_not_retuned_keep_their_effect():
    whens = ["{head_dim: 96}", "{pass: backward}", "{pass: forward}"]
    text = ", ".join(f"{{when: {when}, use: {spelled(C)}}}" for when in whens)
    old = parse_table(f"{{format: 1, rules: [{text}]}}", "t.yaml").rules
    rules = retuned(old, {FOUR[0]: [A]})
    assert [rule.tiles for rule in rules] == [C, C, A, C]
    assert stored([rule for rule in rules if rule.tiles == C]) == old
