"""The plot's groups, and reading the results of several runs back."""

import json

import pytest

from gemsattn.tools.bench import plotting, report, selection
from gemsattn.tools.bench.cold import ColdRow
from gemsattn.tools.bench.first_call import FirstCallRow
from gemsattn.tools.bench.groups import GROUPS, kind_of
from gemsattn.tools.bench.plotting import Bar
from gemsattn.tools.bench.timing import Result


def result(kind, baseline="pytorch", **seconds):
    return Result("row", "forward", seconds={baseline: 4, **seconds}, baseline=baseline, kind=kind)


@pytest.mark.parametrize(
    ("name", "timed", "kind"),
    [
        ("job-bert", "fresh", "fresh"),
        ("llama-step", "steady", "steady"),
        ("llama-step-packed", "steady", "unpadded"),
        ("host-decode", "forward", "host"),
        ("host-disabled-train", "train", "hook"),
        ("dit", "forward", "forward"),
        ("dit", "train", "backward"),
        ("bias-t5", "train", "masks"),
        ("sweep-23-padded", "forward", "masks"),
        ("decode-static", "forward", "decoding"),
        ("jagged", "train", "packed"),
        ("gemma2", "train", "layers"),
        ("decode-64-fp8", "forward", "fp8"),
        ("mixed-paged", "forward", "pages"),
        ("decode-skewed-mask", "forward", "skewed"),
        ("decode-skewed-graph", "forward", "pages"),
        ("decode-mla-16", "forward", "latent"),
        ("deterministic-64-4k", "backward", "deterministic"),
    ],
)
def test_a_group_follows_from_the_kind_of_row(name, timed, kind):
    assert kind_of(*selection.select([name]), timed) == kind


def test_every_row_with_a_baseline_has_a_group():
    for row in selection.all_rows(0):
        assert (kind_of(row, "forward") in GROUPS) != isinstance(row, ColdRow | FirstCallRow), row.name


def test_losses_and_rows_without_a_time_are_counted():
    results = [result("masks", gemsattn=0.5), result("masks", gemsattn=8), result("masks"), result("fresh")]
    assert list(plotting.bars(results).items()) == [
        ("fresh", [Bar("gemsattn", [], "1 row, 1 not timed")]),
        ("masks", [Bar("gemsattn", [8, 0.5], "3 rows, 1 slower, 1 not timed")]),
    ]
    picture = plotting.plot(results, "a GPU", "svg").decode()
    assert all(text in picture for text in ("By the wall clock", "By GPU time", "Masks and biases", "2.00"))


def test_other_libraries_are_compared_on_the_rows_that_they_ran():
    results = [result("forward", gemsattn=1, fa3=2, fa4=4), result("forward", gemsattn=4, fa4=8)]
    groups = plotting.bars([*results, result("layers", "flex", gemsattn=2)])
    assert groups["forward"][1:] == [
        Bar("fa3", [2], "1 of them; ours 4.00\N{MULTIPLICATION SIGN}"),
        Bar("fa4", [1, 0.5], "the same rows"),
    ]
    assert groups["layers"] == [Bar("gemsattn", [2], "1 row")]


def test_several_runs_are_read_back_and_a_repeated_row_counts_once(tmp_path):
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    for path, rows in zip(paths, ({"dit": 1, "mask-bert": 1}, {"dit": 2}), strict=True):
        results = [Result(name, "forward", seconds={"pytorch": 4, "gemsattn": ours}) for name, ours in rows.items()]
        path.write_text(report.to_json(results, {"seed": 0}))
    groups = plotting.bars(plotting.read_results(paths))
    assert {kind: ours.speedups for kind, (ours,) in groups.items()} == {"forward": [2], "masks": [4]}

    paths[0].write_text(json.dumps({"seed": 0, "rows": [{"row": "gone", "pass": "forward"}]}))
    with pytest.raises(ValueError, match="the row 'gone'"):
        plotting.read_results(paths)


def test_a_run_without_a_baseline_says_so():
    assert b"No row has a baseline" in plotting.plot([result(None, gemsattn=1)], "a GPU", "svg")
