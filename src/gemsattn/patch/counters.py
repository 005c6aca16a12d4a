"""What became of the calls that came through the hooks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..runtime.counters import Counters, handled
from ..runtime.passes import passes_run

__all__ = ["Stats", "fallbacks", "handled", "reset_stats", "stats", "watch_stats"]


@dataclass(frozen=True)
class Stats:
    handled: int  # forward calls that ran on our kernels
    fallbacks: int  # forward calls that went to PyTorch
    reasons: dict[str, int]  # the fallbacks, each under its first reason
    kernels: dict[str, int]  # passes by backend, as in "hopper backward"; direct calls count here too


fallbacks = Counters()


def stats() -> Stats:
    """Returns a snapshot of the counts since the last `reset_stats()`."""
    reasons = fallbacks.counts()
    return Stats(handled.count, sum(reasons.values()), reasons, passes_run.counts())


def reset_stats() -> None:
    handled.count = 0
    fallbacks.reset()
    passes_run.reset()


def watch_stats(watcher: Callable[[str, str], None]) -> None:
    """Has the watcher called at each count from now on, with the field of `Stats` and the counter's name."""
    handled.watch(functools.partial(watcher, "handled"))
    fallbacks.watch(functools.partial(watcher, "reasons"))
    passes_run.watch(functools.partial(watcher, "kernels"))
