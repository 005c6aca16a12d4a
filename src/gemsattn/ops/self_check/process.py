"""The trial's own process, which a crash or a hang cannot outlive, and the notes by which it reports."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ...runtime.failures import last_line
from ...runtime.files import write_whole

STEP_SECONDS = 120.0  # a step compiles and runs one pass, which takes some seconds
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # the first is the OOM killer's
_NOT_INHERITED = ("GEMSATTN_VENDOR", "TRITON_INTERPRET", "PYTHONWARNINGS")


class Verdict(NamedTuple):
    failure: str | None
    conclusive: bool = True  # otherwise it says nothing about the Hopper kernels


class Note(NamedTuple):
    """The step that has begun. A crash or a hang is put down to the last one."""

    step: str
    tries_hopper: bool = False
    error: str | None = None
    is_last: bool = False

    def write(self, path: Path) -> None:
        write_whole(path, json.dumps(self).encode())


def _read_note(path: Path) -> Note:
    return Note(*json.loads(path.read_bytes()))


def command() -> list[str]:
    return [sys.executable, "-m", __package__]


def _environment() -> dict[str, str]:
    """It finds the packages that this process found, installed or not."""
    home = str(Path(__file__).parents[3])
    folders = [str(Path(folder).absolute()) for folder in sys.path]
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return {**inherited, "PYTHONPATH": os.pathsep.join(folders if home in folders else [home, *folders])}


def _wait(process: "subprocess.Popen[bytes]", notes: Path) -> int | None:
    """The exit status; `None` if a step takes too long."""
    note, deadline = _read_note(notes), time.monotonic() + STEP_SECONDS
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(0.2)
        if (latest := _read_note(notes)) != note:
            note, deadline = latest, time.monotonic() + STEP_SECONDS
        elif time.monotonic() > deadline:
            return None


def _judge(note: Note, status: int | None, output: str) -> Verdict:
    if note.is_last:
        return Verdict(None) if note.error is None else Verdict(f"{note.step}: {note.error}", note.tries_hopper)
    if status is None:
        return Verdict(f"{note.step}: not finished after {STEP_SECONDS:g} s", note.tries_hopper)
    ending = f"signal {-status}" if status < 0 else f"exit status {status}"
    failure = ": ".join(filter(None, [note.step, f"the process ended with {ending}", last_line(output)]))
    return Verdict(failure, note.tries_hopper and -status not in _FROM_OUTSIDE)


def _run_in(folder: Path, arguments: list[str]) -> Verdict:
    notes, output = folder / "note.json", folder / "output.txt"
    Note("starting Python").write(notes)
    with output.open("wb") as sink:
        process = subprocess.Popen(
            [*command(), str(notes), *arguments],
            cwd=folder,  # `-m` would import from the caller's first
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
        )
    try:
        status = _wait(process, notes)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold even a killed process
            process.communicate(timeout=10)
    return _judge(_read_note(notes), status, output.read_text(errors="replace"))


def run_check(gpu_index: int, fingerprint: str) -> Verdict:
    try:
        with tempfile.TemporaryDirectory(prefix="gemsattn-", ignore_cleanup_errors=True) as folder:
            return _run_in(Path(folder), [str(gpu_index), fingerprint])
    except OSError as error:
        return Verdict(f"starting Python: {error}", conclusive=False)


def end_with_parent() -> None:
    """In the trial. A parent that is killed cannot kill it, but its end of the pipe closes."""

    def watch() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    if os.getsid(0) == os.getpid():  # otherwise the group is not ours
        threading.Thread(target=watch, daemon=True).start()
