"""Sums the stats of many processes.

A process maps a small file for each of its counters and counts in both. So nothing is left to write at exit, and the
sum is exact however a process ends: multiprocessing's children run no exit handlers, and a pool kills its workers.
"""

import collections
import contextlib
import json
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

from ...patch.counters import Stats, fallbacks, handled
from ...runtime.counters import Counter
from ...runtime.passes import passes_run

_COUNT_BYTES = 8  # a file holds the count, and then the counter's group and name in JSON
_ENABLED = "enabled"


def _name_of(counter: Counter) -> tuple[str, str] | None:
    if counter is handled:
        return "handled", ""
    groups = {"reasons": fallbacks, "kernels": passes_run}
    names = ((group, name) for group, each in groups.items() for name in each.counts() if each.of(name) is counter)
    return next(names, None)


def _mapped_count(folder: Path, counter: Counter) -> memoryview:
    """Returns one integer in a new file, or in memory on another node, which lacks the folder."""
    memory: bytearray | mmap.mmap = bytearray(_COUNT_BYTES)
    if name := _name_of(counter):
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(bytes(_COUNT_BYTES) + json.dumps(name).encode())
            file.flush()
            memory = mmap.mmap(file.fileno(), _COUNT_BYTES)
    return memoryview(memory).cast("q")


def share_in(folder: Path) -> None:
    """Makes this process, and each one that it forks, add its own calls from now on to the counts in a folder."""
    slot: Any = vars(Counter)["count"]
    mapped: dict[Counter, memoryview] = {}

    def set_count(counter: Any, count: int) -> None:
        # A counter is only ever reset or raised by one. Another thread may have raised it since `count` was computed.
        if not count:
            counter.own_count = 0
            return
        counter.own_count += 1
        if counter not in mapped:
            mapped.setdefault(counter, _mapped_count(folder, counter))
        mapped[counter][0] += 1

    # The class changes, since hot paths hold on to their counters. Other programs keep the plain slot and its speed.
    Counter.own_count = slot  # type: ignore[attr-defined]
    Counter.count = property(slot.__get__, set_count)  # type: ignore[assignment, misc]
    os.register_at_fork(after_in_child=mapped.clear)
    with contextlib.suppress(OSError):
        (folder / _ENABLED).touch()


def total_in(folder: Path) -> Stats | None:
    """Returns the sum of all processes' counts, or `None` if none has shared any."""
    if not (folder / _ENABLED).exists():
        return None
    groups: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for content in map(Path.read_bytes, folder.iterdir()):
        if len(content) > _COUNT_BYTES:
            group, name = json.loads(content[_COUNT_BYTES:])
            groups[group][name] += memoryview(content[:_COUNT_BYTES]).cast("q")[0]
    reasons, kernels = (dict(sorted(groups[group].items())) for group in ("reasons", "kernels"))
    return Stats(groups["handled"].total(), sum(reasons.values()), reasons, kernels)
