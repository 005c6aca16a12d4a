"""The SDPA override: our kernel for `aten::scaled_dot_product_attention`.

It takes plain eager calls, those that PyTorch would send to its math path included, eager calls with tangents, and in a
checkpoint only those that no ATen override would get right. Every other call decomposes as PyTorch wishes and meets us
again at an ATen override, so a traced graph is the same with and without gemsattn. Only CUDA and ROCm have ATen
overrides: on other devices this one takes all of a checkpoint's calls, and what it passes on stays with PyTorch.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..api.sdpa import MASK_AND_CAUSAL, SdpaCall, translate
from ..core import invariance, torch_compat
from ..core.layout import VECTOR
from ..core.support import UnsupportedReason
from ..core.torch_compat import (
    backend_switches,
    fused_backends_allowed,
    has_plain_keys,
    has_saved_tensor_hooks,
    is_plain_fused_call,
)
from ..ops.attend import attend
from ..ops.autograd import attend_as_op
from ..ops.binding import Binding
from ..ops.eager import PreparedCall, Request, gradient_key, prepare_call
from ..ops.plan import UNTUNED, NoPlanError
from ..ops.prepared import Tensors, prepared
from . import fallback, state
from .counters import handled
from .forward_mode import attend_with_tangents
from .recomputation import state_for, state_of_first_run
from .state import State
from .stock import this_thread, with_stock_ops
from .stock_paths import (
    any_input_needs_gradient,
    attend_anew,
    goes_to_fused_op,
    has_aten_overrides,
    is_unfused,
    on_copies,
    stock_path_of,
)

SDPA = torch.ops.aten.scaled_dot_product_attention.default


_RING_DROPOUT = (
    "dropout_p must be 0 in ring attention: PyTorch keeps only the last block's seed, "
    "so the gradients would be wrong, on its own kernels as on gemsattn's"
)
_RING = "ring attention merges a result for each device's keys, so a token's bits depend on how they are sharded"
_UNMASKED = Binding({"q": 0, "k": 1, "v": 2})
_MASKED, _BIASED = _UNMASKED.with_slots(mask=3), _UNMASKED.with_slots(bias=3)


def _is_nested(args: tuple[Any, ...]) -> bool:
    return any(tensor is not None and tensor.is_nested for tensor in args[:4])


def _must_take_in_checkpoint(is_plain: bool, args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> bool:
    """Says whether a call in a checkpoint is bound for the math path, or is in float16 with a bool mask.

    No ATen override would see the first, nor the second's mask as it is meant. The answer is the same in both
    passes, even if one of them runs under a mode. Under `batch_invariant` it is yes for every call, since PyTorch
    would make a bias of a bool mask, and pad a head dim.
    """
    if not has_saved_tensor_hooks():
        return False
    is_dense_and_real = is_plain or (
        not torch_compat.is_transformed() and torch_compat.is_real_call(*args[:4]) and not _is_nested(args)
    )
    # For cuDNN, PyTorch spells False as float16's `finfo.min`, which an ATen override takes for a finite fill.
    loses_false = args[3] is not None and args[3].dtype == torch.bool and args[0].dtype == torch.float16
    return is_dense_and_real and (loses_false or invariance.is_on or not goes_to_fused_op(args, scale, enable_gqa))


def _check_traced_call(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> None:
    """Raises under `batch_invariant` if `torch.compile` would decompose a call into something that breaks the promise.

    Dynamo answers by breaking the graph, so that the call runs eagerly and we take it as it is.
    """
    query, mask = args[0], args[3]
    if not torch_compat.is_dynamo_running() or torch.compiler.is_exporting() or _is_nested(args):
        return
    if mask is not None and mask.dtype == torch.bool:
        invariance.refuse("a compiled graph would turn the bool attn_mask into a bias")
    if not goes_to_fused_op(args, scale, enable_gqa):
        invariance.refuse("a compiled graph would run this call on PyTorch's math path")
    if query.shape[-1] * query.itemsize % VECTOR and query.is_cuda:
        invariance.refuse("a compiled graph would pad the head dim")


def _math(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> Tensor:
    query, key, value, mask, *flags = args
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(
        query, key, value, mask, *flags, scale=scale, enable_gqa=enable_gqa
    )[0]


def _in_forward_mode(args: tuple[Any, ...], scale: float | None, enable_gqa: bool, strict: bool) -> Tensor | None:
    """Serves a real call that may have tangents. Returns `None` for any other, and for one that PyTorch must judge."""
    if not torch_compat.in_forward_ad() or not torch_compat.is_real_call(*args[:4]) or _is_nested(args):
        return None
    # A checkpoint without tangents may be recomputed outside forward mode, and must then save the same tensors.
    if not (torch_compat.may_have_tangents(*args[:4]) or _must_take_in_checkpoint(True, args, scale, enable_gqa)):
        return None
    result = attend_with_tangents(args, scale, enable_gqa)
    if isinstance(result, UnsupportedReason):
        out = _math(args, scale, enable_gqa)
        fallback.report([result], strict)
        return out
    handled.count += result is not None
    return result


def _reasons_against(
    call: SdpaCall, args: tuple[Any, ...], scale: float | None, enable_gqa: bool, strict: bool
) -> list[UnsupportedReason]:
    found = call.unsupported_reasons
    return fallback.decide(call.params, found, strict, lambda: is_unfused(args, scale, enable_gqa)).reasons


def _uncounted_reasons(
    args: tuple[Any, ...], scale: float | None, enable_gqa: bool, unknown: Iterable[str], strict: bool
) -> list[UnsupportedReason]:
    """Returns why a call that was passed on fell back, if no ATen override was there to count it."""
    query, _, value = args[:3]
    if not torch_compat.is_real_call(*args[:4]):
        return []
    if _is_nested(args):
        return [fallback.NESTED]
    if query.numel() > 0 and value.numel() > 0 and goes_to_fused_op(args, scale, enable_gqa):
        return []
    if not torch_compat.fused_backends_allowed():
        return [fallback.MATH_ONLY]
    call = translate(*args, scale, enable_gqa)  # type: ignore[call-arg]
    if found := _reasons_against(call, args, scale, enable_gqa, strict):
        return found
    if has_aten_overrides(query):
        return [fallback.MATH_UNDER_MODE]
    return [UnsupportedReason(name, f"{name} is not supported") for name in unknown] or [
        fallback.MODE_WITHOUT_OVERRIDES
    ]


def _arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: Any,
) -> tuple[tuple[Any, ...], float | None, bool, dict[str, Any]]:
    """Fills in the defaults, which the dispatcher drops."""
    return (query, key, value, attn_mask, dropout_p, is_causal), scale, enable_gqa, unknown


def _prepare(
    tensors: Tensors, given: tuple[Any, ...], keywords: dict[str, Any], strict: bool
) -> PreparedCall | list[UnsupportedReason]:
    """Returns the prepared call, or the reasons to fall back. An empty list leaves the call to `run_unprepared`."""
    args, scale, enable_gqa, unknown = _arguments(*given, **keywords)
    call = translate(*args, scale, enable_gqa)  # type: ignore[call-arg]
    if unknown or MASK_AND_CAUSAL in call.unsupported_reasons:
        return []
    if call.unsupported_reasons:
        return call.unsupported_reasons
    path = stock_path_of(args, scale, enable_gqa)
    if call.leading is not None:
        options = (*args[4:], scale, enable_gqa)
        found = _reasons_against(call, args, scale, enable_gqa, strict)
        return found or (lambda given, _addresses: attend_anew(attend, given, options, path))
    mask = args[3]
    binding = _UNMASKED if mask is None else _BIASED if mask.is_floating_point() else _MASKED
    if path.copies:
        tensors = path.copied(tensors)
        call = translate(*(*tensors, None)[:4], *args[4:], scale, enable_gqa)  # type: ignore[call-arg, arg-type]
    request = Request(call.params, contiguous_output=path.contiguous_output)
    try:
        run = prepare_call(tensors, binding, request, may_hand_back=not strict)
    except NoPlanError as error:
        if error.reason is UNTUNED and is_unfused(args, scale, enable_gqa):
            return _prepare(given[:4], given, keywords, strict=True)
        return [error.reason]
    return on_copies(run, path) if path.copies else run


def vmap_kernel(stock: Any) -> Callable[..., Tensor]:
    """Returns SDPA's kernel under `vmap`, for calls in forward mode. PyTorch's own bypasses the override."""

    @torch_compat.hide_from_dynamo
    def kernel(keyset: Any, *given: Any, **keywords: Any) -> Tensor:
        out, (enabled, strict, _) = None, state.current
        if enabled and fused_backends_allowed():
            args, scale, enable_gqa, unknown = _arguments(*given, **keywords)
            out = None if unknown else _in_forward_mode(args, scale, enable_gqa, strict)
        return stock.call_boxed(keyset, *given, **keywords) if out is None else out

    return kernel


def sdpa_override_kernel(composite: Any) -> Callable[..., Tensor]:
    """Returns the SDPA override, which passes on to PyTorch's `composite` kernel what it does not take."""
    pass_on = composite.call_boxed

    def run_unprepared(keyset: Any, given: tuple[Any, ...], keywords: dict[str, Any], strict: bool) -> Tensor:
        """Serves the calls that cannot be prepared: traced or checkpointed ones, or those with unusual arguments."""
        args, scale, enable_gqa, unknown = _arguments(*given, **keywords)
        query, dropout_p = args[0], args[4]
        is_plain, may_take = has_plain_keys(keyset), not unknown and fused_backends_allowed()
        if invariance.is_on and not torch_compat.is_real_call(*args[:4]):
            if torch_compat.is_ring_attention(query):
                invariance.refuse(_RING)
            _check_traced_call(args, scale, enable_gqa)
        if may_take and (taken := _in_forward_mode(args, scale, enable_gqa, strict)) is not None:
            return taken
        if may_take and _must_take_in_checkpoint(is_plain, args, scale, enable_gqa):
            batched = translate(*args, scale, enable_gqa)  # type: ignore[call-arg]
            if not _reasons_against(batched, args, scale, enable_gqa, strict):
                handled.count += 1  # first: a checkpoint ends its recomputation by an exception
                path = stock_path_of(args, scale, enable_gqa)
                return attend_anew(attend_as_op, args[:4], (*args[4:], scale, enable_gqa), path)
        elif dropout_p and any_input_needs_gradient(args) and torch_compat.is_ring_attention(query):
            raise NotImplementedError(_RING_DROPOUT)
        elif may_take and dropout_p and torch_compat.in_vmap_of_grad() and has_aten_overrides(query):
            out = _math(args, scale, enable_gqa)
            fallback.report([fallback.PER_SAMPLE_DROPOUT], strict)
            return out
        calls_before = this_thread.aten_calls
        out = pass_on(keyset, *given, **keywords)
        if this_thread.aten_calls == calls_before and (
            found := _uncounted_reasons(args, scale, enable_gqa, unknown, strict)
        ):
            fallback.report(found, strict)
        return out

    def follow_first_run(keyset: Any, given: tuple[Any, ...], keywords: dict[str, Any], switch: State) -> Tensor:
        """Has a checkpoint's recomputation follow the state under which the call first ran."""
        is_bound = has_saved_tensor_hooks() and torch_compat.is_real_call(given[0])
        first = state_of_first_run(SDPA, switch) if is_bound else None
        enabled, strict, invariant = first or switch
        before, this_thread.first_run_state = this_thread.first_run_state, first
        try:
            if not enabled:
                return pass_on(keyset, *given, **keywords)
            return invariance.pinned(invariant, run_unprepared)(keyset, given, keywords, strict)
        finally:
            this_thread.first_run_state = before

    @torch_compat.hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        # The dispatcher drops trailing defaults, so a call without dropout or `is_causal` has four arguments at most.
        switch = state.current
        if len(args) > 4 and args[4]:
            switch = state_for(args[0], args[4])
            if switch.enabled and switch.invariant is not invariance.is_on:
                return invariance.pinned(switch.invariant, kernel)(keyset, *args, **kwargs)
        if not switch.enabled and not has_saved_tensor_hooks():
            return pass_on(keyset, *args, **kwargs)
        if not is_plain_fused_call(keyset):
            return follow_first_run(keyset, args, kwargs, switch)
        tensors, strict = args[:4], switch.strict
        keywords = (kwargs.get("scale"), kwargs.get("enable_gqa"), len(kwargs)) if kwargs else None
        options = args[4:], keywords, strict, gradient_key(tensors), backend_switches()
        call, addresses = prepared(_prepare, tensors, options, args, kwargs, strict)
        if type(call) is not list:
            out: Tensor = call(tensors, addresses)  # type: ignore[operator]
            handled.count += 1
            return out
        if not call:  # neither prepared nor refused
            return run_unprepared(keyset, args, kwargs, strict)
        out = with_stock_ops(pass_on, keyset, args, kwargs)
        fallback.report(call, strict)
        return out

    return kernel
