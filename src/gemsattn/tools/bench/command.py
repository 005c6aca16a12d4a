"""Time gemsattn beside stock PyTorch, and beside FlexAttention, FA3, FA4, FlashInfer and FlashMLA where they apply."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ...runtime.device import describe
from .. import simulation
from ..environment import UsageError, gpu_or_interpreter, versions
from .calls import measure_call
from .cold import ColdRow, measure_cold
from .decoding import measure_decoding
from .decoding_rows import DecodingRow
from .deterministic import DeterministicRow, measure_deterministic
from .first_call import FirstCallRow, measure_first_call
from .flex import measure_block_mask, measure_flex, measure_flex_host
from .flex_rows import BlockMaskRow, FlexHostRow, FlexRow
from .forward_mode import JvpRow, measure_jvp
from .groups import kind_of
from .host import HostRow
from .implementations import OTHER_LIBRARIES
from .invariant import InvariantRow, measure_invariant
from .jobs import JobRow
from .layers import measure_jagged, measure_layer
from .packed import measure_packed
from .precompiling import precompile
from .publishing import STDOUT, Publisher, check_destinations
from .rows import CallRow, JaggedRow, LayerRow, PackedRow
from .selection import Row, select
from .serving import measure_serving
from .sweep import SweepRow, measure_sweep
from .timing import FLEX, ROUNDS, Result
from .wall_clock import WallClock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--rows",
        nargs="+",
        default=["*"],
        metavar="ROW",
        help="names, their first words (grid-128), or wildcards; `cold` starts and the `sweep` run only if named",
    )
    add("--list", action="store_true", help="print the names of the rows and stop")
    add("--seed", type=int, default=0, help="draw another sweep; tune on one of those, never on the default (0)")
    add(
        "--rivals",
        nargs="*",
        choices=OTHER_LIBRARIES,
        help="time only these, in the sweep too; none if the list is empty",
    )
    add("--jobs", type=int, metavar="N", help="processes that compile beforehand (by the rows and the spare cores)")
    add("--json", nargs="?", type=Path, const=STDOUT, metavar="FILE", help="write JSON to FILE, or standard output")
    add("--plot", nargs="?", type=Path, const=Path("bench.png"), metavar="FILE", help="draw the speed-ups (bench.png)")
    add("--smoke", action="store_true", help="tiny sizes and one round, with or without a GPU; the times mean nothing")
    simulation.add_argument(parser)


def _measure(
    row: Row, libraries: Sequence[str] | None, device: torch.device, rounds: int, wall_clock: WallClock
) -> list[Result]:
    if isinstance(row, JobRow | HostRow):
        return wall_clock.measure(row, rounds)
    if isinstance(row, ColdRow):
        return [measure_cold(row, device)]
    if isinstance(row, CallRow):
        return measure_call(row, OTHER_LIBRARIES if libraries is None else libraries, device, rounds)
    if isinstance(row, DecodingRow):
        return [measure_decoding(row, OTHER_LIBRARIES if libraries is None else libraries, device, rounds)]
    if isinstance(row, SweepRow):
        return measure_sweep(row, libraries or (), device, rounds)  # some would compile for each row
    if isinstance(row, DeterministicRow):
        return measure_deterministic(row, device, rounds)
    if isinstance(row, InvariantRow):
        return [measure_invariant(row, device, rounds)]
    if isinstance(row, JvpRow):
        return measure_jvp(row, device, rounds)
    if isinstance(row, FlexRow):
        return measure_flex(row, device, rounds)
    if isinstance(row, FlexHostRow):
        return [measure_flex_host(row, device)]
    if isinstance(row, BlockMaskRow):
        return [measure_block_mask(row, device, rounds)]
    if isinstance(row, FirstCallRow):
        return measure_first_call(row, device)
    if isinstance(row, PackedRow):
        return measure_packed(row, device, rounds)
    if isinstance(row, LayerRow):
        return measure_layer(row, device, rounds)
    if isinstance(row, JaggedRow):
        return measure_jagged(row, device, rounds)
    return [measure_serving(row, device, rounds)]


def _for_simulation(rows: Sequence[Row], rivals: Sequence[str] | None) -> list[Row]:
    """Leaves out the rows that are timed against FlexAttention. It would keep Hopper's instructions, as rivals do."""
    if rivals:
        raise UsageError("--rivals cannot go with --as-arch: those libraries would use Hopper's instructions")
    unfair = [row for row in rows if isinstance(row, LayerRow) or (isinstance(row, FlexRow) and row.baseline == FLEX)]
    if unfair:
        names = ", ".join(row.name for row in unfair)
        print(f"gemsattn: FlexAttention cannot be simulated, so these rows are left out: {names}", file=sys.stderr)
    if len(unfair) == len(rows):
        raise UsageError("no row is left for --as-arch")
    return [row for row in rows if row not in unfair]


def run(arguments: argparse.Namespace) -> int:
    for option in ("jobs", "seed"):  # Python's generator takes a seed's magnitude
        if (number := getattr(arguments, option) or 0) < 0:
            raise UsageError(f"--{option} must be 0 or more, got {number}")
    rows = select(arguments.rows, arguments.seed)
    if arguments.as_arch:
        rows = _for_simulation(rows, arguments.rivals)
    if arguments.list:
        print(*(f"{row.name}  {row}" if isinstance(row, SweepRow) else row.name for row in rows), sep="\n")
        return 0
    check_destinations(arguments.json, arguments.plot)
    with simulation.simulating(arguments.as_arch):
        return _bench(rows, () if arguments.as_arch else arguments.rivals, arguments)


def _bench(rows: Sequence[Row], rivals: Sequence[str] | None, arguments: argparse.Namespace) -> int:
    device = gpu_or_interpreter()
    if arguments.smoke:
        rows = [row.shrunk() for row in rows]
    elif device.type != "cuda":
        raise UsageError("bench needs a GPU, and TRITON_INTERPRET unset; --smoke tries it out at tiny sizes")

    described = describe(device)
    name = described.name if described else str(device)
    environment = {"device": name, "smoke": arguments.smoke, "seed": arguments.seed, "versions": versions()}
    publisher = Publisher(arguments.json, arguments.plot, environment, [row.name for row in rows])
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    rounds, wall_clock = 1 if arguments.smoke else ROUNDS, WallClock(device)
    try:
        # No refresh thread: it would compete with the host-bound rows.
        with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
            task = progress.add_task("", total=len(rows))
            for news in precompile(rows, described, arguments.jobs):
                progress.update(task, description=news, refresh=True)
            for done, row in enumerate(rows):
                progress.update(task, description=row.name, completed=done, refresh=True)
                results = _measure(row, rivals, device, rounds, wall_clock)
                publisher.add(row.name, [replace(result, kind=kind_of(row, result.timed)) for result in results])
    finally:
        wall_clock.close()
        is_written = publisher.finish()  # also after Ctrl-C or a failure
    return 1 if any(result.wrong for result in publisher.results) else 0 if is_written else 2
