"""Passes on to the command each signal that only `gemsattn run` got. It is run as a script, with the command's id.

Ctrl-C and most schedulers signal the whole process group, and a second signal would interrupt the command's cleanup.
Nothing in a signal tells how it was addressed, but this process is in the group: what it got too, the command has got.
It starts with those signals blocked, and reads from standard input the number of each that its parent gets.
"""

import contextlib
import os
import signal
import sys

_GROUP_SECONDS = 0.2  # a scheduler may signal a job's processes one by one


def relay(command: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        while received := os.read(0, 1):
            if signal.sigtimedwait(received, _GROUP_SECONDS) is None or os.getpgid(command) != os.getpgrp():
                os.kill(command, received[0])
        os.kill(command, signal.SIGKILL)  # the parent was killed, which was meant for the command


if __name__ == "__main__":
    relay(int(sys.argv[1]))
