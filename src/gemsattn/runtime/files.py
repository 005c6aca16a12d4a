"""Where a user's files lie, and writing one so that no reader sees half of it."""

import os
import uuid
from pathlib import Path


def _folder(ours: str, xdg: str, usual: str) -> Path:
    chosen = os.environ.get(ours) or f"{os.environ.get(xdg) or usual}/gemsattn"
    return Path(os.path.expanduser(chosen))  # noqa: PTH111  Path's raises for a user without a home


def config_folder() -> Path:
    return _folder("GEMSATTN_CONFIG_DIR", "XDG_CONFIG_HOME", "~/.config")


def cache_folder() -> Path:
    return _folder("GEMSATTN_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache")


def write_whole(path: Path, content: bytes) -> None:
    path = path.resolve()  # a link stays a link
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
