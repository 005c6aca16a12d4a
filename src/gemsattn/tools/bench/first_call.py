"""Measuring the first call of a kind: in a fresh process with an empty cache, and in a second one with that cache."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from ... import runtime
from ...runtime.workers import Failure, Worker, finished
from . import patterns
from .calls import make_inputs, timed_call
from .implementations import IMPLEMENTATIONS, SWITCHES, Implementation
from .rows import CallRow
from .timing import OURS, Result, wall_seconds

SECOND = "second process"
TIMEOUT = 300  # seconds


@dataclass(frozen=True)
class FirstCallRow:
    call: CallRow

    @property
    def name(self) -> str:
        return self.call.name

    def shrunk(self) -> "FirstCallRow":
        return FirstCallRow(self.call.shrunk())


FIRST_CALL_ROWS = (
    FirstCallRow(CallRow("first-call-64", 16, 12, 12, 1024, 1024, 64)),
    FirstCallRow(CallRow("first-call-128", 2, 32, 8, 2048, 2048, 128, causal=True)),
    FirstCallRow(CallRow("first-call-256", 2, 16, 8, 2048, 2048, 256, causal=True)),
    FirstCallRow(CallRow("first-call-mask", 2, 32, 32, 2048, 2048, 128, pattern=patterns.left_padded_causal)),
)


class Cost(NamedTuple):
    seconds: float
    compilations: int


@contextlib.contextmanager
def compiled_kernels() -> Iterator[list[str]]:
    """Collects the name of each kernel that Triton compiles, and of none that it finds in its cache."""
    names: list[str] = []

    def listen(*, src: Any, cache_hit: bool, **_: Any) -> None:
        if not cache_hit:
            names.append(src.name)

    knobs = runtime.triton_compat.knobs()
    with knobs.compilation.scope():
        knobs.compilation.listener = listen
        yield names


@dataclass(frozen=True)
class FirstCallProcess:
    """Times a first call in a fresh worker process, with Triton's cache in the given folder."""

    cache: Path

    def _libraries(self) -> int:
        """Counts the launchers in the cache. Triton builds them with a C compiler, and tells no listener."""
        return len(list(self.cache.rglob("*.so")))

    def costs(self, row: CallRow, device: torch.device) -> list[Cost]:
        """Returns the cost of the forward, and that of the forward and the backward together."""
        os.environ["TRITON_CACHE_DIR"] = str(self.cache)
        inputs, libraries = make_inputs(row, device), self._libraries()
        # Starting the device and autograd, and registering the hooks, belong to no kind of call.
        with SWITCHES[OURS]():
            wall_seconds(timed_call(lambda q, k, v: q.sum() + k.sum() + v.sum() + inputs.dout, inputs, "train"), device)
        implementation = cast(Implementation, IMPLEMENTATIONS[OURS](row, inputs.mask))
        seconds, found = 0.0, []
        with compiled_kernels() as kernels:
            for timed in row.passes:
                seconds += wall_seconds(timed_call(implementation.attend, inputs, timed), device)
                found.append(Cost(seconds, len(kernels) + self._libraries() - libraries))
        return found


def _in_fresh_process(cache: Path, row: CallRow, device: torch.device) -> list[Cost] | Failure:
    worker = Worker(FirstCallProcess(cache), TIMEOUT)
    try:
        worker.submit("costs", row, device)
        while not (ended := finished([worker], 1)):
            pass
        return ended[0][2]
    finally:
        worker.stop()


def measure_first_call(row: FirstCallRow, device: torch.device) -> list[Result]:
    results = [Result(row.name, timed) for timed in row.call.passes]
    with tempfile.TemporaryDirectory(prefix="gemsattn-bench-") as cache:
        for name in (OURS, SECOND):
            costs = _in_fresh_process(Path(cache), row.call, device)
            if isinstance(costs, Failure):
                for result in results:
                    result.mark_wrong(name, [f"it {costs.kind}: {costs.detail}"])
                break
            for result, cost in zip(results, costs, strict=True):
                result.seconds[name], result.compilations[name] = cost
                if name == SECOND and cost.compilations:
                    result.mark_wrong(name, ["it compiled again"])
    return results
