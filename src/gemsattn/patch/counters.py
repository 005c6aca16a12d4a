"""What became of the calls that came through the hooks."""

import threading
from collections import Counter
from dataclasses import dataclass

from ..runtime.passes import passes_run, reset_passes_run


@dataclass(frozen=True)
class Stats:
    handled: int  # forward calls that ran on our kernels
    fallbacks: int  # forward calls that went to PyTorch
    reasons: dict[str, int]  # the fallbacks, each under its first reason
    kernels: dict[str, int]  # passes by family, as in "hopper backward"; direct calls count here too


_lock = threading.Lock()
_outcomes: Counter[str | None] = Counter()


def count(fallback_reason: str | None = None) -> None:
    with _lock:
        _outcomes[fallback_reason] += 1


def stats() -> Stats:
    """A snapshot of the counts since the last `reset_stats()`."""
    with _lock:
        reasons = {reason: calls for reason, calls in _outcomes.items() if reason is not None}
        return Stats(_outcomes[None], sum(reasons.values()), reasons, passes_run())


def reset_stats() -> None:
    with _lock:
        _outcomes.clear()
        reset_passes_run()
