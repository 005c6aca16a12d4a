"""The tuner's decisions, on made-up times for real GPUs' classes."""

import itertools
import math
from dataclasses import replace

import pytest
from triton.backends.compiler import GPUTarget

from gemsattn.backends.portable.config import PortableConfig
from gemsattn.ops.backends import load_backend
from gemsattn.runtime import tables
from gemsattn.runtime.device import INTERPRETER, from_target, simulated
from gemsattn.runtime.tables.errors import TableError
from gemsattn.runtime.tables.reader import parse_table
from gemsattn.runtime.tables.schema import DTYPES, PASSES, Table
from gemsattn.runtime.tables.writer import table_text, when_text
from gemsattn.tools.compile import absent_gpu
from gemsattn.tools.tune import classes, space, update
from gemsattn.tools.tune.benchmark import SLOW, UNFIT, WRONG, Measurement
from gemsattn.tools.tune.cases import META, Case, build
from gemsattn.tools.tune.search import Search, searches_of
from gemsattn.tools.tune.selection import Result, in_order, results_of, select
from gemsattn.tools.tune.standard import TEMPLATES
from tests.helpers import DEVICE

H200 = from_target("NVIDIA H200", GPUTarget("cuda", 90, 32), 132, 232448)
A100 = from_target("NVIDIA A100", GPUTarget("cuda", 80, 32), 108, 166912)
T4 = from_target("Tesla T4", GPUTarget("cuda", 75, 32), 40, 65536)
MI300 = from_target("AMD Instinct MI300X", GPUTarget("hip", "gfx942", 64), 304, 65536)
BACKENDS = ("portable", "hopper")  # of the H200
A, B, C = (PortableConfig(64, block_n, 2) for block_n in (32, 64, 128))


EVERY_DIM = (64, 128, 256, 512, 576)


def standard(direction="forward", name="any", device=H200):
    found = classes.standard([direction], ["bfloat16"], [128], device, BACKENDS)
    return next(calls for calls in found if calls.name == name)


def call_class(direction="forward", features=("causal",), dtype="bfloat16", lengths=(1024, 4096, 16384), queries=0):
    """As a workload gives it."""
    cases = [Case(direction, dtype, 1, 16, 16, queries or keys, keys, 128, 128, features) for keys in lengths]
    return classes.of_workload(cases)[0]


@pytest.mark.parametrize("device", [H200, T4, MI300, INTERPRETER], ids=lambda device: device.arch)
def test_each_probe_lies_in_its_own_class_and_in_no_earlier_one(device):
    found = classes.standard(PASSES, ["bfloat16", "float32"], [32, 96, 128, 512], device, ["portable"])
    assert {calls.region.ranges["head_dim"] for calls in found} == {(1, 32), (65, 96), (97, 128), (257, 512)}
    for calls in (calls for calls in found if not calls.is_portable):
        for key in (case.config_key(device) for case in calls.probes):
            assert next(other for other in found if other.region.matches(key)) is calls


def test_a_large_gpu_has_every_class_and_each_dtype_of_a_class_is_checked():
    found = classes.standard(PASSES, DTYPES, EVERY_DIM, H200, BACKENDS)
    assert len(found) == sum(len(template.head_dims) for each in TEMPLATES.values() for template in each)
    for calls in found:
        assert len(calls.probes) >= 2, calls
        assert {case.dtype for case in calls.probes} == set(calls.region.dtypes), calls


def test_the_shipped_table_is_short_and_has_the_classes_of_the_tuner_in_their_order():
    def whens(rules):
        return [when_text(rule) for rule in rules]

    rules = tables.shipped(H200).tables[0].rules
    regions = iter(whens(calls.region for calls in classes.standard(PASSES, DTYPES, EVERY_DIM, H200, BACKENDS)))
    assert len(rules) <= 80
    assert [when for when in whens(rule for rule in rules if rule.config) if when not in regions] == []


@pytest.mark.parametrize(("kind", "visible"), [("mask", {"triangle", "padding"}), ("bias", {"triangle", "all"})])
def test_masks_are_timed_both_sparse_and_dense(kind, visible):
    """A config that suits one loses a fifth on the other."""

    def pattern(case):
        mask = build(case.resized(2, 2, 8, 8), DEVICE).dense_mask
        seen = mask.isfinite() if mask.is_floating_point() else mask
        return "all" if seen.all() else "padding" if (seen == seen[:, :, :1]).all() else "triangle"

    assert set(map(pattern, standard(name=kind).probes)) == visible


def steps_between(config, best):
    """A valley with one floor."""
    if config.family != best.family:
        return 100
    pairs = [
        [getattr(each, name) or getattr(each, name.removeprefix("dq_")) for each in (config, best)]
        for name in vars(best)
    ]
    return sum(
        0 if a == b else 6 if isinstance(a, str) else abs(math.log2(((a or 0) + 1) / ((b or 0) + 1))) for a, b in pairs
    )


def run_search(calls, seconds_of, device=H200, backends=BACKENDS):
    search, params = Search(calls, device, backends), build(calls.probes[0], META)
    while config := search.next_candidate():
        fits = load_backend(config.family, device).accepts(params, search.config_keys[0].spec, config)
        search.measurements[config] = (
            Measurement(seconds=tuple(map(seconds_of, [config] * len(calls.probes)))) if fits else Measurement(UNFIT)
        )
    return search


@pytest.mark.parametrize("dim", [64, 128])
def test_the_shipped_hopper_configs_can_be_reached_from_the_default_table(monkeypatch, dim):
    monkeypatch.setenv("GEMSATTN_VENDOR", "generic")
    tables.refresh()
    for calls in classes.standard(PASSES, ["bfloat16"], [dim], H200, BACKENDS):
        shipped = tables.shipped(H200).tables[0].rules
        own = [
            rule.config for rule in shipped if when_text(replace(rule, dtypes=["bfloat16"])) == when_text(calls.region)
        ]
        if len(own) != 1 or own[0] is None or own[0].family != "hopper":
            continue
        search = run_search(calls, lambda config, best=own[0]: 1.2 ** steps_between(config, best))
        found = search.leaders()[0]
        if calls.direction == "backward" and not any("grouped" in case.features for case in calls.probes):
            found = replace(found, split_below=own[0].split_below)  # there are no groups to split
        assert found == own[0], str(calls)
        assert len(search.measurements) <= 70


@pytest.mark.parametrize("arch", ["sm80", "sm86"])
def test_the_shipped_ampere_configs_can_be_reached_from_the_default_table(monkeypatch, arch):
    monkeypatch.setenv("GEMSATTN_VENDOR", "generic")
    tables.refresh()
    for rule in tables.shipped(absent_gpu(arch)).tables[0].rules:
        if rule.config and (best := rule.config).family == "ampere":
            dim, grouped = rule.ranges["head_dim"][1], ("causal", "grouped")
            (calls,) = classes.of_workload(
                [Case(*rule.directions, "bfloat16", 4, 16, 4, 4096, 4096, dim, dim, grouped)]
            )
            search = run_search(calls, lambda c, best=best: 1.2 ** steps_between(c, best), A100, ["portable", "ampere"])
            assert search.leaders()[0] == best, rule.origin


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
    starts = [config for config in space.starts(calls, BACKENDS, H200) if config.family == "hopper"]
    assert any(hopper.accepts(build(case, META), case.config_key(H200).spec, config) for config in starts)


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


def spelled(config):
    return f"{{family: portable, block_m: 64, block_n: {config.block_n}, stages: 2}}"


def test_there_is_no_final_until_the_configs_in_force_have_been_tried():
    search = search_under(spelled(C), spelled(A))
    assert search.next_candidate() == C
    search.measurements |= {C: Measurement(UNFIT), B: Measurement(seconds=(1, 1, 1))}
    assert (search.next_candidate(), search.finalists()) == (A, [])
    assert (search.times_to_beat(A), search.times_to_beat(C)) == (None, (1, 1, 1))
    search.measurements[A] = Measurement(SLOW)
    assert search.finalists() == [A, B]
    assert search.winners_in_force([{A: 5, B: 1, None: 2}] * 3) == [A] * 3


def test_a_wrong_config_in_force_is_no_finalist():
    search = search_under("pytorch", spelled(A))
    search.measurements |= {A: Measurement(WRONG), B: Measurement(seconds=(1, 1, 1))}
    assert search.finalists() == [B]
    assert search.winners_in_force([{B: 1, None: 2}, {B: 1, None: 3}, {B: 1}]) == [None, None, A]


def rules_for(times, calls=None, incumbent=None):
    calls = calls or call_class()
    search = Search(calls, H200, BACKENDS)
    result = Result(search, times, select(calls, search.positions, times, [incumbent]))
    rules = [rule for selection in result.selections for rule in result.rules(selection)]
    return [(rule.ranges.get(calls.axis), rule.config) for rule in rules]


def test_one_rule_unless_a_second_pays():
    assert rules_for([{A: 1, B: 1.03}, {A: 1.1, B: 1}, {A: 1.1, B: 1}]) == [((1024, 32767), B)]
    assert rules_for([{A: 1, B: 1.2}, {A: 1.1, B: 1}, {A: 1.1, B: 1}]) == [((1024, 2047), A), ((2048, 32767), B)]


def test_the_config_in_force_stays_unless_it_is_beaten():
    assert rules_for([{A: 0.995, B: 1}] * 3, incumbent=B) == [((1024, 32767), B)]
    assert rules_for([{A: 0.98, B: 1}] * 3, incumbent=B) == [((1024, 32767), A)]


def test_of_two_that_tie_the_one_found_first_wins():
    assert rules_for([{A: 2, B: 1, C: 0.995}] * 3, incumbent=A) == [((1024, 32767), B)]


def test_a_standard_class_is_never_cut():
    calls = standard(name="decoding")
    times = [{A: 1, B: 1.5}, *[{A: 1.3, B: 1}] * (len(calls.probes) - 1)]
    assert rules_for(times, calls) == [(None, B)]


def table_for(times_of):
    """`times_of` has the times of some classes by their names; the first is the narrowest. `None` has no result."""
    wanted = [standard(name=name) for name in times_of]
    found = {}
    for search, times in zip(searches_of(wanted, H200, BACKENDS), times_of.values(), strict=True):
        each = [times] * len(search.config_keys)
        found[search] = Result(search, each, select(search.calls, search.positions, each, [])) if times else "no time"
    names = {when_text(calls.region): calls.name for calls in wanted}
    return [(names.get(when_text(rule), rule.excluded), rule.config) for rule in in_order(found)[1]]


def test_a_narrow_class_gets_a_rule_only_if_it_beats_the_config_of_the_wider_one():
    assert table_for({"mask": {A: 1, B: 1.015}, "any": {A: 2, B: 1}}) == [("any", B)]
    assert table_for({"mask": {A: 1, B: 1.05}, "any": {A: 2, B: 1}}) == [("mask", A), ("any", B)]
    assert table_for({"mask": {A: 1}, "any": {A: 2, B: 1}}) == [("mask", A), ("any", B)]


def test_a_narrow_class_tries_the_config_of_the_wider_one():
    narrow, wide = searches_of([standard(name="mask"), standard()], H200, BACKENDS)
    wide.measurements[odd := replace(A, section_waves=7)] = Measurement(seconds=(1,) * len(wide.config_keys))
    while config := narrow.next_candidate():
        narrow.measurements[config] = Measurement(seconds=(1 + (config == odd),) * len(narrow.config_keys))
    assert odd in narrow.finalists()


def whole_table(device, dims, unfinished=(), old=()):
    """Each class finds a config of its own, which its number marks."""
    wanted = classes.standard(["forward"], ["bfloat16", "float16"], dims, device, BACKENDS)
    found = {}
    with tables.override(tables.Tables([Table("mine", None, tuple(old)), *tables.shipped(device).tables])):
        searches = searches_of(wanted, device, BACKENDS)
    for number, search in enumerate(searches, len(old)):
        each = [{replace(A, section_waves=100 + number): 1}] * len(search.config_keys)
        result = Result(search, each, select(search.calls, search.positions, each, []))
        found[search] = "no time" if search.calls.name in unfinished else result
    return stored(update.updated(old, in_order(found)[1], [key for search in searches for key in search.config_keys]))


def choice(rules, case, device=H200):
    return next(rule.config for rule in rules if rule.matches(case.config_key(device)))


WINDOW = Case("forward", "bfloat16", 2, 16, 16, 4096, 4096, 128, 128, ("causal", "window"), left=99)


@pytest.mark.parametrize("device", [H200, T4], ids=lambda device: device.arch)
def test_a_class_that_was_not_finished_is_not_lost_to_a_wider_rule(device):
    rules, shipped = whole_table(device, [64, 128], ["narrow window"]), tables.shipped(device).tables[0].rules
    for case in (WINDOW, replace(WINDOW, features=("causal", "window", "packed"), query_rows=8192, key_rows=8192)):
        assert choice(rules, case, device) == choice(shipped, case, device)


def test_on_an_untuned_gpu_a_class_that_was_not_finished_stays_with_pytorch():
    rules = whole_table(MI300, [64, 128], ["narrow window", "mask"])
    assert choice(rules, WINDOW, MI300) is None
    assert choice(rules, replace(WINDOW, features=("mask",)), MI300) is not None
    assert choice(rules, replace(WINDOW, features=()), MI300) is not None


@pytest.mark.parametrize(("device", "is_untuned"), [(MI300, True), (H200, False)], ids=["gfx942", "sm90"])
def test_untuned_tiles_that_win_become_a_rule(device, is_untuned):
    search = Search(calls := call_class(lengths=(4096,)), device, BACKENDS)
    (incumbent,) = search.incumbents()
    times = [{incumbent: 1, None: 2}]
    result = Result(search, times, select(calls, search.positions, times, [incumbent]))
    assert search.winners_in_force(times) == [None if is_untuned else incumbent]
    assert result.is_change(result.selections[0]) == is_untuned


def test_simulated_tiles_that_win_become_a_rule(monkeypatch):
    own, default = tables.shipped(A100).tables
    shipped = tables.Tables([own._replace(measured_on="sm80 simulated on NVIDIA H200"), default])
    monkeypatch.setattr(tables, "shipped", lambda *_: shipped)
    with tables.override(shipped):
        search = Search(calls := call_class(lengths=(4096,)), A100, ["portable", "ampere"])
    (incumbent,) = search.incumbents()
    times = [{incumbent: 1, None: 2}]
    result = Result(search, times, select(calls, search.positions, times, [incumbent]))
    assert search.untuned == [False]
    assert result.is_change(result.selections[0])


def test_the_old_rule_of_a_class_that_was_not_finished_keeps_its_place():
    first = whole_table(H200, [64, 128])
    second, decoding = whole_table(H200, [64, 128], ["narrow window"], first), replace(WINDOW, queries=1)
    assert choice(second, WINDOW) == choice(first, WINDOW)
    assert choice(second, decoding) == choice(second, replace(decoding, features=())) != choice(first, decoding)


@pytest.mark.parametrize("features", [("causal", "dropout"), ("causal", "softcap"), ("mask", "dropout")])
def test_a_workloads_rule_outlives_a_later_run_on_some_head_dims(features):
    case = replace(WINDOW, features=features, left=0)
    mine = replace(classes.of_workload([case])[0].region, config=C)
    rules = update.updated(whole_table(H200, [64, 128]), [mine], [case.config_key(H200)])
    assert choice(whole_table(H200, [128], old=rules), case) == C


def test_calls_with_a_mask_are_not_handed_back_on_the_times_of_those_without():
    assert table_for({"any": {A: 1, None: 0.5}}) == [(("mask", "bias", "packed"), None), ("any", A)]


@pytest.mark.parametrize("device", [H200, T4, MI300], ids=lambda device: device.arch)
def test_groups_are_timed_where_their_tiles_just_overflow_the_gpu(device):
    (case,) = (case for case in standard("backward", device=device).probes if "grouped" in case.features)
    assert 0 < case.batch * case.key_heads * case.keys // 128 - device.multiprocessors <= 32


def test_a_forward_is_handed_back_where_pytorch_clearly_wins():
    assert rules_for([{A: 1, None: 0.971}] * 3) == [((1024, 32767), A)]
    assert rules_for([{A: 1, None: 0.969}] * 3) == [((1024, 32767), t) for t in (None, A)]
    times = [{A: 1, B: 2, None: 1.5}, {A: 1, B: 2, None: 1.5}, {A: 1, B: 2, None: 0.8}]
    assert rules_for(times) == [((1024, 8191), A), ((8192, 32767), None), ((8192, 32767), A)]


@pytest.mark.parametrize(
    ("forward", "backward", "hands_back"),
    [
        (1.07, {A: 3, None: 2.7}, True),
        (1.07, {A: 3, None: 2.85}, False),
        (1.07, {A: 3, B: 2.7, None: 2.7}, False),
        (0.94, {A: 3, None: 4}, True),
        (1.07, {A: 3}, False),
        (1.07, "the time ran out", False),
    ],
)
def test_a_forward_is_judged_alone_and_with_its_backward(forward, backward, hands_back):
    first, second = searches_of([call_class(), call_class("backward")], H200, BACKENDS)
    finals = {first: [{A: 1, None: forward}] * 3, second: backward if isinstance(backward, str) else [backward] * 3}
    found = results_of(finals)
    assert list(found) == [first, second]
    assert [selection.hands_back for selection in found[first].selections] == [hands_back]


def test_a_forward_is_not_judged_by_the_backward_of_another_call():
    first, second = searches_of([call_class(), call_class("backward", ())], H200, BACKENDS)
    found = results_of({first: [{A: 1, None: 1}] * 3, second: [{A: 3, None: 1}] * 3})
    assert [selection.hands_back for selection in found[first].selections] == [False]


def simulated_searches(arch):
    device = simulated(H200, arch)
    return searches_of(classes.standard(PASSES, DTYPES, EVERY_DIM, device, ["ampere"]), device, ["ampere"])


def test_a_simulation_has_few_classes_and_times_both_passes_of_its_unmasked_calls():
    found = [search.calls for search in simulated_searches("sm86")]
    assert len(found) == 16
    assert {dtype for calls in found for dtype in calls.region.dtypes} == {"float16", "bfloat16"}
    probes = {case for calls in found for case in calls.probes}
    assert not any(case.is_decoding for case in probes)
    unmasked = [calls for calls in found if calls.direction == "forward" and calls.name in ("plain", "dropout")]
    assert len(unmasked) == 6
    assert {replace(case, direction="backward") for calls in unmasked for case in calls.probes} <= probes


@pytest.mark.parametrize(("arch", "waves"), [("sm80", 2), ("sm86", 1)])
def test_a_simulation_keeps_the_sections_of_its_table(arch, waves):
    for search in simulated_searches(arch):
        while config := search.next_candidate():
            search.measurements[config] = Measurement(seconds=(1 / config.section_waves,) * len(search.config_keys))
        assert len(search.measurements) > 5
        assert {(config.family, config.section_waves) for config in search.measurements} == {("ampere", waves)}


def test_a_backward_is_never_handed_back_and_decoding_only_if_far_behind():
    assert rules_for([{A: 1, None: 0.1}] * 3, call_class("backward", ())) == [((1024, 32767), A)]
    assert rules_for([{A: 1, None: 0.8}] * 3, call_class(queries=1)) == [((1024, 32767), A)]
    assert rules_for([{A: 1, None: 0.5}] * 3, call_class(queries=1)) == [((1024, 32767), t) for t in (None, A)]


@pytest.mark.parametrize(
    ("uses", "times", "changes"),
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
def test_no_rule_repeats_the_tables_in_force(uses, times, changes):
    search = search_under(*uses)
    result = Result(search, times, select(search.calls, search.positions, times, search.incumbents()))
    assert list(map(result.is_change, result.selections)) == changes


def test_a_table_that_could_not_be_read_is_not_written(tmp_path):
    path = tmp_path / "table.yaml"
    with pytest.raises(TableError, match=r"the new .*table\.yaml, line 5"):
        update.save(path, update.existing(path), [replace(call_class().region, config=replace(A, block_m=48))], "GPU")
    assert not list(tmp_path.iterdir())


def stored(rules):
    return parse_table(table_text(None, rules), "t.yaml").rules


def retuned(old, choices):
    """`choices` maps each class to the configs of its rules."""
    new = [replace(calls.region, config=config) for calls, each in choices.items() for config in each]
    probes = [case.config_key(H200) for calls in choices for case in calls.probes]
    return stored(update.updated(old, update.widened(new), probes))


def first_config(rules, calls):
    return next(rule.config for rule in rules if rule.matches(calls.probes[0].config_key(H200)))


FOUR = [
    call_class(features=features, dtype=dtype)
    for features, dtype in itertools.product(((), ("causal",)), ("float16", "bfloat16"))
]


def test_classes_with_the_same_config_share_a_rule_which_a_later_run_replaces():
    (wide,) = first = retuned([], {calls: [A] for calls in FOUR})
    assert (wide.dtypes, wide.required, "causal" in wide.excluded) == (("float16", "bfloat16"), (), False)
    assert [rule.config for rule in retuned(first, {calls: [B] for calls in FOUR})] == [B]
    partly = retuned(first, {FOUR[0]: [B]})
    assert [first_config(partly, calls) for calls in FOUR] == [B, A, A, A]


def test_a_hand_back_stands_before_the_wider_rule_for_its_config():
    rules = retuned([], {FOUR[0]: [A], FOUR[1]: [None, A]})
    assert [(rule.dtypes, rule.config) for rule in rules] == [(("bfloat16",), None), (("float16", "bfloat16"), A)]


def test_rules_that_were_not_retuned_keep_their_effect():
    whens = ["{head_dim: 96}", "{pass: backward}", "{pass: forward}"]
    text = ", ".join(f"{{when: {when}, use: {spelled(C)}}}" for when in whens)
    old = parse_table(f"{{format: 1, rules: [{text}]}}", "t.yaml").rules
    rules = retuned(old, {FOUR[0]: [A]})
    assert [rule.config for rule in rules] == [C, C, A, C]
    assert stored([rule for rule in rules if rule.config == C]) == old


def test_new_rules_keep_their_order_and_a_workloads_rule_its_effect():
    mine = replace(call_class(features=("dropout",)).region, config=C)
    wanted = [standard(name=name) for name in ("mask", "any")]
    probes = [case.config_key(H200) for calls in wanted for case in calls.probes]
    first = update.updated([mine], [replace(calls.region, config=A) for calls in wanted], probes)
    second = [replace(calls.region, config=B) for calls in wanted]
    assert update.updated(first, second, probes) == [mine, *second]
