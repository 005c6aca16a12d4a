"""A stopwatch on which some tiles misbehave as bad kernels do. Worker processes import it."""

import os
import time
from unittest import mock

import torch

from gemsattn.ops.plan import Plan
from gemsattn.runtime.files import cache_folder
from gemsattn.tools.tune.trials import Stopwatch

WRITES_NOTHING, RAISES, ABORTS, HANGS, FINDS_NO_MEMORY, RAISES_ONCE = 3, 5, 7, 9, 11, 13  # as `section_waves`


def _misbehave(plan, launches, where, run=Plan.run):
    vice = plan.tiles.section_waves
    if vice == RAISES:
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice")
    if vice == FINDS_NO_MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory")
    if vice == RAISES_ONCE and not (mark := cache_folder() / "has-raised").exists():
        mark.touch()
        raise RuntimeError("CUDA error: unspecified launch failure")
    if vice == ABORTS:
        os.abort()
    if vice == HANGS:
        time.sleep(3600)
    if vice != WRITES_NOTHING:
        run(plan, launches, where)


class SabotagedStopwatch(Stopwatch):
    def trial(self, *args):
        with mock.patch.object(Plan, "run", _misbehave):
            return super().trial(*args)
