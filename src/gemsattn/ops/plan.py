"""Chooses the backend and the config of each pass. This is where a call's tile sizes are chosen.

Nothing is searched or timed. The configs stand in tables of rules: ours are the YAML files in `configs/`, and
`runtime.tables` reads and matches those and the user's. `Planner.choose` takes the first rule that matches the pass's
`ConfigKey`, whose backend accepts the call, and whose kernels compile and fit the device.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..backends.interface import Backend
from ..core.params import FwdRefs
from ..core.support import UnsupportedReason
from ..runtime import tables
from ..runtime.compile import CompileError, forget_failures
from ..runtime.device import Device
from ..runtime.launch import Launch
from ..runtime.passes import PassBuilder
from ..runtime.tables.config import KernelConfig
from ..runtime.tables.key import ConfigKey, config_key_of
from ..runtime.tables.schema import Rule
from .backends import load_backend
from .devices import required_device
from .prepared import Tensors

# They see each pass that is planned, also if it is then handed back. A cached layout is not planned again.
watchers: list[Callable[[FwdRefs, ConfigKey], None]] = []

UNTUNED = UnsupportedReason(
    "untuned GPU (run gemsattn tune)",
    "the shipped tiles were never timed on this GPU, and PyTorch has a fused kernel for this call; "
    "`gemsattn tune` finds out which is faster",
)
_USUAL_SIZES = 4096, 4096, 16, 4096, 4096, 1600  # of a `ConfigKey`: 4,096 tokens, and 16 tiles for each multiprocessor
_FLASH_PAGE = 256  # PyTorch's FlashAttention-2 takes pages of multiples of this


class Plan(NamedTuple):
    """Holds the rule that was chosen for a pass, and its config: the backend, the tile sizes, the stages and so on."""

    name: str  # "hopper forward"
    rule: Rule
    config: KernelConfig


class NoPlanError(NotImplementedError):
    """Says that no rule gives a kernel for a pass, or that a rule hands the call back to PyTorch."""

    def __init__(self, reason: UnsupportedReason) -> None:
        super().__init__(reason.message)
        self.reason = reason


def _flash_attention_takes(params: FwdRefs, device: Device) -> bool:
    """Says whether PyTorch's FlashAttention-2 runs a packed call. `varlen_attn` has no math path to fall back to."""
    dim = params.q.shape[3]
    has_kernel = params.q.dtype.itemsize == params.k.dtype.itemsize == 2 and dim <= 256 and dim % 8 == 0
    has_layout = params.scoring.alibi_slopes is None and not (params.is_paged and params.k.shape[2] % _FLASH_PAGE)
    return has_kernel and has_layout and not 0 < device.capability < 80


def needs_tuning(rule: Rule, params: FwdRefs, device: Device) -> bool:
    """Says whether a forward could beat a fused kernel of PyTorch's only by a rule's tiles, which nobody has timed.

    With a mask it wins by the blocks that it skips. A bias counts as one: PyTorch's fused ops get every mask that way.
    A simulation has timed neither packed calls nor the deterministic backward, which runs on the portable kernels.
    """
    if not tables.is_guess(rule, device) or rule.config is None or params.has_tensor_mask:
        return False
    if params.has_sequences:
        return _flash_attention_takes(params, device)
    return not tables.is_simulated(rule, device) or torch.are_deterministic_algorithms_enabled()


def _against_invariance(params: FwdRefs) -> str | None:
    """Returns the reason why a forward cannot be batch-invariant, if there is one."""
    if params.scoring.bias is not None:
        return "a bias or an additive mask is rounded by what else its block holds; pass a bool mask or a score_mod"
    if params.dropout is not None:
        return "dropout draws by a token's place in the batch"
    return f"num_splits={params.num_splits} would divide the keys by their number" if params.num_splits > 1 else None


class Planner:
    """Chooses a rule for each pass, and has its backend add the launches to a builder.

    With `may_hand_back` it obeys the rules that leave a call to PyTorch, and leaves it one that `needs_tuning` too.
    """

    def __init__(self, builder: PassBuilder, may_hand_back: bool = False) -> None:
        self.builder, self.may_hand_back = builder, may_hand_back
        # If a pass has to wait for the compiler, these are compiled in the same time.
        self.needed_later: Callable[[], Iterable[Launch]] = tuple
        self._failure: str | None = None  # of the last rule that did not compile

    def rules(self, params: FwdRefs, config_key: ConfigKey) -> Iterable[Rule]:
        """Returns the rules that match a pass, in the order in which they are tried."""
        for watch in watchers:
            watch(params, config_key)
        return tables.in_force(self.builder.device).matching(config_key)

    def _invariant_rules(self, params: FwdRefs, config_key: ConfigKey) -> Iterable[Rule]:
        """Returns variants of one rule for all calls of these dtypes and head dims: that of a long, causal one."""
        if (reason := _against_invariance(params)) is not None:
            message = f"gemsattn.batch_invariant is on, and {reason}"
            raise NoPlanError(UnsupportedReason("not batch-invariant", message))
        spec, device = config_key.spec, self.builder.device
        usual = spec._replace(features=("causal", *{"float8_keys"}.intersection(spec.features)))
        for rule in tables.in_force(device).matching(ConfigKey(usual, *_USUAL_SIZES)):
            if rule.config is not None and (backend := load_backend(rule.config.family, device)):
                configs = backend.invariant_configs(params, spec, rule.config)
                if configs:
                    return [replace(rule, config=config) for config in configs]
        return []

    def fits(self, rule: Rule) -> bool:
        """Compiles the launches that were added under a rule, and says whether they fit the device."""
        try:
            return self.builder.compile(self.needed_later)
        except CompileError as error:
            self._failure = f"gemsattn passes over {rule.origin}, which failed to compile: {error}"
            warnings.warn(self._failure, stacklevel=2)
            return False

    def choose(
        self,
        params: FwdRefs,
        direction: str,
        add_launches: Callable[[Backend, KernelConfig], None],
        deterministic: bool = False,
    ) -> Plan:
        """Returns the plan of the first rule that works, or raises `NoPlanError`.

        `add_launches` adds the pass's launches under a rule's config. If they do not fit, they are taken back and the
        next rule is tried.
        """
        builder, device = self.builder, self.builder.device
        config_key = config_key_of(params, direction, deterministic, device)
        self._failure = None
        rules = self.rules(params, config_key)
        for rule in self._invariant_rules(params, config_key) if params.is_invariant else rules:
            if (config := rule.config) is None:
                if self.may_hand_back and self._failure is not None:
                    raise NoPlanError(UnsupportedReason("no kernel", self._failure))
                if self.may_hand_back:
                    message = f"{rule.origin} hands this call back to PyTorch, which is faster"
                    raise NoPlanError(UnsupportedReason("faster in PyTorch", message))
            elif self.may_hand_back and not params.is_invariant and needs_tuning(rule, params, device):
                raise NoPlanError(UNTUNED)
            elif (backend := load_backend(config.family, device)) and backend.accepts(params, config_key.spec, config):
                mark = builder.mark()
                add_launches(backend, config)
                if self.fits(rule):
                    builder.count_as(name := f"{config.family} {direction}".replace("_", " "))
                    return Plan(name, rule, config)
                builder.roll_back_to(mark)
        if not self.may_hand_back:  # the call raises, and whoever repeats it may have freed the disk
            forget_failures()
        names = ", ".join(table.name for table in tables.in_force(device).tables)
        raise NoPlanError(
            UnsupportedReason(
                "no kernel", f"no rule in {names} gives a kernel that fits {device.name} for {config_key}"
            )
        )


def new_planner(tensors: Tensors, where: torch.device, may_hand_back: bool = False) -> Planner:
    return Planner(PassBuilder(tensors, where, required_device(where)), may_hand_back)


class FirstRulePlanner(Planner):
    """Takes the first rule that a backend accepts, without compiling anything and without being watched."""

    def rules(self, params: FwdRefs, config_key: ConfigKey) -> Sequence[Rule]:
        return [*tables.in_force(self.builder.device).matching(config_key)]

    def fits(self, rule: Rule) -> bool:
        return True
