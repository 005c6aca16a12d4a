"""What the planner and the tuner ask of a backend. Each `config` is of the backend's own type."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..core.layout import TensorRef
from ..core.params import BwdRefs, FwdRefs, Gradients, Outputs
from ..core.spec import Spec
from ..runtime.device import Device
from ..runtime.passes import PassBuilder
from ..runtime.tables.config import KernelConfig
from .search import Problem

if TYPE_CHECKING:
    from .helpers.statistics import Statistics


class TangentRefs(NamedTuple):
    """Describes a tangent pass: a forward that has run, and the tangents of its inputs."""

    forward: FwdRefs
    outputs: Outputs[TensorRef]
    tangents: Sequence[TensorRef | None]  # of q, k, v, the bias and the sinks; `None` is zero


class Backend(Protocol):
    """Describes a backend's `launch` module, which adds launches to a builder and never sees a tensor."""

    def accepts(self, params: FwdRefs, spec: Spec, config: Any) -> bool:
        """Says whether it takes a call: the config has no refusal, and what a `Spec` leaves out is supported too."""

    def reads_bool_mask(self, params: FwdRefs, config: Any) -> bool:
        """Says whether the forward takes a bool mask as bytes. Otherwise it gets bits, as every backward does."""

    def invariant_configs(self, params: FwdRefs, spec: Spec, config: Any) -> Sequence[KernelConfig]:
        """Returns the configs to try for a batch-invariant forward, which all give a row the bits of `config`.

        Whether it offers any may depend only on the config, the dtypes and the head dims.
        """

    def forward(
        self, builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None, config: Any
    ) -> None:
        """Adds the launches that write `out`, and `lse` if it is wanted."""

    def backward(
        self, builder: PassBuilder, params: BwdRefs, grads: Gradients[TensorRef], stats: "Statistics", config: Any
    ) -> None:
        """Adds the launches that fill in `stats` and write `grads`, whose dk and dv may be split over more heads."""

    def bias_backward(
        self, builder: PassBuilder, params: BwdRefs, total: TensorRef, stats: "Statistics", has_stats: bool, config: Any
    ) -> None:
        """Adds the launches that sum the bias's gradient into `total`. A backend that refuses that pass has none."""

    def captured_backward(
        self,
        builder: PassBuilder,
        params: BwdRefs,
        totals: Sequence[TensorRef | None],
        stats: "Statistics",
        has_stats: bool,
        config: Any,
    ) -> None:
        """Adds the launches that sum the gradients of a `score_mod`'s tensors into `totals`, as a bias gradient."""

    def tangent(self, builder: PassBuilder, params: TangentRefs, into: Outputs[TensorRef], config: Any) -> None:
        """Adds the launches that write the outputs' tangents. A backend that refuses that pass has none."""


class SearchSpace(Protocol):
    """Describes a backend's `search` module."""

    def starts(self, problem: Problem) -> list[KernelConfig]:
        """Returns the configs from which a search sets out, the most promising first."""

    def neighbours(self, config: Any, problem: Problem, device: Device) -> Iterator[KernelConfig]:
        """Yields the configs that are one step away, in the setting that matters most first."""
