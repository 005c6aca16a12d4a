"""The rows that measure host time."""

from dataclasses import replace

import torch

from . import patterns
from .host import HostRow
from .rows import CallRow, Pass
from .timing import NO_CUDNN, STOCK

_PASSES: tuple[Pass, ...] = ("forward", "train")
PREFILL = CallRow("host-prefill", 2, 12, 12, 512, 512, 64, causal=True, passes=("forward",))
_DECODE = replace(PREFILL, name="host-decode", len_q=1, causal=False)
TRAIN = replace(PREFILL, name="host-train", passes=("train",))
# With 512 keys these dtypes would wait for the GPU, which would hide what the hook costs.
_SHORT = replace(PREFILL, len_q=32, len_k=32)


def _masked(call: CallRow) -> CallRow:
    return replace(call, name=f"{call.name}-mask", causal=False, pattern=patterns.right_padded)


def _left_to_pytorch(name: str, call: CallRow, disabled: bool = False) -> list[HostRow]:
    """Returns a row for each pass. The same backend runs in both processes, so the baseline is stock's default."""
    calls = [replace(call, name=f"{name}-{timed}", passes=(timed,)) for timed in _PASSES]
    return [HostRow(each, (STOCK,), disabled=disabled, falls_back=not disabled) for each in calls]


HOST_ROWS = (
    HostRow(_DECODE, (STOCK,)),
    HostRow(_masked(_DECODE)),
    # cuDNN would stall for about 50 ms on each new length.
    HostRow(replace(_DECODE, name="host-decode-fresh"), (NO_CUDNN,), fresh_lengths=True, chains=3, rounds=20),
    HostRow(PREFILL, (STOCK,)),
    HostRow(_masked(PREFILL)),
    HostRow(TRAIN, (STOCK,)),
    HostRow(_masked(TRAIN)),
    HostRow(replace(_masked(TRAIN), name="host-train-dropout", dropout=0.1)),
    HostRow(replace(TRAIN, name="host-train-varlen"), (STOCK,), varlen=True),  # which does not ask `sdpa_kernel`
    *_left_to_pytorch("host-disabled", PREFILL, disabled=True),
    *_left_to_pytorch("host-fallback-math", replace(_SHORT, dtype=torch.float64)),
    *_left_to_pytorch("host-fallback-fused", replace(_SHORT, dtype=torch.float32, dim=256)),
)
