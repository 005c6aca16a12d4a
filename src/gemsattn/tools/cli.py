"""`gemsattn demo`, `info`, `run`, `compile`, `bench` and `tune`."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence

from .. import __version__
from ..ops.devices import NO_TRITON, has_triton
from ..runtime.compile import THREAD_NAME
from ..runtime.tables.errors import TableError
from . import compile as compile_command
from . import demo, info
from .bench import command as bench
from .environment import UsageError
from .run import command as run
from .tune import command as tune

INTERRUPTED = 130  # as a shell reports Ctrl-C


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gemsattn", description="Triton attention kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"gemsattn {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    modules = {"demo": demo, "info": info, "run": run, "compile": compile_command, "bench": bench, "tune": tune}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


def _abandon_threads() -> None:
    """Ends the process if a kernel is still compiling. No compiler can be interrupted, and Python would wait for it."""
    if any(thread.name == THREAD_NAME for thread in threading.enumerate()):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(INTERRUPTED)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if not has_triton():
            raise UsageError(NO_TRITON.message)
        return int(arguments.run(arguments))
    except (UsageError, TableError, OSError) as error:  # the last from a full disk under the output, for example
        print(f"gemsattn: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        _abandon_threads()
        return INTERRUPTED
