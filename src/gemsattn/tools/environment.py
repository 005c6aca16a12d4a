"""The machine that a command runs on."""

import os
import platform
import sys

import torch

from .. import __version__
from ..runtime.device import interpreting


class UsageError(Exception):
    """Ends a command with its message and exit status 2."""


def gpu_or_interpreter() -> torch.device:
    """The GPU if there is one. Otherwise the CPU, with Triton's interpreter switched on."""
    if not torch.cuda.is_available() and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    if interpreting():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError("there is no GPU, and Triton is already imported; set TRITON_INTERPRET=1")
    return torch.device("cuda", torch.cuda.current_device())


def versions() -> dict[str, str]:
    import triton

    found = {"gemsattn": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    found["triton"] = triton.__version__
    if torch.cuda.is_available():
        found["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
        found["cudnn"] = str(torch.backends.cudnn.version())
    return found
