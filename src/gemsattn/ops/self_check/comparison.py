"""Runs a call on the portable kernels and on a Gluon backend's, and compares the results."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ...core.params import FLOAT8, BwdParams, Gradients, Outputs
from ...core.support import Names, UnsupportedReason, no_backward_reasons
from ...runtime import tables
from ...runtime.device import Device
from ...runtime.passes import passes_run
from ...runtime.tables.reader import read_table
from ...runtime.tables.schema import Table
from ..devices import required_device
from ..dry_run import Compiled, compile_pass
from ..forward import forward
from ..gradients import backward
from .calls import CheckCall

# These tell a wrong kernel from a right one; the tests hold the kernels to the accuracy that we promise.
ROW_TOLERANCE = 0.03  # bfloat16 rounds by up to 0.004
FLOAT8_ROW_TOLERANCE = 0.15  # only the Hopper kernel rounds P to fp8, by up to 0.06
LSE_TOLERANCE = 0.03
_AMPERE_TABLE = "nvidia/sm86.yaml"  # its tiles fit 99 KB, which every GPU from Ampere on has

_Results = TypeVar("_Results", Outputs, Gradients)
Announce = Callable[[str, bool], None]  # takes a step's name, and whether it tests the Gluon kernels


class CheckError(Exception):
    pass


def rules_of(backend: str, shipped: tables.Tables) -> tables.Tables:
    """Picks a backend's rules from a device's shipped tables."""
    sources = [*shipped.tables]
    if backend == "ampere":  # a user's table may give it calls that the shipped ones do not
        sources.append(read_table(tables.SHIPPED / _AMPERE_TABLE, _AMPERE_TABLE, is_shipped=True))
    rules = [rule for table in sources for rule in table.rules if rule.config and rule.config.family == backend]
    return tables.Tables([Table(f"the {backend} rules", None, tuple(rules))])


def passes_of(check_call: CheckCall) -> tuple[str, ...]:
    return ("forward",) if no_backward_reasons(check_call.params, Names()) else ("forward", "backward")


def compile_on(backend: str, check_call: CheckCall, direction: str, device: Device) -> Compiled | UnsupportedReason:
    with tables.override(rules_of(backend, tables.shipped(device))):
        deterministic = check_call.deterministic and direction == "backward"
        return compile_pass(check_call.params, direction, deterministic, device=device)


def _rows_agree(got: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Says which rows agree, each by its own norm: a causal call's first rows dwarf the others. A NaN never agrees."""
    errors, sizes = (got.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
    return errors <= tolerance * (sizes + sizes.mean())


def require_agreement(got: _Results, expected: _Results, is_float8: bool) -> None:
    for name, ours, right in zip(got._fields, got, expected, strict=True):
        if name == "lse":
            agree = torch.isclose(ours, right, rtol=0, atol=LSE_TOLERANCE)
        else:
            agree = _rows_agree(ours, right, FLOAT8_ROW_TOLERANCE if is_float8 else ROW_TOLERANCE)
        if wrong := int((~agree).sum()):
            raise CheckError(f"{name} differs from the portable kernels' in {wrong} of {agree.numel()} rows")


def _run_on(backend: str, direction: str, run: Callable[[], _Results], where: torch.device) -> _Results:
    passes_run.reset()
    with tables.override(rules_of(backend, tables.shipped(required_device(where)))):
        results = run()
    if where.type == "cuda":
        torch.cuda.synchronize(where)  # a fault or a hang belongs to this step
    if passes_run.counts() != {f"{backend} {direction}": 1}:
        raise CheckError(f"the passes that ran were {passes_run.counts()}")
    return results


def compare_backends(backend: str, check_call: CheckCall, announce: Announce) -> None:
    """Runs each pass of a call on this backend and the portable one, and raises `CheckError` if they disagree."""
    name, params, deterministic = check_call

    def on_both(direction: str, run: Callable[[], _Results]) -> _Results:
        announce(f"the portable {direction} of {name}", False)
        expected = _run_on("portable", direction, run, params.q.device)
        announce(f"the {backend.title()} {direction} of {name}", True)
        require_agreement(_run_on(backend, direction, run, params.q.device), expected, params.q.dtype == FLOAT8)
        return expected

    outputs = on_both("forward", functools.partial(forward, params))
    if "backward" in passes_of(check_call):
        call = BwdParams(params, outputs, torch.randn_like(outputs.out), deterministic)
        on_both("backward", lambda: backward(call)[0])
