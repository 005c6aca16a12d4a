import json
from pathlib import Path

import pytest

import gemsattn
from gemsattn.ops import plan
from gemsattn.runtime.device import describe
from gemsattn.runtime.tables.key import config_key_of
from gemsattn.runtime.workers import Failure
from gemsattn.tools.bench import calls, first_call, implementations, precompiling, selection
from gemsattn.tools.bench.first_call import Cost
from gemsattn.tools.cli import main
from tests.helpers import DEVICE, ON_GPU, run_python
from tests.tools.bench.count_compilations import H200, ROWS


def smoke(capsys, *arguments, status=0):
    assert main(["bench", "--smoke", "--json", "--rows", "first-call-64", *arguments]) == status
    document, table = capsys.readouterr()
    return json.loads(document)["rows"], table


@pytest.mark.no_gpu
def test_a_second_process_compiles_nothing(tmp_path, monkeypatch):
    """The first is the bench's worker. The second comes to the kernels in the opposite order."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET")
    *_, last = precompiling.precompile([ROWS["train"], ROWS["decode"]], H200, 1)
    assert last == "compiling, 3 of 3 passes"
    assert {"hopper_forward", "hopper_backward", "portable_forward"} <= {p.stem for p in tmp_path.rglob("*.cubin")}

    known, new = ["decode", "train", "train at another length"], "decode at another dim"
    compiled = json.loads(run_python(Path(__file__).with_name("count_compilations.py"), *known, new))
    assert [compiled[name] for name in known] == [[]] * 3
    assert "portable_forward" in compiled[new]


@pytest.mark.parametrize("name", ["sweep-37", "sweep-62", "sweep-69"])
def test_jobs_ask_for_the_kernels_that_their_row_runs(name, monkeypatch):
    (row,), asked = [row.shrunk() for row in selection.select([name])], set()
    monkeypatch.setattr(plan, "watchers", [lambda params, key: asked.add(key)])
    inputs = calls.make_inputs(row.call, DEVICE)
    calls.timed_call(
        implementations.IMPLEMENTATIONS["gemsattn"](row.call, inputs.mask).attend, inputs, row.call.passes[-1]
    )()
    jobs = [(job.params(), job) for job in precompiling.jobs_for([row])]
    assert asked == {config_key_of(p, job.direction, job.deterministic, describe(DEVICE)) for p, job in jobs}


def test_a_deterministic_row_needs_both_backwards_and_a_first_call_must_find_nothing():
    jobs = precompiling.jobs_for(selection.select(["deterministic-64-4k", "first-call", "host"]))
    assert [job[1:3] for job in jobs] == [("backward", True), ("backward", False), ("forward", False)]


@pytest.mark.parametrize(
    ("cores", "jobs", "asked", "workers"),
    [(16, 170, None, 15), (64, 170, None, 16), (16, 20, None, 4), (16, 8, None, 0), (2, 170, None, 0), (2, 3, 8, 3)],
)
def test_workers_start_only_where_they_pay(cores, jobs, asked, workers, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    assert precompiling.worker_count(jobs, asked) == workers
    assert list(precompiling.precompile([ROWS["train"]], H200, 0)) == []


def test_first_calls_are_timed_in_two_fresh_processes(capsys):
    (forward, train), table = smoke(capsys)
    assert 0 < forward["seconds"]["gemsattn"] < train["seconds"]["gemsattn"]
    assert (0 < forward["compilations"]["gemsattn"] < train["compilations"]["gemsattn"]) == ON_GPU
    assert train["compilations"]["second process"] == 0
    assert f"{train['seconds']['second process']:.2f} s" in table
    assert gemsattn.stats().kernels == {}


@pytest.mark.no_gpu
def test_launchers_count_as_compilations(tmp_path, monkeypatch):
    def attend(q, k, v):
        (tmp_path / f"{q.requires_grad}.so").touch()
        return q + k + v

    (tmp_path / "earlier.so").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that it is put back
    monkeypatch.setitem(implementations.IMPLEMENTATIONS, "gemsattn", lambda *_: implementations.Implementation(attend))
    costs = first_call.FirstCallProcess(tmp_path).costs(first_call.FIRST_CALL_ROWS[0].shrunk().call, DEVICE)
    assert [cost.compilations for cost in costs] == [1, 2]


@pytest.mark.parametrize(
    ("second", "notes"),
    [
        ([Cost(1, 0), Cost(2, 1)], [None, "WRONG: it compiled again"]),
        (Failure("hangs", "no progress"), ["WRONG: it hangs: no progress"] * 2),
    ],
)
def test_a_second_process_that_compiles_or_fails_is_an_error(second, notes, capsys, monkeypatch, tmp_path):
    outcomes = iter([[Cost(3, 2), Cost(9, 5)], second])
    monkeypatch.setattr(first_call, "_in_fresh_process", lambda *_: next(outcomes))
    rows, table = smoke(capsys, "--plot", str(tmp_path / "out.svg"), status=1)
    assert [row["notes"].get("second process") for row in rows] == notes
    assert "9.00 s" in table
