"""The settings of the Hopper kernels, and the calls that they refuse."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...runtime.device import Device
from ...runtime.tables import values
from ...runtime.tables.config import STAGE_COUNT, CallSet, KernelConfig, Refusal, setting

WIDEST_ACCUMULATOR = 256  # columns, which take half of a warpgroup's registers
_WITH_FLOAT8 = ("float8_keys", "causal", "window", "grouped")


@dataclass(frozen=True)
class HopperConfig(KernelConfig):
    """Configures the Hopper kernels.

    A warpgroup owns 64 rows. A forward's `block_m` chooses its kernel: 64 rows for decoding, more for the persistent
    one. So does a backward's `block_n`: 128 keys for one pass, 64 for two.
    """

    family = "hopper"
    needs_self_check = True

    mask_stages: int = setting(STAGE_COUNT, 2)
    out_buffers: bool = setting(values.flag, True)
    first_stores: bool = setting(values.flag, False)

    @staticmethod
    def runs_on(device: Device) -> bool:
        return device.arch == "sm90"

    def refusals(self, calls: CallSet) -> Iterator[Refusal]:
        if tuple(calls.dtypes) == ("float32",):
            yield Refusal("dtype", "the Hopper kernels take no float32")
        if calls.value_dim.most <= 64 < calls.least_dim and calls.head_dim.most <= 128:
            yield Refusal("value_dim", "at head dims from 65 to 128 the Hopper kernels take a value_dim above 64")
        if calls.direction == "forward" and self.block_m == 64:
            yield from self._decoding_refusals(calls)
        elif calls.direction == "forward":
            yield from self._forward_refusals(calls)
            if "float8_keys" in calls.features or tuple(calls.dtypes) == ("float8",):
                yield from self._float8_refusals(calls)
        elif calls.direction == "backward":
            yield from self._backward_refusals(calls)
        else:
            yield Refusal("family", f"the {calls.direction.replace('_', ' ')} is portable only")

    def _decoding_refusals(self, calls: CallSet) -> Iterator[Refusal]:
        if not self.pack_heads:
            yield Refusal("block_m", "without pack_heads the Hopper forward takes a block_m of 128 or 192")
        if self.block_n not in ((32, 64, 128) if calls.value_dim.least <= 128 else (32, 64)):
            yield Refusal("block_n", "Hopper's decoding takes a block_n of 32 or 64, or 128 up to a value_dim of 128")
        if self.value_slices > 1:
            yield Refusal("value_slices", "Hopper's decoding does not slice the values")
        if tuple(calls.dtypes) == ("float8",):
            yield Refusal("dtype", "Hopper's decoding takes no fp8")
        for feature in ("mask", "bias", "dropout", "float8_keys"):
            if feature in calls.features:
                yield Refusal("with", f"Hopper's decoding takes no call with {feature}")

    def _forward_refusals(self, calls: CallSet) -> Iterator[Refusal]:
        has_cache = "cache" in calls.features or "paged" in calls.features
        if calls.least_dim > 128:
            if self.block_m != 128:
                yield Refusal("block_m", "beyond head dim 128 the Hopper forward takes a block_m of 128")
            if not self.out_buffers:
                yield Refusal("out_buffers", "beyond head dim 128 the Hopper forward needs out_buffers")
            if has_cache:
                yield Refusal("with", "beyond head dim 128 the Hopper forward takes no cache")
        if self.block_m not in (128, 192):
            yield Refusal("block_m", "the Hopper forward takes a block_m of 128 or 192")
        if self.block_m == 192 and "score_mod" in calls.features:  # a function of unknown size needs the registers
            yield Refusal("block_m", "with a score_mod the Hopper forward takes a block_m of 128")
        if self.block_n > (128 if self.block_m == 192 else 256):  # ptxas gives four warpgroups 128 registers a thread
            yield Refusal("block_n", "the Hopper forward takes a block_n of at most 256, or 128 with a block_m of 192")
        if calls.value_dim.least > WIDEST_ACCUMULATOR * self.value_slices:
            yield Refusal("value_dim", "the Hopper forward takes at most 256 columns for each of its value_slices")
        if self.value_slices > 1 and min(calls.value_dim.most, calls.head_dim.most) <= WIDEST_ACCUMULATOR:
            yield Refusal("value_slices", "the Hopper forward slices only values of more than 256 columns")
        if self.stages < 2:
            yield Refusal("stages", "the Hopper forward needs at least 2 stages")
        if "split" in calls.features:
            yield Refusal("with", "the Hopper forward does not split")
        if "mask" in calls.features and self.block_n < 128:  # TMA moves 16 bytes or more
            yield Refusal("block_n", "with a mask the Hopper forward takes a block_n from 128")
        if has_cache and (self.block_m != 128 or self.block_n < 32):  # its producer needs a warpgroup's registers
            key = "block_m" if self.block_m != 128 else "block_n"
            yield Refusal(key, "with a cache the Hopper forward takes a block_m of 128 and a block_n from 32")

    def _float8_refusals(self, calls: CallSet) -> Iterator[Refusal]:
        if self.block_n not in (64, 128):
            yield Refusal("block_n", "in fp8 the Hopper forward takes a block_n of 64 or 128")
        if not self.out_buffers:
            yield Refusal("out_buffers", "in fp8 the Hopper forward needs out_buffers")
        if calls.least_dim > 128:
            yield Refusal(calls.dim_key, "in fp8 the Hopper forward takes a head_dim of at most 128")
        for feature in calls.features:
            if feature not in _WITH_FLOAT8:
                yield Refusal("with", f"in fp8 the Hopper forward takes no call with {feature}")

    def _backward_refusals(self, calls: CallSet) -> Iterator[Refusal]:
        features = calls.features
        if self.block_m != 64 or self.block_n not in (64, 128):
            key = "block_m" if self.block_m != 64 else "block_n"
            yield Refusal(key, "the Hopper backward takes only a block_m of 64 and a block_n of 64 or 128")
        for feature in ("cache", "paged"):  # TMA cannot find the ends of the sequences in a cache
            if feature in features:
                yield Refusal("with", f"the Hopper backward takes no call with {feature}")
        for feature in ("mask", "bias"):
            if self.block_n == 64 and feature in features:
                yield Refusal("with", f"with a block_n of 64 the Hopper backward takes no call with {feature}")
        # TMA would bring the rows behind a sequence's last, which may hold NaN.
        if "bias" in features and "packed" in features:
            yield Refusal("with", "the Hopper backward takes no packed call with a bias")
        # Malformed offsets could make a tile wait for its turn for ever.
        if self.block_n == 128 and "deterministic" in features and "packed" in features:
            yield Refusal("block_n", "for deterministic packed calls the Hopper backward takes a block_n of 64")
        if calls.least_dim > WIDEST_ACCUMULATOR:
            yield Refusal(calls.dim_key, "the Hopper backward takes a head_dim of at most 256")
        if self.block_n == 128 and calls.least_dim > 128:  # one pass holds both dk and dv in a warpgroup's registers
            yield Refusal("block_n", "beyond head dim 128 the Hopper backward takes a block_n of 64")
