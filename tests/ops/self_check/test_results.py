"""The self-check of the Gluon kernels, with real processes."""

import dataclasses
import multiprocessing
import os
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
from gemsattn.ops.self_check import results
from gemsattn.ops.self_check.results import CheckResult, Step, Subject
from gemsattn.runtime import triton_compat
from gemsattn.runtime.device import INTERPRETER, describe, simulated
from gemsattn.tools.compile import absent_gpu
from gemsattn.tools.simulation import simulating
from tests.helpers import DEVICE, ON_HOPPER, ROOT, run_python
from tests.ops.self_check.stand_in import UNKNOWN_TRITON, StandInCheck


def gpu(arch):
    """It has the name that the stand-in for the check finds."""
    return dataclasses.replace(absent_gpu(arch), name=INTERPRETER.name, cuda_index=0)


SM90 = gpu("sm90")
HOPPER = Subject.of("hopper", SM90)


def start_afresh():
    """As a new process would."""
    for function in (load_backend, results.passes_self_check, results._cached_result):
        function.cache_clear()


def backend_in_a_new_process(backend="hopper", device=SM90):
    start_afresh()
    return load_backend(backend, device)


def refusal(backend="hopper", device=SM90):
    with pytest.warns(UserWarning, match=f"gemsattn goes on without its {backend.title()} kernels") as caught:
        assert backend_in_a_new_process(backend, device) is None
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


class Checks:
    def __init__(self, folder, monkeypatch):
        self.cache, self._log, self._monkeypatch = folder / "cache", folder / "pids", monkeypatch
        self._log.touch()

    def will(self, behaviour):
        self._monkeypatch.setattr(results, "_HANDLER", StandInCheck(behaviour, self._log))

    def will_pass_without_trying(self, seconds=0):
        """Spares the tests of the cache a worker, which would import PyTorch."""

        def run_check(*_):
            with self._log.open("a") as file:
                print(os.getpid(), file=file)
            time.sleep(seconds)
            return CheckResult(None)

        self._monkeypatch.setattr(results, "run_check", run_check)

    def pids(self):
        return self._log.read_text().split()

    def results(self):
        return list(self.cache.glob("*.json"))

    def have_ended(self):
        return not any(map(is_running, self.pids()))


@pytest.fixture
def checks(tmp_path, monkeypatch):
    checks = Checks(tmp_path, monkeypatch)
    monkeypatch.setenv("GEMSATTN_CACHE_DIR", str(checks.cache))
    monkeypatch.setattr(triton, "__version__", UNKNOWN_TRITON)
    yield checks
    start_afresh()


def test_no_check_on_the_triton_that_the_kernels_have_run_on_or_on_other_gpus(checks, monkeypatch, capsys):
    checks.will_pass_without_trying()
    assert load_backend("hopper", gpu("sm80")) is None
    assert load_backend("ampere", SM90) is None
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(triton_compat, "ptxas_version", lambda _: "12.8")
    assert backend_in_a_new_process().__name__ == "gemsattn.backends.hopper.launch"
    assert (checks.pids(), checks.cache.exists(), capsys.readouterr().err) == ([], False, "")


def test_a_trusted_triton_with_another_ptxas_is_tried(checks, monkeypatch, capsys):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(triton_compat, "ptxas_version", lambda _: "99.1")
    checks.will_pass_without_trying()
    assert backend_in_a_new_process() is not None
    assert "on Triton 3.6.0 with ptxas 99.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("backend", "device", "version", "is_checked"),
    [
        ("hopper", SM90, "3.6.0", False),
        ("hopper", SM90, "3.7.0", True),
        ("ampere", simulated(SM90, "sm86"), "3.7.0", True),
        ("ampere", gpu("sm86"), "3.6.0", True),
        ("ampere", gpu("sm100"), "3.6.0", True),
        ("ampere", gpu("sm120"), "3.6.0", True),
        ("ampere", simulated(SM90, "sm120"), "3.6.0", False),
    ],
)
def test_trust_goes_by_the_backend_the_compilers_and_their_target(
    checks, monkeypatch, backend, device, version, is_checked
):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(triton_compat, "ptxas_version", lambda capability: "12.9" if capability >= 100 else "12.8")
    checks.will_pass_without_trying()
    assert backend_in_a_new_process(backend, device).__name__ == f"gemsattn.backends.{backend}.launch"
    assert len(checks.pids()) == is_checked


def test_a_simulation_has_a_result_of_its_own(checks):
    checks.will_pass_without_trying()
    assert load_backend("hopper", SM90)
    for device in (gpu("sm86"), simulated(SM90, "sm86"), simulated(SM90, "sm80")):
        assert load_backend("ampere", device)
    assert sorted(file.name.partition("-")[0] for file in checks.results()) == ["ampere"] * 3 + ["hopper"]


def test_a_failure_of_the_ampere_kernels_names_them(checks, capsys):
    checks.will("no import")
    message = refusal("ampere", gpu("sm86"))
    (file,) = checks.cache.glob("ampere-self-check-*.json")
    assert "importing the Ampere kernels: ModuleNotFoundError" in message
    assert message.endswith(f"Delete {file} to try again.")
    assert "one-time check of its Ampere kernels" in capsys.readouterr().err
    assert load_backend("ampere", gpu("sm86")) is None  # a second warning would be an error
    assert load_backend("portable", gpu("sm86")) is not None


def test_a_pass_is_announced_and_remembered(checks, monkeypatch, capsys):
    monkeypatch.setenv("GEMSATTN_VENDOR", "amd")
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    checks.will("agree")
    assert backend_in_a_new_process().__name__ == "gemsattn.backends.hopper.launch"
    (notice,) = capsys.readouterr().err.splitlines()
    assert f"one-time check of its Hopper kernels on Triton {UNKNOWN_TRITON}" in notice
    assert backend_in_a_new_process() is not None
    assert (len(checks.pids()), capsys.readouterr().err) == (1, "")


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("disagree", "the Hopper forward of a call with a bias and dropout: out differs from the portable kernels'"),
        ("crash", "the Hopper forward of a call with a bias and dropout: the process ended with signal 11"),
        ("no import", "importing the Hopper kernels: ModuleNotFoundError"),
        ("no compile", "CompilationError: TMA was renamed"),
    ],
)
def test_a_failure_is_remembered_until_its_file_is_deleted(checks, behaviour, cause):
    checks.will(behaviour)
    message = refusal()
    (file,) = checks.results()
    assert cause in message
    assert soon(checks.have_ended)
    assert message.endswith(f"Delete {file} to try again.")
    checks.will_pass_without_trying()
    assert refusal() == message
    file.unlink()
    assert backend_in_a_new_process() is not None


def test_a_hang_is_a_failure_and_leaves_no_process(checks, monkeypatch):
    def impatient_once_it_hangs(workers, seconds, finished=results.finished):
        (worker,) = workers
        if worker.step and worker.step.name.startswith("the Hopper forward"):
            assert soon(lambda: len(checks.pids()) == 2)
            monkeypatch.setattr(results, "STEP_SECONDS", 1)
            worker._deadline = 0
        return finished(workers, seconds)

    monkeypatch.setattr(results, "finished", impatient_once_it_hangs)
    checks.will("hang")
    assert "the Hopper forward of a call with a bias and dropout: not finished after 1 s" in refusal()
    assert len(checks.results()) == 1
    assert soon(checks.have_ended)


def test_ctrl_c_leaves_no_process_and_no_result(checks, monkeypatch):
    def interrupted(*_):
        assert soon(lambda: len(checks.pids()) == 2, 120)
        raise KeyboardInterrupt

    monkeypatch.setattr(results, "finished", interrupted)
    checks.will("hang")
    with pytest.raises(KeyboardInterrupt):
        backend_in_a_new_process()
    assert soon(checks.have_ended)
    assert checks.results() == []


def forked(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of the test runner's threads
        child.start()
    return child


@pytest.mark.no_gpu  # CUDA does not survive a fork
def test_a_check_ends_with_a_parent_that_is_killed(checks):
    checks.will("hang")
    parent = forked(backend_in_a_new_process)
    hangs = soon(lambda: len(checks.pids()) == 2, 120)
    parent.kill()
    parent.join()
    assert hangs
    assert soon(checks.have_ended)


@pytest.mark.no_gpu
def test_processes_that_start_together_share_one_check(checks):
    checks.will_pass_without_trying(seconds=2)
    ranks = [forked(lambda: sys.exit(backend_in_a_new_process() is None)) for _ in range(3)]
    for rank in ranks:
        rank.join()
    assert ([rank.exitcode for rank in ranks], len(checks.pids())) == ([0, 0, 0], 1)


def test_a_lock_that_is_never_released_is_not_awaited_for_ever(checks, monkeypatch):
    monkeypatch.setattr(results, "LOCK_SECONDS", 0.5)
    checks.will_pass_without_trying()
    with filelock.FileLock(checks.cache / f"hopper-self-check-{results.fingerprint(HOPPER)}.lock"):
        assert backend_in_a_new_process() is not None


@pytest.mark.parametrize(
    ("behaviour", "cause"), [("out of memory", "OutOfMemoryError: CUDA out of memory.)"), ("killed", "signal 9")]
)
def test_a_failure_that_says_nothing_about_the_kernels_is_not_remembered(checks, behaviour, cause):
    checks.will(behaviour)
    message = refusal()
    assert cause in message
    assert message.endswith("The next process will try again.")
    assert checks.results() == []


@pytest.mark.parametrize("status", [None, -11, 1])
def test_only_the_steps_of_the_gluon_kernels_count_against_them(status):
    result = results._blame(Step("the portable forward", tests_gluon=False), status, "")
    assert result.failure.startswith("the portable forward")
    assert not result.conclusive


def test_an_exit_without_a_result_is_no_pass():
    result = results._blame(Step("a step", tests_gluon=True), 0, "first\nlast\n")
    assert result == CheckResult("a step: the process ended with exit status 0: last")


def test_a_check_of_something_else_says_nothing(checks):
    checks.will("agree")
    result = results.run_check(HOPPER, 0, results.fingerprint(HOPPER._replace(gpu_name="another GPU")))
    assert "found another GPU, or other versions" in result.failure
    assert not result.conclusive


def test_one_warning_serves_all_gpus_of_a_model(checks, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(checks.cache / "no-python"))
    assert "could not be checked" in refusal()
    assert load_backend("hopper", dataclasses.replace(SM90)) is None  # a warning would be an error


@pytest.mark.parametrize("content", [b"", b"\xff\xfe{", b"null", b"[]", b"{}", b'{"failure": false}'])
def test_a_corrupt_result_is_replaced(checks, content):
    checks.will_pass_without_trying()
    backend_in_a_new_process()
    checks.results()[0].write_bytes(content)
    assert all(backend_in_a_new_process() for _ in range(2))
    assert len(checks.pids()) == 2


def test_a_cache_that_cannot_be_written_does_no_harm(checks):
    checks.cache.write_text("a file, not a folder")
    checks.will_pass_without_trying()
    assert backend_in_a_new_process() is not None


def test_the_fingerprint_follows_backends_versions_gpus_and_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_PACKAGE", shutil.copytree(ROOT / "src/gemsattn", tmp_path / "gemsattn"))
    seen = [*map(results.fingerprint, (HOPPER, HOPPER._replace(gpu_name="H200"), HOPPER._replace(backend="ampere")))]
    assert results.fingerprint(HOPPER) == seen[0]
    for module in (triton, torch):
        monkeypatch.setattr(module, "__version__", "99.0.0")
        seen.append(results.fingerprint(HOPPER))
    for name in ("backends/hopper/forward.py", "backends/common/softmax.py", "ops/plan.py"):
        (tmp_path / "gemsattn" / name).write_text("changed")
        seen.append(results.fingerprint(HOPPER))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("current", "reserved", "chosen"), [(0, [9, 0, 0, 0], 1), (2, [0, 0, 0, 0], 2), (1, [0, 0, 0, 9], 3)]
)
def test_the_check_gets_a_gpu_of_the_model_that_this_process_uses(monkeypatch, current, reserved, chosen):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "get_device_name", ["A100", "H100", "H100", "H100"].__getitem__)
        patch.setattr(torch.cuda, "memory_reserved", reserved.__getitem__)
        patch.setattr(torch.cuda, "current_device", lambda: current)
        assert results.gpu_index("H100") == chosen
        assert results.gpu_index(simulated(dataclasses.replace(SM90, name="H100"), "sm86").name) == chosen


@pytest.mark.no_gpu
def test_the_check_runs_the_package_that_started_it(tmp_path):
    copy = shutil.copytree(ROOT / "src/gemsattn", tmp_path / "vendored/gemsattn")
    (copy / "ops/self_check/steps.py").write_text("raise SystemExit('this is the copy')")
    code = "import sys; sys.path.insert(0, 'vendored'); from gemsattn.ops.self_check import results;"
    code += f"del sys.path[0]; print(results.run_check(results.{HOPPER!r}, 0, ''))"
    assert "exit status 1: this is the copy" in run_python("-c", code, cwd=tmp_path)


@pytest.mark.no_gpu
def test_a_daemonic_program_without_a_main_guard_is_not_run_again(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import multiprocessing\n"
        "from gemsattn.ops.self_check.results import Subject, run_check\n"
        "print('started', file=open('starts', 'a'), flush=True)\n"
        "multiprocessing.current_process().daemon = True\n"
        f"print(run_check({HOPPER!r}, 0, '').failure)\n"
    )
    assert run_python(program, cwd=tmp_path).startswith("opening the GPU: ")
    assert (tmp_path / "starts").read_text() == "started\n"


@pytest.mark.no_gpu
def test_the_real_check_says_nothing_without_a_gpu():
    result = results.run_check(HOPPER, 0, "")
    assert result.failure.startswith("opening the GPU: ")
    assert not result.conclusive


def real_check(backend):
    subject = Subject.of(backend, describe(DEVICE))
    return results.run_check(subject, results.gpu_index(subject.gpu_name), results.fingerprint(subject))


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
def test_the_hopper_kernels_pass_the_real_check():
    assert real_check("hopper") == CheckResult(None)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
def test_the_ampere_kernels_pass_the_real_check_in_a_simulation():
    with simulating("sm86"):
        assert real_check("ampere") == CheckResult(None)
