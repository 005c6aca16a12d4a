"""A stopwatch on which some tiles misbehave as bad kernels do. Worker processes import it."""

import os
import time
from unittest import mock

import torch

from gemsattn.ops.plan import Planner
from gemsattn.runtime.files import cache_folder
from gemsattn.tools.tune.trials import Stopwatch
from tests.watching import preparing_anew

WRITES_NOTHING, RAISES, ABORTS, HANGS, FINDS_NO_MEMORY, RAISES_ONCE = 3, 5, 7, 9, 11, 13  # as `section_waves`


def _misbehave(vice):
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


def _sabotaged(planner, *args, state=Planner.choose):
    mark = planner.builder.mark()
    plan = state(planner, *args)
    if plan.config.section_waves == WRITES_NOTHING:
        planner.builder.take_back_to(mark)
    planner.builder.call(lambda: _misbehave(plan.config.section_waves))
    return plan


class SabotagedStopwatch(Stopwatch):
    def trial(self, *args, **kwargs):
        with preparing_anew(mock.patch.object(Planner, "choose", _sabotaged)):
            return super().trial(*args, **kwargs)
