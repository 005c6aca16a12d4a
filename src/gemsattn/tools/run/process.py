"""What a process under `gemsattn run` does once it has imported torch."""

import functools
import sys
from pathlib import Path

from ...core.params import FwdRefs
from ...ops.plan import watchers
from ...patch.switch import enable
from ...runtime.tables.key import ConfigKey
from ..environment import UsageError, writing
from ..tune.workload import Recorder
from . import counts
from .settings import Settings


class _Recording:
    """Adds each new kind of call to a workload at once, since a job that is killed runs no exit handlers."""

    def __init__(self, path: Path) -> None:
        self._path, self._recorder, self._has_failed = path, Recorder(), False

    def __call__(self, params: FwdRefs, config_key: ConfigKey) -> None:
        known = len(self._recorder)
        self._recorder(params, config_key)
        if len(self._recorder) == known:
            return
        try:
            with writing(self._path):
                self._recorder.add_to(self._path)
        except UsageError as error:  # the job matters more than its recording
            if not self._has_failed:
                print(f"gemsattn: {error}", file=sys.stderr)
            self._has_failed = True


@functools.cache
def start(settings: str) -> None:
    """Enables gemsattn, and has this process's calls counted and recorded."""
    given = Settings.parse(settings)
    enable(strict=given.strict)
    counts.share_in(Path(given.folder))
    watchers.extend(_Recording(Path(path)) for path in given.workloads)
