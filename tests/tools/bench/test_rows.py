import dataclasses
import itertools
import json
import sys
import types

import pytest
import torch

import gemsattn
from gemsattn.ops import plan
from gemsattn.runtime import tables
from gemsattn.tools.bench import (
    calls,
    deterministic,
    implementations,
    layers,
    packed,
    report,
    rows,
    selection,
    serving,
)
from gemsattn.tools.bench.timing import Result
from gemsattn.tools.cli import main
from tests.helpers import DEVICE, ON_GPU, sdpa, size

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def smoke(capsys, *arguments, status=0):
    assert main(["bench", "--smoke", "--json", *arguments]) == status
    return {(row["row"], row["pass"]): row for row in json.loads(capsys.readouterr().out)["rows"]}


def names(*patterns):
    return [row.name for row in selection.select(patterns)]


def test_row_filters(capsys):
    assert names("fp32") == ["fp32"]
    assert names("decode-mla") == ["decode-mla-16", "decode-mla-128", "decode-mla-128-q2"]
    assert names("dit", "[gl]*-train") == ["llama-train", "gpt2-train", "dit"]
    assert len(names("grid-64")) == 6
    assert main(["bench", "--list"]) == 0
    assert len(capsys.readouterr().out.split()) == len({row.name for row in selection.FIXED_ROWS}) == 136


def test_table_json_and_plot(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    assert main(["bench", "--smoke", "--rivals", "--rows", "grid-64-1k", "llama-train", *files]) == 0
    assert "grid-64 mean" in capsys.readouterr().out
    document = json.loads((tmp_path / "out.json").read_text())
    assert [row["pass"] for row in document["rows"]] == ["forward", "backward", "forward", "train"]
    for row in document["rows"]:
        assert (row["baseline"], row["clock"]) == ("pytorch", "gpu")
        assert row["speedup"] == {"gemsattn": row["seconds"]["pytorch"] / row["seconds"]["gemsattn"]}
    assert document["versions"]["torch"] == torch.__version__
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "out.png"]
    assert gemsattn.stats().fallbacks == 0 < gemsattn.stats().handled


def test_masks_biases_and_dropout(capsys):
    for (name, timed), row in smoke(
        capsys, "--rows", "*mask-bert", "bias-t5", "gpt2-dropout", "--rivals", "flex"
    ).items():
        has_flex = name in ("mask-bert", "bias-t5") and (timed == "forward" or ON_GPU)
        assert set(row["seconds"]) == {"pytorch", "gemsattn", *["flex"] * has_flex}, row


def test_packed_training_is_timed_through_varlen_attn(capsys):
    results = smoke(capsys, "--rows", "packed-train")
    assert list(results) == [("packed-train", "forward"), ("packed-train", "train")]
    for row in results.values():
        assert (list(row["seconds"]), list(row["notes"])) == size(
            (["gemsattn"], ["pytorch"]), (["pytorch", "gemsattn"], [])
        )
    assert gemsattn.stats().fallbacks == 0 < gemsattn.stats().handled


@pytest.mark.parametrize(
    ("name", "baseline"), [("gpt-oss", "flex"), ("gpt-oss-window", "flex"), ("gemma2", "flex"), ("jagged", "padded")]
)
def test_layers_are_timed_against_a_baseline_that_computes_the_same(name, baseline, capsys):
    for (_, timed), row in smoke(capsys, "--rows", name).items():
        has_baseline = ON_GPU or timed == "forward" or baseline == "padded"
        assert (row["baseline"], list(row["seconds"])) == (baseline, [*[baseline] * has_baseline, "gemsattn"])
    make = layers.jagged_calls if name == "jagged" else layers.layer_calls
    theirs, ours = (
        attend(*inputs.qkv) for attend, inputs in make(selection.select([name])[0].shrunk(), DEVICE).values()
    )
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.02)


@pytest.mark.parametrize(("name", "function"), [("gpt-oss", "attention"), ("jagged", "jagged_dense_flash_attention")])
def test_a_wrong_layer_is_not_timed(name, function, capsys, monkeypatch):
    right = getattr(layers, function)
    monkeypatch.setattr(layers, function, lambda *args, **kwargs: right(*args, **kwargs) * 1.1)
    for row in smoke(capsys, "--rows", name, status=1).values():
        assert "gemsattn" not in row["seconds"]
        assert row["notes"]["gemsattn"].startswith("WRONG")


def test_packed_lengths_are_seeded_and_fill_the_batch():
    (row,) = selection.select(["packed-train"])
    lengths = row.lengths()
    assert lengths == row.lengths()
    assert sum(lengths) == 32768
    assert 50 <= min(lengths) < 500 < 3500 < max(lengths) <= 4000


@pytest.mark.parametrize(
    ("name", "baseline"),
    [
        ("prefill-paged", "our dense"),
        ("mixed-paged", "our two calls"),
        ("decode-64-fp8", "our bfloat16"),
        ("decode-64-fp8-paged", "our bfloat16"),
        ("fp8-8k", "our bfloat16"),
        ("fp8-8k-causal", "our bfloat16"),
    ],
)
def test_pages_and_fp8_are_timed_against_a_named_baseline(name, baseline, capsys):
    assert main(["bench", "--smoke", "--json", "--rows", name]) == 0
    document, table = capsys.readouterr()
    (row,) = json.loads(document)["rows"]
    assert (row["baseline"], list(row["seconds"])) == (baseline, [baseline, "gemsattn"])
    assert row["speedup"] == {"gemsattn": row["seconds"][baseline] / row["seconds"]["gemsattn"]}
    assert baseline in table


def test_wrong_pages_are_not_timed(monkeypatch, capsys):
    def misread(*args, block_table, **options):
        return gemsattn.flash_attn_varlen_func(*args, block_table=block_table.roll(1, 0), **options)

    monkeypatch.setattr(serving, "flash_attn_varlen_func", misread)
    row = smoke(capsys, "--rows", "mixed-paged", status=1)["mixed-paged", "forward"]
    assert row["notes"]["gemsattn"].startswith("WRONG: out is off by")
    assert (list(row["seconds"]), row["speedup"]) == (["our two calls"], {})


def test_wrong_offsets_are_not_timed(monkeypatch, capsys):
    right = packed._varlen
    monkeypatch.setattr(packed, "_varlen", lambda name, row, offsets: right(name, row, (offsets - 1).clamp(min=0)))
    for row in smoke(capsys, "--rows", "packed-train", status=1).values():
        assert row["notes"]["gemsattn"].startswith("WRONG: out is off by")
        assert "gemsattn" not in row["seconds"]


def test_causal_flops_count_the_scores_below_the_bottom_right_diagonal():
    square, wide = (rows.CallRow("row", 1, 1, 1, 100, len_k, 8, causal=True) for len_k in (100, 300))
    assert (square.flops("forward"), wide.flops("forward")) == (32 * 5000, 32 * 25000)


def test_a_row_that_we_refuse_is_timed_for_the_others_only(capsys):
    with tables.override(tables.Tables([])):
        results = smoke(capsys, "--rows", "dit", "--rivals")
    assert [list(row["seconds"]) for row in results.values()] == [["pytorch"]] * 2
    assert all("no rule" in row["notes"]["gemsattn"] for row in results.values())


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    wrong = implementations.Implementation(lambda q, k, v: 1.1 * sdpa(q, k, v))
    monkeypatch.setitem(implementations.IMPLEMENTATIONS, "gemsattn", lambda *_: wrong)
    row = smoke(capsys, "--rows", "dit", "--rivals", status=1)["dit", "forward"]
    assert row["notes"]["gemsattn"].startswith("WRONG: out is off by")
    assert list(row["seconds"]) == ["pytorch"]


def test_other_libraries_run_where_they_import_and_may_fail(monkeypatch, capsys):
    def broken(*_, **__):
        raise OSError("no such library\nand more")

    for name, module in {
        "flash_attn_interface": None,
        "fa3_fwd_interface": types.SimpleNamespace(flash_attn_func=gemsattn.flash_attn_func),
        "flash_attn.cute": types.SimpleNamespace(flash_attn_func=broken),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    results = smoke(capsys, "--rows", "gpt2-train")
    assert list(results["gpt2-train", "forward"]["seconds"]) == ["pytorch", "gemsattn", "fa3"]
    assert list(results["gpt2-train", "train"]["seconds"]) == ["pytorch", "gemsattn"]
    assert results["gpt2-train", "train"]["notes"] == {"fa4": "no such library"}


def test_flash_attention_is_left_out_where_their_diagonal_is_not_sdpas(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", gemsattn)
    square, wide = (rows.CallRow("row", 1, 1, 1, 100, len_k, 8, causal=True) for len_k in (100, 300))
    assert implementations.IMPLEMENTATIONS["fa3"](square, None) is not None
    assert implementations.IMPLEMENTATIONS["fa3"](wide, None) is None


def test_the_grid_and_the_dim_rows_cover_the_head_dims_of_models():
    dims = {(row.dim, row.dim_v) for row in selection.select(["grid", "dim"])}
    assert dims == {(192, 128), *((dim, None) for dim in (32, 40, 64, 72, 80, 96, 128, 160, 256))}


def test_other_dims_and_awkward_work(capsys):
    results = smoke(capsys, "--rows", "dim-192-4k", "awkward-multi-query", "awkward-packed", "--rivals")
    assert [timed for _, timed in results] == ["forward", "backward"] * 2 + ["forward", "train"]
    assert all(row["seconds"]["gemsattn"] > 0 for row in results.values())


def test_the_skewed_batch_has_one_giant_among_short_sequences():
    (row,) = selection.select(["awkward-packed"])
    *short, giant = sorted(row.lengths())
    assert (giant, sum(short) + giant) == (12000, 32768)
    assert 16 <= short[0] < short[-1] <= 256
    assert sum(row.shrunk().lengths()) == row.shrunk().tokens


def test_the_deterministic_backward_is_timed_against_our_default_one(capsys, monkeypatch):
    asked = set()
    monkeypatch.setattr(plan, "watchers", [lambda _, key: asked.add((key.spec.direction, *key.spec.features))])
    row = smoke(capsys, "--rows", "deterministic-64-4k-causal")["deterministic-64-4k-causal", "backward"]
    assert (row["baseline"], list(row["seconds"])) == ("our default", ["our default", "gemsattn"])
    assert {("backward", "causal"), ("backward", "causal", "deterministic")} <= asked


@pytest.mark.parametrize(
    ("factors", "note"), [([1.1], "WRONG: out is off by"), ([1, 1, 1.1], "WRONG: two runs differ")]
)
def test_a_wrong_or_unsteady_deterministic_call_is_not_timed(factors, note, capsys, monkeypatch):
    factors = itertools.cycle(factors)
    monkeypatch.setattr(deterministic, "attention", lambda *a, **k: gemsattn.attention(*a, **k) * next(factors))
    (row,) = smoke(capsys, "--rows", "deterministic-64-4k", status=1).values()
    assert row["notes"]["gemsattn"].startswith(note)
    assert list(row["seconds"]) == ["our default"]


def test_group_means_are_geometric_and_need_every_row():
    results = [
        Result("a", "forward", "grid", seconds={"pytorch": 8.0, "gemsattn": 1.0, "fa3": 1.0}),
        Result("b", "forward", "grid", seconds={"pytorch": 1.0, "gemsattn": 2.0}),
    ]
    assert report.group_means(results) == {"grid forward": {"gemsattn": pytest.approx(2.0)}}


@pytest.mark.parametrize(
    ("name", "visible"),
    [("mask-padded-causal", 0.23), ("mask-window", 0.117), ("mask-packed", 0.06), ("mask-bert", 0.625)],
)
def test_masks_leave_the_expected_share(name, visible):
    (row,) = selection.select([name])
    mask = calls.make_inputs(dataclasses.replace(row, heads=1, key_heads=1, dim=1), DEVICE).mask
    assert mask.shape == (row.batch, 1, row.len_q, row.len_k)
    assert mask.count_nonzero().item() / mask.numel() == pytest.approx(visible, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "dit", "nothing"], "no row matches 'nothing'"),
        (["--jobs", "-1"], "--jobs must be 0 or more"),
        (["--seed", "-1", "--list"], "--seed must be 0 or more"),
        (["--json", "out.png", "--plot", "./out.png"], "both name out.png"),
        (["--json", "missing/out.json"], "cannot write missing/out.json"),
        (["--plot", "out.txt"], "must end in .png"),
        pytest.param([], "bench needs a GPU", marks=pytest.mark.no_gpu),
    ],
)
def test_bad_arguments_stop_it_before_it_measures(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert gemsattn.stats().kernels == {}
