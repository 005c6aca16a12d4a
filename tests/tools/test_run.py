import os
import subprocess
import sys
from pathlib import Path

import pytest

from gemsattn.tools import run as run_command
from gemsattn.tools.cli import main
from gemsattn.tools.tune import workload
from tests.helpers import BACKENDS, DEVICE, ROOT

SCRIPT = f"""
import os, sys, threading, time, torch
import neighbour

def attend(dtype):
    q = torch.randn(1, 2, 20, 16, dtype=dtype, device="{DEVICE}")
    torch.nn.functional.scaled_dot_product_attention(q, q, q)

def late():
    time.sleep(0.5)
    attend(torch.float32)

if __name__ == "__main__":
    print(sys.argv[1:], os.path.basename(sys.argv[0]))
    os.chdir("/")
    attend(torch.float32)
    attend(torch.float64)
    threading.Thread(target=late).start()
    sys.exit(3)
"""


def run(folder, *arguments, script=SCRIPT):
    (folder / "job").mkdir()
    (folder / "job/train.py").write_text(script)
    (folder / "job/__main__.py").write_text(script)
    (folder / "job/neighbour.py").touch()
    command = [sys.executable, "-m", "gemsattn", "run", *arguments]
    cwd = folder / "job" if "-m" in arguments else folder
    return subprocess.run(
        command, cwd=cwd, env={**os.environ, "PYTHONPATH": str(ROOT / "src")}, capture_output=True, text=True
    )


def test_a_script_runs_as_under_python_and_its_calls_are_counted_and_recorded(tmp_path):
    done = run(tmp_path, "--record", "calls.json", "job/train.py", "--", "--record", "-h")
    assert (done.returncode, done.stdout) == (3, "['--', '--record', '-h'] train.py\n")
    assert done.stderr.splitlines() == [
        "gemsattn: attention calls: 2 handled, 1 fallbacks",
        "gemsattn: fell back for dtype float64: 1",
        f"gemsattn: kernels: {BACKENDS[0]} forward x 2",
        f"gemsattn: kinds of call saved in {tmp_path / 'calls.json'}: 1",
    ]
    (case,) = workload.load(tmp_path / "calls.json")
    assert (case.dtype, case.heads, case.queries, case.head_dim) == ("float32", 2, 20, 16)


def test_a_module_that_fails_under_strict_shows_its_error_and_then_the_stats(tmp_path):
    done = run(tmp_path, "--strict", "-m", "train", "x")
    assert (done.returncode, done.stdout) == (1, "['x'] train.py\n")
    assert done.stderr.index("NotImplementedError: gemsattn is strict") < done.stderr.index("1 handled, 0 fallbacks")


PICKLES_AT_EXIT = """
import atexit, os, pickle, neighbour

class Model: ...

os.chdir("/")
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Model()))).__name__, os.path.exists(__file__)))
"""


@pytest.mark.parametrize("target", ["job/train.py", "-m train", "job"])
def test_a_script_stays_main_to_the_end_and_an_empty_recording_replaces_none(tmp_path, target):
    (path := tmp_path / "calls.json").write_bytes(
        earlier := (ROOT / "tests/stored/workload-format-1.json").read_bytes()
    )
    done = run(tmp_path, "--record", path, *target.split(), script=PICKLES_AT_EXIT)
    assert (done.returncode, done.stdout) == (0, "Model True\n")
    assert "processes that the script starts are not enabled" in done.stderr
    assert f"no new kind of call was recorded, so {path} was left alone" in done.stderr
    assert path.read_bytes() == earlier


def test_a_second_recording_adds_to_the_first(tmp_path):
    (path := tmp_path / "calls.json").write_bytes((ROOT / "tests/stored/workload-format-1.json").read_bytes())
    earlier = workload.load(path)
    done = run(tmp_path, "--record", path, "job/train.py")
    assert f"kinds of call saved in {path}: 4, of which 3 were there before" in done.stderr
    *kept, new = workload.load(path)
    assert (kept, new.dtype, new.queries) == (earlier, "float32", 20)


def test_a_job_that_is_killed_leaves_its_recording(tmp_path):
    script = SCRIPT.replace("attend(torch.float64)", "os.kill(os.getpid(), 9)")
    assert run(tmp_path, "--record", "calls.json", "job/train.py", script=script).returncode == -9
    assert [case.queries for case in workload.load(tmp_path / "calls.json")] == [20]


def test_a_scripts_own_os_error_is_not_taken_for_ours(monkeypatch):
    monkeypatch.setattr(run_command, "run", lambda _arguments: Path("/dev/full").write_text("x"))
    with pytest.raises(OSError, match="No space left"):
        main(["run", "train.py"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "run needs a script"),
        ("gone.py", "cannot run gone.py: there is no such file"),
        ("-m gone.train", "cannot run gone.train: there is no such module"),
        ("--record gone/calls.json train.py", "cannot write gone/calls.json"),
        ("--record train.py train.py", "--record would overwrite another file"),
    ],
)
def test_bad_arguments_are_named_before_the_script_runs(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    (tmp_path / "train.py").write_text("raise AssertionError")
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "train.py").read_text() == "raise AssertionError"
