"""The self-check under the interpreter. Portable kernels stand in for the Gluon ones, and misbehave on request."""

import dataclasses
import functools
import itertools
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import torch

from gemsattn.backends.portable.config import PortableConfig
from gemsattn.runtime import tables
from gemsattn.runtime.device import INTERPRETER
from gemsattn.runtime.tables.config import BACKENDS
from gemsattn.runtime.tables.schema import Table

UNKNOWN_TRITON = "3.60.0"


def for_both_backends(shipped, backend="hopper"):
    @dataclasses.dataclass(frozen=True)
    class Renamed(PortableConfig):
        family = backend

    rules = [rule for table in shipped.tables for rule in table.rules]
    renamed = [dataclasses.replace(rule, config=Renamed(**vars(rule.config))) for rule in rules]
    return tables.Tables([Table("both", None, (*rules, *renamed))])


def stand_in(**replaced):
    from gemsattn.backends.portable import launch as portable

    members = {name: getattr(portable, name) for name in ("accepts", "reads_bool_mask", "forward", "backward")}
    return types.SimpleNamespace(**members | replaced)


def wrongly_scaled(params):
    return params._replace(scoring=params.scoring._replace(scale=1.1 * params.scoring.scale))


def _record(log, pid):
    with Path(log).open("a") as file:
        print(pid, file=file)


def _raise(error):
    raise error


def _hang(log):
    _record(log, subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)


def _crash_after_fork(log):
    """The child holds the pipe to the parent open, as those that compile do."""
    if not (child := os.fork()):
        time.sleep(600)
    _record(log, child)
    os.kill(os.getpid(), signal.SIGSEGV)


def _backend(behaviour, log):
    from triton.compiler.errors import CompilationError

    from gemsattn.backends.portable import launch as portable

    forwards = {
        "agree": portable.forward,
        "disagree": lambda builder, params, *rest: portable.forward(builder, wrongly_scaled(params), *rest),
        "crash": lambda *_: _crash_after_fork(log),
        "killed": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda *_: _hang(log),
        "out of memory": lambda *_: _raise(torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation")),
    }
    if behaviour == "no compile":
        error = CompilationError("tma.load()", types.SimpleNamespace(lineno=1, col_offset=0), "TMA was renamed")
        return stand_in(accepts=lambda *_: _raise(error))
    return None if behaviour == "no import" else stand_in(forward=forwards[behaviour])


@dataclasses.dataclass
class StandInCheck:
    """Takes the place of `self_check.steps` in the worker. Each process involved adds its id to `log`."""

    behaviour: str
    log: Path

    def check(self, subject, *arguments):
        _record(self.log, os.getpid())
        assert not {"GEMSATTN_VENDOR", "TRITON_INTERPRET", "PYTHONWARNINGS"} & set(os.environ)
        os.environ["TRITON_INTERPRET"] = "1"
        import triton

        from gemsattn.ops.self_check import steps
        from gemsattn.ops.self_check.calls import check_calls
        from tests import quick_interpreter

        quick_interpreter.install()
        triton.__version__ = UNKNOWN_TRITON
        both = for_both_backends(tables.shipped(INTERPRETER), subject.backend)
        tables.shipped = lambda _: both
        BACKENDS[subject.backend].runs_on = lambda _: True
        sys.modules[f"gemsattn.backends.{subject.backend}.launch"] = _backend(self.behaviour, self.log)
        steps.use_gpu = lambda _: torch.device("cpu")
        small_calls = functools.partial(check_calls, length=9, heads=2)
        steps.check_calls = lambda *given: itertools.islice(small_calls(*given), 1, 2)
        return steps.check(subject, *arguments)
