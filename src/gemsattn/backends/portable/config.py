"""The settings of the portable kernels, and the calls that they refuse."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ...core.layout import ROW_PADDING
from ...runtime.tables import values
from ...runtime.tables.config import TILE_SIDE, CallSet, KernelConfig, Refusal, setting

AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_MFMA_SIZE = partial(values.number, allowed=(0, 16, 32), expected="0, 16 or 32")


@dataclass(frozen=True)
class PortableConfig(KernelConfig):
    family = "portable"

    dq_block_m: int | None = setting(TILE_SIDE, None)
    dq_block_n: int | None = setting(TILE_SIDE, None)
    waves_per_eu: int | None = setting(partial(values.count, high=32), None)
    matrix_instr_nonkdim: int | None = setting(_MFMA_SIZE, None)
    kpack: int | None = setting(partial(values.number, allowed=(1, 2), expected="1 or 2"), None)

    def refusals(self, calls: CallSet) -> Iterator[Refusal]:
        if self.block_m.bit_count() != 1:
            yield Refusal("block_m", f"the portable family's block_m must be a power of two, got {self.block_m}")
        if calls.direction == "forward":
            if self.pack_heads and "dropout" in calls.features:  # dropout draws for blocks of one head
                yield Refusal("pack_heads", "pack_heads does not go with dropout")
            return
        kind = "tangent" if calls.direction == "tangent" else "backward"
        for key, rows in (("block_m", self.block_m), ("dq_block_m", self.dq_block_m or 0)):
            if rows > ROW_PADDING:
                yield Refusal(key, f"a {kind}'s {key} is at most {ROW_PADDING}")
