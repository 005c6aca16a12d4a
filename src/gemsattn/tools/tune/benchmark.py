"""What the workers do with a candidate: compile it, check it against the float64 reference, and time it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...core import reference
from ...core.params import BwdParams, FwdParams
from ...ops.devices import required_device
from ...ops.dry_run import Compiled, compile_pass
from ...ops.forward import forward
from ...ops.gradients import backward, bias_gradient
from ...runtime import tables
from ...runtime.device import Device
from ...runtime.tables.config import KernelConfig
from ...runtime.tables.schema import PASSES, Rule, Table
from ...runtime.workers import failure_of, heartbeat
from ..bench.timing import Call, gpu_seconds, median_seconds
from ..simulation import restrict_pytorch
from .cases import META, Case, build
from .classes import CallClass

UNFIT, UNCOMPILED, WRONG, SLOW = "does not fit", "fails to compile", "is wrong", "is far slower"
SEARCH_ROUNDS = 3
NOISE = 1.01  # a smaller gain is none
_SLOW_FACTOR = 2
_LSE_TOLERANCE = 0.03  # fp8 sums have about 11 bits; a missing block of keys shows far more
# The host's time for a launch counts too, so that a short call is judged as the wall clock would judge it.
LAUNCH_SECONDS = 7e-6
_HAND_BACK_LAUNCHES = 3  # the way through the hook and PyTorch's own choice of kernel costs about as much
_AS_SDPA = frozenset(("causal", "grouped", "mask", "bias", "dropout", "nonpositive_scale"))

Times = dict[KernelConfig | None, float]  # of one call; `None` is PyTorch


class Measurement(NamedTuple):
    """Holds a candidate's times, or the fault for which it was dropped."""

    fault: str | None = None
    detail: str = ""
    seconds: tuple[float, ...] = ()  # for each probe of the class


def accuracy_cases(calls: CallClass, device: Device) -> list[Case]:
    """Returns the ragged calls on which a candidate is checked, small enough for the float64 reference.

    The larger of each pair has more tiles than a GPU has multiprocessors.
    """
    found = []
    for case in calls.probes:
        group, few = case.heads // case.key_heads, case.queries if case.is_decoding else 0
        if device.target is None:
            found.append(case.resized(1, 1, few or 37, 45))
        else:
            crowding = max(1, group / 8)  # a group is never cut
            length = int(1100 / math.sqrt(crowding)) | 1
            found += [
                case.resized(3, 8, few or length, int(5003 / crowding) | 1 if few else length + 110),
                case.resized(1, 1, few + 2 if few else 77, 131),
            ]
    return list(dict.fromkeys(found))


def _our_call(case: Case, params: FwdParams) -> Call:
    if case.direction == "forward":
        return functools.partial(forward, params)
    outputs = forward(params)
    later: Callable[[BwdParams], object] = backward if case.direction == "backward" else bias_gradient
    dout = torch.randn_like(outputs.out)
    return functools.partial(later, BwdParams(params, outputs, dout, case.is_deterministic))


def _stock_call(case: Case, params: FwdParams) -> Call | None:
    """Returns the same pass through SDPA, or `None` if SDPA cannot run it. No worker calls `enable()`."""
    is_causal, mask = "causal" in case.features, params.dense_mask
    if case.direction == "bias_gradient" or not _AS_SDPA.issuperset(case.features):
        return None
    if is_causal and (case.right or mask is not None or not (case.top_left or case.queries == case.keys)):
        return None
    restrict_pytorch()
    q, k, v = (tensor.detach().requires_grad_(case.direction == "backward") for tensor in params.qkv)
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(q, k, v, mask, params.dropout.probability if params.dropout else 0.0, is_causal),
        scale=params.scoring.scale,
        enable_gqa="grouped" in case.features,
    )
    try:
        out = attend()
        if case.direction == "forward":
            return attend
        call = functools.partial(torch.autograd.grad, out, (q, k, v), torch.randn_like(out), retain_graph=True)
        call()
    except RuntimeError:  # most often its math path has run out of memory
        return None
    return call


def _faults(case: Case, params: FwdParams) -> list[str]:
    outputs = forward(params)
    got, dout = [outputs.out], None
    if case.direction != "forward":
        dout = torch.randn_like(outputs.out)
        later = BwdParams(params, outputs, dout, case.is_deterministic)
        got += backward(later)[0]
        if case.direction == "bias_gradient" and params.scoring.bias is not None:
            got.append(bias_gradient(later))
            params.scoring.bias.requires_grad_()
    found = reference.faults(got, params, dout)
    with torch.no_grad():
        if not torch.allclose(outputs.lse, reference.attention(params).lse.float(), rtol=0, atol=_LSE_TOLERANCE):
            found.append("the log-sum-exp is off")
    # The allocator hands this memory to the next candidate, which would be right by writing nothing.
    for tensor in (*got, outputs.lse):
        tensor.fill_(math.nan)
    return found


class _Candidate(NamedTuple):
    call: Call
    launches: int


def _timer(call: Call, where: torch.device) -> float:
    seconds = gpu_seconds(call, where)
    heartbeat()
    return seconds


def _time_in_turns(candidates: Mapping[KernelConfig | None, _Candidate], where: torch.device, rounds: int) -> Times:
    on_gpu = median_seconds({config: candidate.call for config, candidate in candidates.items()}, _timer, where, rounds)
    return {config: on_gpu[config] + candidate.launches * LAUNCH_SECONDS for config, candidate in candidates.items()}


@dataclass(frozen=True)
class Compiler:
    """Compiles candidates into Triton's cache on disk. It never touches the GPU."""

    device: Device

    def compile(self, calls: CallClass, config: KernelConfig) -> Measurement:
        rule, device = replace(calls.region, config=config), self.device
        try:
            for case in calls.probes:
                compiled = compile_pass(
                    build(case, META), case.direction, case.is_deterministic, device=device, rule=rule
                )
                if not isinstance(compiled, Compiled):
                    return Measurement(UNFIT)
                heartbeat()
        except Exception as error:  # a compiler fails in many ways
            return Measurement(*failure_of(error, UNCOMPILED))
        for direction in PASSES[: PASSES.index(calls.direction)]:
            for case in (*calls.probes, *accuracy_cases(calls, device)):
                _compile_earlier_pass(replace(case, direction=direction), device)
                heartbeat()
        return Measurement()


@functools.cache
def _compile_earlier_pass(case: Case, device: Device) -> None:
    """Compiles a pass that must run before the one that is tuned, under the tables in force."""
    compile_pass(build(case, META), case.direction, device=device)


class _ForcedRule:
    """Puts a candidate's rule in front of the tables in force."""

    def __init__(self, rule: Rule, where: torch.device) -> None:
        self._rule = rule
        self._tables = tables.Tables([Table("tuned", None, (rule,)), *tables.in_force(required_device(where)).tables])

    @contextlib.contextmanager
    def serving(self, case: Case, params: FwdParams) -> Iterator[int]:
        """Puts the rule in force, makes sure that it serves the case, and yields the number of launches."""
        with tables.override(self._tables):
            compiled = compile_pass(params, case.direction, case.is_deterministic)
            if not isinstance(compiled, Compiled) or compiled.plan is None or compiled.plan.rule is not self._rule:
                raise RuntimeError(f"the candidate does not serve {case}")
            yield sum(launch.programs > 0 for launch in compiled.launches)

    def candidate(self, case: Case, params: FwdParams) -> _Candidate:
        with self.serving(case, params) as launches:
            inner = _our_call(case, params)
            inner()

        def call() -> object:
            with tables.override(self._tables):
                return inner()

        heartbeat()
        return _Candidate(call, launches)


@dataclass(frozen=True)
class Benchmarker:
    """Checks and times candidates. It has the first GPU to itself, which is a fresh process's current device."""

    where: torch.device

    def faults(self, calls: CallClass, config: KernelConfig) -> list[str]:
        forced = _ForcedRule(replace(calls.region, config=config, ranges={}), self.where)
        for case in accuracy_cases(calls, required_device(self.where)):
            torch.manual_seed(0)
            params = build(case, self.where, with_holes=True)
            with forced.serving(case, params):
                if found := _faults(case, params):
                    return found
            heartbeat()
        return []

    def measure(self, calls: CallClass, config: KernelConfig, best: Sequence[float] | None = None) -> Measurement:
        """Times a candidate on each probe, or stops early if it is far behind `best`, the leader's times.

        Only one that beats it somewhere is checked, since no other can steer the search. The final checks again.
        """
        forced, seconds = _ForcedRule(replace(calls.region, config=config), self.where), []
        for case in calls.probes:
            candidate = forced.candidate(case, build(case, self.where))
            seconds.append(_time_in_turns({config: candidate}, self.where, SEARCH_ROUNDS)[config])
            if best is not None and seconds[0] > _SLOW_FACTOR * best[0]:
                return Measurement(SLOW)
        may_lead = best is None or any(own < least / NOISE for own, least in zip(seconds, best, strict=True))
        if may_lead and (found := self.faults(calls, config)):
            return Measurement(WRONG, "; ".join(found))
        return Measurement(seconds=tuple(seconds))

    def final(self, calls: CallClass, finalists: Sequence[KernelConfig], rounds: int) -> list[Times]:
        """Checks the finalists again, and times them and PyTorch in turns. Returns the times on each probe.

        Their earlier measurements lie minutes apart, and clocks drift.
        """
        right = [config for config in finalists if not self.faults(calls, config)]
        forced = {config: _ForcedRule(replace(calls.region, config=config), self.where) for config in right}
        found = []
        for case in calls.probes:
            params = build(case, self.where)
            candidates: dict[KernelConfig | None, _Candidate]
            candidates = {config: rule.candidate(case, params) for config, rule in forced.items()}
            if (stock := _stock_call(case, params)) is not None:
                candidates[None] = _Candidate(stock, _HAND_BACK_LAUNCHES)
            found.append(_time_in_turns(candidates, self.where, rounds))
        return found
