"""Run a Python script, unchanged, under enable(), and print the stats when it exits."""

import argparse
import atexit
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from ..ops.plan import watchers
from ..patch.counters import stats
from ..patch.switch import enable
from .environment import UsageError, check_writable
from .tune import workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--record", type=Path, metavar="FILE", help="save the calls seen, for `gemsattn tune --workload FILE`")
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
    return lines


def _finish(process: int, recorder: workload.Recorder, path: Path | None) -> None:
    if os.getpid() != process:  # a child that the script has forked
        return
    lines = _summary()
    if path is not None:
        try:
            lines.append(f"kinds of call saved in {path}: {recorder.save(path)}")
        except OSError as error:
            lines.append(f"cannot write {path}: {error.strerror}")
    print(*(f"gemsattn: {line}" for line in lines), sep="\n", file=sys.stderr)


def _checked_record(path: Path) -> Path:
    """Absolute, since the script may change the folder. Only a workload is overwritten."""
    check_writable(path)
    if path.exists() and path.stat().st_size:
        try:
            workload.load(path)
        except UsageError as error:
            raise UsageError(f"--record would overwrite another file: {error}") from None
    return path.absolute()


def _first_folder(target: str, is_module: bool) -> str:
    """What Python would put at the head of `sys.path`."""
    if is_module:
        return str(Path.cwd())
    if not Path(target).exists():
        raise UsageError(f"cannot run {target}: there is no such file")
    return str(Path(target).resolve().parent)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise UsageError("run needs a script, as in `gemsattn run train.py --epochs 3`")
    target, is_module = command[0], arguments.is_module
    sys.argv, sys.path[0] = command, _first_folder(target, is_module)
    if is_module and (target.startswith(".") or importlib.util.find_spec(target.partition(".")[0]) is None):
        raise UsageError(f"cannot run {target}: there is no such module")
    recorder, path = workload.Recorder(), arguments.record and _checked_record(arguments.record)
    enable(strict=arguments.strict)
    if path is not None:
        watchers.append(recorder)
    # At exit, the script's threads have ended, and its traceback has been printed.
    atexit.register(_finish, os.getpid(), recorder, path)
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
    return 0
