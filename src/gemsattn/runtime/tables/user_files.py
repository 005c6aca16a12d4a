"""What the user has set up: a folder of tables, and perhaps a vendor."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..files import config_folder
from .errors import TableError

_SUFFIXES = (".yaml", ".yml")


class TableFile(NamedTuple):
    path: Path
    place: str  # in the folder, in lower case and without the suffix: `nvidia/sm90`
    stamp: tuple[int, ...]  # changes when the file does


class Setup(NamedTuple):
    vendor: str | None
    files: tuple[TableFile, ...]


def _chosen_vendor() -> str | None:
    vendor = os.environ.get("GEMSATTN_VENDOR", "").strip().lower()
    if not re.fullmatch(r"[\w-]*", vendor):
        raise TableError(f"GEMSATTN_VENDOR is {vendor!r}; it must be the name of a folder of tables, such as nvidia")
    return vendor or None


def _table_files(folder: Path, prefix: str = "") -> Iterator[TableFile]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.suffix.lower() in _SUFFIXES:
            stat = path.stat()
            yield TableFile(path, prefix + path.stem.lower(), (stat.st_ino, stat.st_mtime_ns, stat.st_size))
        elif not prefix and path.is_dir():
            yield from _table_files(path, f"{path.name.lower()}/")


def find_setup() -> Setup:
    """Lists the user's table files and vendor. It opens no table, so that every `enable()` can afford it."""
    folder = config_folder()
    try:
        # Also False below a home that we may not enter, as in a container that runs under another user.
        files = tuple(_table_files(folder.absolute())) if os.path.exists(folder) else ()  # noqa: PTH110
    except OSError as error:
        raise TableError(f"{error.filename}: {error.strerror}; gemsattn looks for tables in {folder}") from None
    return Setup(_chosen_vendor(), files)
