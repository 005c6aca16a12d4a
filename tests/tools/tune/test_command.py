"""The tuner with its real workers, and `gemsattn tune`."""

import errno
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from triton.backends.compiler import GPUTarget

import gemsattn
from gemsattn.backends.portable.config import PortableConfig
from gemsattn.runtime import tables, workers
from gemsattn.runtime.device import describe, from_target
from gemsattn.runtime.tables.reader import read_table
from gemsattn.runtime.tables.schema import Rule, Table
from gemsattn.tools.cli import main
from gemsattn.tools.environment import UsageError
from gemsattn.tools.tune import benchmark, classes, command, schedule, space
from gemsattn.tools.tune.cases import Case
from gemsattn.tools.tune.journal import Journal
from gemsattn.tools.tune.search import Search
from tests.helpers import BACKENDS, DEVICE, ROOT, TOP_LEFT, assert_counts, assert_right, make_qkv, sdpa
from tests.tools.tune import saboteur

SMALL = Case("forward", "bfloat16", 1, 1, 1, 20, 24, 16, 16, ("causal",), top_left=True)
GOOD = PortableConfig(64, 64, 1)


def class_of(*cases):
    (calls,) = classes.of_workload(cases)
    return calls


@pytest.fixture
def few_candidates(monkeypatch):
    monkeypatch.setattr(space, "starts", lambda *_: [GOOD])
    monkeypatch.setattr(space, "neighbours", lambda *_: [])


def workload_file(folder, *cases):
    (folder / "calls.json").write_text(json.dumps({"format": 1, "calls": [vars(case) for case in cases]}))
    return str(folder / "calls.json")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_kernel_that_writes_nothing_cannot_pass_on_the_last_ones_results(direction):
    calls, benchmarker = class_of(replace(SMALL, direction=direction)), saboteur.SabotagedBenchmarker(DEVICE)
    assert benchmarker.measure(calls, GOOD).seconds[0] > 0
    measurement = benchmarker.measure(calls, replace(GOOD, section_waves=saboteur.WRITES_NOTHING), best=[math.inf])
    assert (measurement.fault, measurement.detail.split()[0]) == (
        benchmark.WRONG,
        "out" if direction == "forward" else "dq",
    )


def test_a_hopeless_candidate_is_cut_short():
    assert benchmark.Benchmarker(DEVICE).measure(class_of(SMALL), GOOD, best=[0]).fault == benchmark.SLOW


@pytest.mark.parametrize(
    ("changes", "has_stock"),
    [
        ({}, True),
        ({"direction": "backward", "heads": 2, "features": ("grouped", "mask", "dropout")}, True),
        ({"top_left": False}, False),
        ({"features": ("softcap",)}, False),
        ({"direction": "bias_gradient", "features": ("bias",)}, False),
    ],
)
def test_pytorch_is_in_the_final_where_sdpa_means_the_same(changes, has_stock):
    (times,) = benchmark.Benchmarker(DEVICE).final(class_of(replace(SMALL, **changes)), [GOOD], 1)
    assert list(times) == [GOOD, None][: 1 + has_stock]
    assert gemsattn.stats().handled == 0


def sabotaged_finals(searches, journal):
    compiler = workers.Worker(benchmark.Compiler(describe(DEVICE)), schedule.COMPILE_TIMEOUT)
    benchmarker = workers.Worker(saboteur.SabotagedBenchmarker(DEVICE), 20)
    try:
        plan = schedule.Schedule(searches, journal, [compiler], benchmarker, lambda _news: None)
        assert plan.search_until(time.monotonic() + 1000)
        return plan.finals(0)
    finally:
        compiler.stop()
        benchmarker.stop()


def test_bad_luck_does_not_cost_the_config_in_force_its_place(config, tmp_path, few_candidates):
    def search_under(fault, case):
        rule = Rule("mine", replace(GOOD, section_waves=fault))
        with tables.override(tables.Tables([Table("mine", None, (rule,))])):
            return Search(class_of(case), describe(DEVICE), BACKENDS)

    unlucky = search_under(saboteur.RAISES_ONCE, SMALL)
    crowded = search_under(saboteur.FINDS_NO_MEMORY, replace(SMALL, keys=25))
    journal = Journal(tmp_path / "cache/journal")
    finals = sabotaged_finals([unlucky, crowded], journal)
    assert (tmp_path / "cache/has-raised").exists()
    assert unlucky.incumbents()[0] in finals[unlucky][0]
    assert finals[crowded] == "the tiles in force could not be tried (OutOfMemoryError: CUDA out of memory)"
    assert list(journal.measurements(crowded.calls)) == [GOOD]


def test_bad_candidates_are_dropped_and_the_search_goes_on(tmp_path, monkeypatch):
    faults = (saboteur.WRITES_NOTHING, saboteur.RAISES, saboteur.ABORTS, saboteur.HANGS)
    bad = [*(replace(GOOD, section_waves=fault) for fault in faults), replace(GOOD, value_slices=3)]
    monkeypatch.setattr(space, "starts", lambda *_: [*bad, GOOD])
    monkeypatch.setattr(space, "neighbours", lambda *_: [])
    monkeypatch.setattr(Search, "times_to_beat", lambda *_: None)
    search, journal = Search(class_of(SMALL), describe(DEVICE), BACKENDS), Journal(tmp_path / "journal")
    (times,) = sabotaged_finals([search], journal)[search]
    assert [search.measurements[config][:2] for config in bad[1:]] == [
        ("crashes", "RuntimeError: CUDA error: an illegal memory access was encountered"),
        ("crashes", f"its process ended with status {-signal.SIGABRT}"),
        ("hangs", "no progress for 20 s"),
        (benchmark.UNFIT, ""),
    ]
    assert search.measurements[bad[0]].fault == benchmark.WRONG
    assert set(times) == {GOOD, *search.incumbents(), None}
    assert journal.measurements(search.calls) == search.measurements


def compiled_by(worker, config):
    worker.submit("compile", class_of(SMALL), config)
    while not (done := workers.finished([worker], 1)):
        pass
    return done[0][2]


@pytest.mark.no_gpu
def test_a_worker_compiles_for_a_gpu_that_it_does_not_have(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    device = from_target("small", GPUTarget("cuda", 80, 32), 28, 20000)
    worker = workers.Worker(benchmark.Compiler(device), schedule.COMPILE_TIMEOUT)
    candidates = (GOOD, replace(GOOD, block_n=256, stages=4), replace(GOOD, warps=3))
    try:
        found = [compiled_by(worker, config).fault for config in candidates]
    finally:
        worker.stop()
    assert found == [None, benchmark.UNFIT, benchmark.UNCOMPILED]


@pytest.mark.no_gpu
def test_a_fault_in_ptxas_takes_one_line(monkeypatch, capfd):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("PTXAS_OPTIONS", "--no-such-option")
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    compiler = benchmark.Compiler(from_target("small", GPUTarget("cuda", 80, 32), 28, 20000))
    worker = workers.Worker(compiler, schedule.COMPILE_TIMEOUT)
    try:
        measurement = compiled_by(worker, GOOD)
    finally:
        worker.stop()
    assert measurement.fault == benchmark.UNCOMPILED
    assert re.fullmatch("PTXASError: ptxas fatal +: Unknown option '-no-such-option'", measurement.detail)
    assert capfd.readouterr() == ("", "")


def test_a_torn_journal_loses_only_its_torn_line(tmp_path):
    journal, calls, other = Journal(tmp_path / "journal"), class_of(SMALL), class_of(replace(SMALL, keys=25))
    measurement, second = benchmark.Measurement(seconds=(0.5,)), replace(GOOD, stages=2)
    journal.add(other, GOOD, measurement)
    journal.add(calls, GOOD, measurement)
    journal.path.write_bytes(journal.path.read_bytes()[:-9])
    journal.add(calls, second, measurement)
    assert journal.measurements(calls) == {second: measurement}
    journal.forget([calls])
    assert (journal.measurements(calls), journal.measurements(other)) == ({}, {GOOD: measurement})


def users_table(config):
    return config / f"{tables.places(describe(DEVICE), describe(DEVICE).vendor)[0]}.yaml"


@pytest.mark.no_gpu
def test_a_workload_is_tuned_and_the_table_takes_effect(config, tmp_path, capsys, few_candidates):
    path, typed = users_table(config), "format: 1\nrules:\n  # Mine\n  - {when: {dtype: FP32}, use: pytorch}\n"
    typed += "  - {when: {pass: backward}, use: {family: portable, block_m: 16, block_n: 16, stages: 1}}\n"
    path.parent.mkdir(parents=True)
    path.write_text(typed)
    case = replace(SMALL, queries=60, keys=62)  # ten of those tiles, or one good one
    cases = (case, replace(case, direction="backward"), replace(case, dtype="float16"))
    assert main(["tune", "--workload", workload_file(tmp_path, *cases), "--dtype", "torch.BFloat16"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"forward bfloat16 dim 16 causal +queries 60( +[\d.]+ .s){2} +[\d.]+x +1.00x +PyTorch", output)
    assert f"Wrote {path}. Rules: 3 new, 2 kept." in output
    assert path.with_name(f"{path.name}.1.bak").read_text() == typed
    assert read_table(path).measured_on == "Triton interpreter"

    qkv = make_qkv(60, 62, heads=1, dim=16)
    with gemsattn.enable():  # PyTorch beats the interpreter
        assert gemsattn.explain(*qkv, is_causal=True).reasons[0].startswith(f"{path} rule")
        assert gemsattn.explain(*qkv).forward.rule.startswith("default.yaml")
    with gemsattn.enable(strict=True):
        explained = gemsattn.explain(*qkv, is_causal=True)
        assert_right(sdpa(*qkv, is_causal=True), qkv, TOP_LEFT)
    assert all(choice.rule.startswith(str(path)) for choice in (explained.forward, explained.backward))
    assert_counts("portable", forward=1, backward=1, handled=1)

    again = ["tune", "--workload", workload_file(tmp_path, *cases), "--pass", "backward"]
    assert main(again) == 0
    output = capsys.readouterr().out
    assert "no table was changed" in output
    assert "earlier run" not in output
    assert len(list(path.parent.iterdir())) == 2

    (elsewhere := tmp_path / "other.yaml").write_text(typed)  # its own rules are the ones to beat
    assert main([*again, "--output", str(elsewhere)]) == 0
    assert [rule.config and rule.config.block_m for rule in read_table(elsewhere).rules] == [None, 64, 16]


@pytest.mark.gpu
def test_tuning_from_the_default_table_finds_the_best_backend(config, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMSATTN_VENDOR", "generic")
    monkeypatch.setattr(space, "neighbours", lambda *_: [])
    case = Case("forward", "bfloat16", 4, 16, 16, 4096, 4096, 128, 128)
    assert main(["tune", "--workload", workload_file(tmp_path, case), "--jobs", "3"]) == 0
    with gemsattn.enable(strict=True):
        assert gemsattn.explain(*make_qkv(4096, batch=4, heads=16, dim=128)).forward.kernel == f"{BACKENDS[-1]} forward"


@pytest.mark.no_gpu
def test_a_run_resumes_after_ctrl_c(config, tmp_path, capsys, few_candidates):
    arguments = ["tune", "--workload", workload_file(tmp_path, SMALL)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src")}
    start = "import signal, sys; signal.signal(2, signal.default_int_handler); from gemsattn.tools.cli import main"
    program = [sys.executable, "-c", f"{start}; sys.exit(main())", *arguments]
    with subprocess.Popen(program, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(path.read_text() for path in tmp_path.glob("cache/tuning/*")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "the same command goes on from here" in errors
    assert "Traceback" not in errors
    assert not users_table(config).exists()

    (journal,) = tmp_path.glob("cache/tuning/*")
    tried = len(journal.read_text().split("\n")) - 1
    assert main(arguments) == 0
    assert f"Candidates that it tried: {tried}." in capsys.readouterr().out
    assert read_table(users_table(config)).rules
    assert not journal.read_text()


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_is_named_and_the_table_is_kept(config, tmp_path, monkeypatch, capsys):
    journal = Journal(tmp_path / "journal")
    journal.path = Path("/dev/full")
    with pytest.raises(UsageError, match="cannot write /dev/full: No space left"):
        journal.add(class_of(SMALL), GOOD, benchmark.Measurement(seconds=(0.5,)))

    monkeypatch.setattr(os, "fsync", full_disk)
    (table := tmp_path / "table.yaml").write_text(typed := "format: 1\nrules: [{use: pytorch}]\n")
    with pytest.raises(UsageError, match=r"cannot write .*table\.yaml: No space left"):
        command._write([Rule("new", GOOD)], [], table, describe(DEVICE))
    assert ([path.name for path in tmp_path.glob("*table*")], table.read_text()) == ([table.name], typed)

    assert main(["tune", "--restart", "--workload", workload_file(tmp_path, SMALL)]) == 2
    assert re.fullmatch(r"gemsattn: cannot write .*\.jsonl: No space left on device\n", capsys.readouterr().err)
    monkeypatch.setattr(sys.stdout, "write", full_disk)
    assert main(["tune", "--check", str(table)]) == 2
    assert "No space left on device" in capsys.readouterr().err


def test_a_budget_that_is_too_short_changes_nothing(config, capsys):
    assert (
        main(["tune", "--minutes", "0.0001", "--restart", "--pass", "Forward", "--dtype", "half", "--head-dim", "64"])
        == 1
    )
    output = capsys.readouterr().out
    assert "Classes of call: " in output
    assert "Left as it was, because the time ran out: forward float16 dim 1-64 short decoding" in output
    assert not users_table(config).exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--minutes 0", "--minutes must be a number above 0"),
        ("--minutes nan", "--minutes must be"),
        ("--jobs 0", "--jobs must be 1 or more"),
        ("--head-dim 577", "--head-dim must be from 1 to 576"),
        ("--dtype fp8 --pass backward", "no class of call has these"),
        ("--workload gone.json", "cannot read gone.json: No such file"),
        ("--workload calls.json --head-dim 64", "holds no call that passes the filters"),
        ("--output gone/table.yaml", "cannot write gone/table.yaml"),
        ("--output calls.json", "calls.json, line 1: unknown key 'calls'"),
        ("--check gone.yaml", "gone.yaml: cannot be read"),
    ],
)
def test_bad_arguments_are_named_at_once(config, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    workload_file(tmp_path, SMALL)
    assert main(["tune", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_an_unknown_dtype_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--dtype", "int8"])
    assert "'int8' is not one of" in capsys.readouterr().err


def test_check_prints_the_rules_as_understood(tmp_path, capsys):
    path = tmp_path / "table.yaml"
    use = "{Family: Portable, block_m: '64', block_n: 32, stages: 2}"
    path.write_text(f"FORMAT: 1\r\nrules:\r\n- when: {{dtype: BF16}}  # mine\r\n  use: {use}\r\n", "utf-16")
    assert main(["tune", "--check", str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "format: 1",
        "measured_on: null",
        "rules:",
        "  - when: {dtype: bfloat16}  # rule 1",
        "    use: {family: portable, block_m: 64, block_n: 32, stages: 2}",
    ]
    path.write_text("format: 1\nrules:\n- when: {}\n  uze: pytorch\n")
    assert main(["tune", "--check", str(path)]) == 2
    assert capsys.readouterr() == ("", f"gemsattn: {path}, line 4: unknown key 'uze' in a rule; did you mean 'use'?\n")
