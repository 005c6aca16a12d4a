"""The sweep: random calls as models make them, against which nothing is tuned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .calls import measure_call
from .rows import CallRow
from .sweep_kinds import KINDS, Drawn, Kind, Sampler
from .timing import NON_STRICT, Result

SWEEP = "sweep"


@dataclass(frozen=True)
class SweepRow:
    call: CallRow
    mask: str  # in words; empty without a mask or a bias

    @property
    def name(self) -> str:
        return self.call.name

    def shrunk(self) -> "SweepRow":
        return replace(self, call=self.call.shrunk())

    def __str__(self) -> str:
        call = self.call
        parts = (
            f"batch {call.batch}",
            f"heads {call.heads}/{call.key_heads}",
            f"{call.len_q} x {call.len_k}",
            f"dim {call.dim}" + (f"/{call.dim_v}" if call.dim_v else ""),
            str(call.dtype).removeprefix("torch."),
            "causal" if call.causal else self.mask,
        )
        return ", ".join(filter(None, parts))


def _is_affordable(call: CallRow) -> bool:
    """Says whether the call takes only milliseconds and a few GB.

    That must hold for us, for the reference, and for PyTorch where it may have no fused kernel.
    """
    group, scores = call.heads // call.key_heads, call.len_q * call.len_k
    may_be_unfused = call.dtype == torch.float32 or (group > 1 and call.pattern is not None)
    rows = call.heads * call.len_q + 2 * (call.heads if may_be_unfused else call.key_heads) * call.len_k
    return (
        group * scores <= 2**27
        and call.batch * call.heads * scores <= (2**28 if may_be_unfused else 2**31)
        and call.batch * rows * call.dim <= (2**28 if may_be_unfused else 2**29)
    )


def _draw(kind: Kind, sampler: Sampler) -> Drawn:
    while not _is_affordable((drawn := kind(sampler)).call):
        pass
    return drawn


def draw_sweep(seed: int) -> list[SweepRow]:
    sampler = Sampler(seed)
    drawn = [(name, _draw(kind, sampler)) for name, (kind, count) in KINDS.items() for _ in range(count)]
    return [
        SweepRow(replace(call, name=f"{SWEEP}-{number:02}-{name}"), mask)
        for number, (name, (call, mask)) in enumerate(drawn)
    ]


def measure_sweep(row: SweepRow, libraries: Sequence[str], device: torch.device, rounds: int) -> list[Result]:
    results = measure_call(row.call, (NON_STRICT, *libraries), device, rounds)
    return [replace(result, call=str(row), masked=bool(row.mask)) for result in results]
