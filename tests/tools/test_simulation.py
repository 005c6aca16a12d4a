"""`--as-arch`, on a Hopper GPU that is only described. tests/backends/compiled has its binaries."""

import json
import os
from types import SimpleNamespace

import pytest
import torch

from gemsattn.ops.backends import load_backend
from gemsattn.runtime import compile as compiling
from gemsattn.runtime import device as device_module
from gemsattn.runtime import tables, triton_compat
from gemsattn.runtime.device import AS_ARCH, describe, simulated
from gemsattn.runtime.launch import Launch
from gemsattn.runtime.tables.reader import read_table
from gemsattn.runtime.workers import Worker
from gemsattn.tools import info, simulation
from gemsattn.tools.bench import cold, runners
from gemsattn.tools.bench import command as bench
from gemsattn.tools.bench.timing import Result
from gemsattn.tools.cli import main
from gemsattn.tools.tune import command as tune
from gemsattn.tools.tune.benchmark import Benchmarker
from gemsattn.tools.tune.selection import Result as Final
from gemsattn.tools.tune.selection import select
from tests.helpers import DEVICE, ON_HOPPER
from tests.tools.bench.test_wall_clock import attention_task, job_of
from tests.tools.tune.test_command import GOOD, SMALL, class_of, workload_file

GPU = torch.device("cuda", 0)
H200 = SimpleNamespace(
    name="NVIDIA H200", major=9, minor=0, warp_size=32, multi_processor_count=132, shared_memory_per_block_optin=232448
)


@pytest.fixture
def h200(monkeypatch):
    monkeypatch.setattr(device_module, "interpreting", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: H200)
    monkeypatch.setattr(bench, "gpu_or_interpreter", lambda: GPU)
    for module in (simulation, tune):
        monkeypatch.setattr(module, "devices_at_hand", lambda: [GPU])
    describe.cache_clear()
    yield describe(GPU)
    describe.cache_clear()


@pytest.mark.parametrize(
    ("arch", "kib", "instructions"),
    [("sm80", 163, "sm80"), ("sm86", 99, "sm86"), ("sm89", 99, "sm89"), ("sm120", 99, "sm89")],
)
def test_the_device_is_the_targets_for_as_long_as_the_simulation_lasts(h200, monkeypatch, arch, kib, instructions):
    with simulation.simulating(arch):
        device = describe(GPU)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert (describe(GPU).name, torch.backends.cuda.cudnn_sdp_enabled()) == (H200.name, True)
    assert (device.name, device.target.arch, device.cuda_index) == (f"{arch} simulated on NVIDIA H200", 90, 0)
    assert (load_backend("hopper", device), device.has_float8) == (None, instructions == "sm89")
    assert [table.name for table in tables.in_force(device).tables] == [f"nvidia/{arch}.yaml", "default.yaml"]

    monkeypatch.setattr(triton_compat, "compile_source", lambda _, target, options: (target.arch, options["arch"]))
    monkeypatch.setattr(compiling, "CudaKernel", lambda *_: None)
    assert compiling._compile(Launch(None, 1, ()), None, device) == (90, instructions)
    needs = [SimpleNamespace(metadata=SimpleNamespace(shared=kib * 1024 + more)) for more in (0, 1)]
    assert [compiling._load(None, each, device).fits for each in needs] == [True, False]


def test_a_worker_process_is_told(h200):
    worker = Worker("gemsattn.runtime.device", 60)
    try:
        with simulation.simulating("sm86"):
            assert runners.call_at_once({"one": worker}, "simulated_arch") == {"one": "sm86"}
    finally:
        worker.stop()
    assert AS_ARCH not in os.environ


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "job",
    [
        lambda: runners.Runner("pytorch", DEVICE).prepare(job_of(attention_task).build, ["pytorch"], False),
        lambda: cold._first_steps(cold.ColdRow(job_of(attention_task)), DEVICE),
        lambda: Benchmarker(DEVICE).final(class_of(SMALL), [], 1),
    ],
    ids=["wall clock", "cold", "tuner"],
)
def test_a_worker_that_is_told_runs_pytorch_without_cudnn(monkeypatch, job):
    switched = []
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", switched.append)
    monkeypatch.setattr(runners, "use_unnamed_locks", lambda: None)
    monkeypatch.setattr(runners, "_move_threads", lambda _: None)
    monkeypatch.setenv(AS_ARCH, "sm80")
    job()
    assert switched == [False]


def test_the_benchmark_says_simulated_and_leaves_out_what_would_use_wgmma(h200, monkeypatch, capsys):
    def measure(row, rivals, *_):
        assert (rivals, describe(GPU).arch) == ((), "sm80")
        return [Result(row.name, "forward", seconds={"pytorch": 2.0, "gemsattn": 1.0})]

    monkeypatch.setattr(bench, "_measure", measure)
    assert main(["bench", "--as-arch", "SM_80", "--rows", "vit", "flex-causal", "--jobs", "0", "--json"]) == 0
    document, table = capsys.readouterr()
    assert json.loads(document)["device"] == "sm80 simulated on NVIDIA H200"
    assert [row["row"] for row in json.loads(document)["rows"]] == ["vit"]
    assert "left out: flex-causal" in table
    assert "sm80 simulated on NVIDIA H200" in table


def test_the_tuner_keeps_a_simulations_table_apart(h200, config, tmp_path, monkeypatch, capsys):
    def measure(searches, *_):
        (search,), times = searches, [{GOOD: 1.0, None: 2.0}]
        return {search: Final(search, times, select(search.calls, search.positions, times, []))}, True

    monkeypatch.setattr(tune, "_measure", measure)
    monkeypatch.setattr(tune, "load_backend", lambda name, _: name == "portable")  # without Hopper's self-check
    command = ["tune", "--workload", workload_file(tmp_path, SMALL)]
    assert main([*command, "--as-arch", "sm89"]) == 0
    assert "Tuning sm89 simulated on NVIDIA H200" in capsys.readouterr().out
    path, device = config / "nvidia/sm89-simulated-on-h200.yaml", simulated(h200, "sm89")
    assert read_table(path).measured_on == device.name
    tables.refresh()
    assert f"table     {path} ({device.name})" in info.device_lines("cuda:0", device)
    assert str(path) not in [table.name for table in tables.in_force(h200).tables]
    for other in ([], ["--as-arch", "sm80"]):
        assert main([*command, *other, "--output", str(path)]) == 2
        assert "need another --output" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "--rivals", "fa3"], "--rivals cannot go with"),
        (["bench", "--rows", "flex-causal"], "no row is left"),
        (["bench", "--smoke"], "needs a Hopper GPU"),
        (["tune"], "needs a Hopper GPU"),
    ],
)
def test_what_cannot_be_simulated(monkeypatch, capsys, arguments, words):
    monkeypatch.setattr(simulation, "devices_at_hand", lambda: [torch.device("cpu")])
    assert main([*arguments, "--as-arch", "sm80"]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("arch", ["sm80", "sm120"])
def test_a_simulated_benchmark_is_right(capsys, arch):
    assert main(["bench", "--as-arch", arch, "--smoke", "--rows", "vit", "decode-64", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["device"].startswith(f"{arch} simulated on ")
    assert all({"pytorch", "gemsattn"} <= set(row["seconds"]) for row in document["rows"])
