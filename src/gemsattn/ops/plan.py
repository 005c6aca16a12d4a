"""From a call to the rule, the kernel family and the binaries that serve it. Plans are cached."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from ..core.layout import on_meta
from ..core.params import BwdParams, FwdParams, Gradients, Outputs, output_dtype
from ..runtime import tables
from ..runtime.device import Device, describe
from ..runtime.launch import Batch, Launch, compile_ahead, compile_launch, fits, run
from ..runtime.query import classify, variant
from ..runtime.rules import Query, Rule, Tiles
from .families import Family, load_family
from .support import Objection, device_objection

_Found = TypeVar("_Found")
_lock = threading.RLock()


@dataclass(frozen=True)
class Plan:
    name: str  # "hopper forward"
    rule: Rule
    tiles: Tiles
    family: Family
    device: Device
    binaries: tuple[Any, ...]

    def run(self, launches: Sequence[Launch], where: torch.device) -> None:
        run(Batch(self.name, self.binaries, launches, self.device), where)


def _dry_launches(family: Family, params: FwdParams, query: Query, tiles: Tiles, device: Device) -> list[Launch]:
    """A call's launches on tensors that have no memory, which is enough to compile them."""
    from ..backends.helpers.block_masks import pack
    from ..backends.helpers.launch import statistics
    from ..backends.portable.launch import bias_backward

    q, k, v = map(on_meta, (params.q, params.k, params.v))
    dropout = params.dropout and params.dropout._replace(seed=q.new_empty((), dtype=torch.int64))
    params = params._replace(q=q, k=k, v=v, dropout=dropout)
    len_k = params.longest[1]
    for mask in (params.masking.mask, params.scoring.bias):
        if mask is not None:
            mask = q.new_empty((1, 1, 1, len_k), dtype=mask.dtype)
            params = params.with_dense_mask(mask if mask.is_floating_point() else pack(mask, len_k, device))
    out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=output_dtype(q))
    outputs = Outputs(out, q.new_empty(q.shape[:3], dtype=torch.float32))
    if query.direction == "forward":
        return family.forward(params, outputs, tiles, device)
    backward_params = BwdParams(params, outputs, outputs.out, deterministic="deterministic" in query.features)
    stats = statistics(params)
    if query.direction == "backward":
        return family.backward(backward_params, Gradients(q, k, v), stats, tiles, device)
    return bias_backward(backward_params, cast(torch.Tensor, params.scoring.bias), 1, stats, tiles, device)


def _dry_packing(params: FwdParams) -> list[Launch]:
    """It belongs to no plan, but would be compiled right after."""
    from ..backends.helpers.block_masks import bit_packing

    mask = params.masking.mask
    if mask is None or mask.dtype != torch.bool:
        return []
    return [bit_packing(*(torch.empty(1, 1, 1, 1, dtype=kind, device="meta") for kind in (torch.uint8, torch.int32)))]


def try_rule(rule: Rule, params: FwdParams, query: Query, device: Device) -> Plan | None:
    """`None` if the rule names no kernel that takes the call, or if its tiles do not fit the device."""
    tiles = rule.tiles
    if tiles is None:
        return None
    family = load_family(tiles.family, device)
    if family is None or not family.accepts(params, query, tiles):
        return None
    binaries = []
    if device.target is not None:
        launches = _dry_launches(family, params, query, tiles, device)
        compile_ahead([*launches, *_dry_packing(params)], device)
        for launch in launches:
            binaries.append(compile_launch(launch, device))
            if not fits(binaries[-1], device):
                return None
    return Plan(f"{tiles.family} {query.direction}".replace("_", " "), rule, tiles, family, device, tuple(binaries))


def choose(params: FwdParams, query: Query, device: Device, may_hand_back: bool) -> Plan | Objection:
    """The plan of the first rule that works, or why there is none."""
    in_force = tables.in_force(device)
    for rule in in_force.matching(query):
        if rule.tiles is None and may_hand_back:
            return Objection("faster in PyTorch", f"{rule.origin} hands this call back to PyTorch, which is faster")
        try:
            if plan := try_rule(rule, params, query, device):
                return plan
        except Exception as error:  # a compiler fails in many ways, on GPUs and versions that we have not met
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"gemsattn passes over {rule.origin}, which failed to compile: {cause}", stacklevel=2)
    names = ", ".join(table.name for table in in_force.tables)
    return Objection("no kernel", f"no rule in {names} gives a kernel that fits {device.name} for {query}")


_plans: dict[tuple[Any, ...], Plan | Objection] = {}
# They see each call that is planned, also if it is then handed back. A replayed call is not planned again.
watchers: list[Callable[[FwdParams, Query], None]] = []


def find_plan(
    params: FwdParams, direction: str = "forward", deterministic: bool = False, may_hand_back: bool = False
) -> Plan | Objection:
    device = describe(params.q.device)
    if device is None:
        return device_objection("q", params.q.device)
    in_force = tables.in_force(device)
    query = classify(params, direction, deterministic, device)
    for watch in watchers:
        watch(params, query)
    kind = (direction, query.dtype, query.features, variant(params))
    key = (in_force, device, kind, in_force.buckets(query), may_hand_back)
    found = _plans.get(key)
    if found is None:
        with _lock:
            found = _plans[key] = choose(params, query, device, may_hand_back)
    return found


def _required(found: _Found | Objection) -> _Found:
    if isinstance(found, Objection):
        raise found.error(found.message)
    return found


def required_device(where: torch.device) -> Device:
    return _required(describe(where) or device_objection("q", where))


def bias_gradient_plan(params: FwdParams) -> Plan:
    return _required(find_plan(params, "bias_gradient"))


def forward_plan(params: FwdParams) -> Plan:
    return _required(find_plan(params))


def backward_plan(params: FwdParams, deterministic: bool) -> Plan:
    return _required(find_plan(params, "backward", deterministic or torch.are_deterministic_algorithms_enabled()))
