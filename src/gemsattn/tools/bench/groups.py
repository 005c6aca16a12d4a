"""Sorts results into the few groups that the plot shows. A group follows from the kind of a row, not from its sizes."""

from typing import NamedTuple

from .decoding_rows import DecodingRow
from .deterministic import DeterministicRow
from .flex_rows import BlockMaskRow, FlexHostRow, FlexRow
from .forward_mode import JvpRow
from .host import HostRow
from .invariant import InvariantRow
from .jobs import FRESH, JobRow
from .rows import CallRow, JaggedRow, LayerRow, PackedRow, ServingRow
from .selection import Row
from .sweep import SweepRow
from .timing import FLEX

WALL_CLOCK = "By the wall clock, over stock PyTorch"
OUR_WALL_CLOCK = "By the wall clock, over our SDPA"
GPU_TIME = "By GPU time, over stock PyTorch"
OTHER_BASELINE = "By GPU time, over another baseline"


class Group(NamedTuple):
    heading: str
    name: str


GROUPS = {
    "fresh": Group(WALL_CLOCK, "Whole jobs, on new lengths"),
    "steady": Group(WALL_CLOCK, "Whole jobs, on lengths met before"),
    "unpadded": Group(WALL_CLOCK, "A packed step, over a padded one"),
    "host": Group(WALL_CLOCK, "Host time of a short call"),
    "hook": Group(WALL_CLOCK, "Host time of a call left to PyTorch"),
    "block mask": Group(WALL_CLOCK, "Building a block mask"),
    "flex host": Group(OUR_WALL_CLOCK, "Host time of flex_attention"),
    "forward": Group(GPU_TIME, "Dense forward"),
    "backward": Group(GPU_TIME, "Dense backward and training"),
    "masks": Group(GPU_TIME, "Masks and biases"),
    "packed": Group(GPU_TIME, "Packed sequences"),
    "decoding": Group(GPU_TIME, "Decoding"),
    "jvp": Group(GPU_TIME, "Forward mode"),
    "flex": Group(OTHER_BASELINE, "Functions, over FlexAttention"),
    "table": Group(OTHER_BASELINE, "A learned table, over our causal call"),
    "layers": Group(OTHER_BASELINE, "Sinks and softcap, over FlexAttention"),
    "fp8": Group(OTHER_BASELINE, "fp8, over our bfloat16"),
    "pages": Group(OTHER_BASELINE, "Paged cache, over our simpler calls"),
    "skewed": Group(OTHER_BASELINE, "Skewed lengths, over even ones"),
    "latent": Group(OTHER_BASELINE, "Latent attention, over FlashMLA"),
    "deterministic": Group(OTHER_BASELINE, "Deterministic, over our default"),
    "invariant": Group(OTHER_BASELINE, "Batch-invariant, over our default"),
}


def _call_kind(call: CallRow, timed: str) -> str:
    if call.len_q == 1:
        return "decoding"
    if call.pattern is not None or call.bias:
        return "masks"
    return "forward" if timed == "forward" else "backward"


def kind_of(row: Row, timed: str) -> str | None:
    """Returns the key in `GROUPS` for a pass of the row, or None for a row without a baseline, such as a first call."""
    match row:
        case JobRow(packed=True):
            return "unpadded"
        case JobRow():
            return "fresh" if timed == FRESH else "steady"
        case HostRow():
            return "host" if row.runs_on_ours else "hook"
        case CallRow():
            return _call_kind(row, timed)
        case SweepRow():
            return _call_kind(row.call, timed)
        case PackedRow() | JaggedRow():
            return "packed"
        case LayerRow():
            return "layers"
        case ServingRow():
            return "fp8" if row.float8 else "pages"
        case DecodingRow(is_latent=True):
            return "latent"
        case DecodingRow():
            return "skewed" if row.skewed and row.form in ("cache", "mask") else "pages"
        case DeterministicRow():
            return "deterministic"
        case InvariantRow():
            return "invariant"
        case JvpRow():
            return "jvp"
        case FlexRow():
            return "flex" if row.baseline == FLEX else "table"
        case FlexHostRow():
            return "flex host"
        case BlockMaskRow():
            return "block mask"
    return None
