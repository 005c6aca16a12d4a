"""The override of PyTorch's `flex_attention`.

Programs import that function by name, often before `enable()`, and below it every eager call spends milliseconds in
Dynamo. So the function gets new code, which calls the override. Dynamo traces the override, and so guards on the
switch: each state has a graph of its own, with our ops or with PyTorch's, and thus its own entry in every cache.
"""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from ..api.flex import NAMES, try_flex_attention
from ..api.mods import trace_mods
from ..core import invariance
from ..core.flex_compat import copy_of, flex_module, in_compiled_function, run_while_tracing
from ..core.mods.symbols import UntranslatableError
from ..core.support import NONDETERMINISTIC_MOD, UnsupportedReason
from ..core.torch_compat import has_saved_tensor_hooks, is_real_call, is_transformed
from ..ops.devices import required_device, unsupported_device
from ..ops.plan import UNTUNED, NoPlanError
from ..runtime import tables
from ..runtime.device import describe
from . import fallback, state
from .recomputation import state_of_first_run

_TRANSFORM = UnsupportedReason(
    "flex_attention under a transform",
    "under a function transform or in forward mode flex_attention stays with PyTorch",
)
_SUBCLASS = UnsupportedReason("tensor subclass", "flex_attention on nested tensors or subclasses stays with PyTorch")
_CHOSEN_BACKEND = UnsupportedReason("kernel_options BACKEND", "kernel_options names one of PyTorch's backends")
_NAMES = NAMES._replace(hook="flex_attention")
_stock: Any = None


@run_while_tracing
def _runs_on(device: torch.device) -> bool:
    return describe(device) is not None


@run_while_tracing
def _is_measured(where: torch.device) -> bool:
    return tables.is_measured(required_device(where))


@run_while_tracing
def _is_exporting() -> bool:
    """Asks outside of Dynamo, which in torch 2.11 says yes whenever it traces."""
    return torch.compiler.is_exporting()


@run_while_tracing
def _report(label: str, message: str) -> None:
    """Counts a fallback. A compiled graph holds nothing of ours then, so it counts once, as it is traced."""
    fallback.report([UnsupportedReason(label, message)], strict=False)


def _are_plain(*tensors: Any) -> bool:
    return all([type(t) in (Tensor, torch.nn.Parameter) and not t.is_nested for t in tensors])  # noqa: C419  for Dynamo


def _attempt(
    strict: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    return_aux: Any,
) -> Any:
    """Runs a call on our kernels, or returns a list of the reasons why not."""
    if not _are_plain(query, key, value):
        return [_SUBCLASS]
    if not _runs_on(query.device):
        return [unsupported_device(NAMES.q, query.device)]
    is_compiled = in_compiled_function()
    if is_compiled and not strict and not _is_measured(query.device):  # uncompiled, PyTorch's is not fused
        return [UNTUNED]
    if is_transformed():
        return [_TRANSFORM]
    if kernel_options is not None and kernel_options.get("BACKEND", "AUTO") != "AUTO":
        return [_CHOSEN_BACKEND]
    if not (scale is None or isinstance(scale, (int, float, torch.SymFloat))):
        return [UnsupportedReason("scale", "scale is not a Python number")]
    try:
        # Uncompiled, PyTorch reads a block mask's function and not its lists. Programs may rely on that.
        mods = trace_mods(query, score_mod, None, block_mask, follows_lists=is_compiled)
    except UntranslatableError as error:
        return [UnsupportedReason("op in score_mod or mask_mod", error.args[0])]
    except Exception:  # whatever stops a function on symbols: a fault of its own shows again in PyTorch
        return [UnsupportedReason("op in score_mod or mask_mod", "score_mod or mask_mod cannot be traced")]
    if not _are_plain(*mods.tensors):
        return [_SUBCLASS]
    is_learning = torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled()
    if is_learning and any([tensor.requires_grad for tensor in mods.tensors]):  # noqa: C419
        return [NONDETERMINISTIC_MOD]
    try:
        return try_flex_attention(query, key, value, mods, scale, enable_gqa, return_lse, return_aux, _NAMES)
    except NoPlanError as error:
        return [error.reason]


def override(*args: Any) -> Any:
    """Takes all the arguments of `flex_attention` by position."""
    switch, is_compiling = state.current, torch.compiler.is_dynamo_compiling()
    attempt = _attempt
    if _is_exporting() or not (is_compiling or is_real_call()):
        switch = state.State()  # such a graph may be saved, and run without gemsattn
    elif not is_compiling and has_saved_tensor_hooks():
        switch = state_of_first_run("flex_attention", switch)
        attempt = invariance.pinned(switch.invariant, _attempt)
    if not switch.enabled:
        return _stock(*args[:-1], return_aux=args[-1])
    found = attempt(switch.strict, *args)
    if type(found) is not list:
        return found
    result = _stock(*args[:-1], return_aux=args[-1])
    if switch.strict:
        fallback.report(found, strict=True)
    _report(found[0].label, found[0].message)
    return result


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: Any = None,
    enable_gqa: Any = False,
    return_lse: Any = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Lends its code to PyTorch's function, and so finds the override among the globals of PyTorch's module."""
    return _gemsattn_override(
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux
    )


_gemsattn_override = override


def hook_flex_attention() -> None:
    global _stock
    function = flex_module().flex_attention
    has_known_parameters = [*inspect.signature(function).parameters] == [*inspect.signature(flex_attention).parameters]
    if not (inspect.isfunction(function) and function.__closure__ is None and has_known_parameters):
        warnings.warn("gemsattn does not know this version of flex_attention, which stays with PyTorch", stacklevel=2)
        return
    _stock = copy_of(function)
    function.__globals__["_gemsattn_override"] = override
    function.__code__ = flex_attention.__code__
