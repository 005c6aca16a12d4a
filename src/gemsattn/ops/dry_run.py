"""Dry runs, which plan and compile a pass without running it: for `explain()`, the tuner and `gemsattn compile`.

The tensors may be on the meta device, and the GPU need not be there.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import TensorRef
from ..core.params import FwdParams, FwdRefs, NewTokens, learned_places, output_dtype
from ..core.support import UnsupportedReason
from ..runtime.compile import find_binaries
from ..runtime.device import Device
from ..runtime.launch import FlatLaunch, Launch
from ..runtime.passes import PassBuilder
from ..runtime.tables.key import ConfigKey
from ..runtime.tables.schema import Rule
from .backward import plan_dry_backward
from .binding import bind, binding_of
from .devices import required_device
from .flat_call import flatten
from .forward import plan_forward, with_new_seed
from .kvcache import NEW_NAMES, bind_new_tokens, plan_append, rotates_per_token
from .plan import NoPlanError, Plan, Planner


class Compiled(NamedTuple):
    plan: Plan | None  # an empty call needs none
    launches: list[Launch]
    binaries: list[Any]  # Triton's, one for each launch; none under the interpreter


class _DryRunBuilder(PassBuilder):
    def ref(self, slot: int, view: Tensor | None = None) -> TensorRef:
        """Reads no address, which a wrapper or a fake tensor lacks. Alignment changes no binary."""
        assert view is not None
        return TensorRef(slot, 0, view.shape, view.stride(), view.dtype)

    def _address(self, tensor: Tensor) -> int:
        """Identifies the tensor's first element by the tensor that it views, and its offset there."""
        return id(tensor if tensor._base is None else tensor._base) + int(tensor.storage_offset())


class _OneRulePlanner(Planner):
    def __init__(self, builder: PassBuilder, rule: Rule) -> None:
        super().__init__(builder)
        self._rule = rule

    def rules(self, params: FwdRefs, config_key: ConfigKey) -> Iterable[Rule]:
        return [self._rule]

    def fits(self, rule: Rule) -> bool:
        return self.builder.compile()


def compile_pass(
    params: FwdParams,
    direction: str = "forward",
    deterministic: bool = False,
    *,
    device: Device | None = None,
    rule: Rule | None = None,
    may_hand_back: bool = False,
    new: NewTokens | None = None,
) -> Compiled | UnsupportedReason:
    """Compiles one pass by the tables in force. A given `rule` is tried alone, and raises if it fails to compile."""
    call = flatten(params)
    tensors = (*call.tensors, *((None,) * 4 if new is None else (new.k, new.v, new.cos, new.sin)))
    binding, where = binding_of((*call.tensor_names, *NEW_NAMES), tensors), params.q.device
    builder = _DryRunBuilder(tensors, where, device or required_device(where))
    planner = Planner(builder, may_hand_back) if rule is None else _OneRulePlanner(builder, rule)
    refs = with_new_seed(builder, bind(builder, params, binding))
    if new is not None:
        refs = plan_append(builder, refs, bind_new_tokens(builder, new, binding), rotates_per_token(refs))
    try:
        if direction == "forward":
            out = builder.scratch((*refs.q.shape[:3], refs.v.shape[3]), output_dtype(refs.q))
            plan = plan_forward(planner, refs, out, builder.scratch(refs.q.shape[:3], torch.float32))
        else:
            plan = next(
                iter(plan_dry_backward(planner, refs, (direction,), deterministic, learned_places(params))), None
            )
    except NoPlanError as error:
        return error.reason
    launches = builder.launches
    binaries = [] if builder.device.target is None else find_binaries([*map(FlatLaunch, launches)], builder.device)
    return Compiled(plan, launches, [binary.compiled for binary in binaries])
