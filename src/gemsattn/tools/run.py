"""Run a Python script, unchanged, under enable(), and print the stats when it exits."""

import argparse
import atexit
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from pathlib import Path

from ..core.params import FwdRefs
from ..ops.plan import watchers
from ..patch.counters import stats
from ..patch.switch import enable
from ..runtime.tables.key import ConfigKey
from .environment import UsageError, check_writable
from .tune import workload
from .tune.cases import Case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--record", type=Path, metavar="FILE", help="add the calls seen to FILE, for `gemsattn tune --workload`")
    add("--strict", action="store_true", help="raise where a call would fall back to PyTorch")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as with `python -m`")
    # One argument, or argparse would swallow a `--` that follows the script's name.
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="all after the script is the script's own")


def _summary() -> list[str]:
    counts = stats()
    lines = [f"attention calls: {counts.handled} handled, {counts.fallbacks} fallbacks"]
    lines += [f"fell back for {reason}: {calls}" for reason, calls in counts.reasons.items()]
    if counts.kernels:
        lines.append("kernels: " + ", ".join(f"{name} x {runs}" for name, runs in counts.kernels.items()))
    elif not counts.fallbacks:
        lines.append("processes that the script starts are not enabled; see docs/tuning.md for torchrun")
    return lines


def _recorded_in(path: Path) -> list[Case]:
    """Returns the calls of earlier runs. Any file but a workload is refused."""
    if not path.exists() or not path.stat().st_size:
        return []
    try:
        return workload.load(path)
    except UsageError as error:
        raise UsageError(f"--record would overwrite another file: {error}") from None


class _Recording:
    """Adds each new kind of call to a workload at once, since a job that is killed runs no exit handlers."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        earlier = _recorded_in(path)
        self._path = path.absolute()  # the script may change the folder
        self._recorder, self._earlier, self._process = workload.Recorder(earlier), len(earlier), os.getpid()

    def __call__(self, params: FwdRefs, config_key: ConfigKey) -> None:
        known = len(self._recorder)
        self._recorder(params, config_key)
        if len(self._recorder) > known and os.getpid() == self._process:
            self.save()

    def save(self) -> str:
        """Saves the workload if it has grown, and returns a line that says what happened."""
        if len(self._recorder) == self._earlier:
            return f"no {'new kind of ' * bool(self._earlier)}call was recorded, so {self._path} was left alone"
        try:
            self._recorder.save(self._path)
        except OSError as error:
            return f"cannot write {self._path}: {error.strerror}"
        kept = f", of which {self._earlier} were there before" * bool(self._earlier)
        return f"kinds of call saved in {self._path}: {len(self._recorder)}{kept}"


def _finish(process: int, recording: _Recording | None) -> None:
    if os.getpid() == process:  # not in a child that the script has forked
        lines = _summary() + ([recording.save()] if recording else [])
        print(*(f"gemsattn: {line}" for line in lines), sep="\n", file=sys.stderr)


def _first_folder(target: str, is_module: bool) -> str:
    """Returns the folder that Python would put at the head of `sys.path`."""
    if is_module:
        return str(Path.cwd())
    if not Path(target).exists():
        raise UsageError(f"cannot run {target}: there is no such file")
    return str(Path(target).resolve().parent)


def _run_as_main(target: str, is_module: bool) -> None:
    """Runs the script or module as `__main__`, and leaves it there.

    `runpy`'s public functions put our own `__main__` back, in which threads and exit handlers cannot pickle.
    """
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    as_python_does = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        as_python_does(target)
    elif pkgutil.get_importer(path := str(Path(target).absolute())):  # a folder or an archive
        sys.path[0] = path
        as_python_does("__main__", alter_argv=False)
    else:
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise UsageError("run needs a script, as in `gemsattn run train.py --epochs 3`")
    target, is_module = command[0], arguments.is_module
    sys.argv, sys.path[0] = command, _first_folder(target, is_module)
    if is_module and (target.startswith(".") or importlib.util.find_spec(target.partition(".")[0]) is None):
        raise UsageError(f"cannot run {target}: there is no such module")
    recording = arguments.record and _Recording(arguments.record)
    enable(strict=arguments.strict)
    if recording:
        watchers.append(recording)
    # At exit, the script's threads have ended, and its traceback has been printed.
    atexit.register(_finish, os.getpid(), recording)
    _run_as_main(target, is_module)
    return 0
