"""A benchmarker on which some configs misbehave as bad kernels do. Worker processes import it."""

import os
import time
from unittest import mock

import torch

from gemsattn.ops.plan import Planner
from gemsattn.runtime.files import cache_folder
from gemsattn.tools.tune.benchmark import Benchmarker
from tests.watching import preparing_anew

WRITES_NOTHING, RAISES, ABORTS, HANGS, FINDS_NO_MEMORY, RAISES_ONCE = 3, 5, 7, 9, 11, 13  # as `section_waves`


def _misbehave(fault):
    if fault == RAISES:
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice")
    if fault == FINDS_NO_MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory")
    if fault == RAISES_ONCE and not (mark := cache_folder() / "has-raised").exists():
        mark.touch()
        raise RuntimeError("CUDA error: unspecified launch failure")
    if fault == ABORTS:
        os.abort()
    if fault == HANGS:
        time.sleep(3600)


def _sabotaged(planner, *args, choose=Planner.choose):
    mark = planner.builder.mark()
    plan = choose(planner, *args)
    if plan.config.section_waves == WRITES_NOTHING:
        planner.builder.roll_back_to(mark)
    planner.builder.call(lambda: _misbehave(plan.config.section_waves))
    return plan


class SabotagedBenchmarker(Benchmarker):
    def measure(self, *args, **kwargs):
        with preparing_anew(mock.patch.object(Planner, "choose", _sabotaged)):
            return super().measure(*args, **kwargs)
