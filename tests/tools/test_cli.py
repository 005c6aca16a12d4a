import os
import re
import subprocess
import sys

import pytest
from triton.backends.compiler import GPUTarget

from gemsattn.runtime.device import from_target
from gemsattn.tools import demo, info
from gemsattn.tools.cli import main
from tests.helpers import BACKENDS, ON_GPU, ROOT, run_python


def test_demo(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    setup = demo.ON_GPU if ON_GPU else demo.ON_CPU
    calls, backend = setup.steps * setup.layers, BACKENDS[-1]
    losses = [tuple(map(float, pair)) for pair in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)]
    assert len(losses) == setup.steps
    assert losses[-1][1] < losses[0][1]
    assert f"{calls} handled, 0 fallbacks" in output
    assert f"Kernels used: {backend} forward x {calls}, {backend} backward x {calls}" in output
    assert ("Time a step" in output) == ON_GPU != ("interpreter" in output)


def test_demo_fails_if_the_losses_differ(monkeypatch, capsys):
    runs = iter([([1.0], 1.0), ([float("nan")], 1.0)])
    monkeypatch.setattr(demo, "_train", lambda *_: next(runs))
    assert main(["demo"]) == 1
    assert "The losses differ" in capsys.readouterr().out


def test_info(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert all(re.search(rf"^{name} +\d", output, re.MULTILINE) for name in ("gemsattn", "torch", "triton"))
    assert f"kernels   {', '.join(BACKENDS)}\n" in output
    assert "default.yaml (not measured)" in output


def test_info_on_hopper():
    lines = info.device_lines("cuda:0", from_target("NVIDIA H200", GPUTarget("cuda", 90, 32), 132, 232448))
    assert lines[:2] == [
        "cuda:0    NVIDIA H200 (sm90, 132 multiprocessors, 227 KiB of shared memory)",
        "kernels   portable, hopper",
    ]
    assert "nvidia/sm90.yaml (measured on NVIDIA H" in lines[2]
    assert re.fullmatch(r"rule +causal forward, .*: hopper \(nvidia/sm90.yaml rule \d+\)", lines[-4])


@pytest.mark.parametrize(
    ("target", "untuned"),
    [(GPUTarget("hip", "gfx942", 64), ["causal", "decoding,"]), (GPUTarget("cuda", 80, 32), ["decoding,"])],
    ids=["unmeasured", "simulated"],
)
def test_info_points_to_the_tuner_on_an_untuned_gpu(target, untuned):
    lines = info.device_lines("cuda:0", from_target("Some GPU", target, 108, 166912))
    assert [line.split()[1] for line in lines if line.endswith(", untuned")] == untuned
    assert re.fullmatch("untuned .*`gemsattn tune`.*", lines[-1])


def test_info_names_the_users_files_and_rules(config, monkeypatch, capsys):
    monkeypatch.setenv("GEMSATTN_VENDOR", "acme")
    (config / "acme").mkdir(parents=True)
    used, unused = config / "acme/default.yaml", config / "acme/rocket.yaml"
    for path in (used, unused):
        path.write_text("format: 1\nmeasured_on: Anvil\nrules: [{when: {with: mask}, use: pytorch}]")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"table     {used} (measured on Anvil)\n" in output
    assert f"unused    {unused} (for another device)\n" in output
    assert "acme/default.yaml, default.yaml (by GEMSATTN_VENDOR)\n" in output
    assert f"masked forward, bfloat16, dim 128: PyTorch ({used} rule 1)\n" in output
    assert "causal forward, bfloat16, dim 128: portable (default.yaml rule 3)\n" in output
    unused.write_text("format: 2")
    assert main(["info"]) == 2
    assert f"{unused}, line 1: format 2 is newer" in capsys.readouterr().err


@pytest.mark.no_gpu
def test_info_without_a_gpu():
    assert "no GPU: calls stay with PyTorch" in run_python("-m", "gemsattn", "info")


INTERRUPTED_WHILE_COMPILING = """
import signal, sys, threading, time
from gemsattn.runtime import compile
from gemsattn.tools import cli, demo

def endless_compile():
    time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(1000)

def run(_arguments):
    print("begun")
    compile._run_in_threads([lambda: time.sleep(1000), endless_compile], time.monotonic())

signal.signal(signal.SIGINT, signal.default_int_handler)
demo.run = run
sys.exit(cli.main(["demo"]))
"""


def test_ctrl_c_does_not_wait_for_the_compiler():
    command, env = [sys.executable, "-c", INTERRUPTED_WHILE_COMPILING], {**os.environ, "PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (130, "begun\n"), done.stderr


def test_a_command_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "COMMAND" in capsys.readouterr().err
