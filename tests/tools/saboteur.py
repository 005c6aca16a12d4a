"""A stopwatch on which some tiles misbehave as bad kernels do. Worker processes import it."""

import os
import time
from unittest import mock

from gemsattn.ops.plan import Plan
from gemsattn.tools.tune.trials import Stopwatch

WRITES_NOTHING, RAISES, ABORTS, HANGS = 3, 5, 7, 9  # as `section_waves`


def _misbehave(plan, launches, where, run=Plan.run):
    vice = plan.tiles.section_waves
    if vice == RAISES:
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice")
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
