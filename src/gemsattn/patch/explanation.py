"""`explain()`: what would run, and why."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..api.casting import autocast
from ..api.sdpa import translate_direct
from ..core import invariance
from ..core.params import FwdParams
from ..core.support import UnsupportedReason
from ..core.torch_compat import fused_backends_allowed
from ..ops.dry_run import compile_pass
from ..ops.plan import NoPlanError, Plan
from ..runtime.tables.config import KernelConfig
from . import fallback, jagged, state
from .aten_passes import aten_reasons
from .stock_paths import is_unfused


@dataclass(frozen=True)
class Choice:
    kernel: str  # as counted in `stats().kernels`
    tiles: KernelConfig
    rule: str

    def __str__(self) -> str:
        return f"{self.kernel}: {self.tiles} ({self.rule})"


@dataclass(frozen=True)
class Explanation:
    forward: Choice | None = None
    backward: Choice | None = None  # only if the call needs a gradient
    bias_gradient: Choice | None = None  # only if the mask needs one
    reasons: tuple[str, ...] = ()
    batch_invariant: bool = field(default_factory=lambda: invariance.is_on)  # a call with reasons then raises

    @property
    def handled(self) -> bool:
        return not self.reasons

    def __str__(self) -> str:
        if self.reasons:
            fate = (
                "Under batch_invariant this call would raise:"
                if self.batch_invariant
                else "PyTorch would run this call:"
            )
            return "\n".join([fate, *(f"- {reason}" for reason in self.reasons)])
        choices = (self.forward, self.backward, self.bias_gradient)
        return "\n".join(str(choice) for choice in choices if choice) or "empty: no kernel runs"


def _choice(plan: Plan) -> Choice:
    return Choice(plan.name, plan.config, plan.rule.origin)


def _later_choice(params: FwdParams, direction: str) -> Choice | None:
    compiled = compile_pass(params, direction, direction == "backward" and torch.are_deterministic_algorithms_enabled())
    if isinstance(compiled, UnsupportedReason):
        raise NoPlanError(compiled)
    return compiled.plan and _choice(compiled.plan)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _is_unfused(qkv: tuple[Tensor, ...], params: FwdParams, enable_gqa: bool) -> bool:
    """Says whether PyTorch would send a call without a mask to its math path."""
    dropout_p = params.dropout.probability if params.dropout else 0.0
    is_causal = params.masking.right == 0 and params.masking.top_left
    return not qkv[0].is_nested and is_unfused((*map(autocast, qkv), None, dropout_p, is_causal), None, enable_gqa)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Explanation:
    """Says which kernels, configs and rules a plain eager call would get under `enable()`, or every reason why not.

    Nothing is launched or counted, but the kernels are compiled: that is how a config is known to fit.
    """
    options = attn_mask, dropout_p, is_causal, scale, enable_gqa
    if not (isinstance(query, Tensor) and query.is_nested):
        dense = translate_direct(query, key, value, *options)
        params, found = dense.params, dense.unsupported_reasons
    elif jagged.is_a_dense_batch(query, key, value):
        return explain(query.values(), key.values(), value.values(), *options)
    elif call := jagged.aten_call(query, key, value, *options):
        params, found = call.params, aten_reasons(call)
    else:
        return Explanation(reasons=(fallback.NESTED.message,))
    if not fused_backends_allowed():
        found.append(fallback.MATH_ONLY)
    qkv, strict = (query, key, value), state.current.strict or invariance.is_on
    plan, found = fallback.decide(params, found, strict, lambda: _is_unfused(qkv, params, bool(enable_gqa)))
    if plan is None:
        return Explanation(reasons=tuple(reason.message for reason in found))
    backward = _later_choice(params, "backward") if _needs_gradient(query, key, value) else None
    bias_gradient = _later_choice(params, "bias_gradient") if _needs_gradient(attn_mask) else None
    return Explanation(_choice(plan), backward, bias_gradient)
