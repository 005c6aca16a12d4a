"""When the hooks leave a valid call to PyTorch, and what happens then."""

from ..ops.params import FwdParams
from ..ops.plan import plan_or_hand_back
from ..ops.support import Objection
from ..runtime.rules import Rule
from .counters import count

MATH_ONLY = Objection("sdpa_kernel(MATH)", "sdpa_kernel allows only the math backend")
MATH_UNDER_MODE = Objection(
    "math path under a mode",
    "under a checkpoint, a dispatch mode or a function transform only PyTorch's fused paths reach gemsattn, "
    "and PyTorch chose its math path",
)
NESTED = Objection("nested tensor", "nested tensors are not supported yet")


def hand_back(params: FwdParams, strict: bool) -> list[Objection]:
    """The table rule, if any, that leaves a supported call to PyTorch."""
    if strict or params.is_empty or not isinstance(rule := plan_or_hand_back(params), Rule):
        return []
    return [Objection("faster in PyTorch", f"{rule.origin} hands this call back to PyTorch, which is faster")]


def report(found: list[Objection], strict: bool) -> None:
    """To be called once PyTorch has run the call, so that invalid input gets PyTorch's own error."""
    if strict:
        messages = "; ".join(objection.message for objection in found)
        raise NotImplementedError(f"gemsattn is strict, and this call falls back to PyTorch: {messages}")
    count(found[0].reason)
