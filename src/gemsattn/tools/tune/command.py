"""Find the fastest tiles for this device, and write them to your own table."""

import argparse
import contextlib
import functools
import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ...core.support import MAX_HEAD_DIM
from ...ops.backends import load_backend
from ...ops.devices import required_device
from ...runtime import tables
from ...runtime.device import SIMULATED, Device, describe
from ...runtime.files import cache_folder, config_folder
from ...runtime.tables.config import BACKENDS
from ...runtime.tables.reader import canonical_dtype, read_table
from ...runtime.tables.schema import PASSES, Rule
from ...runtime.tables.writer import table_text
from ...runtime.workers import Worker, spare_cores
from .. import simulation
from ..environment import UsageError, check_writable, devices_at_hand, versions, writing
from . import classes, report, update, workload
from .benchmark import Benchmarker, Compiler
from .classes import CallClass
from .journal import Journal, digest
from .schedule import COMPILE_TIMEOUT, RUN_TIMEOUT, Schedule
from .search import Search, searches_of
from .selection import Result, in_order, results_of
from .standard import HALF

USUAL_DIMS = (64, 128)


def _dtype(spelling: str) -> str:
    if (name := canonical_dtype(spelling)) is None:
        raise argparse.ArgumentTypeError(f"{spelling!r} is not one of bfloat16, float16, float32 and float8")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, add_list = parser.add_argument, functools.partial(parser.add_argument, nargs="+", action="extend")
    add("--minutes", type=float, default=10, help="the time budget (10)")
    add_list("--pass", dest="passes", type=str.lower, choices=PASSES, help="only these passes")
    add_list("--dtype", type=_dtype, help="these dtypes (bfloat16 float16)")
    add_list("--head-dim", type=int, metavar="DIM", help="these head dims (64 128)")
    add("--workload", type=Path, metavar="FILE", help="only the calls that `gemsattn run --record FILE` saved")
    add("--output", type=Path, metavar="FILE", help="the table to update, in place of yours for this device")
    add("--jobs", type=int, metavar="N", help="compiling processes (one for each spare core, up to 16)")
    add("--restart", action="store_true", help="forget what an unfinished run has measured")
    add("--check", type=Path, metavar="FILE", help="tune nothing: print a table's rules as they are understood")
    simulation.add_argument(parser)


def _check_numbers(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.minutes < math.inf:
        raise UsageError(f"--minutes must be a number above 0, got {arguments.minutes:g}")
    if arguments.jobs is not None and arguments.jobs < 1:
        raise UsageError(f"--jobs must be 1 or more, got {arguments.jobs}")
    for dim in arguments.head_dim or ():
        if not 1 <= dim <= MAX_HEAD_DIM:
            raise UsageError(f"--head-dim must be from 1 to {MAX_HEAD_DIM}, got {dim}")


def _backends(arguments: argparse.Namespace, device: Device) -> list[str]:
    """Lists the backends to try. A simulation's usual classes are those of the Ampere kernels."""
    wanted = ["ampere"] if device.is_simulated and arguments.workload is None else BACKENDS
    return [backend for backend in wanted if load_backend(backend, device)]


def _classes(arguments: argparse.Namespace, device: Device, backends: Sequence[str]) -> list[CallClass]:
    passes, dtypes, dims = arguments.passes or PASSES, arguments.dtype, arguments.head_dim
    if arguments.workload is None:
        if wanted := classes.standard(passes, dtypes or HALF, dims or USUAL_DIMS, device, backends):
            return wanted
        raise UsageError("no class of call has these passes, dtypes and head dims")
    recorded = workload.load(arguments.workload)
    cases = [case for case in recorded if case.direction in passes and case.dtype in (dtypes or [case.dtype])]
    if cases := [case for case in cases if not dims or case.head_dim in dims or case.value_dim in dims]:
        return classes.of_workload(cases)
    raise UsageError(f"{arguments.workload} holds no call" + " that passes the filters" * bool(recorded))


def _simulation_in(name: str) -> str | None:
    """Returns the architecture that a device's name, or a `measured_on`, says was simulated."""
    return next((arch for arch in SIMULATED if f"{arch} simulated" in name), None)


def _destination(arguments: argparse.Namespace, device: Device) -> Path:
    """Returns the table to update, once it is known to be readable and writable: measuring takes minutes."""
    path: Path | None = arguments.output
    if path is None:
        path = config_folder() / f"{tables.places(device, tables.user_tables().vendor(device))[0]}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
    check_writable(path)
    measured_on = update.existing(path).measured_on
    if measured_on and _simulation_in(measured_on) != _simulation_in(device.name):
        raise UsageError(f"{path} is from {measured_on}, so the rules of {device.name} need another --output")
    return path


def _to_beat(output: Path | None, device: Device) -> tables.Tables:
    """Returns the tables to beat. One that is written elsewhere will be used without the user's other tables."""
    if output is None:
        return tables.in_force(device)
    return tables.Tables([update.existing(output), *tables.shipped(device, tables.user_tables().vendor(device)).tables])


def _measure(
    searches: Sequence[Search], journal: Journal, where: torch.device, jobs: int, began: float, budget: float
) -> tuple[dict[Search, Result | str], bool]:
    """Runs the searches. Returns each one's result or why it has none, and whether all came to their end."""
    compiler = Compiler(replace(required_device(where), cuda_index=None))
    compilers = [Worker(compiler, COMPILE_TIMEOUT) for _ in range(jobs)]
    benchmarker = Worker(Benchmarker(where), RUN_TIMEOUT)
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with contextlib.ExitStack() as stack:
        for worker in (*compilers, benchmarker):
            stack.callback(worker.stop)
        progress = stack.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
        task = progress.add_task("starting", total=budget)

        def show(message: str) -> None:
            progress.update(task, description=message, completed=min(time.monotonic() - began, 0.99 * budget))

        schedule = Schedule(searches, journal, compilers, benchmarker, show)
        is_complete = schedule.search_until(began + budget)
        finals = schedule.finals(began + budget)
    return results_of(finals), is_complete


def _conclude(found: Mapping[Search, Result | str]) -> tuple[list[Result], list[Rule]]:
    """Returns the results, and the rules to write: none where they would only repeat the tables in force."""
    if not next(iter(found)).calls.is_recorded:
        results, rules = in_order(found)
        return results, rules * any(result.is_change(result.selections[0]) for result in results)
    results = [result for result in found.values() if isinstance(result, Result)]
    changes = [(result, selection) for result in results for selection in filter(result.is_change, result.selections)]
    return results, update.widened([rule for result, selection in changes for rule in result.rules(selection)])


def _write(new: Sequence[Rule], searches: Sequence[Search], path: Path, device: Device) -> None:
    if not new:
        print("The rules in force are the best that were found, so no table was changed.")
        return
    old, keys = update.existing(path), [key for search in searches for key in search.config_keys]
    probes = [key for key in keys if any(rule.matches(key) for rule in new)]
    rules = update.updated(old.rules, new, probes)
    with writing(path):
        backup = update.save(path, old, rules, device.name)
    kept = sum(rule in old.rules for rule in rules)
    print(f"Wrote {path}. Rules: {len(rules) - kept} new, {kept} kept.")
    if backup is not None:
        print(f"The file had been edited by hand; it is kept, with its comments, as {backup}.")


def _tune(arguments: argparse.Namespace) -> int:
    began = time.monotonic()
    _check_numbers(arguments)
    tables.refresh()
    where = devices_at_hand()[0]
    if (device := describe(where)) is None:
        raise UsageError("tune needs a GPU that Triton drives; with TRITON_INTERPRET=1 it can be tried without one")
    backends = _backends(arguments, device)
    wanted, path = _classes(arguments, device, backends), _destination(arguments, device)
    with tables.override(_to_beat(arguments.output, device)):
        searches = searches_of(wanted, device, backends)
    journal = Journal(cache_folder() / "tuning" / f"{device.model}-{digest(device.name, versions(), backends)}.jsonl")
    if arguments.restart:
        journal.forget(wanted)
    for search in searches:
        search.measurements.update(journal.measurements(search.calls))
    jobs = arguments.jobs or spare_cores()
    print(f"Tuning {device.name} for up to {arguments.minutes:g} minutes. Classes of call: {len(wanted)}.")
    if earlier := sum(len(search.measurements) for search in searches):
        print(f"Going on from an earlier run. Candidates that it tried: {earlier}.")
    sys.stdout.flush()

    try:
        found, is_complete = _measure(searches, journal, where, jobs, began, 60 * arguments.minutes)
    except KeyboardInterrupt:
        print("Interrupted. No table was changed; the same command goes on from here.", file=sys.stderr)
        raise
    results, rules = _conclude(found)
    if results:
        report.print_results(results, device.name + ": the times mean nothing" * (device.target is None))
    report.print_dropped(searches)
    for search, reason in found.items():
        if isinstance(reason, str):
            print(f"Left as it was, because {reason}: {search.calls}")
    if results:
        _write(rules, searches, path, device)
    if is_complete:
        journal.forget(wanted)
    else:
        print("The time ran out before the search did; the same command goes on from here.")
    return int(not results)


def run(arguments: argparse.Namespace) -> int:
    if arguments.check is None:
        try:
            with simulation.simulating(arguments.as_arch):
                return _tune(arguments)
        except OSError as error:
            if error.filename is None:
                raise
            raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    table = read_table(arguments.check)
    print(table_text(table.measured_on, table.rules), end="")
    return 0
