"""Runs a command so that signals reach it, and its end is seen, as if it had been started directly."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from ..environment import UsageError
from . import relay

_RELAYED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)


@contextlib.contextmanager
def _signals_in_pipe() -> Iterator[int]:
    """Yields a pipe that gets each signal's number, in place of the signal's usual effect."""
    reader, writer = os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        os.set_blocking(writer, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in _RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command must inherit
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reader


@contextlib.contextmanager
def _relaying(signals: int, command: int) -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
    try:
        process = subprocess.Popen([sys.executable, "-I", "-S", relay.__file__, str(command)], stdin=signals)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the command's exit status, or minus the signal that ended it."""
    with _signals_in_pipe() as signals:
        try:
            # MPI launchers and shells hand down descriptors.
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
        with _relaying(signals, process.pid):
            return process.wait()


def end_like(status: int) -> int:
    """Ends this process by the signal that ended the command, if one did. Otherwise it returns the exit status."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    return 128 - status  # a container's first process survives it
