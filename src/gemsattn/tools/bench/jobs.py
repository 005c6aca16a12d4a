"""A job: the steps of a whole model, on lengths that it has seen before and on new ones."""

import importlib.util
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .steps import Batch, Task
from .timing import JOBS, STOCK, Result, wall_seconds

STEADY, FRESH = "steady", "fresh"
_MOST_STEADY_ROUNDS = 40


class Size(NamedTuple):
    layers: int
    width: int
    mlp: int
    heads: int
    key_heads: int
    head_dim: int
    vocabulary: int  # or the number of classes


def _spread(lengths: Sequence[int], count: int, draw: random.Random) -> list[int]:
    """Draws one length from each of `count` equal parts of the range, and shuffles them."""
    parts = [lengths[len(lengths) * i // count : len(lengths) * (i + 1) // count] for i in range(count)]
    return draw.sample([draw.choice(part) for part in parts], count)


@dataclass(frozen=True)
class JobRow:
    """The row times a step of a model with random weights."""

    name: str
    task: Callable[["JobRow", torch.device], Task]
    size: Size
    batch: int
    shortest: int
    longest: int
    padded: bool = False
    packed: bool = False  # our process packs the documents that stock PyTorch gets padded
    new_tokens: int = 0
    window: int | None = None
    compiled: bool = False
    packages: tuple[str, ...] = ("transformers",)
    group: str | None = None  # the steady figures of a group are summed up by a geometric mean
    steady_steps: int = 4  # in a round
    fresh_steps: int = 5  # in all, one to a round
    # Seconds, after which a pass that has had its least number of rounds ends. Five rounds can be off by a tenth.
    budget: float = 12

    baselines: ClassVar = (STOCK,)
    disabled: ClassVar = False
    runs_on_ours: ClassVar = True

    def lengths(self) -> tuple[list[int], list[int]]:
        """Returns the lengths of the steady steps and of the fresh ones, which are the same in every run."""
        if self.shortest == self.longest:
            return [self.longest] * self.steady_steps, []
        # Generation passes through the lengths after its prompt's, and no other step may meet those again.
        candidates, draw = range(self.shortest, self.longest + 1, self.new_tokens or 1), random.Random(0)
        steady = _spread(candidates, self.steady_steps, draw)
        return steady, _spread([length for length in candidates if length not in steady], self.fresh_steps, draw)

    def missing_packages(self) -> str | None:
        """Returns a note that names the packages that the job needs and that are not installed, if any."""
        missing = [name for name in self.packages if importlib.util.find_spec(name) is None]
        return " and ".join(f"needs the {name} package" for name in missing) or None

    def results(self) -> list[Result]:
        steady = Result(self.name, STEADY, self.group, section=JOBS)
        return [steady] if self.shortest == self.longest else [steady, Result(self.name, FRESH, section=JOBS)]

    def most_rounds(self, timed: str) -> int:
        return self.fresh_steps if timed == FRESH else _MOST_STEADY_ROUNDS

    def build(self, device: torch.device) -> "Job":
        return Job(self, device)

    def shrunk(self) -> "JobRow":
        small = replace(self, size=Size(1, 16, 32, 1, 1, 16, 32), batch=1 + self.padded, longest=16)
        small = replace(small, shortest=16 if self.shortest == self.longest else 8, new_tokens=min(self.new_tokens, 2))
        return replace(small, window=self.window and 8, steady_steps=1, fresh_steps=1, budget=0)


class Job:
    """Holds a model and its batches, which are on the device before anything is timed."""

    def __init__(self, row: JobRow, device: torch.device) -> None:
        self._device = device
        with device:
            self.task = row.task(row, device)
            self.steady, self.fresh = ([self.task.batch(length) for length in lengths] for lengths in row.lengths())

    def step_seconds(self, batches: Sequence[Batch]) -> float:
        """Returns the mean time of a step. As in a training loop, the host does not wait for the GPU between steps."""

        def steps() -> None:
            for batch in batches:
                self.task.step(batch)

        return wall_seconds(steps, self._device) / len(batches)

    def outputs(self) -> list[Tensor]:
        return [self.task.output(self.steady[0])]

    def warm_up(self) -> None:
        self.step_seconds(self.steady)

    def seconds(self, timed: str) -> float:
        return self.step_seconds([self.fresh.pop()] if timed == FRESH else self.steady)
