"""Run a script or any command, unchanged, with enable() in all its Python processes, and print their stats."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

from ...integrations.stand_ins import STAND_INS
from ...patch.counters import Stats
from ...runtime import tables
from ..environment import UsageError, check_writable
from ..tune import workload
from . import child, counts, settings

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz")
_NO_TORCH = "no process imported torch, apart from any that gemsattn cannot reach; see docs/tuning.md"
_NO_CALL = "torch ran, but no attention call reached gemsattn; see docs/tuning.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--record", type=Path, metavar="FILE", help="add the calls seen to FILE, for `gemsattn tune --workload`")
    add("--strict", action="store_true", help="raise where a call would fall back to PyTorch")
    stand_in = f"make these packages import as gemsattn: any of {', '.join(STAND_INS)}"
    add("--stand-in", action="append", default=[], metavar="NAME[,NAME]", help=stand_in)
    add("-m", dest="is_module", action="store_true", help="COMMAND is a module's name, as with `python -m`")
    # One argument, or argparse would swallow a `--` that follows the script's name.
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND [ARGS]", help="a Python script, or any other program")


def _looks_like_python(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!"):
        return path.suffix != ".sh" and b"python" in first_line
    return path.suffix != ".sh" and not first_line.startswith(b"\x7fELF")


def _launcher(target: str, is_module: bool) -> list[str]:
    """Returns the words that start the target: Python's for a script or a module, and its own for a program."""
    if is_module:
        package = target.partition(".")[0]
        if not package or not (PathFinder.find_spec(package, [str(Path.cwd())]) or importlib.util.find_spec(package)):
            raise UsageError(f"cannot run {target}: there is no such module")
        return [sys.executable, "-m", target]
    path = Path(target)
    if (path.suffix in _PYTHON_SUFFIXES and path.is_file()) or (path / "__main__.py").is_file():
        return [sys.executable, target]
    # A script here comes before a command of its name, such as `test`. An executable's path keeps the Python it names.
    is_executable_path = os.sep in target and shutil.which(target) is not None
    if path.is_file() and not is_executable_path and _looks_like_python(path):
        return [sys.executable, target]
    if shutil.which(target):
        return [target]
    if not path.is_file():
        raise UsageError(f"cannot run {target}: there is no such file or command")
    if not os.access(path, os.X_OK):
        raise UsageError(f"cannot run {target}: it is not executable; name its interpreter, as in `bash {target}`")
    return [str(path.absolute())]


def _stand_ins(options: list[str]) -> list[str]:
    names = [name.strip() for option in options for name in option.split(",")]
    for name in names:
        if name not in STAND_INS:
            raise UsageError(f"there is no stand-in for {name!r}; --stand-in takes {', '.join(STAND_INS)}")
    return names


def _kinds_in(path: Path) -> int:
    return 0 if workload.is_blank(path) else len(workload.load(path))


def _kinds_before(path: Path) -> int:
    """Counts the calls of earlier runs. Any file but a workload is refused."""
    check_writable(path)
    try:
        return _kinds_in(path)
    except UsageError as error:
        raise UsageError(f"--record would overwrite another file: {error}") from None


def _recording_summary(path: Path, earlier: int) -> str:
    try:
        kinds = _kinds_in(path)
    except UsageError as error:  # the command's exit status still stands
        return str(error)
    if kinds == earlier:
        return f"no {'new kind of ' * bool(earlier)}call was recorded, so {path} was left alone"
    return f"kinds of call saved in {path}: {kinds}" + f", of which {earlier} were there before" * bool(earlier)


def _summary(total: Stats | None) -> list[str]:
    if total is None:
        return [_NO_TORCH]
    lines = [f"attention calls: {total.handled} handled, {total.fallbacks} fallbacks"]
    lines += [f"fell back for {reason}: {calls}" for reason, calls in total.reasons.items()]
    if total.kernels:
        lines.append("kernels: " + ", ".join(f"{name} x {runs}" for name, runs in total.kernels.items()))
    elif not total.fallbacks and not total.handled:
        lines.append(_NO_CALL)
    return lines


def run(arguments: argparse.Namespace) -> int:
    words = arguments.command[arguments.command[:1] == ["--"] :]
    if not words:
        raise UsageError("run needs a script or a command, as in `gemsattn run train.py --epochs 3`")
    command = [*_launcher(words[0], arguments.is_module), *words[1:]]
    stand_ins = _stand_ins(arguments.stand_in)
    earlier = {arguments.record.absolute(): _kinds_before(arguments.record)} if arguments.record else {}
    tables.refresh()  # a broken table is named once, before anything starts
    with tempfile.TemporaryDirectory(prefix="gemsattn-run-", ignore_cleanup_errors=True) as folder:
        # Under another `gemsattn run` its options hold too, and it prints the stats, unless it is on another node.
        outer = settings.inherited() or settings.Settings(folder)
        ours = settings.Settings(
            outer.folder if Path(outer.folder).is_dir() else folder,
            outer.strict or arguments.strict,
            (*outer.workloads, *map(str, earlier)),
            (*outer.stand_ins, *stand_ins),
        )
        status = child.run(command, ours.environment())
        lines = _summary(counts.total_in(Path(folder))) if ours.folder == folder else []
    lines += [_recording_summary(path, kinds) for path, kinds in earlier.items()]
    with contextlib.suppress(OSError):  # a closed terminal or pipe must not change the exit status
        os.write(2, os.fsencode("".join(f"gemsattn: {line}\n" for line in lines)))
    return child.end_like(status)
