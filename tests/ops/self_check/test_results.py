"""The first-use check of the Hopper kernels, with real processes."""

import dataclasses
import multiprocessing
import shutil
import sys
import time
import warnings
from pathlib import Path

import filelock
import pytest
import torch
import triton

from gemsattn.ops.backends import load_backend
from gemsattn.ops.self_check import process, results
from gemsattn.ops.self_check.process import Note, Verdict
from gemsattn.runtime import triton_compat
from gemsattn.runtime.device import INTERPRETER
from tests.helpers import DEVICE, ON_HOPPER, ROOT, run_python
from tests.ops.self_check.stand_in import UNKNOWN_TRITON

SM90 = dataclasses.replace(INTERPRETER, arch="sm90", cuda_index=0)


def start_afresh():
    """As a new process would."""
    for function in (load_backend, results.hopper_passes, results._verdict):
        function.cache_clear()


def family_in_a_new_process():
    start_afresh()
    return load_backend("hopper", SM90)


def refusal():
    with pytest.warns(UserWarning, match="gemsattn goes on without its Hopper kernels") as caught:
        assert family_in_a_new_process() is None
    (warning,) = caught
    return str(warning.message)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def soon(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


class Trials:
    def __init__(self, folder, monkeypatch):
        self.cache, self._log, self._monkeypatch = folder / "cache", folder / "pids", monkeypatch
        self._log.touch()

    def will(self, behaviour):
        script = ROOT / "tests/ops/self_check/stand_in.py"
        self._monkeypatch.setattr(process, "command", lambda: [sys.executable, str(script), behaviour, str(self._log)])

    def will_pass_without_trying(self, seconds=0):
        """Spares the tests of the cache the import of PyTorch. The note is polled, so it must appear whole."""
        code = "import os, sys, time; from pathlib import Path;"
        code += f"print(os.getpid(), file=open(sys.argv[1], 'a')); time.sleep({seconds});"
        code += "Path('next').write_text('[\"\", false, null, true]'); os.replace('next', sys.argv[2])"
        self._monkeypatch.setattr(process, "command", lambda: [sys.executable, "-c", code, str(self._log)])

    def pids(self):
        return self._log.read_text().split()

    def results(self):
        return list(self.cache.glob("*.json"))

    def have_ended(self):
        return not any(map(is_running, self.pids()))


@pytest.fixture
def trials(tmp_path, monkeypatch):
    trials = Trials(tmp_path, monkeypatch)
    monkeypatch.setenv("GEMSATTN_CACHE_DIR", str(trials.cache))
    monkeypatch.setattr(triton, "__version__", UNKNOWN_TRITON)
    yield trials
    start_afresh()


def test_no_trial_on_the_triton_that_the_kernels_have_run_on_or_on_other_gpus(trials, monkeypatch, capsys):
    trials.will_pass_without_trying()
    assert load_backend("hopper", dataclasses.replace(SM90, arch="sm80")) is None
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(triton_compat, "hopper_ptxas_version", lambda: "12.8")
    assert family_in_a_new_process().__name__ == "gemsattn.backends.hopper.launch"
    assert (trials.pids(), trials.cache.exists(), capsys.readouterr().err) == ([], False, "")


def test_a_trusted_triton_with_another_ptxas_is_tried(trials, monkeypatch, capsys):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(triton_compat, "hopper_ptxas_version", lambda: "99.1")
    trials.will_pass_without_trying()
    assert family_in_a_new_process() is not None
    assert "on Triton 3.6.0 with ptxas 99.1" in capsys.readouterr().err


def test_a_pass_is_announced_and_remembered(trials, monkeypatch, capsys):
    monkeypatch.setenv("GEMSATTN_VENDOR", "amd")
    trials.will("agree")
    assert family_in_a_new_process().__name__ == "gemsattn.backends.hopper.launch"
    (notice,) = capsys.readouterr().err.splitlines()
    assert f"one-time check of its Hopper kernels on Triton {UNKNOWN_TRITON}" in notice
    assert family_in_a_new_process() is not None
    assert (len(trials.pids()), capsys.readouterr().err) == (1, "")


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("disagree", "the Hopper forward of a call with a bias and dropout: out differs from the portable kernels'"),
        ("crash", "the Hopper forward of a call with a bias and dropout: the process ended with signal 11"),
        ("no import", "importing the Hopper kernels: ModuleNotFoundError"),
        ("no compile", "CompilationError: TMA was renamed"),
    ],
)
def test_a_failure_is_remembered_until_its_file_is_deleted(trials, behaviour, cause):
    trials.will(behaviour)
    message = refusal()
    (file,) = trials.results()
    assert cause in message
    assert message.endswith(f"Delete {file} to try again.")
    trials.will_pass_without_trying()
    assert refusal() == message
    file.unlink()
    assert family_in_a_new_process() is not None


def test_a_hang_is_a_failure_and_leaves_no_process(trials, monkeypatch):
    def impatient_once_it_hangs(path, read=process._read_note):
        if (note := read(path)).step.startswith("the Hopper forward"):
            assert soon(lambda: len(trials.pids()) == 2)
            monkeypatch.setattr(process, "STEP_SECONDS", 1)
        return note

    monkeypatch.setattr(process, "_read_note", impatient_once_it_hangs)
    trials.will("hang")
    assert "the Hopper forward of a call with a bias and dropout: not finished after 1 s" in refusal()
    assert len(trials.results()) == 1
    assert soon(trials.have_ended)


def test_ctrl_c_leaves_no_process_and_no_verdict(trials, monkeypatch):
    def interrupted(*_):
        assert soon(lambda: len(trials.pids()) == 2, 120)
        raise KeyboardInterrupt

    monkeypatch.setattr(process, "_wait", interrupted)
    trials.will("hang")
    with pytest.raises(KeyboardInterrupt):
        family_in_a_new_process()
    assert soon(trials.have_ended)
    assert trials.results() == []


def forked(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of the test runner's threads
        child.start()
    return child


@pytest.mark.no_gpu  # CUDA does not survive a fork
def test_a_trial_ends_with_a_parent_that_is_killed(trials):
    trials.will("hang")
    parent = forked(family_in_a_new_process)
    hangs = soon(lambda: len(trials.pids()) == 2, 120)
    parent.kill()
    parent.join()
    assert hangs
    assert soon(trials.have_ended)


@pytest.mark.no_gpu
def test_processes_that_start_together_hold_one_trial(trials):
    trials.will_pass_without_trying(seconds=2)
    ranks = [forked(lambda: sys.exit(family_in_a_new_process() is None)) for _ in range(3)]
    for rank in ranks:
        rank.join()
    assert ([rank.exitcode for rank in ranks], len(trials.pids())) == ([0, 0, 0], 1)


def test_a_lock_that_is_never_released_is_not_awaited_for_ever(trials, monkeypatch):
    monkeypatch.setattr(results, "LOCK_SECONDS", 0.5)
    trials.will_pass_without_trying()
    with filelock.FileLock(trials.cache / f"hopper-trial-{results.fingerprint(SM90.name)}.lock"):
        assert family_in_a_new_process() is not None


@pytest.mark.parametrize(
    ("behaviour", "cause"), [("out of memory", "OutOfMemoryError: CUDA out of memory.)"), ("killed", "signal 9")]
)
def test_a_failure_that_says_nothing_about_the_kernels_is_not_remembered(trials, behaviour, cause):
    trials.will(behaviour)
    message = refusal()
    assert cause in message
    assert message.endswith("The next process will try again.")
    assert trials.results() == []


@pytest.mark.parametrize("status", [None, -11, 1])
def test_only_the_steps_of_the_hopper_kernels_count_against_them(status):
    verdict = process._judge(Note("the portable forward", tries_hopper=False), status, "")
    assert verdict.failure.startswith("the portable forward")
    assert not verdict.conclusive


def test_an_exit_without_a_last_note_is_no_pass():
    verdict = process._judge(Note("a step", tries_hopper=True), 0, "first\nlast\n")
    assert verdict == Verdict("a step: the process ended with exit status 0: last")


def test_a_trial_of_something_else_says_nothing(trials):
    trials.will("agree")
    verdict = process.run_check(0, results.fingerprint("another GPU"))
    assert "found another GPU, or other versions" in verdict.failure
    assert not verdict.conclusive


def test_one_warning_serves_all_gpus_of_a_model(trials, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(trials.cache / "no-python"))
    assert "could not be checked" in refusal()
    assert load_backend("hopper", dataclasses.replace(SM90)) is None  # a warning would be an error


@pytest.mark.parametrize("content", [b"", b"\xff\xfe{", b"null", b"[]", b"{}", b'{"failure": false}'])
def test_a_corrupt_verdict_is_replaced(trials, content):
    trials.will_pass_without_trying()
    family_in_a_new_process()
    trials.results()[0].write_bytes(content)
    assert all(family_in_a_new_process() for _ in range(2))
    assert len(trials.pids()) == 2


def test_a_cache_that_cannot_be_written_does_no_harm(trials):
    trials.cache.write_text("a file, not a folder")
    trials.will_pass_without_trying()
    assert family_in_a_new_process() is not None


def test_the_fingerprint_follows_versions_gpus_and_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_PACKAGE", shutil.copytree(ROOT / "src/gemsattn", tmp_path / "gemsattn"))
    seen = [results.fingerprint("H100"), results.fingerprint("H200")]
    assert results.fingerprint("H100") == seen[0]
    for module in (triton, torch):
        monkeypatch.setattr(module, "__version__", "99.0.0")
        seen.append(results.fingerprint("H100"))
    for name in ("backends/hopper/forward.py", "backends/common/softmax.py", "ops/plan.py"):
        (tmp_path / "gemsattn" / name).write_text("changed")
        seen.append(results.fingerprint("H100"))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("current", "reserved", "chosen"), [(0, [9, 0, 0, 0], 1), (2, [0, 0, 0, 0], 2), (1, [0, 0, 0, 9], 3)]
)
def test_the_trial_gets_a_gpu_of_the_model_that_this_process_uses(monkeypatch, current, reserved, chosen):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "get_device_name", ["A100", "H100", "H100", "H100"].__getitem__)
        patch.setattr(torch.cuda, "memory_reserved", reserved.__getitem__)
        patch.setattr(torch.cuda, "current_device", lambda: current)
        assert results.gpu_index("H100") == chosen


@pytest.mark.no_gpu
def test_the_trial_runs_the_package_that_started_it(tmp_path):
    copy = shutil.copytree(ROOT / "src/gemsattn", tmp_path / "vendored/gemsattn")
    (copy / "ops/trial/__main__.py").write_text("raise SystemExit('this is the copy')")
    code = "import sys; sys.path.insert(0, 'vendored'); from gemsattn.ops.trial.process import run_trial;"
    code += "del sys.path[0]; print(run_trial(0, ''))"
    assert "exit status 1: this is the copy" in run_python("-c", code, cwd=tmp_path)


@pytest.mark.no_gpu
def test_the_true_trial_says_nothing_without_a_gpu():
    verdict = process.run_check(0, "")
    assert verdict.failure.startswith("opening the GPU: ")
    assert not verdict.conclusive


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
def test_the_hopper_kernels_pass_the_true_trial():
    name = torch.cuda.get_device_name(DEVICE)
    assert process.run_check(results.gpu_index(name), results.fingerprint(name)) == Verdict(None)
