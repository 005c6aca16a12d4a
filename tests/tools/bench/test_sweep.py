import dataclasses
import functools
import hashlib
import json

import pytest
import torch

from gemsattn.runtime import tables
from gemsattn.tools.bench import calls, implementations, patterns, selection, sweep_summary
from gemsattn.tools.bench.rows import CallRow
from gemsattn.tools.bench.sweep import draw_sweep
from gemsattn.tools.bench.sweep_kinds import KINDS
from gemsattn.tools.bench.timing import Result
from gemsattn.tools.cli import main
from tests.helpers import DEVICE, with_rules

VISION, PADDED = "sweep-78-vision", "sweep-62-padded-text"


def smoke(capsys, *rows, status=0):
    assert main(["bench", "--smoke", "--json", "--rows", *rows]) == status
    document, table = capsys.readouterr()
    return json.loads(document), table


def listed(capsys, *arguments):
    assert main(["bench", "--list", *arguments]) == 0
    return capsys.readouterr().out


def test_only_its_name_selects_the_sweep(capsys):
    assert "sweep" not in listed(capsys) + listed(capsys, "--rows", "*-train")
    assert len(selection.select(["sweep"])) == 100
    assert len(selection.select(["*", "sweep"])) == len(selection.FIXED_ROWS) + 100
    assert [row.name for row in selection.select(["sweep-78"])] == [VISION]


def test_the_default_sweep_never_changes_and_a_seed_draws_another(capsys):
    """Figures of different versions must be of the same calls."""
    default, other = listed(capsys, "--rows", "sweep"), listed(capsys, "--rows", "sweep", "--seed", "1")
    assert "sweep-04-train  batch 1, heads 16/16, 6050 x 6050, dim 192/128, bfloat16, causal\n" in default
    assert hashlib.sha256(default.encode()).hexdigest()[:16] == "4095d4eb9fb7c871"
    assert len(set(default.splitlines()) & set(other.splitlines())) < 5


def test_the_default_sweep_covers_what_models_do():
    rows = draw_sweep(0)
    drawn = [row.call for row in rows]
    assert {call.dim for call in drawn} == {32, 40, 64, 72, 80, 96, 128, 160, 192, 256}
    assert {call.dtype for call in drawn} == {torch.float16, torch.bfloat16, torch.float32}
    for least, holds in (
        (20, lambda call: call.len_k % 2),
        (10, lambda call: call.len_k < 100),
        (10, lambda call: call.len_q == 1),
        (10, lambda call: 1 < call.len_q != call.len_k),
        (20, lambda call: call.heads > call.key_heads),
        (20, lambda call: call.causal),
        (20, lambda call: call.pattern is not None),
        (5, lambda call: call.bias),
    ):
        assert sum(map(holds, drawn)) >= least


@pytest.mark.parametrize("seed", range(5))
def test_any_sweep_is_valid_and_small(seed):
    for row in draw_sweep(seed):
        call = row.call
        assert bool(row.mask) == (call.pattern is not None or call.bias)
        assert not call.causal or (call.len_q == call.len_k and not row.mask)  # so all diagonals are the same
        assert call.heads % call.key_heads == 0
        assert call.batch > 1 or "padding" not in row.mask
        assert dataclasses.replace(call, pattern=None).flops("train") < 1e13
        assert call.batch * (call.heads * call.len_q + 2 * call.key_heads * call.len_k) * call.dim <= 2**29


@pytest.mark.parametrize(
    ("len_q", "options", "expected"),
    [
        (2, {"pattern": patterns.causal}, "1110 1111"),
        (1, {"pattern": patterns.left_padded_causal}, "0001"),
        (4, {"pattern": patterns.right_padded, "key_mask": True}, "1000"),
        (4, {"pattern": functools.partial(patterns.causal_window, 2)}, "1000 1100 0110 0011"),
        (4, {"pattern": functools.partial(patterns.documents, (1, 3))}, "1000 0100 0110 0001"),
    ],
)
def test_masks_of_the_last_sequence(len_q, options, expected):
    mask = calls.make_inputs(CallRow("row", 2, 1, 1, len_q, 4, 8, **options), DEVICE).mask
    assert mask[-1, 0].tolist() == [[digit == "1" for digit in line] for line in expected.split()]


def test_every_kind_makes_a_call_that_pytorch_takes():
    for row in {row.name[len("sweep-00-") :]: row.shrunk() for row in draw_sweep(0)}.values():
        inputs = calls.make_inputs(row.call, DEVICE)
        out = implementations.IMPLEMENTATIONS["pytorch"](row.call, inputs.mask).attend(*inputs.qkv)
        assert (out.shape, out.dtype) == (inputs.dout.shape, row.call.dtype)
    assert sum(count for _, count in KINDS.values()) == 100


def test_rows_say_what_they_are_and_are_timed_in_both_modes(capsys):
    document, table = smoke(capsys, VISION, PADDED)
    for row in document["rows"]:
        assert list(row["seconds"]) == ["pytorch", "gemsattn", "enable()"]
        assert row["masked"] == (row["row"] == PADDED) == ("padding" in row["call"])
        assert any(row["row"] in line and row["call"] in line and "pytorch" in line for line in table.splitlines())
    summary = document["sweep"]
    assert (document["seed"], summary["calls"], summary["passes"], summary["handed_back"]) == (0, 2, 4, 0)
    assert summary["unmasked_means"]["train"]["speedup"] == pytest.approx(document["rows"][3]["speedup"]["gemsattn"])
    assert "Slowest under plain enable()" in table


def test_a_call_that_is_handed_back_says_so(capsys):
    with with_rules("{when: {pass: forward}, use: pytorch}"):
        document, table = smoke(capsys, VISION)
    assert [(row["handed_back"], len(row["seconds"])) for row in document["rows"]] == [(True, 3)] * 2
    assert "; handed back" in table
    assert "hands back 2" in table


def test_a_refused_row_stays_in_the_summary(capsys):
    with tables.override(tables.Tables([])):
        document, table = smoke(capsys, VISION)
    summary = document["sweep"]
    assert ["no rule" in entry["why"] for entry in summary["strict"]["untimed"]] == [True] * 2
    assert summary["unmasked_means"]["all"] == {"speedup": None, "timed": 0, "of": 2}
    assert len(summary["plain"]["slowest"]) == 2
    assert f"NOT TIMED  {VISION} train" in table


def test_a_wrong_row_stays_in_the_summary_and_is_timed_in_neither_mode(capsys, monkeypatch):
    monkeypatch.setitem(
        implementations.IMPLEMENTATIONS,
        "gemsattn",
        lambda *_: implementations.Implementation(lambda q, k, v: q + k + v),
    )
    summary = smoke(capsys, VISION, status=1)[0]["sweep"]
    for mode in ("strict", "plain"):
        assert [entry["why"][:5] for entry in summary[mode]["untimed"]] == ["WRONG"] * 2
        assert summary[mode]["slowest"] == []


def test_the_summary_ranks_each_mode_and_averages_the_unmasked():
    def result(name, strict, plain, masked=False):
        seconds = {"pytorch": 1, "gemsattn": 1 / strict, "enable()": 1 / plain}
        return Result(name, "forward", seconds=seconds, call=name, masked=masked)

    no_stock = Result("d", "forward", seconds={"gemsattn": 1}, notes={"pytorch": "out of memory"}, call="d")
    not_swept = Result("dit", "forward", seconds={"pytorch": 1, "gemsattn": 100})
    results = [result("a", 8, 8), result("b", 0.5, 1), result("c", 0.95, 0.95, masked=True), no_stock, not_swept]
    summary = sweep_summary.summarise(results)
    assert summary["unmasked_means"]["all"] == {"speedup": pytest.approx(2), "timed": 2, "of": 3}
    for mode, order in (("strict", "bca"), ("plain", "cba")):
        assert [entry["row"] for entry in summary[mode]["slowest"]] == list(order)
        assert summary[mode]["below_floor"] == 1
        assert [entry["why"] for entry in summary[mode]["untimed"]] == ["pytorch failed: out of memory"]
    assert sweep_summary.summarise([not_swept]) is None
