"""A rule's `use`: the settings that all backends share, and the registry of their own config types."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from ...core.spec import Spec
from ..device import Device
from . import values
from .yaml_nodes import Node

Parser = Callable[[Node, str], Any]  # reads the value of a key

_SIDES = (16, 32, 64, 128, 256, 512)
TILE_SIDE = partial(values.number, allowed=_SIDES, expected="a power of two from 16 to 512")
STAGE_COUNT = partial(values.count, low=1, high=16)
# Three warpgroups have 192 rows between them.
_TILE_HEIGHT = partial(values.number, allowed=(*_SIDES, 192), expected="a power of two from 16 to 512 (or 192)")
_WARP_COUNT = partial(values.number, allowed=(1, 2, 4, 8, 16, 32), expected="a power of two from 1 to 32")
_WAVE_COUNT = partial(values.count, high=4096)


def setting(parse: Parser, default: Any = dataclasses.MISSING) -> Any:
    """Declares a field of a config, whose name is its key in a table."""
    return dataclasses.field(default=default, metadata={"parse": parse})


class Bounds(NamedTuple):
    least: int
    most: float  # infinite for an open range


class CallSet(NamedTuple):
    """Describes the calls that a rule matches in one pass, or just those of one `Spec`."""

    direction: str
    dtypes: Collection[str]
    features: Collection[str]  # that all of them have
    head_dim: Bounds
    value_dim: Bounds

    @property
    def dim_key(self) -> str:
        """Names the range that bounds the larger head dim from below."""
        return "value_dim" if self.value_dim.least > self.head_dim.least else "head_dim"

    @property
    def least_dim(self) -> int:
        return max(self.head_dim.least, self.value_dim.least)


class Refusal(NamedTuple):
    key: str  # in `when` or `use`: the one to change
    reason: str


@dataclass(frozen=True)
class KernelConfig:
    """Holds the tile sizes and other settings of a pass's kernels. docs/tuning.md explains each.

    Each backend subclasses it with its own settings and its refusals.
    """

    family: ClassVar[str]  # the backend's name, in tables and as a folder of `backends`
    needs_self_check: ClassVar[bool] = False  # whether `ops.self_check` must pass first, on an untested Triton

    block_m: int = setting(_TILE_HEIGHT)
    block_n: int = setting(TILE_SIDE)
    stages: int = setting(STAGE_COUNT)
    warps: int = setting(_WARP_COUNT, 4)
    precision: str = setting(partial(values.name, known=("ieee", "bf16x6")), "ieee")
    section_waves: int = setting(_WAVE_COUNT, 0)  # the L2 swizzle
    split_below: int = setting(_WAVE_COUNT, 0)  # split-KV, and the GQA split
    split_keys: int = setting(partial(values.count, low=1, high=2**20), 256)
    dq_stages: int | None = setting(STAGE_COUNT, None)
    value_slices: int = setting(partial(values.count, low=1, high=32), 1)
    pack_heads: bool = setting(values.flag, False)  # PackGQA
    survey: bool = setting(values.flag, True)  # whether to build a block mask

    @staticmethod
    def runs_on(device: Device) -> bool:
        return True

    def refusals(self, calls: CallSet) -> Iterator[Refusal]:
        """Yields each reason why the backend takes none of these calls under this config."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.block_m} queries x {self.block_n} keys, {self.warps} warps, {self.stages} stages"


@functools.lru_cache(maxsize=1024)
def takes(config: KernelConfig, spec: Spec) -> bool:
    """Says whether a config has no refusal for a kind of call."""
    dims = Bounds(spec.head_dim, spec.head_dim), Bounds(spec.value_dim, spec.value_dim)
    return not any(config.refusals(CallSet(spec.direction, (spec.dtype,), spec.features, *dims)))


BACKENDS: dict[str, type[KernelConfig]] = {}  # by name; `gemsattn.backends` registers them


def register(config_type: type[KernelConfig]) -> None:
    BACKENDS[config_type.family] = config_type
