"""Jobs, host rows and cold starts. Worker processes import this file, for its runners, rows and tasks."""

import contextlib
import dataclasses
import importlib.util
import io
import json
import os
import sys
import time
from unittest import mock

import pytest
import torch
from rich.console import Console

import gemsattn
from gemsattn.runtime import tables
from gemsattn.tools.bench import cold, report, runners, selection, wall_clock
from gemsattn.tools.bench.steps import Task
from gemsattn.tools.bench.timing import COLD, HOST, JOBS, Result
from gemsattn.tools.cli import main
from tests import quick_interpreter
from tests.helpers import DEVICE, ON_GPU, randn, sdpa

SIX = ["job-bert", "job-gpt", "job-vit", "job-generate", "job-lora", "job-compiled"]


class QuickRunner(runners.Runner):
    def __setstate__(self, state):
        vars(self).update(state)
        if not ON_GPU:
            quick_interpreter.install()


def row_named(name):
    (row,) = selection.select([name])
    return row


def names(*patterns):
    return [row.name for row in selection.select(patterns)]


def job_of(task, **changes):
    return dataclasses.replace(row_named("job-gpt").shrunk(), task=task, **changes)


def attention_task(row, device, after=lambda out: out, dtype=torch.float16):
    def step(batch):
        return after(sdpa(batch["x"], batch["x"], batch["x"]))

    return Task(lambda length: {"x": torch.randn(1, 1, length, 16, dtype=dtype)}, step, step)


def wrong_task(row, device):
    return attention_task(row, device, lambda out: out * (1.1 if gemsattn.is_enabled() else 1))


def nan_task(row, device):
    return attention_task(row, device, lambda out: out * (torch.nan if gemsattn.is_enabled() else 1))


def float64_task(row, device):
    return attention_task(row, device, dtype=torch.float64)


def partly_float64_task(row, device):
    return attention_task(row, device, lambda out: sdpa(*[out.double()] * 3))


def raising_task(row, device):
    def fail_if_ours(out):
        if gemsattn.is_enabled():
            raise ValueError("no such layout") from KeyError("the cause")
        return out

    return attention_task(row, device, fail_if_ours)


def dying_task(row, device):
    """Our process dies in the first timed step, which follows the check and the warm-up."""
    steps = iter(range(3))
    return attention_task(row, device, lambda out: os._exit(7) if gemsattn.is_enabled() and next(steps) == 2 else out)


@dataclasses.dataclass
class LoggingTask:
    """Writes who ran each step, when, and at which length."""

    path: str

    def __call__(self, row, device):
        def log(out):
            began = time.monotonic()
            time.sleep(0.02)
            with open(self.path, "a") as file:  # noqa: PTH123
                step = os.getpid(), gemsattn.is_enabled(), began, time.monotonic(), out.shape[2]
                print(json.dumps(step), file=file)
            return out

        return attention_task(row, device, log)


def untuned_task(row, device):
    """The device passes for an untuned GPU. No other task has three heads, and so this layout."""
    task = attention_task(row, device)

    def step(batch):
        with mock.patch.object(tables, "_ships_measured", return_value=False):
            return task.step(batch)

    return Task(lambda length: {"x": randn(1, 3, length, 16)}, step, step)


def stalling_task(row, device):
    """Under `enable()` its first step stalls for 2 s, and its second for 1 s."""
    assert not os.listdir(os.environ["TRITON_CACHE_DIR"])  # noqa: PTH208
    stalls = iter([2, 1])
    task = attention_task(row, device, lambda out: time.sleep(next(stalls, 0) if gemsattn.is_enabled() else 0))
    with gemsattn.enable():
        attention_task(row, device).step(task.batch(16))
    return task


@pytest.fixture(scope="module")
def clock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wall_clock, "Runner", QuickRunner)
        with contextlib.closing(wall_clock.WallClock(DEVICE)) as both:
            yield both


def test_jobs_lead_and_cold_starts_run_only_when_named():
    assert names("*")[:9] == names("job") == [*SIX, "job-embedding", "job-speech", "job-t5"]
    assert [row.name for row in selection.select(["job"]) if row.group] == SIX
    assert len(names("host")) == 15
    assert names("cold") == names("cold-*") == [name.replace("job", "cold") for name in names("job")]
    assert names("*-t5") == ["job-t5", "bias-t5"]


@pytest.mark.parametrize("name", ["job-bert", "job-generate", "job-lora", "llama-step-ragged", "llama-generate"])
def test_fresh_steps_meet_no_length_twice(name):
    row = row_named(name)
    steady, fresh = row.lengths()
    assert (steady, fresh) == row.lengths()
    assert (len(steady), len(fresh)) == (row.steady_steps, row.fresh_steps)
    assert all(row.shortest <= length <= row.longest for length in steady + fresh)
    met = [length + token for length in steady + fresh for token in range(row.new_tokens or 1)]
    assert len(met) == len(set(met))


def test_fresh_decoding_meets_no_length_twice(monkeypatch):
    met, row = [], row_named("host-decode-fresh")
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, k, *_: met.append(k.shape[2]))
    chain = row.build(DEVICE)
    chain.warm_up()
    for _ in range(row.rounds):
        met.clear()
        chain.seconds("forward")
    assert met[row.calls :] == list(row.key_lengths()[-row.calls * row.chains :])
    assert row.key_lengths()[0] > 100


def test_a_change_in_the_hosts_speed_cancels_within_a_round():
    """The host becomes three times as slow between the two turns of the third round."""
    times = {"pytorch": [2, 2, 2, 6, 6], "gemsattn": [1, 1, 3, 3, 3]}
    assert wall_clock.paired_medians(times) == {"pytorch": 2, "gemsattn": 1}


def test_every_row_runs_in_both_processes(capsys, monkeypatch):
    monkeypatch.setattr(wall_clock, "Runner", QuickRunner)
    wanted = ["job", "host", "llama-step*", "mistral-step", "llama-generate"]
    status = main(["bench", "--smoke", "--json", "--rows", *wanted])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert status == 0, [row["notes"] for row in rows]
    assert list(dict.fromkeys(row["row"] for row in rows)) == names(*wanted)
    for row in rows:
        expected = set(row_named(row["row"]).baselines) | {"gemsattn"}
        if row["row"] == "job-lora" and importlib.util.find_spec("peft") is None:
            expected = set()
        if row["row"] == "host-train-varlen" and not ON_GPU:
            expected = {"gemsattn"}
        assert (set(row["seconds"]), row["clock"]) == (expected, "wall"), row
        assert all(row["seconds"][row["baseline"]] <= row["seconds"][name] for name in expected - {"gemsattn"})
    fixed = {row["row"] for row in rows if row["pass"] == "steady"} - {r["row"] for r in rows if r["pass"] == "fresh"}
    steps = {"llama-step", "llama-step-padded", "llama-step-packed", "mistral-step"}
    assert fixed == {"job-vit", "job-compiled", "job-speech", *steps}
    assert gemsattn.stats().kernels == {}


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", names("job", "llama-step-padded", "llama-generate"))
def test_each_job_runs_all_its_attention_on_our_kernels(name):
    row = row_named(name).shrunk()
    job = row.build(DEVICE)
    with gemsattn.enable(strict=True):
        (ours,) = job.outputs()
        assert job.seconds("steady") > 0
    kernels = gemsattn.stats().kernels
    assert ours.isfinite().all()
    assert kernels["portable forward"] >= 2
    assert ("portable backward" in kernels) == (not row.new_tokens and name != "job-embedding")


def test_the_two_processes_take_turns_on_the_same_lengths(clock, tmp_path):
    row = job_of(LoggingTask(str(tmp_path / "log")), fresh_steps=3)
    clock.measure(row, 3)
    steps = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    pids, ours, starts, ends, lengths = zip(*steps[4:], strict=True)  # after each process's check and warm-up
    assert ours == (False, True, True, False, False, True) * 2
    assert len(set(zip(pids, ours, strict=True))) == len(set(pids) - {os.getpid()}) == 2
    assert all(end < start for end, start in zip(ends, starts[1:], strict=False))
    steady, fresh = row.lengths()
    assert lengths[::2] == lengths[1::2] == (*steady * 3, *reversed(fresh))


def test_the_stock_runner_never_enables(monkeypatch):
    for name in ("enable", "disable", "stand_in"):
        monkeypatch.setattr(runners, name, pytest.fail)
    monkeypatch.setattr(runners, "use_unnamed_locks", lambda: None)
    monkeypatch.setattr(runners, "_move_threads", lambda _: None)
    row = row_named("host-disabled-train").shrunk()
    prepared = runners.Runner("pytorch", DEVICE).prepare(row.build, row.baselines, row.disabled)
    assert (len(prepared.outputs), prepared.passes) == (4, 0)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (wrong_task, ["WRONG: output 0 is off from stock's by 10.0%"]),
        (nan_task, ["WRONG: output 0 is off from stock's by nan"]),
        (float64_task, ["WRONG: no call ran on our kernels", "1 of 1 calls fell back"]),
        (raising_task, ["WRONG: it crashes in prepare(): ValueError: no such layout", "fail_if_ours", "the cause"]),
        (dying_task, ["WRONG: it crashes in seconds(): its process ended with status 7"]),
    ],
)
def test_a_wrong_or_failing_job_is_timed_for_stock_alone_and_the_next_row_runs(task, words, clock):
    for result in clock.measure(job_of(task), 1):
        assert (result.wrong, list(result.seconds)) == (True, ["pytorch"])
        assert all(word in result.notes["gemsattn"] for word in words), result.notes
    for result in clock.measure(job_of(attention_task), 1):
        assert (result.wrong, list(result.seconds), result.notes) == (False, ["pytorch", "gemsattn"], {})


def test_fallbacks_are_noted(clock):
    steady, _ = clock.measure(job_of(partly_float64_task), 1)
    assert not steady.wrong
    assert steady.notes["gemsattn"].startswith("3 of 6 calls fell back: ")


def test_a_missing_package_leaves_a_note(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["bench", "--smoke", "--json", "--rows", "job-lora", "cold-lora"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["seconds"], row["notes"]) for row in rows] == [({}, {"gemsattn": "needs the peft package"})] * 3


@pytest.mark.no_gpu
def test_a_cold_start_is_what_the_first_steps_take_beyond_steady_ones():
    result = cold.measure_cold(cold.ColdRow(job_of(stalling_task)), DEVICE)
    assert result.notes == {}
    assert 0.5 < result.longest_stall < result.seconds["gemsattn"] - 1.5


def test_a_job_that_an_untuned_gpu_hands_back_is_timed_with_a_note(clock):
    job = job_of(untuned_task)
    for result in (*clock.measure(job, 1), cold._first_steps(cold.ColdRow(job), DEVICE)):
        assert (result.wrong, "gemsattn" in result.seconds) == (False, True)
        assert "gemsattn tune" in result.notes["gemsattn"]


def test_a_cold_row_runs_in_a_fresh_process(capsys):
    assert main(["bench", "--smoke", "--json", "--rows", "cold-gpt"]) == 0
    document, table = capsys.readouterr()
    (row,) = json.loads(document)["rows"]
    assert row["seconds"]["gemsattn"] > row["longest_stall"] >= 0
    assert (row["compilations"]["gemsattn"] > 0) == ON_GPU
    assert f"{row['seconds']['gemsattn']:.2f} s" in table
    assert gemsattn.stats().kernels == {}


def test_the_reports_lead_with_jobs_and_name_their_clocks():
    def job(name, timed, group, seconds):
        return Result(name, timed, group, seconds={"pytorch": 8.0, "gemsattn": seconds}, section=JOBS)

    results = [
        Result("dit", "forward", seconds={"pytorch": 2.0, "gemsattn": 1.0}),
        Result("host-decode", "forward", seconds={"pytorch": 2.0, "gemsattn": 1.0}, section=HOST),
        Result("cold-a", COLD, seconds={"gemsattn": 7}, compilations={"gemsattn": 3}, longest_stall=2, section=COLD),
        job("job-a", "steady", "job", 1.0),
        job("job-a", "fresh", None, 4.0),
        job("job-b", "steady", "job", 4.0),
        job("job-other", "steady", None, 80.0),
    ]
    document = json.loads(report.to_json(results, {}))
    assert document["means"] == {"job steady": {"gemsattn": pytest.approx(4)}}
    assert [row["clock"] for row in document["rows"]] == ["gpu", *["wall"] * 6]

    report.print_table(results, "a GPU", Console(file=(file := io.StringIO())))
    table = " ".join(file.getvalue().split())
    parts = ["job, by the wall clock", "job mean of 2 steady pytorch 4.00x", "host-decode", "by GPU time", "dit"]
    places = [table.index(part) for part in (*parts, "cold-a 7.00 s 3 2.00 s")]
    assert places == sorted(places)
