"""The machine that a command runs on."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import __version__, runtime
from ..runtime.device import accelerators, interpreting


class UsageError(Exception):
    """Ends a command with its message and exit status 2."""


def check_writable(path: Path) -> None:
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: it must be a file in a folder that exists")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is not writable")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Ends the command with the file's name if writing fails. The error of a full disk names none."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def devices_at_hand() -> list[torch.device]:
    """Returns the accelerators, or the CPU if there is none or under Triton's interpreter."""
    return ([] if interpreting() else accelerators()) or [torch.device("cpu")]


def gpu_or_interpreter() -> torch.device:
    """Returns the GPU if there is one. Otherwise switches Triton's interpreter on, and returns the CPU."""
    if not torch.cuda.is_available() and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    if interpreting():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError("there is no GPU, and Triton is already imported; set TRITON_INTERPRET=1")
    return torch.device("cuda", torch.cuda.current_device())


def versions() -> dict[str, str]:
    found = {"gemsattn": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    found["triton"] = runtime.triton_compat.version()
    if torch.cuda.is_available():
        found["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
        found["cudnn"] = str(torch.backends.cudnn.version())
    return found
