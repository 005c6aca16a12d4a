"""`gemsattn demo`, `info`, `run`, `compile`, `bench` and `tune`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..runtime.rules import TableError
from . import compile as compile_command
from . import demo, info, run
from .bench import command as bench
from .environment import UsageError
from .tune import command as tune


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


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (UsageError, TableError) as error:
        print(f"gemsattn: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
