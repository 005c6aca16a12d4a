"""`gemsattn demo`, `info` and `bench`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import demo, info
from .bench import command as bench
from .environment import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gemsattn", description="Triton attention kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"gemsattn {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in (("demo", demo), ("info", info), ("bench", bench)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if module is bench:
            bench.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        print(f"gemsattn: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
