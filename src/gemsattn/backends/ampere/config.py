"""The settings of the Ampere kernels, and the calls that they refuse."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ...core.layout import ROW_PADDING
from ...runtime.device import Device
from ...runtime.tables import values
from ...runtime.tables.config import CallSet, KernelConfig, Refusal, setting

MAX_HEAD_DIM = 256
_MMA_ROWS, _MMA_COLUMNS = 16, 8
_MOST_ACCUMULATED = 160 * 32  # floats of a warp. Its threads need the rest of their 255 registers for the scores


@dataclass(frozen=True)
class AmpereConfig(KernelConfig):
    """Configures the Ampere kernels.

    A forward's warps share out the queries. A backward's share out the keys, and `column_warps` of them take the same
    keys but other queries, and then other columns of dk and dv.
    """

    family = "ampere"
    needs_self_check = True

    column_warps: int = setting(partial(values.number, allowed=(1, 2, 4), expected="1, 2 or 4"), 1)

    @staticmethod
    def runs_on(device: Device) -> bool:
        """Says yes from Ampere on, except on Hopper, whose own kernels are faster."""
        return device.capability >= 80 and device.arch != "sm90"

    def refusals(self, calls: CallSet) -> Iterator[Refusal]:
        if not {"float16", "bfloat16"} & set(calls.dtypes):
            yield Refusal("dtype", "the Ampere kernels take only float16 and bfloat16")
        if calls.least_dim > MAX_HEAD_DIM:
            yield Refusal(calls.dim_key, f"the Ampere kernels take a head_dim of at most {MAX_HEAD_DIM}")
        for feature in ("float8_keys", "split", "deterministic"):
            if feature in calls.features:
                yield Refusal("with", f"the Ampere kernels take no call with {feature}")
        if self.stages != 1:
            yield Refusal("stages", "the Ampere kernels take 1 stage")
        if self.warps > 8:  # more would leave a thread only 128 registers
            yield Refusal("warps", "the Ampere kernels take at most 8 warps")
        if self.block_m.bit_count() != 1:
            yield Refusal("block_m", f"the Ampere family's block_m must be a power of two, got {self.block_m}")
        if calls.direction == "forward":
            yield from self._forward_refusals(calls)
        elif calls.direction == "backward":
            yield from self._backward_refusals(calls)
        else:
            yield Refusal("family", f"the {calls.direction.replace('_', ' ')} is portable only")

    def _forward_refusals(self, calls: CallSet) -> Iterator[Refusal]:
        if self.block_m < _MMA_ROWS * self.warps:
            yield Refusal("block_m", f"the Ampere forward needs {_MMA_ROWS} queries for each warp")
        if self.block_m * max(calls.value_dim.least, self.block_n) > _MOST_ACCUMULATED * self.warps:
            yield Refusal("warps", "the Ampere forward needs more warps to hold this tile in registers")

    def _backward_refusals(self, calls: CallSet) -> Iterator[Refusal]:
        if self.column_warps > self.warps:
            yield Refusal("column_warps", "column_warps are some of the warps, and cannot be more")
        if self.block_n * self.column_warps < _MMA_ROWS * self.warps:
            yield Refusal("block_n", f"the Ampere backward needs {_MMA_ROWS} keys for each warp")
        if not _MMA_COLUMNS * self.column_warps <= self.block_m <= ROW_PADDING:
            reason = f"from {_MMA_COLUMNS} for each of its column_warps, up to {ROW_PADDING}"
            yield Refusal("block_m", f"the Ampere backward takes a block_m {reason}")
        if self.block_n * max(calls.least_dim + calls.value_dim.least, self.block_m) > _MOST_ACCUMULATED * self.warps:
            yield Refusal("warps", "the Ampere backward needs more warps to hold this tile in registers")
