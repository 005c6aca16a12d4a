"""The options of `gemsattn run`, as the environment hands them down to each process."""

import json
import os
from pathlib import Path
from typing import NamedTuple

# sitecustomize.py cannot import this module, and spells both names itself.
_VARIABLE, _STAND_INS = "GEMSATTN_RUN", "GEMSATTN_RUN_STAND_INS"
_STARTUP = str(Path(__file__).with_name("startup"))


class Settings(NamedTuple):
    folder: str  # of the counts
    strict: bool = False
    workloads: tuple[str, ...] = ()  # several if one `gemsattn run` is under another
    stand_ins: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Settings":
        folder, strict, workloads, stand_ins = json.loads(text)
        return cls(folder, strict, tuple(workloads), tuple(stand_ins))

    def environment(self) -> dict[str, str]:
        """Returns this process's environment, with what makes a Python process follow these settings."""
        path = os.environ.get("PYTHONPATH")
        others = [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []
        ours = {_VARIABLE: json.dumps(self), _STAND_INS: ",".join(self.stand_ins)}
        return {**os.environ, **ours, "PYTHONPATH": os.pathsep.join([_STARTUP, *others])}


def inherited() -> Settings | None:
    """Returns the settings of the `gemsattn run` that this process is under, if there is one."""
    return Settings.parse(os.environ[_VARIABLE]) if os.environ.get(_VARIABLE) else None
