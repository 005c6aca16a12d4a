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

from ...patch.counters import Stats, watch_stats

_COUNT_BYTES = 8  # a file holds the count, and then the counter's group and name in JSON
_ENABLED = "enabled"


def _mapped_count(folder: Path, group: str, name: str) -> memoryview:
    """Returns one integer in a new file, or in memory on another node, which lacks the folder."""
    memory: bytearray | mmap.mmap = bytearray(_COUNT_BYTES)
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(bytes(_COUNT_BYTES) + json.dumps([group, name]).encode())
        file.flush()
        memory = mmap.mmap(file.fileno(), _COUNT_BYTES)
    return memoryview(memory).cast("q")


def share_in(folder: Path) -> None:
    """Makes this process, and each one that it forks, add its own calls from now on to the counts in a folder."""
    mapped: dict[tuple[str, str], memoryview] = {}

    def count(group: str, name: str) -> None:
        if (group, name) not in mapped:
            mapped.setdefault((group, name), _mapped_count(folder, group, name))
        mapped[group, name][0] += 1

    watch_stats(count)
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
