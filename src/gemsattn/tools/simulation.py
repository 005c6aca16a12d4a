"""`--as-arch`: a Hopper GPU stands in for one that multiplies with `mma.sync`. `runtime.device` describes it so."""

import argparse
import contextlib
import os
from collections.abc import Iterator

import torch

from ..ops import prepared
from ..runtime.device import AS_ARCH, SIMULATED, describe, simulated_arch
from .compile import architecture
from .environment import UsageError, devices_at_hand


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--as-arch",
        type=architecture,
        choices=SIMULATED,
        help="simulate this GPU on a Hopper one: its instructions, shared memory and table, and no cuDNN",
    )


def restrict_pytorch() -> None:
    """Leaves PyTorch only the backends that it picks on the simulated GPU, if there is one. Each process must ask."""
    if simulated_arch():
        torch.backends.cuda.enable_cudnn_sdp(False)


def _forget_devices() -> None:
    describe.cache_clear()
    prepared.forget()


@contextlib.contextmanager
def simulating(arch: str | None) -> Iterator[None]:
    """Has this process, and the workers that it starts, take the GPU for one of this architecture."""
    if arch is None:
        yield
        return
    if (real := describe(devices_at_hand()[0])) is None or real.capability != 90:
        raise UsageError(f"--as-arch {arch} needs a Hopper GPU, such as an H100, and TRITON_INTERPRET unset")
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    os.environ[AS_ARCH] = arch
    try:
        _forget_devices()
        restrict_pytorch()
        yield
    finally:
        del os.environ[AS_ARCH]
        _forget_devices()
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
