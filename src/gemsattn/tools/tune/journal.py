"""Keeps the candidates' measurements on disk, so that an interrupted search goes on where it was."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from ...runtime.files import write_whole
from ...runtime.tables.config import BACKENDS, KernelConfig
from ..environment import writing
from .benchmark import Measurement
from .classes import CallClass


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class Journal:
    """Holds one line of JSON for each measurement. It is a cache: a line that cannot be read is tried again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def _lines(self) -> list[str]:
        return [line for line in self.path.read_text("utf-8", errors="replace").splitlines() if line]

    def measurements(self, calls: CallClass) -> dict[KernelConfig, Measurement]:
        found, key = {}, digest(calls)
        for line in (line for line in self._lines() if key in line):
            with contextlib.suppress(ValueError, TypeError, KeyError):
                _, backend, config, fault, detail, seconds = json.loads(line)
                found[BACKENDS[backend](**config)] = Measurement(fault, detail, tuple(seconds))
        return found

    def add(self, calls: CallClass, config: KernelConfig, measurement: Measurement) -> None:
        # The line break comes first, to end a line that a power cut or a full disk has torn.
        with writing(self.path), self.path.open("a") as file:
            file.write("\n" + json.dumps([digest(calls), config.family, dataclasses.asdict(config), *measurement]))

    def forget(self, classes: Collection[CallClass]) -> None:
        keys = [digest(calls) for calls in classes]
        kept = [line for line in self._lines() if not any(key in line for key in keys)]
        with writing(self.path):
            write_whole(self.path, "\n".join(kept).encode())
