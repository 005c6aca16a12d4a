"""The timers, and the result of a measurement."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch

OURS, STOCK = "gemsattn", "pytorch"
NON_STRICT = "enable()"  # ours without `strict`, which may hand a call back
NO_CUDNN = "no cuDNN"  # stock PyTorch with its other backends alone
FLEX = "flex"  # PyTorch's FlexAttention, compiled
FLASHINFER, FLASHMLA = "flashinfer", "flashmla"
JOBS, HOST, BLOCK_MASKS, COLD, CALLS = "jobs", "host", "block masks", "cold", "calls"  # the sections of a report
ROUNDS = 5
CALLS_PER_ROUND = 4
# The GPU sleeps while the host queues a round: for 4 ms, or longer if the host needs that.
SLEEP_CYCLES = (8_000_000, 24_000_000, 72_000_000)

Call = Callable[[], object]
_Name = TypeVar("_Name")


@dataclass
class Result:
    """Holds the times of one pass of one row, by implementation."""

    row: str
    timed: str
    group: str | None = None
    flops: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # why an implementation has no time
    wrong: bool = False
    baseline: str = STOCK  # the implementation over which speed-ups are taken
    call: str | None = None  # in words, for a row of the sweep
    masked: bool = False  # by a mask or a bias, not by `is_causal`
    handed_back: bool = False  # by plain `enable()`
    compilations: dict[str, int] = field(default_factory=dict)  # for a row that times a first call
    longest_stall: float | None = None  # in seconds, of a cold start's steps after the first
    section: str = CALLS
    kind: str | None = None  # the key in `groups.GROUPS` of the bar that it counts in

    def mark_wrong(self, name: str, faults: Iterable[str]) -> None:
        self.notes[name], self.wrong = "WRONG: " + "; ".join(faults), True

    def speedup(self, name: str) -> float | None:
        seconds = self.seconds
        return seconds[self.baseline] / seconds[name] if name in seconds and self.baseline in seconds else None


def wall_seconds(call: Call, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - began


def gpu_seconds(call: Call, device: torch.device) -> float:
    """Returns the GPU time of a call. The host's time is left out by queueing the calls while the GPU sleeps."""
    if device.type != "cuda":
        return wall_seconds(call, device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for cycles in SLEEP_CYCLES:
        torch.cuda._sleep(cycles)
        call()
        start.record()
        for _ in range(CALLS_PER_ROUND):
            call()
        end.record()
        host_kept_ahead = not start.query()
        end.synchronize()
        if host_kept_ahead:
            break
    return start.elapsed_time(end) / 1e3 / CALLS_PER_ROUND


def median_seconds(
    calls: Mapping[_Name, Call], timer: Callable[[Call, torch.device], float], device: torch.device, rounds: int
) -> dict[_Name, float]:
    """Returns the median seconds of each call. The calls alternate, so that a drifting clock affects them alike."""
    times: dict[_Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(timer(call, device))
    return {name: statistics.median(values) for name, values in times.items()}
