"""When the hooks leave a valid call to PyTorch, and what happens then."""

from collections.abc import Callable
from typing import NamedTuple

from ..core.params import FwdParams
from ..core.support import UnsupportedReason
from ..ops.dry_run import compile_pass
from ..ops.plan import UNTUNED, Plan
from . import state
from .counters import fallbacks

MATH_ONLY = UnsupportedReason("sdpa_kernel(MATH)", "sdpa_kernel allows only the math backend")
MATH_UNDER_MODE = UnsupportedReason(
    "math path under a mode",
    "under a dispatch mode or a function transform only PyTorch's fused paths reach gemsattn, "
    "and PyTorch chose its math path",
)
MODE_WITHOUT_OVERRIDES = UnsupportedReason(
    "mode or transform",
    "under a dispatch mode or a function transform only calls on CUDA and ROCm devices reach gemsattn",
)
PER_SAMPLE_DROPOUT = UnsupportedReason(
    "dropout under vmap of grad",
    "under vmap PyTorch runs a fused forward for all samples at once and its backward for each, "
    "which would pair different dropout patterns",
)
NESTED = UnsupportedReason(
    "nested tensor",
    "nested tensors reach gemsattn only with the jagged layout, and only where PyTorch chooses flash attention: "
    "on a CUDA GPU, in 16 bits, with one head dim that is a multiple of 8 up to 256, and with no empty sequence",
)


class Decision(NamedTuple):
    plan: Plan | None
    reasons: list[UnsupportedReason]  # empty if the call is ours


def decide(
    params: FwdParams, found: list[UnsupportedReason], strict: bool, is_unfused: Callable[[], bool] = lambda: False
) -> Decision:
    """Plans a dry run of a call, unless reasons against it were `found` already.

    An empty call is ours, and needs no plan. `is_unfused` says whether PyTorch would take its math path, which even
    untuned tiles beat.
    """
    if found:
        return Decision(None, found)
    compiled = compile_pass(params, may_hand_back=not strict)
    if compiled is UNTUNED and is_unfused():
        compiled = compile_pass(params)
    return Decision(None, [compiled]) if isinstance(compiled, UnsupportedReason) else Decision(compiled.plan, [])


def report(found: list[UnsupportedReason], strict: bool) -> None:
    """Counts a fallback, or raises if strict.

    Call it once PyTorch has run the call, so that invalid input gets PyTorch's own error.
    """
    if strict:
        messages = "; ".join(reason.message for reason in found)
        cause = "gemsattn.batch_invariant is on" if state.current.invariant else "gemsattn is strict"
        raise NotImplementedError(f"{cause}, and this call falls back to PyTorch: {messages}")
    fallbacks.of(found[0].label).count += 1
