"""Where a run's results go: the table, the JSON and the plot."""

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console

from ...runtime.files import write_whole
from ..environment import UsageError, check_writable
from . import report
from .plotting import plot
from .timing import Result

STDOUT = Path("-")
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def check_destinations(json: Path | None, image: Path | None) -> None:
    """Raises if a file could not be written, so that this shows before minutes of measuring."""
    files = [path for path in (json, image) if path is not None and path != STDOUT]
    for path in files:
        check_writable(path)
    if len({path.resolve() for path in files}) < len(files):
        raise UsageError(f"--json and --plot both name {image}")
    if image is not None:
        if image.suffix.lower() not in IMAGE_SUFFIXES:
            raise UsageError(f"--plot {image}: the name must end in {', '.join(IMAGE_SUFFIXES)}")
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs the matplotlib package")


def _try_writing(path: Path, content: bytes) -> bool:
    try:
        write_whole(path, content)
    except OSError as error:
        print(f"gemsattn: cannot write {path}: {error.strerror}", file=sys.stderr)
        return False
    return True


@dataclass
class Publisher:
    """Collects a run's results, and writes them to the table, the JSON and the plot."""

    json: Path | None
    image: Path | None
    environment: dict[str, Any]
    unmeasured: list[str]  # the names of rows
    results: list[Result] = field(default_factory=list)

    def _document(self) -> str:
        return report.to_json(self.results, {**self.environment, "unmeasured": self.unmeasured})

    def add(self, row: str, results: Sequence[Result]) -> None:
        """Adds a row's results, and saves the JSON at once.

        A handler for SIGTERM would not run while a kernel hangs, and so would defeat a timeout.
        """
        self.results += results
        self.unmeasured.remove(row)
        if self.json is not None and self.json != STDOUT:
            with contextlib.suppress(OSError):  # `finish` tries again, and reports it
                write_whole(self.json, self._document().encode())

    def _title(self) -> str:
        title = str(self.environment["device"])
        if self.environment["smoke"]:
            title += ", smoke test: the times mean nothing"
        if self.unmeasured:
            title += f"; stopped early, rows not measured: {len(self.unmeasured)}"
        return title

    def finish(self) -> bool:
        """Writes the files, prints the table, and says whether all files were written.

        The files come first: Ctrl-C also ends a `tee`, and printing then exits.
        """
        if not self.results:
            return True
        written = []
        try:
            if self.json is not None and self.json != STDOUT:
                written.append(_try_writing(self.json, self._document().encode()))
            if self.image is not None:
                picture = plot(self.results, self._title(), self.image.suffix[1:].lower())
                written.append(_try_writing(self.image, picture))
        finally:
            report.print_table(self.results, self._title(), Console(stderr=self.json == STDOUT))
            if self.json == STDOUT:
                print(self._document(), end="")
        return all(written)
